"""Turns any callable and its arguments into something that can be run again and again."""
