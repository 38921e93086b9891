"""`opvet.check`: validates the arguments, and hands over to the runner."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opvet._checks import runner
from opvet._model import catalogue
from opvet._model.names import chosen_names
from opvet._report.report import CheckFailed, Report
from opvet._subject.subject import Subject
from opvet._vary.kinds import KINDS

_BAD = "bad argument to opvet.check"


def check(
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    only: Iterable[str] | None = None,
    ignore: Iterable[str] = (),
    vary: bool | Iterable[str] = True,
    fixed: Iterable[str | int] = (),
    max_bytes: int | None = None,
    seed: int = 0,
    strict: bool = False,
    raise_exception: bool = True,
) -> Report:
    """Checks that `fn(*args, **kwargs)` keeps its promises. The arguments are left untouched.

    Args:
        fn: An autograd.Function or its `apply`, an operator, a custom_op, a module or any callable.
        args: A tuple of arguments, which may be nested. Gradients are checked for the tensors that
            require grad, and for a module's parameters.
        kwargs: Keyword arguments.
        reference: A plain implementation that takes the same arguments.
        only: The checks to run. All by default.
        ignore: Checks to skip, and codes of findings to waive.
        vary: Whether to try variations of the example, or the kinds of variation to try.
        fixed: Arguments, by name or position, that no variation may change.
        max_bytes: The most that one variation's arguments and results may take. By default 64 MiB,
            or three times the example's if that is more.
        seed: The same seed gives the same report.
        strict: Also fail on a warning or an inconclusive check.
        raise_exception: If false, a report that is not ok is returned like any other.

    Raises:
        CheckFailed: The report is not ok.
        TypeError, ValueError: An argument of this call is wrong, or `fn` rejects the example. The
            message says which.
    """
    __tracebackhide__ = True  # pytest shows the report, not this function.
    _require(callable(fn), "fn", "a callable", fn)
    _require(isinstance(args, tuple | list), "args", "a tuple, as in (x,)", args)
    keywords = {} if kwargs is None else kwargs
    named = isinstance(keywords, Mapping) and all(isinstance(key, str) for key in keywords)
    _require(named, "kwargs", "a dict with names for keys", kwargs)
    _require(reference is None or callable(reference), "reference", "a callable", reference)
    _require(type(seed) is int, "seed", "an int", seed)
    if not 0 <= seed < 2**63:
        raise ValueError(f"{_BAD}: seed must be from 0 to 2**63 - 1, not {seed}")
    _require(max_bytes is None or type(max_bytes) is int, "max_bytes", "an int", max_bytes)
    if max_bytes is not None and max_bytes <= 0:
        raise ValueError(f"{_BAD}: max_bytes must be positive, not {max_bytes}")
    if isinstance(vary, bool):
        vary = list(KINDS) if vary else []
    varied = chosen_names(f"{_BAD}: vary", vary, "variation", KINDS)
    checks = list(runner.CHECKS)
    chosen = chosen_names(f"{_BAD}: only", checks if only is None else only, "check", checks)
    if not chosen:
        raise ValueError(f"{_BAD}: only names no check. Known: {', '.join(checks)}.")
    ignorable = [*checks, *catalogue.codes()]
    subject = Subject(fn, args, keywords, seed)
    options = runner.Options(
        checks=tuple(name for name in checks if name in chosen),
        ignored=chosen_names(f"{_BAD}: ignore", ignore, "check or code", ignorable),
        reference=reference,
        seed=seed,
        strict=bool(strict),
        variations=tuple(kind for kind in KINDS if kind in varied),
        fixed=_fixed_leaves(subject, fixed),
        max_bytes=max_bytes,
    )
    report = runner.run(subject, options)
    if raise_exception and not report.ok:
        raise CheckFailed(report)
    return report


def _fixed_leaves(subject: Subject, fixed: Iterable[str | int]) -> frozenset[str]:
    """A nested argument can be named as a whole, or by one of its leaves, as in `state['h']`."""
    entries = [fixed] if isinstance(fixed, str | int) else fixed
    _require(isinstance(entries, Iterable), "fixed", "a list of names or positions", fixed)
    positional, owners = subject.identity.argument_names, subject.example.owners
    names = []
    for entry in entries:
        if type(entry) is int and not -len(positional) <= entry < len(positional):
            raise ValueError(f"{_BAD}: fixed has position {entry}, and args only {len(positional)}")
        names.append(positional[entry] if type(entry) is int else str(entry))
    declared = [parameter.name for parameter in subject.identity.parameters]
    known = dict.fromkeys([*positional, *declared, *owners.values(), *owners])
    chosen = chosen_names(f"{_BAD}: fixed", names, "argument", known)
    return chosen | {leaf for leaf, owner in owners.items() if owner in chosen}


def _require(holds: bool, name: str, expected: str, value: object) -> None:
    if not holds:
        raise TypeError(f"{_BAD}: {name} must be {expected}, not {type(value).__name__}")
