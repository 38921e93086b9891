"""The checks, one a file, and the runner behind `opvet.check`."""
