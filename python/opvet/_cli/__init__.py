"""The `opvet` command, one module for each subcommand."""
