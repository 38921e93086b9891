"""The graph as text that stays the same from one process to the next."""

from collections.abc import Iterable, Iterator

from opvet._graph.structure import Op, Structure, Value

_INDENT = "  "


def listing(name: str, structure: Structure) -> str:
    given = [seed for seed in structure.seeds if seed is not None and seed.producer is None]
    gradients = zip(structure.inputs, structure.gradients, strict=True)
    sections: dict[str, Iterable[str]] = {
        "inputs": map(repr, [*structure.inputs, *given]),
        "constants": map(repr, structure.constants),
        "forward": [*_lines(structure.forward, structure), _names("return", structure.outputs)],
        f"saved ({structure.saved_bytes()} bytes)": (
            f"{value!r} ({value.nbytes} bytes)" for value in structure.saved
        ),
        "backward": _lines(structure.backward, structure),
        "gradients": (f"{of.name}: {gradient and gradient.name}" for of, gradient in gradients),
    }
    if not structure.constants:
        del sections["constants"]
    lines = [f"graph {name}"]
    for title, body in sections.items():
        lines += [title, *(_INDENT + line for line in body)]
    return "\n".join(lines)


def _lines(ops: Iterable[Op], structure: Structure) -> Iterator[str]:
    for op in ops:
        yield repr(op)
        results = structure.branch_results.get(op, ())
        for title, branch, values in zip(("true", "false"), op.branches, results, strict=False):
            yield _INDENT + title
            for line in [*_lines(branch, structure), _names("yield", values)]:
                yield 2 * _INDENT + line


def _names(verb: str, values: Iterable[Value]) -> str:
    return f"{verb} {', '.join(value.name for value in values)}".rstrip()
