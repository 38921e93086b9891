"""opvet's pytest plugin."""
