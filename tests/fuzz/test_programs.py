"""The grammar: what it reaches, and that all of it is valid, short and sensitive to order."""

import ast
import dataclasses
import functools
import re

import pytest
import torch

from opvet._fuzz import script
from opvet._fuzz.generate import Generator
from opvet._fuzz.model import render
from opvet._fuzz.program import BASE_FAMILIES, FAMILIES, Module, Operator, Program, Statement

PASSES = frozenset(script.PASSES)
OPERATOR = Operator(
    name="torch:lerp",
    imports=("import sys", "sys.path.append('.')", "import torch as ops"),
    call="ops.lerp({}, {}, 0.5)",
    writes=(False, False),
    result="",
    elementwise=True,
    any_rows=True,
)


@functools.cache
def programs(families, count, operator=False):
    generator = Generator(0, families, PASSES, operator)
    return [generator.program(index) for index in range(count)]


def features(families, count):
    return set().union(*(render(program, None).features for program in programs(families, count)))


def test_a_program_depends_on_its_seed_and_its_index_alone():
    first = programs(FAMILIES, 150)[:10]
    again = Generator(0, FAMILIES, PASSES, False)
    assert [again.program(index) for index in reversed(range(10))] == first[::-1]
    other = Generator(1, FAMILIES, PASSES, False)
    assert len({*first, *map(other.program, range(10))}) == 20


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("calls", {"repeated-call", "unused-value"}),
        ("constants", {"constant", "buffer"}),
        ("buffers", {"buffer", "update"}),
    ],
)
def test_a_base_family_can_be_chosen_alone(family, expected):
    assert features((family,), 25) == expected


def test_the_grammar_reaches_every_feature():
    assert features(FAMILIES, 150) >= {
        *("container", "shared-module", "twin-module", "repeated-call", "parameter", "tied"),
        *("non-persistent", "unused-state", "several-arguments", "keyword-argument"),
        *("constant-argument", "state-argument", "several-results", "returns-argument"),
        *("returns-state", "view", "detach", "update", "assignment", "no-grad", "cond", "dynamic"),
    }


@pytest.mark.parametrize("flag", ["decompose", "reload", "strict"])
def test_a_third_of_the_programs_have_each_flag(flag):
    assert 35 <= sum(getattr(program, flag) for program in programs(FAMILIES, 150)) <= 65


def plain_cond(predicate, true, false, operands):
    return (true if predicate else false)(*operands)


def test_every_program_runs_in_eager(monkeypatch):
    monkeypatch.setattr(torch, "cond", plain_cond)  # The real one compiles.
    for program in programs(FAMILIES, 150)[:100] + programs(FAMILIES, 20, True):
        model = render(program, OPERATOR)
        exec(script.write(program, model, script.EAGER, ["values"]).text, {})


def widest():
    """Every class has all that it can have."""
    body = tuple(
        Statement(action, 0, operand, form, 1)
        for action, operand, form in [
            ("update", "buffer", 10),
            ("read", "constant", 0),
            ("read", "parameter", 0),
            ("update", "cache", 10),
            ("operator", "buffer", 0),
            ("call", "buffer", 0),
        ]
    )
    module = Module(body, called=True, holder="dict", quirk="unused")
    families = frozenset(FAMILIES) - {"sharing"}
    return Program((module,) * 6, families, preserve="all", reload=True)


def test_a_reproducer_fits_even_unshrunk():
    wide = [widest(), dataclasses.replace(widest(), families=widest().families - {"dynamic"})]
    for program in wide + programs(FAMILIES, 20, True)[:8]:
        model = render(program, OPERATOR)
        for wanted in (["values", "gradients"], ["alone"], ["swap"], ["keys"], script.COMPARISONS):
            whole = script.write(program, model, "unflatten", wanted)
            text = script.reproducer(whole, ["# One.", "# Two."])
            assert len(text.splitlines()) <= script.MOST_LINES, text
            assert ast.dump(ast.parse(text)) == ast.dump(ast.parse(whole.text))


def test_a_lost_or_reordered_step_changes_the_answer():
    def answer(lines, ran=None):
        names = {"torch": torch, "nn": torch.nn, "ran": ran}
        exec("\n".join(lines), names)
        model = names["Model"]()
        results = [model(torch.linspace(0, 1, 16).view(4, 4) + call) for call in range(3)]
        return torch.stack([*results, *model.buffers()])

    def executed(lines):
        """A forward whose calls were all left out, to bound the program's length, never runs."""
        ran = set()
        answer([re.sub(r" x = .*", rf"\g<0>; ran.add({n})", s) for n, s in enumerate(lines)], ran)
        return sorted(ran)

    def shows(lines, expected):
        return not torch.allclose(answer(lines), expected, rtol=1e-4, atol=1e-4)

    lost, swapped = [], []
    for program in programs(BASE_FAMILIES, 30):
        model = render(program, None)
        if "unused-value" in model.features:
            continue
        lines, expected = list(model.source), answer(model.source)
        steps = executed(lines)
        for n in steps:
            lost.append(shows(lines[:n] + lines[n + 1 :], expected))
            if n + 1 in steps and lines[n] != lines[n + 1]:
                order = [*lines[:n], lines[n + 1], lines[n], *lines[n + 2 :]]
                swapped.append(shows(order, expected))
    assert len(swapped) > 30
    assert all(lost)
    assert sum(swapped) > 0.85 * len(swapped)  # The rest are one step under two spellings.
