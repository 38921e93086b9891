"""An input's gradient does not hang on whether another input requires grad."""

from collections.abc import Iterator

from opvet._lint.flow.facts import Facts, cases, combine
from opvet._lint.flow.values import NEEDS, Const, Items, Value
from opvet._lint.rules.fault import Fault
from opvet._lint.subject import Subject


def check(subject: Subject) -> Iterator[Fault]:
    paths = [(p.value, p) for p in subject.gradients if type(p.value) is Items]
    if subject.signature is None or len(paths) < len(subject.gradients):
        return
    if not any(_tests_needs(items) or any(map(_tests_needs, p.facts)) for items, p in paths):
        return
    names, needs = subject.signature.names, subject.needs

    def is_computed(position: int, wanted: Facts) -> bool:
        for items, path in paths:
            if (facts := combine(wanted, path.facts)) is None:
                continue
            if position >= items.leading:
                if items.stars:
                    return True
            elif any(type(v) is not Const for v, _ in cases(items.values[position], facts)):
                return True
        return False

    for position, name in enumerate(names):
        alone: Facts = {need: need is needs[position] for need in needs}
        if is_computed(position, alone) or not is_computed(position, dict.fromkeys(needs, True)):
            continue
        guards = (i for i, need in enumerate(needs) if is_computed(position, alone | {need: True}))
        if (other := next(guards, None)) is not None:
            message = (
                f"the gradient of `{name}` is None unless `{names[other]}` requires grad: it is "
                f"guarded by needs_input_grad[{other}], not [{position}]"
            )
            lookups = [read for read in subject.backward.lookups if read.position == other]
            tests = [
                read.stack[0] for read in lookups if getattr(read.value, "role", "") == "needs"
            ]
            sites = [*tests[-1:], paths[-1][1].site]
            yield Fault("wrong-gradient-guard", "warning", message, sites, name)


def _tests_needs(value: Value) -> bool:
    return bool(value.sources & NEEDS)
