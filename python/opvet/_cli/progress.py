"""Progress on stderr: a bar in a terminal, and a line now and then elsewhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from opvet._model.finding import printable

_STEPS_PER_LINE = 50


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[int, str], None]]:
    """Gives a function to call with the number of steps done and what is under way."""
    console = Console(stderr=True)
    columns = (
        *Progress.get_default_columns()[1:],
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)

        def show(done: int, description: str) -> None:
            bar.update(task, completed=done, description=printable(description))
            if not console.is_terminal and done % _STEPS_PER_LINE == 0:
                print(printable(f"{done}/{total} {description}"), file=sys.stderr)

        yield show
