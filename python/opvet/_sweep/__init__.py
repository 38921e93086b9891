"""Runs the checks over OpInfo entries, in a process that is allowed to crash."""
