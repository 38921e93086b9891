"""Derives other samples from the user's example, one kind of variation a file."""
