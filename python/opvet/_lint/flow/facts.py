"""The tests that have been made on a path, and what follows from them."""

from collections.abc import Iterator

from opvet._lint.flow.values import (
    FALSE,
    TRUE,
    Const,
    Either,
    Equals,
    Items,
    Unknown,
    Value,
    either,
)

# Never changed in place.
Facts = dict[Value, bool]


def truth(value: Value, facts: Facts) -> bool | None:
    if type(value) is Const:
        return bool(value.value)
    return facts[value] if value in facts else _implied(value, facts)


def _implied(value: Value, facts: Facts) -> bool | None:
    if type(value) is Either:
        if (test := truth(value.test, facts)) is not None:
            return truth(value.yes if test else value.no, facts)
        yes, no = _arms(value, facts)
        return yes if yes == no else None
    if type(value) is Equals:
        subject = value.subject
        for other in subject.equalities:
            if other is not value and facts.get(other):
                return False
        if value.constant is None and subject.present:
            return False
        return False if facts.get(subject) == (not value.constant) else None
    if isinstance(value, Unknown):
        for known in value.equalities:
            if facts.get(known):
                return bool(known.constant)
    if type(value) is Items:
        return True if value.least else None if value.stars else False
    return None


def _arms(value: Either, facts: Facts) -> tuple[bool | None, bool | None]:
    """`a or b` and `a and b` have the test itself as one arm."""
    yes = True if value.yes is value.test else truth(value.yes, facts)
    return yes, False if value.no is value.test else truth(value.no, facts)


def assume(value: Value, holds: bool, facts: Facts) -> Facts | None:
    """The facts with one more, or None if it contradicts them."""
    if (known := truth(value, facts)) is not None:
        return facts if known == holds else None
    if type(value) is Either:
        test = truth(value.test, facts)
        if test is None:
            yes, no = _arms(value, facts)
            test = False if yes == (not holds) else True if no == (not holds) else None
        if test is not None:
            more = assume(value.test, test, facts)
            return None if more is None else assume(value.yes if test else value.no, holds, more)
    return {**facts, value: holds}


def combine(first: Facts, second: Facts) -> Facts | None:
    """Both at once, or None if no run can meet both."""
    facts: Facts | None = first
    for value, holds in second.items():
        if facts is not None:
            facts = assume(value, holds, facts)
    return facts if facts is not None and _is_consistent(facts) else None


def _is_consistent(facts: Facts) -> bool:
    return all(type(v) is not Either or _implied(v, facts) != (not t) for v, t in facts.items())


def cases(value: Value, facts: Facts) -> Iterator[tuple[Value, Facts]]:
    """Each alternative that `value` can be, with the facts under which it is."""
    if type(value) is not Either:
        if _is_consistent(facts):
            yield value, facts
        return
    for holds, arm in ((True, value.yes), (False, value.no)):
        if (more := assume(value.test, holds, facts)) is not None:
            yield from cases(arm, more)


def narrowed(value: Value, facts: Facts) -> Value:
    while type(value) is Either and (test := truth(value.test, facts)) is not None:
        value = value.yes if test else value.no
    return value


def beyond(facts: Facts, earlier: Facts) -> Facts:
    return {value: holds for value, holds in facts.items() if value not in earlier}


def as_test(facts: Facts) -> Value:
    """A value that is true where all the facts hold."""
    test: Value = TRUE
    for value, holds in reversed(facts.items()):
        test = either(value, test, FALSE) if holds else either(value, FALSE, test)
    return test
