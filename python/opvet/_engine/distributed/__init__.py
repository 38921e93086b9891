"""Checks of functions that run on several ranks."""
