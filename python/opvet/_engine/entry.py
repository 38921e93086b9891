"""`opvet.check`: validates the arguments, and hands over to the runner."""

import math
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from opvet._checks.registry import CHECKS
from opvet._core.executor import one_at_a_time
from opvet._engine.distributed import routing
from opvet._engine.options import Job, Options
from opvet._engine.tally import Tally
from opvet._model import catalogue
from opvet._model.errors import BAD_ARGUMENT
from opvet._model.finding import printable
from opvet._model.laws import Law
from opvet._model.names import chosen_names
from opvet._model.result import WarnedResult
from opvet._numerics import formats
from opvet._report import text_format
from opvet._report.configuration import Ignore, names_and_rules
from opvet._report.report import CheckFailed, CheckWarning, Report
from opvet._vary.kinds import KINDS


def check(
    fn: Any,
    args: Sequence[Any] | Callable[..., Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    precision: torch.dtype | str | None = None,
    laws: Iterable[Law] = (),
    only: Iterable[str] | None = None,
    ignore: Iterable[str | Mapping[str, Any] | Ignore] = (),
    vary: bool | Iterable[str] = True,
    fixed: Iterable[str | int] = (),
    max_bytes: int | None = None,
    max_cases: int | None = None,
    max_seconds: float | None = None,
    isolate: bool = False,
    seed: int = 0,
    strict: bool = False,
    raise_exception: bool = True,
) -> Report:
    """Checks that `fn(*args, **kwargs)` keeps its promises. The arguments are left untouched.

    Args:
        fn: An autograd.Function or its `apply`, an operator, a custom_op, a module or any callable.
        args: A tuple of arguments, which may be nested. Gradients are checked for the tensors that
            require grad, also those in a module, a closure, a partial or any other object. Or
            a builder: a function whose parameters all have defaults, and which returns such a
            tuple, or a dict of keywords. Its parameters are then searched.
        kwargs: Keyword arguments.
        reference: A plain implementation that takes the same arguments.
        precision: The coarsest format that the kernel computes in: a dtype, or "tf32". It may then
            be that far from a plain reference, and a coarser one is an error.
        laws: What `fn` promises, from `opvet.laws`. A broken one is an error.
        only: The checks to run. All by default.
        ignore: Checks to skip, codes of findings to waive, and tables as in `[tool.opvet]`, such as
            `{"code": "gradient-mismatch", "argument": "x", "reason": "straight-through"}`.
        vary: Whether to try variations of the example, or the kinds of variation to try.
        fixed: Arguments, by name or position, that no variation or check may change, but for
            the small steps that measure an argument's own gradient.
        max_bytes: The most that one variation's arguments and results may take. By default 64 MiB,
            or three times the example's if that is more.
        max_cases: How many variations to try. Too few for all pairs of changes leave the checks
            inconclusive, and more are spent on further draws.
        max_seconds: When to stop, with what is left inconclusive.
        isolate: Run the operator in a child process, so that a crash or a hang is a finding and
            the check goes on.
        seed: The same seed gives the same report.
        strict: Also fail on a warning or an inconclusive check.
        raise_exception: If false, the report is returned whatever it says, and no warning is
            emitted.

    Warns:
        CheckWarning: For each finding that is a warning, for a gradient that is undecided, and if
            nothing was checked.

    Raises:
        CheckFailed: The report is not ok.
        TypeError, ValueError: An argument of this call is wrong, or `fn` rejects the example. The
            message says which.
        RuntimeError: opvet itself failed, or cannot isolate the operator.
        KeyboardInterrupt: With the report so far as `report`, which is also printed.
    """
    __tracebackhide__ = True  # pytest shows the report, not this function.
    _require(callable(fn), "fn", "a callable", fn)
    if isinstance(fn, type) and issubclass(fn, nn.Module):
        raise TypeError(f"{BAD_ARGUMENT}: fn is the class {fn.__name__}: pass an instance of it")
    is_builder = callable(args) and not isinstance(args, nn.Module | type)
    _require(
        isinstance(args, tuple | list) or is_builder,
        "args",
        "a tuple, as in (x,), or a builder",
        args,
    )
    keywords = {} if kwargs is None else kwargs
    named = isinstance(keywords, Mapping) and all(isinstance(key, str) for key in keywords)
    _require(named, "kwargs", "a dict with names for keys", kwargs)
    _require(reference is None or callable(reference), "reference", "a callable", reference)
    _require(type(seed) is int, "seed", "an int", seed)
    if not 0 <= seed < 2**63:
        raise ValueError(f"{BAD_ARGUMENT}: seed must be from 0 to 2**63 - 1, not {seed}")
    _require_positive("max_bytes", max_bytes, (int,))
    _require_positive("max_cases", max_cases, (int,))
    _require_positive("max_seconds", max_seconds, (int, float))
    _require(type(isolate) is bool, "isolate", "True or False", isolate)
    coarsest = formats.parse(precision)
    if precision is not None and coarsest is None:
        raise (ValueError if isinstance(precision, str | torch.dtype) else TypeError)(
            f"{BAD_ARGUMENT}: precision must be a floating-point dtype, an integer dtype of 8 or 4 "
            f'bits, or "tf32", not {precision!r}'
        )
    declared = tuple(laws) if isinstance(laws, Iterable) and not isinstance(laws, str) else (laws,)
    for law in declared:
        _require(isinstance(law, Law), "each of laws", "made by opvet.laws", law)
    if isinstance(vary, bool):
        vary = list(KINDS) if vary else []
    varied = chosen_names(f"{BAD_ARGUMENT}: vary", vary, "variation", KINDS)
    checks = list(CHECKS)
    chosen = chosen_names(
        f"{BAD_ARGUMENT}: only", checks if only is None else only, "check", checks
    )
    if not chosen:
        raise ValueError(f"{BAD_ARGUMENT}: only names no check. Known: {', '.join(checks)}.")
    ignorable = [*checks, *catalogue.codes()]
    names, waivers = names_and_rules(f"{BAD_ARGUMENT}: ignore", ignore)
    ignored = chosen_names(f"{BAD_ARGUMENT}: ignore", names, "check or code", ignorable)
    if reference is None and "reference" in ignored:  # Its stand-in is left out with it.
        ignored |= {"stability"}
    entries = [fixed] if isinstance(fixed, str | int) else fixed
    _require(isinstance(entries, Iterable), "fixed", "a list of names or positions", fixed)
    options = Options(
        checks=tuple(name for name in checks if name in chosen),
        ignored=ignored,
        waivers=waivers,
        variations=tuple(kind for kind in KINDS if kind in varied),
        fixed=tuple(entry if type(entry) is int else str(entry) for entry in entries),
        reference=reference,
        precision=coarsest,
        laws=declared,
        max_bytes=max_bytes,
        max_cases=max_cases,
        max_seconds=None if max_seconds == math.inf else max_seconds,
        isolate=isolate,
        shows_progress=multiprocessing.parent_process() is None,
        seed=seed,
        strict=bool(strict),
    )
    with one_at_a_time:  # A check on another thread would suppress these warnings.
        tally = routing.check(Job(fn, args, keywords, options))
        report = tally.report(options.strict)
        if tally.interrupted:
            print(report, file=sys.stderr)
            interrupt = KeyboardInterrupt()
            vars(interrupt)["report"] = report
            raise interrupt
        if raise_exception and not report.ok:
            raise CheckFailed(report)
        for message in _reservations(report, tally) if raise_exception else ():
            warnings.warn(message, CheckWarning, stacklevel=2)
    return report


def _reservations(report: Report, tally: Tally) -> Iterator[str]:
    """What a caller who does not read the report must still hear of."""
    subject = printable(tally.subject)
    yield from map(str, report.findings)
    undecided = [
        r for r in text_format.undecided_gradients(report) if not isinstance(r, WarnedResult)
    ]
    for result in undecided:
        yield f"{subject}: the gradient is undecided: {printable(result.detail)}"
    if text_format.checked_nothing(report) and not undecided:
        reasons = "; ".join(f"{result.check}: {result.detail}" for result in report.results)
        yield f"{subject}: nothing was checked ({printable(reasons)})"
    else:
        yield from (f"{subject}: {gap}" for gap in tally.gaps)
        if tally.stopped and not undecided:
            yield f"{subject}: the check was {tally.stopped}"


def _require_positive(name: str, value: Any, kinds: tuple[type, ...]) -> None:
    if value is not None:
        _require(type(value) in kinds, name, "a number" if float in kinds else "an int", value)
        if not value > 0:
            raise ValueError(f"{BAD_ARGUMENT}: {name} must be positive, not {value}")


def _require(holds: bool, name: str, expected: str, value: object) -> None:
    if not holds:
        raise TypeError(f"{BAD_ARGUMENT}: {name} must be {expected}, not {type(value).__name__}")
