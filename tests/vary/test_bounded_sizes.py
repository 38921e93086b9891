import torch

import opvet
from tests.support.planted import randn


class Pick(torch.autograd.Function):
    """gather lets `logits` have more rows than `labels`, which no caller means."""

    @staticmethod
    def forward(ctx, logits, labels):
        ctx.save_for_backward(logits, labels)
        return logits.gather(1, labels[:, None]).sum()

    @staticmethod
    def backward(ctx, gradient):
        logits, labels = ctx.saved_tensors
        chosen = torch.nn.functional.one_hot(labels, logits.shape[1])
        return torch.ones_like(logits) * chosen * gradient, None


def test_a_mismatch_that_is_accepted_in_one_direction_only_is_not_tried():
    args = (randn(6, 20), torch.tensor([3, 0, 19, 7, 7, 2]))
    report = opvet.check(Pick, args, only=["backward", "gradient"], vary=["sizes"])
    assert not report.findings and any("labels is [9]" in v.description for v in report.variations)
