"""The check among the others, and what it says of all that it has not checked."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

import opvet
from opvet._triton import private
from tests.support.reports import codes
from tests.triton_kernels import pairs
from tests.triton_kernels.kit import check, jit, randn, result_of, tl, triton


@jit
def _scale(x, out, factor, n, BLOCK: tl.constexpr):
    at = pairs.block(BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * factor.to(x.dtype.element_ty), at < n)


tuned_scale = triton.autotune(pairs.configs(64, 128), ["n"])(_scale)


def scaled(x, factor):
    out = torch.empty_like(x := x.contiguous())
    tuned_scale[pairs.blocks(x.numel())](x, out, factor, x.numel())
    return out


def tripling(slope):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scaled(x, 3.0)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, gradient):
            return scaled(gradient, slope(gradient))

    return Triple


def test_a_sound_kernel_passes_every_check_and_leaves_no_trace():
    def hooked():
        owners = (private.Autotuner, private.InterpretedFunction, private.JITFunction, tl.dtype)
        return [dict(vars(owner)) for owner in (*owners, tl.tensor)], set(globals())

    before = hooked()
    vary = ["dtypes", "layouts"]
    report = opvet.check(tripling(lambda _: 3.0), (randn(3, 4).requires_grad_(),), vary=vary)
    assert not report.findings and result_of(report).status == "passed", str(report)
    tried = [one.description for one in report.variations if one.status == "tried"]
    assert "x is bfloat16" in tried and any("2^32" in description for description in tried)
    assert hooked() == before and tuned_scale.cache == {}


def test_a_gradient_that_is_wrong_only_in_bfloat16_is_found():
    fn = tripling(lambda gradient: 2.0 if gradient.dtype == torch.bfloat16 else 3.0)
    report = check(fn, randn(3, 4).requires_grad_(), only=["gradient"], vary=["dtypes"])
    assert codes(report) == [("error", "gradient-mismatch")]


def test_an_overrun_is_one_finding_and_the_memory_check_alone_still_sees_it():
    fn, x = pairs.unmasked_store(faulty=True)
    (finding,) = check(fn, x, only=None).findings
    assert finding.location.function == "_double"
    assert codes(check(fn, x, only=["memory"])) == [("error", "out-of-bounds-write")]


def test_an_overflow_is_one_finding_and_one_waiver():
    options = {"only": ["triton", "layout"], "vary": ["layouts"]}
    assert codes(check(*pairs.many_rows(faulty=True), **options)) == [("error", "offset-overflow")]
    assert check(*pairs.many_rows(faulty=True), **options, ignore=["offset-overflow"]).ok


def test_a_fixed_argument_is_not_made_large():
    report = check(*pairs.many_rows(faulty=True), fixed=["x"])
    assert not report.findings
    assert any("no size may change" in result.detail for result in report.results)


def test_the_large_call_leaves_no_meta_tensor_behind():
    fn, x = pairs.many_rows(faulty=False)

    def noting(x):
        os.environ["OPVET_TEST_DEVICE"] = x.device.type
        return fn(x)

    report = check(noting, x)
    assert "no overflow" in result_of(report).detail
    assert os.environ.pop("OPVET_TEST_DEVICE") == "cpu"


def test_a_launch_keeps_no_tensor_alive():
    report = check(lambda x: scaled(x, 2.0), randn(5), only=["memory"])
    assert not report.findings and "no leak" in report.results[-1].detail


def test_an_operator_without_a_kernel_is_skipped():
    result = result_of(check(torch.sin, randn(3)))
    assert (result.status, result.detail) == ("skipped", "no Triton kernel is launched")


def test_an_unknown_release_is_skipped_and_left_alone(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.1.0")
    run = private.Autotuner.run

    def unhooked(x):
        assert private.Autotuner.run is run
        return x + 1

    result = result_of(check(unhooked, randn(3)))
    assert result.status == "skipped" and "Triton 4.1.0 is not supported" in result.detail


@jit
def _waits(flag):
    if tl.program_id(0) == 0:
        while tl.atomic_add(flag, 0) == 0:
            pass
    tl.atomic_xchg(flag, 1)


def test_a_wait_for_a_later_program_is_refused_and_does_not_hang():
    with pytest.raises(ValueError, match=r"test_check.py:\d+, in _waits: the program waits"):
        check(lambda flag: _waits[(2,)](flag), torch.zeros((), dtype=torch.int32))


@jit
def _through_a_table(addresses, out):
    tl.store(out, tl.load(tl.load(addresses).to(tl.pointer_type(tl.float32))))


def test_a_pointer_from_memory_is_followed_and_said_to_be_unchecked():
    def first(x):
        _through_a_table[(1,)](torch.tensor([x.data_ptr()]), out := x.new_empty(()))
        return out

    report = check(first, randn(3), only=["triton", "reference"], reference=lambda x: x[0].clone())
    assert report.ok and any("the pointer is no argument's" in r.detail for r in report.results)


def test_a_size_that_is_slow_to_interpret_is_left_out():
    def slow(x):
        for _ in range(3 * len(x)):
            x = scaled(x[:1], 1.0)
        return x

    report = check(slow, randn(2), only=["mutation"], vary=["sizes"])
    left_out = [one for one in report.variations if one.status == "skipped"]
    assert any("too slow to interpret" in one.detail for one in left_out), str(report)


def test_triton_is_imported_only_by_the_operator(tmp_path):
    (tmp_path / "kernels.py").write_text(
        textwrap.dedent("""
        import triton, triton.language as tl

        @triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], [])
        @triton.jit
        def fill(x, BLOCK: tl.constexpr):
            tl.store(x + tl.arange(0, BLOCK), tl.arange(0, BLOCK).sum())
        """)
    )
    program = """
        import sys, torch, opvet

        def fill(x):
            import kernels
            kernels.fill[(1,)](out := torch.zeros(4))
            return out

        options = {"only": ["triton"], "vary": False, "raise_exception": False}
        opvet.check(torch.neg, (torch.ones(2),), **options)
        assert "triton" not in sys.modules
        print(*(finding.code for finding in opvet.check(fill, (1,), **options).findings))
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        cwd=tmp_path,
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout.split() == ["out-of-bounds-write"], done.stderr


def test_a_triton_op_is_not_blamed_for_a_kernel_that_cannot_be_traced_here(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    @torch.library.triton_op("opvet_triton_test::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x := x.contiguous())
        _scale[(1,)](x, out, 0.5, x.numel(), 16)
        return out

    report = check(halve, randn(3, 4), only=["triton", "compile"])
    assert not report.findings, str(report)
    assert result_of(report).status == "passed"
    assert "cannot trace an interpreted kernel" in str(report.results)


@jit
def _add_rows(a, b, out, n):
    at = tl.program_id(0).to(tl.int64) * n + tl.arange(0, 8)
    inside = tl.arange(0, 8) < n
    tl.store(out + at, tl.load(a + at, inside) + tl.load(b + at, inside), inside)


def test_a_kernel_that_trusts_its_shapes_is_not_blamed_for_unequal_ones():
    def add(a, b):
        rows, n = a.shape
        assert rows < 8 and n == 5
        b = b.contiguous().view(-1, n)
        _add_rows[(rows,)](a.contiguous(), b, out := a.new_empty(a.shape), n)
        return out

    report = check(add, randn(3, 5), randn(3, 5, seed=1), only=["triton", "memory"], vary=["sizes"])
    assert not report.findings, str(report)
    report = check(add, randn(3, 5), randn(3, 5, seed=1), vary=["sizes"], reference=torch.add)
    assert codes(report) == [("error", "out-of-bounds-read")]  # The reference broadcasts.


def test_a_number_of_groups_that_equals_the_batch_by_chance_is_doubted():
    def grouped(x, channels, groups):
        assert x.dim() == 2 and x.shape[1] == channels == 8 and len(x) < 5
        out = x.new_empty(x.shape)
        _add_rows[(len(x) * groups,)](x := x.contiguous(), x, out, channels // groups)
        return out

    assert check(grouped, randn(2, 8), 8, 2, only=["memory"], vary=["sizes"]).ok
