"""A script that takes one model through one stage and compares it with eager.

Each line has a label, so the line that raises says what went wrong. The script stands alone: with
only one comparison left in, it is the reproducer.
"""

import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from opvet._fuzz.classes import SIDE
from opvet._fuzz.model import Model
from opvet._fuzz.program import Program

# What makes `staged`. Those that mention `ep` start from an exported program.
STAGES = {
    "module": ["staged = ep.module()"],
    "unflatten": ["staged = torch.export.unflatten(ep)"],
    "compile": ["staged = Model()", 'staged.compile(backend="aot_eager")'],
    "inductor": ["staged = Model()", 'staged.compile(backend="inductor")'],
}
# What may happen to `ep` on the way.
PASSES = {
    "decompose": ["ep = ep.run_decompositions()"],
    "reload": ["torch.export.save(ep, file := io.BytesIO())", "ep = torch.export.load(file)"],
}
EXPORTED = ("module", "unflatten")
COMPARISONS = ("values", "gradients", "alone", "swap", "keys")
EAGER, EAGER_BACKWARD = "eager", "eager backward"

MOST_LINES = 60
# The second call sees what the first left behind, and the third follows a recompilation.
_CALLS = 3
# Values are near 1, and 30 steps in float32 round by under 1e-5. A lost step shows above 1e-3.
_TOLERANCE = "rtol=1e-4, atol=1e-4, equal_nan=True"


@dataclass(frozen=True)
class Script:
    stage: str
    features: frozenset[str]
    lines: tuple[tuple[str, str], ...]  # Label and text.

    @property
    def text(self) -> str:
        return "".join(f"{text}\n" for _, text in self.lines)


def write(
    program: Program, model: Model, stage: str, comparisons: Collection[str] = COMPARISONS
) -> Script:
    """`stage` may be EAGER, to learn whether the program is valid."""
    features = set(model.features)
    steps = {stage: ["staged = Model()"] if stage == EAGER else STAGES[stage]}
    if stage in EXPORTED:
        chosen = {"decompose": program.decompose, "reload": program.reload}
        passes = {name: lines for name, lines in PASSES.items() if chosen[name]}
        steps = {"export": _export(program, model), **passes, **steps}
        options = {"strict": program.strict, "preserved": model.preserved}
        features |= {*passes, *(name for name, is_on in options.items() if is_on)}
    # Decomposing gives a graph for inference, without its calls of detach and no_grad, and one in
    # which a submodule hands its writes to its caller.
    decomposed = "decompose" in features
    separable = stage == "unflatten" and not (decomposed and features & {"update", "operator"})
    possible = {
        "values": True,
        "gradients": "parameters" in program.families and not decomposed,
        "alone": separable and bool(model.alone),
        "swap": separable and bool(model.swappable),
        "keys": stage != EAGER,
    }
    wanted = [name for name in comparisons if possible[name]]

    imports = ["import torch", "from torch import nn"]
    if "reload" in features:
        imports = ["import io", "", *imports]
    if model.imports:
        imports += ["", *model.imports]
    lines = [(EAGER, line) for line in [*imports, "", "", *model.source, *_inputs(model)]]
    if set(wanted) - {"keys"} and stage != EAGER:
        lines += [(EAGER, line) for line in _SAME]
    lines += [(name, line) for name, step in steps.items() for line in step]
    for name in wanted:
        lines += _comparison(name, model, stage)
    if stage == EAGER:
        lines = [line for line in lines if line[0] in (EAGER, EAGER_BACKWARD)]
    return Script(stage, frozenset(features), tuple(lines))


_SAME = [
    "def same(actual, expected):",
    f"    torch.testing.assert_close(actual, expected, {_TOLERANCE})",
    "",
    "",
]


def _inputs(model: Model) -> list[str]:
    rows = f"{SIDE} + call" if "dynamic" in model.features else SIDE
    tensors = [f"torch.rand({rows}, {SIDE})"] * len(model.signature.tensors)
    positional, keywords = model.signature.pack(tensors, 0.75)
    kwargs = ", ".join(f'"{name}": {value}' for name, value in keywords.items())
    body = ["    torch.manual_seed(call + 1)", f"    return {_tuple(positional)}, {{{kwargs}}}"]
    return ["def inputs(call):", *body, "", ""]


def _tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _export(program: Program, model: Model) -> list[str]:
    lines, options = [], ["strict=True"] if program.strict else []
    if model.preserved:
        paths = _tuple([f'"{path}"' for path in model.preserved])
        lines.append(f"paths = {paths}")
        options.append("preserve_module_call_signature=paths")
    if "dynamic" in model.features:
        lines += [
            "sizes = torch.export.AdditionalInputs()",
            "for call in range(2):",
            "    sizes.add(*inputs(call))",
        ]
        options.append("dynamic_shapes=sizes")
    return [*lines, f"ep = torch.export.export({', '.join(['Model()', '*inputs(0)', *options])})"]


def _comparison(name: str, model: Model, stage: str) -> Iterator[tuple[str, str]]:
    if name == "keys":
        # By design, unflatten makes a module `m@1` for a second call of `m` that differs.
        yield name, 'ours = {key for key in staged.state_dict() if "@" not in key}'
        yield name, "theirs = set(Model().state_dict())"
        yield "missing keys", 'assert ours >= theirs, f"state_dict lacks {sorted(theirs - ours)}"'
        yield "extra keys", 'assert ours <= theirs, f"state_dict gained {sorted(ours - theirs)}"'
    elif name == "alone":
        for path, arguments in model.alone:
            call = f'.get_submodule("{path}")({arguments})'
            yield EAGER, f"expected = Model(){call}"
            yield name, f"same(torch.export.unflatten(ep){call}, expected)"
    elif name == "swap":
        yield name, f"for path in {json.dumps(model.swappable)}:"
        yield name, f"    {STAGES[stage][0]}"
        yield name, "    staged.set_submodule(path, Model().get_submodule(path))"
        yield from ((label, f"    {text}") for label, text in _lockstep(name, model))
        yield name, STAGES[stage][0]
    elif name == "values":
        yield from _lockstep(name, model)
    else:
        yield from _gradients(model)


def _lockstep(label: str, model: Model) -> Iterator[tuple[str, str]]:
    yield EAGER, "eager = Model()"
    yield EAGER, f"for call in range({_CALLS}):"
    yield EAGER, "    ours, theirs = inputs(call), inputs(call)"
    yield EAGER, "    expected = eager(*theirs[0], **theirs[1])"
    yield label, '    actual = {"result": staged(*ours[0], **ours[1]), "inputs": ours}'
    yield label, '    same(actual, {"result": expected, "inputs": theirs})'
    if model.features & {"buffer", "non-persistent"}:
        # A buffer that is gone is for the comparison of keys to report.
        yield label, "    buffers = dict(staged.named_buffers(remove_duplicate=False))"
        yield label, "    for name, buffer in eager.named_buffers(remove_duplicate=False):"
        yield label, "        same({name: buffers.get(name, buffer)}, {name: buffer})"


def _gradients(model: Model) -> Iterator[tuple[str, str]]:
    """These go on from the calls of `values`."""
    x = "[]" if model.writes_inputs else "[args[0].requires_grad_()]"
    for line in [
        "def gradients(model):",
        "    args, kwargs = inputs(0)",
        "    names = [name for name, _ in eager.named_parameters() if name in staged.state_dict()]",
        f"    leaves = {x} + [model.get_parameter(name) for name in names]",
        f"    loss = model(*args, **kwargs){model.signature.first_result}.sin().sum()",
        "    return leaves and torch.autograd.grad(loss + sum(map(torch.sum, leaves)), leaves)",
    ]:
        yield EAGER, line
    yield EAGER_BACKWARD, "expected = gradients(eager)"
    yield "gradients", "same(gradients(staged), expected)"


def reproducer(script: Script, header: list[str], timeout: float | None = None) -> str:
    """Gives up blank lines and then line breaks, if it must, to stay within MOST_LINES."""
    lines = [text for _, text in script.lines]
    if timeout:
        # After the imports, which take seconds. The timer has its own thread and needs no GIL.
        timer = f"faulthandler.dump_traceback_later({timeout:g}, exit=True)"
        lines.insert(lines.index("def inputs(call):"), timer)
        lines.insert(0, "import faulthandler")
    if len(header + lines) > MOST_LINES:
        lines = [line for line in lines if line]
    if len(header + lines) > MOST_LINES:
        lines = list(_joined(lines))
    return "".join(f"{line}\n" for line in header + lines)


def _joined(lines: list[str]) -> Iterator[str]:
    def kind(line: str) -> object:
        return object() if line.endswith(":") else len(line) - len(line.lstrip())

    for _, group in itertools.groupby(lines, kind):
        first, *rest = group
        yield "; ".join([first, *map(str.strip, rest)])
