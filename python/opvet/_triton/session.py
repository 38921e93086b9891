"""Puts the hooks in place for the length of a check, once the program has imported Triton."""

import contextlib
from collections.abc import Iterator

from opvet._hooks.attributes import replaced
from opvet._hooks.on_import import once_imported
from opvet._triton import private, specialisations, tuning
from opvet._triton.experiment import state


@contextlib.contextmanager
def installed(drops_far_accesses: bool) -> Iterator[None]:
    """With `drops_far_accesses`, the interpreter does not make one that no fence would absorb."""
    with contextlib.ExitStack() as undo:

        def hook_interpreter() -> None:
            from opvet._triton.interpreter import launching  # It needs NumPy.

            undo.enter_context(launching.installed())

        def hook() -> None:
            if private.is_supported():
                undo.enter_context(tuning.without_a_clock())
                undo.enter_context(specialisations.counted())
                undo.enter_context(once_imported(private.INTERPRETER_MODULE, hook_interpreter))

        undo.enter_context(replaced(state, drops_far_accesses=drops_far_accesses, launches=0))
        undo.enter_context(once_imported("triton", hook))
        yield
