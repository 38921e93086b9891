"""One watch, from its start to its report."""

import contextlib
import multiprocessing.util
import os
from collections.abc import Callable, Iterable
from typing import Self

from opvet._hooks import functions
from opvet._model import catalogue
from opvet._model.names import chosen_names, unknown_name
from opvet._report.report import Report
from opvet._watch import blindness
from opvet._watch.first_calls import Offers, OnFirstCall
from opvet._watch.forks import ChildTotals
from opvet._watch.function_tally import FunctionTally
from opvet._watch.operator_tally import OperatorTally
from opvet._watch.totals import Totals

_BAD = "bad argument to opvet.watch"
_OPS = ("custom", "all")
CODES_OF_CHECK = {
    "mutation": ("undeclared-mutation",),
    "alias": ("undeclared-alias",),
    "backward": ("cotangent-mutation", "saved-tensor-mutation"),
}

_running: list["Session"] = []


class Session:
    """Watches all threads between `start` and `stop`. Any number can overlap.

    Args:
        on_first_call: See first_calls.py.
        on_finding: Called on the thread of the call, when the host has seen a new finding.
    """

    def __init__(
        self,
        ops: str = "custom",
        *,
        ignore: Iterable[str] = (),
        on_first_call: OnFirstCall | None = None,
        on_finding: Callable[[], None] | None = None,
    ) -> None:
        if ops not in _OPS:
            raise ValueError(f"{_BAD}: {unknown_name('ops', ops, _OPS)}")
        known = [*CODES_OF_CHECK, *catalogue.codes()]
        names = chosen_names(f"{_BAD}: ignore", ignore, "check or code", known)
        self._ignored = {code for name in names for code in CODES_OF_CHECK.get(name, (name,))}
        self._builtin = ops == "all"
        self._on_first_call, self._on_finding = on_first_call, on_finding
        self._hooks = contextlib.ExitStack()
        self._tallies: list[OperatorTally | FunctionTally] = []
        self._child_totals: ChildTotals | None = None
        self.blind_spot: str | None = None
        self._final: Totals | None = None

    def start(self) -> None:
        if self._tallies or self._final:
            raise RuntimeError("this watch has been entered before: call opvet.watch() again")
        self.blind_spot = blindness.bypass()
        self._hooks = self._hooked()
        _running.append(self)

    def stop(self) -> None:
        _running.remove(self)
        self._hooks.close()
        self._final = self.totals()
        self._tallies = []
        if self._child_totals:
            self._child_totals.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def report(self) -> Report:
        """What has been seen so far. It waits for the devices that hold verdicts."""
        return self.totals().report(self._ignored, self.blind_spot)

    def communicators(self) -> frozenset[str]:
        """The custom operators and Functions that have called a collective."""
        return frozenset(name for name, row in self.totals().counts.items() if row.communicated)

    def _hooked(self) -> contextlib.ExitStack:
        in_functions = FunctionTally(self._found)
        offers = self._on_first_call and Offers(self._on_first_call, in_functions.on_failure)
        with contextlib.ExitStack() as hooks:
            in_operators = OperatorTally(
                self._builtin, self._found, offers.operator if offers else None
            )
            hooks.callback(in_operators.close)
            self._tallies = [in_operators, in_functions]
            before_forward = offers.function if offers else None
            hooks.enter_context(
                functions.listening(
                    in_functions.on_call,
                    live=True,
                    before_forward=before_forward,
                    count=in_functions.count,
                )
            )
            hooks.enter_context(blindness.noticed(self._go_blind))
            return hooks.pop_all()

    def totals(self) -> Totals:
        if self._final:
            return self._final
        from_children = self._child_totals.collect() if self._child_totals else []
        return Totals.sum([self._own_totals(), *from_children])

    def _own_totals(self) -> Totals:
        return Totals.sum(tally.totals() for tally in self._tallies)

    def _found(self) -> None:
        if self._on_finding:
            self._on_finding()

    def _go_blind(self, why: str) -> None:
        self.blind_spot = why

    def _before_fork(self) -> None:
        self._child_totals = self._child_totals or ChildTotals()

    def _after_fork(self) -> None:
        """The child counts from zero, and posts each new finding and, at its end, its counts."""
        if self._child_totals is None:  # Another thread started this session during the fork.
            return
        self._child_totals.become_child()
        self._on_first_call, self._on_finding = None, self._post
        # The parent's tallies may hold GPU memory, which a child must not free.
        self._inherited = self._tallies
        inherited, self._hooks = self._hooks, self._hooked()
        inherited.close()
        multiprocessing.util.register_after_fork(self, Session._post_at_exit)

    def _post_at_exit(self) -> None:
        multiprocessing.util.Finalize(None, self._post, exitpriority=0)

    def _post(self) -> None:
        if self._child_totals and not self._final:
            self._child_totals.post(self._own_totals())


def _for_each(step: Callable[[Session], None]) -> Callable[[], None]:
    def run() -> None:
        for session in tuple(_running):
            step(session)

    return run


os.register_at_fork(
    before=_for_each(Session._before_fork), after_in_child=_for_each(Session._after_fork)
)
