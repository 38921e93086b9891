import functools
import itertools

import pytest
import torch
from torch import Tensor

from tests.support import reports
from tests.support.planted import data, randn
from tests.support.reports import codes

_serial = itertools.count()


check = functools.partial(reports.check, only=["compile"])


def assert_passes(report):
    assert not report.findings and [r.status for r in report.results] == ["passed"]


def custom(kernel, fake, schema="(Tensor x) -> Tensor", **options):
    name = f"opvet_test_compile::op{next(_serial)}"
    options.setdefault("mutates_args", ())
    op = torch.library.custom_op(name, kernel, schema=schema, **options)
    if fake:
        op.register_fake(fake)
    return op


def dense_sin(x):
    return x.new_empty(x.shape).copy_(x.sin())


def dense_like(x):
    return x.new_empty(x.shape)


@pytest.fixture
def library():
    with torch.library._scoped_library("opvet_test_library", "FRAGMENT") as scoped:
        yield scoped


@pytest.mark.parametrize(
    ("fake", "words"),
    [
        (lambda x: x.new_empty(x.shape[::-1]), "the shape [4, 3], and the real one [3, 4]"),
        (lambda x: x.new_empty(x.shape, dtype=torch.half), "the dtype torch.float16"),
        (lambda x: torch.empty(x.shape, device="meta"), "the device meta, and the real one cpu"),
        (lambda x: x.new_empty(x.shape[::-1]).t(), "the strides [1, 3], and the real one [4, 1]"),
        (lambda x: x.new_empty(4, 4)[1:], "the storage offset 4"),
        (lambda x: x, "`result` shares memory with `x` in the fake kernel"),
        (lambda x: None, "as None"),
    ],
)
def test_a_fake_that_misdescribes_the_result(fake, words):
    report = check(custom(dense_sin, fake), data(3, 4))
    assert codes(report) == [("error", "fake-mismatch")]
    assert words in report.findings[0].message
    assert report.findings[0].location.line == fake.__code__.co_firstlineno


def test_a_right_fake_passes_on_every_variation():
    assert_passes(check(custom(dense_sin, dense_like), data(3, 4), vary=True))


@pytest.mark.parametrize(
    ("fake", "variation"),
    [
        (torch.empty_like, "layouts"),
        (lambda x: torch.empty(x.shape), "dtypes"),
        (lambda x: x.new_empty(len(x), 4), "sizes"),
    ],
)
def test_a_fake_that_is_right_on_the_example_alone(fake, variation):
    op = custom(dense_sin, fake)
    assert not check(op, data(3, 4)).findings
    assert codes(check(op, data(3, 4), vary=[variation])) == [("error", "fake-mismatch")]


def test_a_wrong_number_of_results():
    def rows(x):
        return [row.clone() for row in x]

    schema = "(Tensor x) -> Tensor[]"
    [finding] = check(custom(rows, lambda x: rows(x[1:]), schema), data(3, 4)).findings
    assert "returns 2 values, and the real one 3" in finding.message
    assert_passes(check(custom(rows, rows, schema), data(3, 4)))


def test_a_default_that_the_fake_lacks():
    def scale(x: Tensor, factor: float = 2.0) -> Tensor:
        return x * factor

    report = check(custom(scale, lambda x, factor: x * factor, None), data(3))
    assert codes(report) == [("error", "fake-mismatch")]
    assert_passes(check(custom(scale, scale, None), data(3)))


def test_strides_that_no_step_uses_may_differ():
    op = custom(dense_sin, lambda x: x.new_empty_strided(x.shape, (99, 1)))
    assert_passes(check(op, data(1, 4)))
    assert_passes(check(op, data(3, 0)))


def test_a_tag_that_rules_other_layouts_out():
    tags = (torch.Tag.needs_contiguous_strides,)
    op = custom(dense_sin, torch.empty_like, tags=tags)
    assert_passes(check(op, data(3, 4), vary=["layouts"]))


@pytest.mark.parametrize(
    ("fake", "expected"),
    [
        (lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()), []),
        (lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size(max=2)), ["fake-mismatch"]),
        (lambda x: x.new_empty(x.shape), ["fake-mismatch"]),
        (lambda x: x.new_empty(int((x.numpy() > 0).sum())), ["trace-failure"]),
    ],
)
def test_a_size_that_depends_on_values(fake, expected):
    report = check(custom(lambda x: x[x > 0], fake), torch.tensor([1.0, -1, 2, 3]))
    assert [finding.code for finding in report.findings] == expected


def test_an_integer_result():
    def fake(x):
        return dense_like(x), torch.library.get_ctx().new_dynamic_size()

    op = custom(lambda x: (x.sin(), int((x > 0).sum())), fake, "(Tensor x) -> (Tensor, SymInt)")
    assert_passes(check(op, data(5)))


def test_no_fake_is_a_warning_and_no_pass(library):
    library.define("sin(Tensor x) -> Tensor")
    library.impl("sin", torch.sin, "CPU")
    library.define("numpy(Tensor x) -> Tensor")
    library.impl("numpy", lambda x: torch.tensor(x.numpy()), "CompositeExplicitAutograd")
    defined = torch.ops.opvet_test_library
    for op in (custom(dense_sin, None), defined.sin, defined.numpy):
        report = check(op, data(3), vary=True)
        assert codes(report) == [("warning", "missing-fake")]
        assert report.results[-1].status == "skipped"


def test_an_operator_that_returns_nothing_needs_no_fake():
    def double(x):
        x.mul_(2)

    assert_passes(check(custom(double, None, "(Tensor(a!) x) -> ()", mutates_args=["x"]), data(3)))


def test_a_fake_that_refuses_is_skipped():
    def fake(x):
        raise NotImplementedError("eager only")

    report = check(custom(dense_sin, fake), data(3))
    assert not report.findings and "eager only" in report.results[-1].detail


def test_without_a_custom_operator_there_is_nothing_to_pass():
    assert check(torch.sin, randn(3)).results[-1].status == "skipped"


def test_an_operator_that_only_a_backward_calls():
    def wrapped(op):
        class Wrapper(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, g):
                return op(g)

        return Wrapper.apply

    op = custom(dense_sin, lambda x: x.new_empty(1))
    [finding] = check(wrapped(op), randn(3)).findings
    assert finding.code == "fake-mismatch" and finding.subject.startswith("opvet_test_compile::")
    assert_passes(check(wrapped(custom(dense_sin, dense_like)), randn(3)))


def test_an_operator_inside_anothers_kernel_needs_no_fake():
    inner = custom(dense_sin, None)
    assert_passes(check(custom(lambda x: inner(x), dense_like), data(3)))


def test_a_subject_that_is_already_compiled():
    op = custom(dense_sin, dense_like)
    compiled = torch.compile(lambda x: op(x) + 1, backend="eager", fullgraph=True)
    assert_passes(check(compiled, data(3)))


def differentiable(backward, kernel=dense_sin):
    op = custom(kernel, dense_like)
    op.register_autograd(backward, setup_context=lambda ctx, inputs, output: save(ctx, inputs))
    return op


def save(ctx, inputs):
    ctx.save_for_backward(*inputs)


def test_a_backward_that_can_be_traced():
    assert_passes(check(differentiable(lambda ctx, g: g * ctx.saved_tensors[0].cos()), randn(3)))


@pytest.mark.parametrize("leave_torch", [Tensor.numpy, Tensor.data_ptr])
def test_a_backward_that_cannot_be_traced(leave_torch):
    def backward(ctx, g):
        leave_torch(g)
        return g * ctx.saved_tensors[0].cos()

    assert codes(check(differentiable(backward), randn(3))) == [("warning", "trace-failure")]


def test_a_backward_that_takes_what_the_kernel_left_in_python():
    state = {}

    def kernel(x):
        state["peak"] = float(x.abs().max())
        return x / state["peak"]

    frozen = differentiable(lambda ctx, g: g / state["peak"], kernel)
    assert codes(check(frozen, randn(3))) == [("error", "trace-mismatch")]
    recomputed = differentiable(lambda ctx, g: g / ctx.saved_tensors[0].abs().max(), kernel)
    assert_passes(check(recomputed, randn(3)))


@pytest.mark.filterwarnings("ignore:.*autograd kernel")
def test_a_gradient_that_comes_from_inside_the_kernel(library):
    for name, key in (("inside", "CPU"), ("composite", "CompositeImplicitAutograd")):
        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, torch.sin, key)
    library.impl("inside", torch.empty_like, "Meta")
    defined = torch.ops.opvet_test_library
    assert codes(check(defined.inside, randn(3))) == [("warning", "trace-mismatch")]
    assert_passes(check(defined.inside, data(3)))
    assert not check(defined.composite, randn(3)).findings


def test_a_random_operator():
    assert_passes(check(custom(lambda x: x * torch.rand_like(x), torch.empty_like), data(9)))
