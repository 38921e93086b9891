"""Which calls are kept, and what becomes of them, without a second process."""

import contextlib
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import opvet
from opvet._replay import domain, keeper, replay
from opvet._replay.account import Account
from opvet._replay.journal import Journal, Replay, Slot
from opvet._replay.monitor import Monitor
from opvet._replay.settings import Settings
from opvet._vary import size_targets
from tests.support.planted import randn
from tests.support.reports import codes


@pytest.fixture
def run(tmp_path):
    def run(program, budget=1 << 20, no_replay=(), **waivers):
        journal = Journal(tmp_path, "test")
        journal.file.unlink(missing_ok=True)
        settings = Settings("custom", budget, list(no_replay), **waivers)
        monitor = Monitor(settings, journal, pytest.fail, tmp_path)
        with contextlib.closing(monitor):
            with monitor.watching():
                program()
            monitor.replay()
        return Account(journal.read().records).report()

    return run


def scaling(slope, forward=lambda x: x * 2):
    """A Function that doubles, and is sound if the slope is 2."""

    class Scale(Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return slope(gradient) if callable(slope) else gradient * slope

    return Scale


def result(report, check):
    *_, found = (result for result in report.results if result.check == check)
    return f"{found.status}: {found.detail}"


def test_the_first_call_is_checked_with_the_values_that_it_had(run):
    def positive(x):
        assert (x > 0).all()
        return x * 2

    def program(slope):
        x = (randn(4, 3, grad=False).abs() + 1).requires_grad_()
        scaling(slope, positive).apply(x)
        x.data.neg_()
        scaling(slope).apply(randn(5))

    sound, faulty = run(lambda: program(2)), run(lambda: program(3))
    assert codes(sound) == [] and result(sound, "gradient").startswith("passed")
    assert codes(faulty) == [("error", "gradient-mismatch")]
    assert "(x=float32[4, 3]) at " in (call := dict(faulty.findings[0].notes)["call"])
    assert "test_replay.py:" in call


def test_a_deliberate_gradient_is_told_how_to_be_waived_here(run):
    (finding,) = run(lambda: scaling(1, torch.sign).apply(randn(4, 3))).findings
    assert '"Scale", argument = "x"}] in [tool.opvet]' in dict(finding.notes)["hint"]


def test_a_known_finding_hides_no_other_arguments_fault(run, tmp_path):
    class Signs(Function):
        @staticmethod
        def forward(ctx, x, y):
            return x.sign() + y

        @staticmethod
        def backward(ctx, gradient):
            return gradient, gradient * (1 if len(gradient) == 4 else 2)

    entry = {"code": "gradient-mismatch", "subject": "Signs", "argument": "x", "reason": "meant"}
    (known := tmp_path / "k.json").write_text(
        json.dumps({"format_version": 1, "findings": [entry]})
    )
    report = run(lambda: Signs.apply(randn(4), randn(4, seed=1)), known=str(known))
    assert {finding.argument for finding in report.findings} == {"x", "y"}


@pytest.mark.parametrize("is_isolated", [False, True])
def test_a_death_during_an_isolated_replay_is_not_the_operators(tmp_path, is_isolated):
    journal = Journal(tmp_path, "test")
    journal.write(Replay(Slot("Scale"), "", "Scale", "running", is_isolated=is_isolated))
    account = Account.of(tmp_path)
    account.add_death(journal, None)
    report = account.report()
    assert codes(report) == ([] if is_isolated else [("error", "crash")]) and not report.ok


def test_a_better_call_takes_the_place_of_the_first(run):
    def at_most_six(x):
        assert x.numel() <= 6
        return x * 2

    def program():
        scale = scaling(3, at_most_six).apply
        scale(randn(3, device="meta"))
        scale(randn(0))
        scale(randn(3, grad=False))
        with contextlib.suppress(AssertionError):
            scale(randn(7))
        scale(randn(10_000)[::2000])
        scale(randn(4))
        scale(randn(5))

    (finding,) = run(program, budget=1000).findings
    assert "float32[4]" in dict(finding.notes)["call"]


@pytest.fixture
def quick(monkeypatch):
    """Which calls count does not depend on how many checks and variations there are."""
    monkeypatch.setattr(replay, "_CHECKS", ("gradient",))
    monkeypatch.setattr(domain, "KINDS", ("flags", "sizes"))
    monkeypatch.setattr("opvet._vary.size_targets.targets", lambda *_: [size_targets.Target((3,))])
    monkeypatch.setattr("opvet._gradcheck.narrowing._MOST_PROBES", 0)


def blocked(name, fault):
    """A Function whose gradient is wrong where `fault(x, fast)` holds."""

    def forward(ctx, x, fast=False):
        ctx.slope = 3 if fault(x, fast) else 2
        return x * 2

    methods = {"forward": forward, "backward": lambda ctx, g: (g * ctx.slope, None)}
    return type(name, (Function,), {key: staticmethod(fn) for key, fn in methods.items()})


@pytest.mark.parametrize("made", [False, True])
@pytest.mark.parametrize(
    ("fault", "call"),
    [
        (lambda x, fast: fast, (randn(4), True)),
        (lambda x, fast: x.dtype == torch.float64, (randn(4, dtype=torch.float64), False)),
        (lambda x, fast: len(x) % 4, (randn(7), False)),
        (lambda x, fast: not x.is_contiguous(), (randn(8)[::2], False)),
    ],
    ids=["flag", "dtype", "size", "layout"],
)
def test_a_private_function_answers_for_the_calls_that_are_made(run, quick, fault, call, made):
    private = blocked("_Private", fault)
    report = run(lambda: [private.apply(*args) for args in [(randn(4), False), call][: 1 + made]])
    assert codes(report) == [("error", "gradient-mismatch")] * made, str(report)


def test_a_fault_at_a_size_that_the_program_never_had_is_a_warning(run, quick):
    public = blocked("Public", lambda x, fast: len(x) == 3)
    (finding,) = run(lambda: public.apply(randn(4), False)).findings
    assert finding.severity == "warning" and "made no such call" in dict(finding.notes)["note"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_behind_a_wrapper_a_fault_with_another_flag_is_a_warning(run, quick, wrapped):
    public = blocked("Public", lambda x, fast: fast)

    def wrapper():
        return public.apply(randn(4), False)

    def main():
        return public.apply(randn(4), False)

    severity = "warning" if wrapped else "error"
    assert codes(run(wrapper if wrapped else main)) == [(severity, "gradient-mismatch")]


def test_the_configurations_past_the_limit_are_named_in_the_verdict(run, quick, monkeypatch):
    monkeypatch.setattr(keeper, "_MOST_CONFIGURATIONS", 2)
    private = blocked("_Private", lambda x, fast: False)
    report = run(lambda: [private.apply(randn(4, grad=False), mode) for mode in "abac"])
    assert result(report, "calls") == "passed: 2 configurations"
    assert result(report, "replay") == "skipped: only its first 2 configurations are replayed"
    assert str(report).endswith("; not replayed: _Private")


def test_what_is_not_replayed_says_why(run):
    def once():
        if not hasattr(once, "called"):
            once.called = True
            return 2
        raise KeyError("gone")

    def large():
        scaling(3).apply(randn(1000))

    for report, why in (
        (run(large, budget=1024), "take 3.906 KiB, and 1 KiB of the budget"),
        (run(large, no_replay=["Sca*"]), "excluded"),
        (run(lambda: checkpoint(torch.sin, randn(3), use_reentrant=True)), "PyTorch's own"),
        (run(lambda: scaling(3, lambda x: x * once()).apply(randn(3))), "raised KeyError: 'gone'"),
    ):
        assert report.ok and result(report, "watch").startswith("passed")
        assert result(report, "replay").startswith("skipped") and why in result(report, "replay")


def test_the_budget_is_for_all_calls_together(run):
    other = type("Other", (scaling(2),), {})
    report = run(lambda: other.apply(scaling(2).apply(randn(200, grad=False))), budget=1000)
    assert "take 800 bytes, and 200 bytes of the budget" in result(report, "replay")


def test_a_fault_that_watch_and_replay_both_find_is_reported_once(run):
    scale = scaling(2, lambda x: x.data.mul_(2).clone())
    report = run(lambda: [scale.apply(randn(3)) for _ in range(3)])
    assert codes(report) == [("error", "undeclared-mutation")]
    assert dict(report.findings[0].notes)["calls"] == "3"


def test_gradients_that_the_program_cannot_have_asked_for_are_no_errors(run):
    class Update(Function):
        @staticmethod
        def forward(ctx, weight):
            ctx.mark_dirty(weight.mul_(2))
            return weight

    class Infer(Function):
        @staticmethod
        def forward(ctx, weight):
            return weight * 2

    with torch.no_grad():
        report = run(lambda: Infer.apply(Update.apply(nn.Parameter(randn(3)))))
    assert codes(report) == []
    assert {r.subject for r in report.results if r.check == "layout"} == {"Update", "Infer"}
    report = run(lambda: scaling(lambda gradient: {}["key"]).apply(randn(3)))
    assert codes(report) == [("warning", "backward-error")]
    assert result(report, "gradient") == "skipped: its backward raises"


def test_autocast_is_restored_and_an_override_of_apply_does_not_run_twice(run):
    class Product(Function):
        @classmethod
        def apply(cls, pair):
            return super().apply(*pair)

        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x.mm(weight)

        @staticmethod
        def backward(ctx, gradient):
            x, weight = (t.to(gradient.dtype) for t in ctx.saved_tensors)
            return gradient @ weight.T, x.T @ gradient

    def program():
        with torch.autocast("cpu"):
            Product.apply([randn(4, 8, dtype=torch.bfloat16), randn(8, 4, seed=1)])

    report = run(program)
    assert codes(report) == [] and result(report, "gradient").startswith("passed")


def test_the_calls_of_the_programs_own_check_are_not_kept(run):
    report = run(lambda: opvet.check(scaling(2), (randn(4, 3),)))
    assert codes(report) == [] and [r.check for r in report.results if r.subject == "Scale"] == [
        "watch"
    ]


def test_modes_that_are_still_on_do_not_reach_the_replay(run):
    with contextlib.ExitStack() as left_on:

        def program():
            scaling(2, lambda x: x @ (2 * torch.eye(x.shape[-1]))).apply(randn(4, 3))
            left_on.enter_context(torch.autocast("cpu"))
            modes.append(left_on.enter_context(opvet.SchemaCheckMode()))

        modes = []
        report = run(program)
        assert torch.is_autocast_enabled("cpu")
    assert codes(report) == [] and result(report, "gradient").startswith("passed")
    assert modes[0].ops == []


def test_an_operator_that_is_unregistered_is_not_called_and_its_successor_is(run):
    libraries = []

    def call_new(kernel):
        libraries.append(library := torch.library.Library("opvet_replay", "FRAGMENT"))
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", kernel, "CPU")
        torch.ops.opvet_replay.op(randn(4, 3, grad=False))

    def once():
        call_new(torch.neg)
        libraries.pop()._destroy()

    def twice():
        once()
        call_new(lambda x: x.as_strided(x.shape, torch.empty(x.shape).stride()).neg())

    assert result(run(once), "replay") == "skipped: the program has unregistered it"
    assert ("error", "layout-mismatch") in codes(run(twice))
    libraries.pop()._destroy()


def test_a_replay_leaves_no_output_and_no_other_random_state(run, capfd):
    def noisy(x):
        print("called")
        return x * 2 + torch.rand_like(x)

    states = []
    run(lambda: states.append([scaling(2, noisy).apply(randn(3)), torch.get_rng_state()]))
    assert capfd.readouterr().out == "called\n" and torch.equal(states[0][1], torch.get_rng_state())


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
@pytest.mark.parametrize("destroyed", [False, True])
def test_a_backward_that_communicates_is_stopped_even_if_the_program_never_ran_it(run, destroyed):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    sent = []

    def reduced(gradient):
        dist.all_reduce(gradient := gradient * 2)
        sent.append(gradient)
        return gradient

    def program():
        scaling(reduced).apply(randn(3))
        if destroyed:
            dist.destroy_process_group()

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        report = run(program)
        assert (codes(report), sent) == ([], [])
        assert result(report, "replay") == "skipped: it communicates between processes"
        if not destroyed:
            assert reduced(torch.ones(1)) == 2
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
