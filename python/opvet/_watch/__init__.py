"""Checks the calls of a running program: `opvet.watch`, and what `opvet run` builds on."""
