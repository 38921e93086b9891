"""The gated delta rule as a loop of plain torch. ops.py describes the arguments."""

import torch
from torch import Tensor


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    batch, _, heads, key_size = q.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    if scale is None:
        scale = max(key_size, 1) ** -0.5
    if initial_state is None:
        initial_state = q.new_zeros(batch, heads, key_size, v.shape[-1])

    # Each token's q, k and v are rows, and its decay and beta 1 x 1 matrices.
    rows = [tensor.to(wide)[..., None, :].unbind(1) for tensor in (q, k, v)]
    gates = [tensor[..., None, None].unbind(1) for tensor in (g.to(wide).exp(), beta.to(wide))]
    state = initial_state.to(wide, copy=True)
    outputs = []
    for query, key, value, decay, rate in zip(*rows, *gates, strict=True):
        state = decay * state
        state = torch.addcmul(state, key.mT, rate * (value - key @ state))
        outputs.append((query @ state).squeeze(-2))

    out = scale * torch.stack(outputs, 1) if outputs else torch.zeros_like(v)
    return out.to(v.dtype), state if output_final_state else None
