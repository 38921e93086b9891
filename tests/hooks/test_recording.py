"""Operator and Function records, as `check` gets them."""

import pytest
import torch

from opvet._hooks.recording import recording


@torch.library.custom_op("hooks_test::scale", mutates_args=["seen"])
def scale(x: torch.Tensor, others: list[torch.Tensor], seen: torch.Tensor) -> torch.Tensor:
    for other in others[1:]:
        other.numpy()[0] += 1
    return x * 2


def scale_backward(ctx, grad):
    return grad.mul_(2)


@torch.library.custom_op("hooks_test::double", mutates_args=[])
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_autograd(scale_backward)


def test_an_operators_record_names_its_arguments():
    with recording() as found:
        scale(torch.ones(2), [torch.ones(2), torch.ones(2)], torch.ones(2))
    (call,) = (call for call in found.calls if not call.builtin)
    writes = [(w.argument, w.change, w.declared) for w in call.effects.writes]
    assert writes == [("others[1]", "values", False), ("seen", "none", True)]
    assert (call.kind, call.name) == ("operator", "hooks_test::scale")
    assert call.location.function == "scale"
    assert found.blind_spots == []


def test_a_custom_ops_backward_goes_by_the_operators_name():
    with recording() as found:
        double(torch.ones(2, requires_grad=True)).backward(torch.ones(2))
    calls = [call for call in found.calls if not call.builtin]
    assert [(c.kind, c.name) for c in calls] == [
        ("operator", "hooks_test::double"),
        ("backward", "hooks_test::double"),
    ]
    assert [w.argument for w in calls[1].effects.writes] == ["grad"]


def test_operators_and_functions_come_in_the_order_of_their_return():
    class Wrapper(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x)

    x = torch.ones(2)
    with recording() as found:
        Wrapper.apply(x).add_(1)
    assert [c.name for c in found.calls] == ["hooks_test::double", "Wrapper", "aten::add_.Tensor"]


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.functionalize])
def test_writes_are_seen_under_torch_func(transform):
    x = torch.ones(3, 2)
    with recording() as found:
        transform(lambda t: t.mul_(2))(x)
    assert any(w.change == "values" for call in found.calls for w in call.effects.writes)


def test_it_says_when_it_is_blind():
    torch.autograd._enable_record_function(False)
    try:
        with recording() as found:
            double(torch.ones(2))
    finally:
        torch.autograd._enable_record_function(True)
    assert "switched off" in found.blind_spots[0]
