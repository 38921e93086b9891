"""The rules. Each is a module with `check(subject)`, which yields faults."""
