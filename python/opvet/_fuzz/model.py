"""A program as Python source, with what a script needs to know about it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from opvet._fuzz.classes import SIDE, Class, Classes
from opvet._fuzz.forward import Call, Forward
from opvet._fuzz.program import Operator, Program
from opvet._fuzz.signature import Signature

Path = tuple[str, ...]

_STATE = frozenset({"buffer", "non-persistent", "constant", "parameter", "unused-state"})
# With one of these, a submodule's state or arguments are bound up with the rest of the model, and
# it cannot be expected to work apart from it.
_NO_SWAP = frozenset({"shared-module", "tied", "call-in-cond"})
# With one of these, export fits a submodule's graph to its caller, and drops what is unused.
_FITTED = frozenset({"state-argument", "same-arguments", "same-results", "unused-value", "dynamic"})


@dataclass(frozen=True)
class Model:
    imports: tuple[str, ...]
    source: tuple[str, ...]  # Lines: the classes, the root being `Model`.
    features: frozenset[str]
    signature: Signature
    writes_inputs: bool
    preserved: tuple[str, ...]  # Paths of submodules.
    swappable: tuple[str, ...]
    alone: tuple[tuple[str, str], ...]  # A path, and arguments to call it with.


def render(program: Program, operator: Operator | None) -> Model:
    classes = Classes(program, operator)
    forwards: dict[Class, Forward] = {}
    root = Forward(classes, classes.all[0], forwards)
    source = [line for each in classes.used() for line in _class(classes, each, forwards.get(each))]

    calls = list(_calls(root, ()))
    counts = Counter(call.path for _, call in calls)
    features = classes.features
    if classes.dynamic:
        features.add("dynamic")
    if max(Counter(call.callee for _, call in calls).values(), default=0) > 1:
        features.add("repeated-call")
    preserved = {
        call.path: call
        for _, call in calls
        if program.preserve == "all"
        or (program.preserve == "some" and call.callee.owner.module.preserved)
    }

    def is_separable(path: Path) -> bool:
        # A module that is not preserved has a copy for each call, and a convention of its own.
        outer = [path[:end] for end in range(1, len(path))]
        entered = [
            call.path
            for caller, call in calls
            if call.path[: len(path)] == path and caller[: len(path)] != path
        ]
        return all(p in preserved or counts[p] < 2 for p in outer) and set(entered) <= {*preserved}

    separable = [path for path in preserved if is_separable(path)]
    return Model(
        imports=operator.imports if operator and "operator" in features else (),
        source=tuple(source),
        features=frozenset(features),
        signature=root.signature,
        writes_inputs=not root.writes.isdisjoint(root.signature.tensors),
        preserved=tuple(map(".".join, preserved)),
        swappable=() if features & _NO_SWAP else tuple(map(".".join, separable)),
        alone=tuple(
            (".".join(path), _arguments(preserved[path]))
            for path in separable
            if not features & (_NO_SWAP | _FITTED)
            and all(n == 1 for other, n in counts.items() if other[: len(path)] == path)
        ),
    )


def _class(classes: Classes, owner: Class, forward: Forward | None) -> list[str]:
    body = []
    if made := classes.constructor(owner):
        if not owner.parent and classes.features & _STATE:
            made = ["torch.manual_seed(0)", *made]
        body += ["def __init__(self):", *_indented(["super().__init__()", *made])]
    if forward:
        head = f"def forward({forward.signature.parameters()}):"
        if body:
            body.append("")
        body += [head, *_indented(forward.lines)]
    return [f"class {owner.name}(nn.Module):", *_indented(body or ["pass"]), "", ""]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {part}".rstrip() for line in lines for part in line.split("\n")]


def _calls(forward: Forward, path: Path) -> Iterator[tuple[Path, Call]]:
    """Each call that one call of `forward` leads to, and its caller, with paths from the root."""
    for call in forward.calls:
        yield path, Call(path + call.path, call.callee, call.scale)
        yield from _calls(call.callee, path + call.path)


def _arguments(call: Call) -> str:
    count = len(call.callee.signature.tensors)
    tensors = [f"torch.full(({SIDE}, {SIDE}), {n + 1}.0)" for n in range(count)]
    return call.callee.signature.arguments(tensors, call.scale)
