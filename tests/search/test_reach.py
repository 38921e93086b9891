"""Faults that only certain inputs show. Each is a function of `bug`, whose twin gets no finding."""

import gc

import pytest
import torch
import torch.nn.functional as F

import opvet
from tests.support.planted import data, randn


def doubling(is_wrong, *args, **options):
    """A kernel that is off by one wherever `is_wrong` says so of its arguments."""

    def make(bug):
        def kernel(x, *rest):
            return x * 2 + int(bug and bool(is_wrong(x, *rest)))

        return kernel, args, {"reference": lambda x, *_: x * 2} | options

    return make


def strided_kernel(bug):
    def kernel(x):
        ignores_strides = bug and x.dtype == torch.bfloat16
        return (x.as_strided(x.shape, (x.shape[1], 1)) if ignores_strides else x) * 2

    return kernel, (data(4, 6),), {"only": ["layout"], "vary": ["dtypes", "layouts"]}


def offsets_in_32_bits(bug):
    def kernel(x):
        starts = torch.arange(len(x), dtype=torch.int32 if bug else torch.int64) * x.stride(0)
        rows = (
            x.as_strided(x.shape[1:], x.stride()[1:], x.storage_offset() + at)
            for at in starts.tolist()
        )
        return torch.stack(list(rows))

    return kernel, (data(4, 6),), {"only": ["layout"], "vary": ["layouts"]}


def gradient_with_a_flag_and_a_partial_block(bug):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, causal):
            ctx.save_for_backward(x, weight)
            ctx.causal = causal
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            rows = len(x) // 8 * 8 if bug and ctx.causal else len(x)
            return grad * weight, (grad * x)[:rows].sum(0), None

    options = {"only": ["gradient"], "vary": ["flags", "sizes"], "fixed": ["weight"]}
    return Scale, (randn(16, 3), randn(3, seed=1), False), options


def grouped_heads(bug):
    def attend(q, k, repeat):
        if len(q) % len(k):
            raise ValueError("heads")
        return q * repeat(k, len(q) // len(k))

    def plain(q, k):
        return attend(q, k, lambda k, n: k.repeat_interleave(n, 0))

    def kernel(q, k):
        return attend(q, k, lambda k, n: k.repeat(n, 1)) if bug else plain(q, k)

    return kernel, (data(4, 5), data(4, 5, seed=1)), {"reference": plain, "vary": ["sizes"]}


def initial_state(bug):
    def plain(x, initial_state=None, return_state=False):
        state = x.new_zeros(len(x), 3, 3) if initial_state is None else initial_state
        if state.shape != (len(x), 3, 3):
            raise ValueError("state")
        out = x.cumsum(1) + state.sum((1, 2))[:, None]
        return (out, state + 1) if return_state else out

    def kernel(x, initial_state=None, return_state=False):
        return plain(x, None if bug else initial_state, return_state)

    return kernel, (data(2, 7),), {"reference": plain, "vary": ["defaults"]}


def short_sequences(bug):
    def plain(x, lengths):
        return torch.stack([row[:n].mean() for row, n in zip(x, lengths.tolist(), strict=True)])

    def kernel(x, lengths):
        return plain(x, lengths.clamp_min(4) if bug else lengths)

    return (
        kernel,
        (data(3, 20), torch.tensor([20, 11, 14])),
        {"reference": plain, "vary": ["values"]},
    )


def zero_probability(bug):
    def kernel(p):
        return (p * p.log() if bug else torch.xlogy(p, p)).sum(1)

    options = {"reference": lambda p: torch.xlogy(p, p).sum(1), "vary": ["values"]}
    return kernel, (data(3, 5).softmax(1),), options


def unused_rows_are_multiplied_by_zero(bug):
    def plain(x, used):
        return x[: len(x) - 2].sum(0) * used

    def kernel(x, used):
        return (
            torch.ones(len(x)).index_fill(0, torch.tensor([-2, -1]), 0) @ x * used
            if bug
            else plain(x, used)
        )

    return kernel, (data(6, 3), 1.5), {"reference": plain, "vary": ["values"]}


def padding_to_a_block(bug):
    def kernel(x):
        padded = F.pad(x, (0, 0, 0, -len(x) % 32)) * 2
        padded[len(padded) if not bug else 96 :] = 0
        return padded[: len(x)].clone()

    return kernel, (data(32, 3),), {"reference": lambda x: x * 2, "vary": ["sizes"]}


SIZES, LIMIT = {"vary": ["sizes"]}, 777
# Each with the severity of its finding, and what that says of the trigger.
FAULTS = {
    "a constant of the source": (
        doubling(lambda x: x.shape[1] % 23 == 0 < x.shape[1], data(4, 9), **SIZES),
        "error",
        "x is [4, 23]",
    ),
    "a global": (doubling(lambda x: len(x) == LIMIT + 1, data(5), **SIZES), "error", "x is [778]"),
    "a size past 2^16": (
        doubling(lambda x: len(x) >> 16, data(4, 9), **SIZES),
        "error",
        "x is [65537, 2]",
    ),
    "two sizes": (
        doubling(lambda x: len(x) % 2 and x.shape[1] % 2, data(4, 8), **SIZES),
        "error",
        "x is [",
    ),
    "two flags": (
        doubling(
            lambda x, a, b, c: a and b and not c, data(3), False, False, False, vary=["flags"]
        ),
        "error",
        " is True and ",
    ),
    "a scale": (
        doubling(lambda x, scale: scale != 1, data(3), 1.0, vary=["scalars"]),
        "error",
        "0.75",
    ),
    "a dtype argument": (
        doubling(lambda x, kind: kind == torch.float16, data(3), torch.float32, vary=["scalars"]),
        "error",
        "torch.float16",
    ),
    "a dtype and a layout": (strided_kernel, "error", "x is bfloat16; x is "),
    "offsets past 2^31": (offsets_in_32_bits, "error", "offsets pass 2^32"),
    "a flag and a size": (gradient_with_a_flag_and_a_partial_block, "error", "; causal is True"),
    "fewer key heads": (grouped_heads, "error", "q is [8, 5]"),
    "a returned state": (initial_state, "error", "initial_state is given, as float32[2, 3, 3]"),
    "lengths of 1, 2 and 3": (short_sequences, "error", "lengths is 1, 2 and 3"),
    "a kernel that pads": (padding_to_a_block, "error", "x is [97, 3]"),
    "a zero probability": (zero_probability, "warning", "one-hot"),
    "ignored elements": (
        unused_rows_are_multiplied_by_zero,
        "warning",
        "wherever the reference ignores it",
    ),
}


def findings(make, bug):
    fn, args, options = make(bug)
    return opvet.check(
        fn, args, raise_exception=False, **{"only": ["reference"]} | options
    ).findings


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_found_at_its_simplest_trigger(name):
    make, severity, trigger = FAULTS[name]
    (finding,) = findings(make, bug=True)
    assert finding.severity == severity and trigger in dict(finding.notes)["when"], finding
    assert not findings(make, bug=False)


def test_the_replay_of_a_pair_shows_it_again():
    fn, args, options = gradient_with_a_flag_and_a_partial_block(bug=True)
    (finding,) = opvet.check(fn, args, raise_exception=False, **options).findings
    with pytest.raises(opvet.CheckFailed) as failed:
        eval(finding.replay)
    assert failed.value.report.findings == [finding]


def test_lines_that_no_case_reached_are_listed():
    def kernel(x, mode="usual"):
        if x.dim() > 7:
            raise ValueError("a refusal is no gap")
        if mode == "rare":
            x = x + 1
        if len(x) % 2:
            return x * 3
        return x * 2

    report = opvet.check(kernel, (data(4),), only=["memory"], vary=["sizes"])
    (unreached,) = report.unreached
    assert unreached.endswith(f"test_reach.py:{kernel.__code__.co_firstlineno + 4}, in kernel")
    assert unreached in str(report) and "No case reached" in report.to_html()


def test_a_pole_is_no_breakdown_and_a_missing_epsilon_is():
    def codes(fn):
        report = opvet.check(
            fn, (data(3, 4),), only=["reference"], vary=["values"], raise_exception=False
        )
        return [finding.code for finding in report.findings]

    assert codes(lambda x: x / x.norm(dim=1, keepdim=True)) == ["numeric-breakdown"]
    assert not codes(lambda x: x / x.square().sum(1, keepdim=True))


def test_what_the_garbage_collector_calls_is_not_the_operators_code():
    def on_collection(phase, _):
        if phase == "never":
            return phase

    def litters(x):
        return len([[] for _ in range(5000)]) * x

    gc.callbacks.append(on_collection)  # Hypothesis has one too.
    try:
        report = opvet.check(litters, (torch.ones(2),), only=["alias"], vary=["grads"])
    finally:
        gc.callbacks.remove(on_collection)
    assert not report.unreached
