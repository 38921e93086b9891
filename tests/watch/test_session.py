"""What `opvet run` builds on."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch

from opvet._hooks import running
from opvet._watch.session import Session
from tests.watch.subjects import Square, activation, define, found, result_of, scale


def test_each_first_call_is_offered_before_it_runs():
    calls = []

    def keep(call):
        calls.append((call.kind, call.name, call.fn, call.args[0].tolist(), call.args[1:]))
        return True

    with Session("all", on_first_call=keep):
        for _ in range(2):
            scale(Square.apply(activation()[:1], "input"), True).sum().backward()
    assert calls == [
        ("function", "Square", Square, [1.0], ("input",)),
        ("operator", "watched::scale", torch.ops.watched.scale.default, [1.0], (True,)),
    ]


def test_an_offered_call_can_be_made_again():
    schema = "cast(Tensor x, int[] dims=[0], *, ScalarType dtype) -> Tensor"
    cast = define(schema, lambda x, dims=(0,), *, dtype: x.sum(dims, dtype=dtype))
    calls = []
    with Session(on_first_call=calls.append):
        cast(torch.ones(2), dtype=torch.float64)
    (call,) = calls
    assert call.fn(*call.args, **call.kwargs).dtype == torch.float64


@pytest.mark.parametrize("apply", [scale, Square.apply])
def test_a_call_that_is_declined_is_followed_by_the_next(apply):
    seen = []

    def keep(call):
        seen.append(call.args[0].item())
        return len(seen) == 2

    with Session(on_first_call=keep):
        for value in range(4):
            apply(torch.tensor(float(value)))
    assert seen == [0, 1]


@pytest.mark.parametrize(("apply", "name"), [(scale, "watched::scale"), (Square.apply, "Square")])
def test_an_error_in_the_callback_is_reported_and_not_raised(apply, name):
    with Session(on_first_call=lambda call: 1 / 0) as session:
        apply(torch.ones(2))
    result = result_of(session.report(), name)
    assert result.status == "inconclusive"
    assert "ZeroDivisionError" in result.detail


def test_an_interrupt_in_the_callback_reaches_the_program():
    def interrupted(call):
        raise KeyboardInterrupt

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), Session(on_first_call=interrupted):
            scale(torch.ones(2))
    finally:
        signal.signal(signal.SIGINT, handler)


def test_each_new_finding_is_announced():
    reports = []
    with Session(on_finding=lambda: reports.append(session.report())) as session:
        for _ in range(2):
            Square.apply(scale(torch.ones(2), True), "input")
    assert [len(found(report)) for report in reports] == [1, 2]


def test_what_was_running_outlasts_the_process(tmp_path):
    program = """
        import os, sys, torch
        from opvet._hooks import running
        from opvet._watch.session import Session
        from tests.watch.subjects import define, scale

        dies = define("dies() -> ()", lambda: os.kill(os.getpid(), 9))

        class Outer(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                scale(x)
                dies()

        with running.shown_in(sys.argv[1]), Session():
            Outer.apply(torch.ones(2))
    """
    board = tmp_path / "running"
    ended = subprocess.run([sys.executable, "-c", textwrap.dedent(program), board], check=False)
    assert ended.returncode == -signal.SIGKILL
    assert running.read(board) == [["Outer.forward", "watched::dies"]]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_the_board_alone(tmp_path):
    exits = define("exits() -> ()", lambda: os._exit(0))
    with running.shown_in(tmp_path / "running"), Session():
        scale(torch.ones(2))
        if (child := os.fork()) == 0:
            try:
                exits()
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert running.read(tmp_path / "running") == []
