"""The errors that mean "could not run", as opposed to a finding."""


class OpvetError(RuntimeError):
    """opvet could not do what was asked. The message names the cause."""


class ExampleRejected(OpvetError, ValueError):
    """The operator raised on the user's own example, so nothing was checked."""
