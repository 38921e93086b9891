"""Each error in known_findings.json, shown in plain torch.

An entry's reason names its test.
"""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.sweep.pytorch_sweep import KNOWN

pytestmark = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="the known findings are of torch 2.13"
)


def gradient(fn, x, cotangent=None):
    x = x.clone().requires_grad_()
    result = fn(x)
    seed = torch.ones_like(result) if cotangent is None else cotangent
    return torch.autograd.grad(result, x, seed)[0]


def test_every_known_finding_names_its_proof():
    for entry in json.loads(KNOWN.read_text())["findings"]:
        assert re.search(r"test_\w+", entry["reason"])[0] in globals(), entry


def test_as_strided_scatter_masks_the_wrong_elements():
    def overwrite_two(x):
        return torch.as_strided_scatter(x, torch.zeros(2), (2,), (1,))

    assert overwrite_two(torch.ones(4)).tolist() == [0, 0, 1, 1]
    assert gradient(overwrite_two, torch.ones(4)).tolist() != [0, 0, 1, 1]


def test_as_strided_under_vmap_reads_across_the_batch():
    def view(x):
        return x.as_strided((2,), (1,))

    x = torch.arange(6.0).view(2, 3)
    loop = torch.stack([view(column.contiguous()) for column in x.T])
    assert not torch.equal(torch.vmap(view, in_dims=1)(x), loop)


def test_max_unpool_gives_an_overwritten_element_a_gradient():
    def unpool(x):
        return F.max_unpool1d(x, torch.tensor([[1, 1]]), 2, stride=1)

    x = torch.tensor([[3.0, 5.0]])
    assert unpool(x).sum() in (3, 5)
    assert gradient(unpool, x).tolist() == [[1, 1]]


def test_normal_has_a_zero_gradient():
    def draw(mean):
        torch.manual_seed(0)
        return torch.normal(mean, 1.0)

    assert torch.allclose(draw(torch.ones(1)) - draw(torch.zeros(1)), torch.ones(1))
    assert gradient(draw, torch.zeros(1)) == 0


def test_rrelu_loses_its_gradient_under_checkpointing():
    def rrelu(x):
        return F.rrelu(x, training=True)

    x = torch.ones(64)
    assert gradient(rrelu, x).eq(1).all()
    assert not gradient(lambda x: checkpoint(rrelu, x, use_reentrant=False), x).eq(1).all()


def test_select_scatter_under_vmap_has_a_wrong_gradient():
    def mapped(source):
        scatter = torch.vmap(lambda x: torch.select_scatter(x, source, 1, 2))
        return scatter(torch.zeros(3, 4, 4))

    cotangent = torch.arange(48.0).view(3, 4, 4)
    assert torch.equal(mapped(torch.ones(4)).sum(0).sum(1), torch.full((4,), 3.0))
    assert not torch.equal(gradient(mapped, torch.ones(4), cotangent), cotangent[:, :, 2].sum(0))


def test_pinv_raises_in_backward_after_autocast():
    with torch.autocast("cpu"):
        result = torch.linalg.pinv(torch.eye(2, requires_grad=True))
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        result.sum().backward()


def test_pinv_under_vmap_loses_the_batch_of_an_empty_matrix():
    mapped = torch.vmap(lambda rtol: torch.linalg.pinv(torch.ones(0, 0), rtol=rtol))
    assert mapped(torch.ones(3)).shape != (3, 0, 0)


def test_index_fill_under_vmap_writes_to_one_scalar():
    def fill(value):
        return torch.tensor(9.0).index_fill(0, torch.tensor([0]), value)

    values = torch.tensor([1.0, 2.0, 3.0])
    assert [fill(value) for value in values] == [1, 2, 3]
    assert torch.vmap(fill)(values).tolist() != [1, 2, 3]


def test_logcumsumexp_loses_the_cotangent_beside_a_large_element():
    x = torch.tensor([10000.0, 1.0, 2.0], dtype=torch.bfloat16)
    assert gradient(lambda x: x.logcumsumexp(0), x.double())[0].round() == 3
    assert gradient(lambda x: x.logcumsumexp(0), x)[0] == 1


def test_chunked_linear_cross_entropy_has_no_other_derivative():
    x, weight = torch.eye(4, 3), torch.arange(15.0).view(5, 3).sin()

    def derivatives(options):
        def loss(x):
            return F.linear_cross_entropy(x, weight, torch.arange(4), options=options)

        second = torch.autograd.functional.hvp(loss, x, torch.ones_like(x))[1]
        return [bool(second.any()), bool(torch.func.jvp(loss, (x,), (torch.ones_like(x),))[1])]

    chunked = torch.nn.LinearCrossEntropyOptions(allow_retain_graph=True, batch_chunk_size=2)
    assert derivatives(None) == [True, True]
    assert derivatives(chunked) == [False, False]


def test_a_finite_result_has_a_gradient_that_is_not():
    assert gradient(torch.asin, torch.ones(1)).isinf()

    def poisson(target):
        return F.poisson_nll_loss(torch.ones(1), target, log_input=False, full=True)

    assert poisson(torch.zeros(1)).isfinite()
    assert gradient(poisson, torch.zeros(1)).isnan()


def test_grid_sampler_3d_sums_its_gradient_in_bfloat16():
    def sample(x):
        return torch.grid_sampler_3d(x, x.new_zeros(1, 10, 10, 10, 3), 0, 0, False)

    x = torch.ones(1, 1, 1, 1, 1)
    assert gradient(sample, x) == 1000
    assert gradient(sample, x.bfloat16()) == 256


def test_scatter_reduce_prod_has_a_zero_tangent():
    def product(x):
        return torch.ones(1).scatter_reduce(0, torch.tensor([0, 0]), x, "prod")

    x = torch.tensor([2.0, 3.0])
    assert gradient(product, x).tolist() == [3, 2]
    assert torch.func.jvp(product, (x,), (torch.ones(2),))[1] == 0
