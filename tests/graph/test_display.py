"""The listing and the picture."""

import re
import sys
import textwrap

import torch

import opvet
from tests.graph.helpers import leaf, raw_sin


def layer(x, w):
    return (x @ w).tanh().sum()


def test_the_listing():
    graph = opvet.backward_graph(layer, (leaf(2, 3), leaf(3, 4)), no_grad=["w"])
    assert str(graph) == textwrap.dedent("""\
        graph layer
        inputs
          x: float32[2, 3]
          w: float32[3, 4]
        forward
          %0: float32[2, 4] = aten::mm(x, w)
          %1: float32[2, 4] = aten::tanh(%0)
          %2: float32[] = aten::sum(%1)
          return %2
        saved (80 bytes)
          w: float32[3, 4] (48 bytes)
          %1: float32[2, 4] (32 bytes)
        backward
          %3: float32[] = aten::ones_like(%2)
          %4: float32[2, 4] = aten::expand(%3, [2, 4])
          %5: float32[2, 4] = aten::tanh_backward(%4, %1)
          %6: float32[4, 3] = aten::t(w)
          %7: float32[2, 3] = aten::mm(%5, %6)
        gradients
          x: %7
          w: None""")


def test_the_listing_and_the_picture_hold_no_address_and_no_data():
    def fn(x, generator):
        return raw_sin().apply(x) * torch.rand(3, generator=generator) * torch.tensor(2.0)

    for dynamic in (False, True):
        one, other = (
            opvet.backward_graph(fn, (leaf(2, 3), torch.Generator()), dynamic=dynamic)
            for _ in range(2)
        )
        assert (str(one), one.to_dot()) == (str(other), other.to_dot())
        assert "= opaque Sin.forward(x)" in str(one)
        assert "generator=<Generator>" in str(one)
        assert "constants\n  constant0: float32[]" in str(one)


def test_the_picture_tells_forward_backward_and_saved_apart():
    dot = opvet.backward_graph(layer, (leaf(2, 3), leaf(3, 4)), no_grad=["w"]).to_dot()
    nodes = re.findall(r'^ *(\w+) \[label="([^"]*)", color="[^"]*", fillcolor="([^"]*)"', dot, re.M)
    key = {label: key for key, label, _ in nodes}
    fill = {label: fill for _, label, fill in nodes}
    edges = set(re.findall(r"(\w+) -> (\w+)", dot))
    saved = r"saved %1: float32[2, 4]\n32 bytes"

    assert len({fill["aten::tanh"], fill["aten::tanh_backward"], fill[saved]}) == 3
    assert {(key["aten::tanh"], key[saved]), (key[saved], key["aten::tanh_backward"])} <= edges
    assert {end for edge in edges for end in edge} == {key for key, _, _ in nodes}
    assert "gradient of x" in key
    assert "gradient of w" not in key


def test_a_name_stays_text_in_the_picture():
    dot = opvet.backward_graph(lambda d: sum(d.values()), ({'a"]; &lt;': leaf(2)},)).to_dot()
    assert r"""label="d['a\"]; &amp;lt;']: float32[2]",""" in dot


def test_a_notebook_gets_what_graphviz_draws_or_else_the_listing(tmp_path, monkeypatch):
    graph = opvet.backward_graph(torch.sin, (leaf(2),))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert graph._repr_svg_() is None
    assert repr(graph) == str(graph)

    script = "import sys; print(sys.argv[1], sys.stdin.read(), end='')"
    (tmp_path / "dot").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S -c "{script}" "$@"\n')
    (tmp_path / "dot").chmod(0o755)
    assert graph._repr_svg_() == f"-Tsvg {graph.to_dot()}"
