"""Properties of the short cuts that spare parsing, and of the linter on any source."""

import ast
import random
import re

import pytest

import opvet
from opvet._lint import outline
from opvet._lint.flow.kernels import Kernels
from opvet._lint.modules import Modules
from opvet._lint.resolver import Resolver
from opvet._lint.source import Source
from tests.lint import corpus

BODIES = [
    "x = 1",
    "# a comment\n#at the margin",
    's = """\ndef inside(a):\n    pass\n"""',
    "s = '''\nat the margin\n'''",
    "t = (1,\n2,\n)",
    "u = {\n1: 2\n}",
    "v = 1 + \\\n2",
    "w = '\\'\\'\\''",
    "größe = 'é'; y = 2",
]
# Text at the margin defeats the outline, and the whole file is parsed.
WEIGHTS = [20, 20, 1, 1, 1, 1, 1, 1, 20]


def _module(rng):
    lines = []
    for index in range(rng.randint(1, 4)):
        indent = rng.choice(["", "", "    ", "\t"])
        lines += [rng.choice([f"class C{index}:", "if flag:"])] * bool(indent)
        lines += [f"{indent}@decorator"] * rng.randint(0, 1)
        lines.append(
            f"{indent}def f{index}("
            + rng.choice(["a, b):", f"\n{indent}    a,\n{indent}) -> int:"])
        )
        step = "\t" if indent == "\t" else "    "
        lines += [
            indent + step + body
            for body in [*rng.choices(BODIES, WEIGHTS, k=rng.randint(0, 5)), "pass"]
        ]
        lines += rng.choice(
            [[], [""], ["# between"], ["z = 3"], ['"""\ndef g():\n    a\n    b\n"""']]
        )
    return "\n".join(lines) + rng.choice(["", "\n"])


def _positions(tree):
    return [(type(n), getattr(n, "lineno", 0), getattr(n, "col_offset", 0)) for n in ast.walk(tree)]


def test_parsing_function_by_function_gives_the_tree_of_the_whole(write, monkeypatch):
    monkeypatch.setattr(outline, "_MIN_FILE_CHARACTERS", 0)
    monkeypatch.setattr(outline, "_MIN_FUNCTION_LINES", 1)
    rng = random.Random(0)
    in_pieces = 0
    for _ in range(200):
        text = _module(rng)
        monkeypatch.setattr(outline, "_MAX_PADDING", rng.choice([0, 100]))
        source = Source(write("m.py", text), "m.py", linted=True)
        for node in list(ast.walk(source.tree)):
            source.complete(node)
        assert ast.dump(source.tree) == ast.dump(ast.parse(text)), text
        assert _positions(source.tree) == _positions(ast.parse(text)), text
        in_pieces += "whole_tree" not in vars(source)
    assert in_pieces > 50


POINTERS = [
    "{0} + offsets",
    "offsets[:, None] * n + {0}",
    "(\n        {0}\n        + offsets\n    )",
    "tl.make_block_ptr(\n        base={0}, shape=(n, n)\n    )",
    "{0} if FLAG else {1}",
    "{0}.to(tl.pointer_type(tl.float32))",
    "tl.load({0})",
]
STATEMENTS = [
    "{2} = POINTER",
    "{2}, unused = POINTER, 0",
    "if FLAG: {2} = POINTER",
    "{2}: tl.tensor = POINTER",
    "tl.store(POINTER, tl.load({1}))  # store({2})",
    "tl.store(value=0, pointer=POINTER)",
    "old = tl.atomic_add(POINTER, 1)",
    "{0}.store([0, 0], 1)",
    "inner({1}, POINTER)",
    "y = inner(target=POINTER, source={1})",
    "if FLAG: inner({1}, POINTER)",
]


def test_the_screen_of_a_kernel_misses_no_store_and_clears_many_parameters(write, tmp_path):
    rng = random.Random(0)
    parameters = ["a", "b", "c", "d"]
    stored = cleared = 0
    for _ in range(300):
        lines = [
            rng.choice(STATEMENTS)
            .replace("POINTER", rng.choice(POINTERS))
            .format(*rng.sample([*parameters, "p", "q"], 2), rng.choice("pq"))
            for _ in range(rng.randint(1, 5))
        ]
        text = "@triton.jit\ndef inner(source, target):\n    tl.store(target, tl.load(source))\n"
        text += "@triton.jit\ndef kernel(a, b, c,\n    d, n, FLAG: tl.constexpr):\n    "
        text += "\n    ".join(lines)
        modules = Modules({str(tmp_path / write("m.py", text)): "m.py"})
        module = modules.scope(modules.linted[0])
        kernel, kernels = module.child(module.node.body[-1]), Kernels(Resolver(modules))
        suspects = {name for name in parameters if kernels.may_store(kernel, [name])}
        written = {store.parameter for store in kernels.stores(kernel)} & set(parameters)
        assert written <= suspects, text
        stored, cleared = stored + len(written), cleared + len(parameters) - len(suspects)
    assert stored > 200
    assert cleared > 400


@pytest.mark.parametrize("seed", range(3))
def test_no_source_makes_it_crash(write, seed):
    """Programs of cases/, with words and lines taken from one another."""
    rng = random.Random(seed)
    texts = [program.files["main.py"] for program in corpus.programs()]
    lines = [line.strip() for text in texts for line in text.split("\n")]
    parsed = 0
    for _ in range(100):
        text = rng.choice(texts)
        for _ in range(rng.randint(1, 3)):
            pattern, donors = rng.choice(
                [
                    (r"\b(?:\w+\.)?\w+", re.findall(r"[\w.]+", text)),
                    (r"(?<=        )\w.*[^:]\n", [f"{line}\n" for line in rng.sample(lines, 1)]),
                ]
            )
            if spots := list(re.finditer(pattern, text)):
                spot = rng.choice(spots)
                text = text[: spot.start()] + rng.choice(donors) + text[spot.end() :]
        report = opvet.lint(write("main.py", text), select=["extra-gradients"])
        parsed += all(finding.code != "unread-source" for finding in report.findings)
    assert parsed > 25
