"""A declared law is an error where it breaks, on the example too."""

import pytest
import torch
import torch.nn.functional as F

import opvet
from opvet.laws import causal, independent, packed, resumable
from tests.faults.kit import kernel
from tests.support.planted import randn
from tests.support.reports import passes


def check(fn, args, law, vary=False, **options):
    return opvet.check(
        fn, args, laws=[law], only=["laws"], vary=vary, raise_exception=False, **options
    )


def broken(report):
    (finding,) = report.findings
    assert (finding.code, finding.severity) == ("broken-law", "error"), str(report)
    return finding


def attention(reach):
    def attend(q, k, v, causal=True):
        hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1 + reach) & causal
        return (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    return attend


def segments(x, offsets):
    return x.tensor_split(offsets[1:-1].tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 9, 4), (9, 4), (4, 4, 4)], ids=str)
def test_causal_attention(shape, dtype):
    args = tuple(randn(*shape, dtype=dtype, seed=seed) for seed in range(3))
    assert passes(check(attention(0), args, causal(-2)))
    for reach in (1, 99):
        finding = broken(check(attention(reach), args, causal(-2)))
        assert "laws=[opvet.laws.causal(-2)]" in finding.replay


def test_a_flag_that_turns_the_law_off_is_not_held_to_it():
    args = tuple(randn(2, 9, 4, seed=seed) for seed in range(3))
    assert passes(check(attention(0), args, causal(1), vary=["flags"]))


def test_a_transform_that_is_causal_up_to_rounding():
    def convolve(x, w):
        size = 2 * x.shape[1]
        return torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(w, size))[:, : size // 2]

    assert passes(check(convolve, (randn(3, 20), randn(3, 5, seed=1)), causal(1)))


def test_a_leak_in_backward_alone():
    def scan(leak):
        return kernel(
            lambda x: x.cumsum(1), lambda g, x: g.flip(1).cumsum(1).flip(1) + leak * g.roll(1, 1)
        )

    assert passes(check(scan(0), (randn(2, 9),), causal(1)))
    assert broken(check(scan(0.01), (randn(2, 9),), causal(1))).argument == "x"


def test_weights_and_labels_of_the_batchs_size():
    def loss(x, w, labels):
        return F.cross_entropy(x @ w, labels, reduction="none")

    args = randn(8, 8), randn(8, 8, seed=1), torch.arange(8) % 3
    assert passes(check(loss, args, independent(0)))
    broken(check(lambda x, w, labels: loss(x - x.mean(0), w, labels), args, independent(0)))


def test_a_leak_through_a_later_argument():
    args = randn(12, 5), randn(12, 5, seed=1)
    assert passes(check(lambda x, y: x * y, args, independent(0)))
    broken(check(lambda x, y: x * (y + 0.01 * y.roll(1, 0)), args, independent(0)))


def test_a_fault_at_another_size_is_shrunk():
    def wrap(x):
        return x[torch.arange(len(x)) % 20].sin()

    finding = broken(check(wrap, (randn(8, 3),), independent(0), vary=["sizes"]))
    assert "x is [21, 3]" in str(finding)


def test_batch_invariance_counts_every_bit():
    def total(x):
        return sum(part.cumsum(1)[:, -1] for part in x.chunk(4 if len(x) < 8 else 1, 1))

    args = (randn(16, 64),)
    assert passes(check(total, args, independent(0)))
    assert "size of the batch" in str(broken(check(total, args, independent(0, bitwise=True))))
    assert passes(check(lambda x: x.cumsum(1), args, independent(0, bitwise=True)))


@pytest.mark.parametrize("offsets", ["offsets", 1])
def test_packed_segments(offsets):
    def scan(x, offsets):
        return torch.cat([part.cumsum(0) for part in segments(x, offsets)])

    def positions_not_reset(x, offsets):
        return scan(x, offsets) * torch.arange(len(x))[:, None].cos()

    def pooled(x, offsets):
        return torch.stack([part.sum(0) for part in segments(x, offsets)])

    args, law = (randn(12, 4), torch.tensor([0, 5, 8, 12])), packed(offsets)
    assert passes(check(scan, args, law)) and passes(check(pooled, args, law))
    broken(check(lambda x, offsets: x.cumsum(0), args, law))
    broken(check(lambda x, offsets: pooled(x + 0.01 * x.roll(1, 0), offsets), args, law))
    assert "change places" in str(broken(check(positions_not_reset, args, law)))


@pytest.mark.parametrize("given", [True, False])
def test_resumable_state(given):
    def recurrence(stale):
        def run(x, state=None):
            states = [0 * x[:, 0] if state is None else state]
            for row in x.unbind(1):
                states.append(0.9 * states[-1] + row)
            return torch.stack(states[1:], 1), states[-1] - stale * x[:, -1]

        return run

    args = (randn(2, 7, 3), randn(2, 3, seed=1))[: 1 + given]
    assert passes(check(recurrence(0), args, resumable("state", 1)))
    assert "in chunks" in str(broken(check(recurrence(1), args, resumable("state", 1))))


def test_a_state_that_is_updated_in_place():
    def total(keeps):
        def run(x, state):
            out = x.cumsum(0) + state
            state.copy_(out[-1] if keeps else x.sum(0))
            return out

        return run

    args = randn(7, 3, grad=False), randn(3, grad=False, seed=1)
    assert passes(check(total(True), args, resumable("state", 0)))
    broken(check(total(False), args, resumable("state", 0)))


def test_a_law_that_cannot_be_tested_does_not_pass():
    result = check(torch.sum, (randn(4, 3),), independent(0)).results[-1]
    assert result.status == "inconclusive" and "no result has that dimension" in result.detail


@pytest.mark.parametrize(
    ("law", "problem"),
    [
        (causal(2), r"`x` is float32\[4, 3\]"),
        (packed("ofsets"), "offsets"),
        (packed("offsets"), "no offsets or lengths"),
        (resumable("offsets", 0), "neither writes"),
        (resumable(5, 0), "only 2 arguments"),
    ],
    ids=str,
)
def test_a_law_about_what_the_call_lacks(law, problem):
    with pytest.raises(ValueError, match=f"bad argument to opvet.check: laws: .*{problem}"):
        check(lambda x, offsets: x.sin(), (randn(4, 3), torch.tensor([0, 9])), law)


def test_what_is_no_law():
    with pytest.raises(TypeError, match=r"made by opvet\.laws"):
        opvet.check(torch.sin, (randn(3),), laws=["causal"])
    with pytest.raises(TypeError, match="dim must be of type int, not str"):
        causal("time")
