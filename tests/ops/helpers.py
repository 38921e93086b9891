"""What the tests of every worked operator need."""

import torch


def _inside_nans(tensor, shape):
    return tensor.new_full(shape, torch.nan)


def _padded(tensor):
    *leading, width = tensor.shape
    return _inside_nans(tensor, (*leading, width + 3))[..., :width]


def _reversed_dimensions(tensor):
    return _inside_nans(tensor, tensor.shape[::-1]).permute(*reversed(range(tensor.dim())))


# Each gives an unfilled view of the tensor's shape. A kernel that strays from it reads NaN.
LAYOUTS = {
    "transposed": _reversed_dimensions,
    "padded": _padded,
    "stepped": lambda tensor: _inside_nans(tensor, (*tensor.shape, 2))[..., 0],
    "offset": lambda tensor: _inside_nans(tensor, (tensor.numel() + 2,))[1:-1].view(tensor.shape),
}


def with_layout(tensor, layout):
    view = LAYOUTS[layout](tensor.detach())
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def randn(shape, dtype, device):
    """Drawn on the CPU, so that a seed gives the same values on every device."""
    return torch.randn(shape).to(device, dtype)


def gated_delta_rule_inputs(sizes, device, dtype=torch.float32, gate_dtype=None):
    """q, k, v, g, beta and a state, in the ranges that a model gives them."""
    batch, length, heads, key_size, value_size = sizes
    tokens = (batch, length, heads)
    q, k = (torch.nn.functional.normalize(torch.randn(*tokens, key_size), dim=-1) for _ in range(2))
    v = torch.randn(*tokens, value_size)
    g, beta = -torch.rand(tokens) / 2, torch.rand(tokens)
    state = torch.randn(batch, heads, key_size, value_size)
    inputs = [tensor.to(device, dtype) for tensor in (q, k, v)]
    inputs += [tensor.to(device, gate_dtype or dtype) for tensor in (g, beta, state)]
    return [tensor.requires_grad_() for tensor in inputs]


def in_float64(tensors):
    return [
        t.detach().to(torch.float64, copy=True).requires_grad_(t.requires_grad) for t in tensors
    ]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, exact):
    """Allows float32 arithmetic, and one rounding to the dtype of each tensor in `actual`."""
    # 64 epsilons cover the sums of up to a few hundred terms in these tests, whose errors grow as
    # the square root of their length. The terms are of order 1 even where their sum is not.
    arithmetic = 64 * torch.finfo(torch.float32).eps
    for index, (result, truth) in enumerate(zip(actual, exact, strict=True)):
        magnitude = max(1.0, truth.abs().max().item()) if truth.numel() else 0.0
        torch.testing.assert_close(
            result.double(),
            truth,
            rtol=torch.finfo(result.dtype).eps / 2,
            atol=arithmetic * magnitude,
            msg=lambda message, index=index: f"tensor {index}: {message}",
        )


def norm_inputs(count, rows, width, device, training=True, dtype=torch.float32):
    shapes = [(rows, width)] * count + [(width,)]
    return tuple(randn(shape, dtype, device).requires_grad_(training) for shape in shapes)
