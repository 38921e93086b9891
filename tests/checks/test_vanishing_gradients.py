"""A softmax saturates at a large width, and what is left of its gradient is rounding."""

import pytest
import torch

from opvet._vary import size_targets
from tests.support.planted import randn
from tests.support.reports import check


@pytest.mark.parametrize("bug", [False, True])
def test_flash_attentions_backward_passes_there_and_a_lost_term_does_not(bug, monkeypatch):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q):
            scores = q @ q.detach().T
            weights = (scores - scores.logsumexp(1, keepdim=True)).exp()
            ctx.save_for_backward(q, weights)
            return weights @ q.detach().cos()

        @staticmethod
        def backward(ctx, grad):
            q, weights = ctx.saved_tensors
            rows = (grad * (weights @ q.cos())).sum(1, keepdim=True)
            return (weights * (grad @ q.cos().T - (0 if bug and q.shape[1] > 4 else rows))) @ q

    def reference(q):
        return (q @ q.detach().T).softmax(1) @ q.detach().cos()

    monkeypatch.setattr(
        size_targets, "targets", lambda size, _: [size_targets.Target((300 if size == 4 else 2,))]
    )
    monkeypatch.setattr(size_targets, "huge", lambda *_: ())
    monkeypatch.setattr("opvet._engine.shrinking.simplest", lambda *_, **__: None)
    x = (randn(3, 4, grad=False) / 2).requires_grad_()
    report = check(Attention, x, reference=reference, only=["reference"], vary=["sizes"])
    assert [finding.code for finding in report.findings] == ["reference-mismatch"] * bug
    assert bug or "inconclusive" in report.results[0].detail
