"""Hypothesis draws the programs, and shrinks them.

Each program has a seed of its own, so that shards and jobs agree on it. Hypothesis shrinks only
what it drew itself, so shrinking draws the program again from that seed.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, get_args

import hypothesis
from hypothesis import strategies as st

from opvet._fuzz import program as data
from opvet._fuzz.program import BASE_FAMILIES, Module, Program, Statement

# Six classes are the most whose reproducer always fits its 60 lines.
_MOST_MODULES = 6
_MOST_STATEMENTS = 6
# Divisible by every number of choices up to six but five, so that a remainder is near uniform.
_REFERENCES = 12

# With the family that allows it, each action as often as it should be drawn.
_ACTIONS: dict[str, tuple[data.Action, ...]] = {
    "calls": ("call",) * 5,
    "constants": ("read",) * 3,
    "buffers": ("update",) * 3 + ("read",),
    "parameters": ("read",),
    "aliases": ("keep", "take", "take", "update"),
    "cond": ("cond",),
}


class Stop(BaseException):
    """Ends a search. Hypothesis would take an Exception for a failure to shrink."""


class _Fails(Exception):
    pass


class Generator:
    def __init__(
        self, seed: int, families: tuple[str, ...], passes: frozenset[str], operator: bool
    ) -> None:
        self._seed = seed
        self._programs = _programs(families, passes, operator)

    def program(self, index: int) -> Program:
        drawn = []

        def keep(program: Program) -> bool:
            drawn.append(program)
            raise Stop

        self.shrink(index, keep)
        return drawn[0]

    def shrink(self, index: int, fails: Callable[[Program], bool]) -> None:
        """Offers `fails` the program, and then ever simpler ones, until it raises Stop."""
        started = False

        @hypothesis.seed(self._seed << 64 | index)
        @_SETTINGS
        @hypothesis.given(self._programs)
        def search(program: Program) -> None:
            nonlocal started
            if not started:  # Whatever the seed, Hypothesis starts with the simplest value.
                started = True
            elif fails(program):
                raise _Fails

        with contextlib.suppress(Stop, _Fails):
            search()


# Everything is spelled out, so that no profile of the user's changes the programs.
_SETTINGS = hypothesis.settings(
    max_examples=2,
    derandomize=False,
    database=None,
    deadline=None,
    phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    verbosity=hypothesis.Verbosity.quiet,
    suppress_health_check=list(hypothesis.HealthCheck),
    report_multiple_bugs=False,
    print_blob=False,
    backend="hypothesis",
)


def _programs(
    families: tuple[str, ...], passes: frozenset[str], operator: bool
) -> st.SearchStrategy[Program]:
    actions: list[data.Action] = ["nothing", "step"]
    actions += [action for family in families for action in _ACTIONS.get(family, ())]
    actions.extend("operator" for _ in range(len(actions) // 3 + 1) if operator)

    routes = operator or "sharing" in families

    @st.composite
    def statements(draw: st.DrawFn) -> Statement:
        action = _pick(draw, *actions)
        operand = _pick(draw, *get_args(data.Operand))
        target, form = _below(draw, _REFERENCES), _below(draw, _REFERENCES)
        return Statement(action, target, operand, form, _below(draw, 4) if routes else 0)

    bodies = st.lists(statements(), max_size=_MOST_STATEMENTS)

    @st.composite
    def modules(draw: st.DrawFn) -> Module | None:
        def of(family: str, choices: object, extra_plain: int = 0) -> Any:
            members = get_args(choices)
            if family not in families:
                return members[0]
            return _pick(draw, *members[:1] * extra_plain, *members)

        # Hypothesis deletes only short runs of choices, but it sets a run of any length to zero.
        present = _pick(draw, False, *[True] * _REFERENCES)
        module = Module(
            body=tuple(draw(bodies)),
            called=_pick(draw, False, True, True, True),
            parent=_pick(draw, 0, 0, 1, 2, 3) if "trees" in families else 0,
            holder=of("trees", data.Holder, 1),
            second=of("sharing", data.Second),
            extra=of("arguments", data.Extra, 1),
            folds="arguments" not in families or _pick(draw, True, True, False),
            scale=of("arguments", data.Scale, 2),
            returns=of("arguments", data.Returns, 2),
            quirk=of("sharing", data.Quirk, 1),
            returns_alias="aliases" in families and _pick(draw, False, False, True),
            preserved=_pick(draw, False, True),
        )
        return module if present else None

    hierarchies = st.lists(modules(), min_size=2, max_size=_MOST_MODULES)

    @st.composite
    def programs(draw: st.DrawFn) -> Program:
        # Hypothesis makes its second example differ from the first in the very first choice. This
        # one takes that bias, which would otherwise make a costly flag more common.
        draw(st.booleans())
        # Each program leaves some families out, or a common fault would hide the rare ones.
        return Program(
            decompose="decompose" in passes and _pick(draw, False, False, True),
            reload="reload" in passes and _pick(draw, False, False, True),
            strict=_pick(draw, False, False, True),
            preserve=_pick(draw, *get_args(data.Preserve)),
            families=frozenset(
                family
                for family in families
                if family in BASE_FAMILIES or len(families) == 1 or _pick(draw, False, True)
            ),
            modules=tuple(draw(hierarchies)),
        )

    return programs()


@functools.cache
def _up_to(count: int) -> st.SearchStrategy[int]:
    # Hypothesis takes a small integer that starts at 0 for a choice of strategy, and lowers each in
    # turn before it deletes anything. That would spend most runs on a program of nearly full size.
    return st.integers(1, count)


def _below(draw: st.DrawFn, count: int) -> int:
    return draw(_up_to(count)) - 1


def _pick(draw: st.DrawFn, *choices: Any) -> Any:
    return choices[_below(draw, len(choices))]
