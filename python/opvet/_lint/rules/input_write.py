"""A Function's forward writes only to the inputs that it marks dirty."""

from collections.abc import Iterator

from opvet._lint.flow.values import Const, Unknown
from opvet._lint.rules.fault import Fault
from opvet._lint.rules.writes import written
from opvet._lint.subject import Subject


def check(subject: Subject) -> Iterator[Fault]:
    marked = [value for value in subject.context.dirty if type(value) is not Const]
    dirty = {value.memory for value in marked if isinstance(value, Unknown)}
    # Something that is marked, and not known as an input, may be any of them.
    is_known = all(
        isinstance(value, Unknown) and value.memory in subject.inputs for value in marked
    )
    if not subject.cls or subject.context.escaped or not is_known:
        return
    for memory, write in written(subject, subject.forward).items():
        if (name := subject.inputs.get(memory)) and memory not in dirty:
            message = f"forward writes to `{name}` without ctx.mark_dirty"
            yield Fault("undeclared-mutation", "warning", message, write.sites, name, write.notes)
