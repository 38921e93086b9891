"""Shows each finding of docs/trial.md in plain torch: python -m tools.trial.confirm torchvision"""

import argparse
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tools.trial import setting
from tools.trial.cases import LIBRARIES, Case, is_early_liger

Claims = Iterator[tuple[str, bool]]


def torchvision(cases: dict[str, Case]) -> Claims:
    for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d"):
        case = cases[name]
        x, *rest = _detached(case)
        kwargs = {key: value.detach() for key, value in case.kwargs.items()}
        with forward_ad.dual_level():
            result = case.fn(forward_ad.make_dual(x, torch.ones_like(x)), *rest, **kwargs)
            dropped = forward_ad.unpack_dual(result).tangent is None
        yield f"{name} drops the tangent in silence", dropped

    for name in ("roi_align", "ps_roi_align"):
        x, boxes, size = _detached(case := cases[name])
        result = case.fn(x, boxes.requires_grad_(), size)
        (gradient,) = torch.autograd.grad(result.sum(), boxes, allow_unused=True)
        moved = case.fn(x, boxes + torch.tensor([0, 0.01, 0.01, 0.01, 0.01]), size)
        yield f"{name} gives its boxes no gradient", gradient is None and not moved.equal(result)

    for name in ("complete_box_iou", "complete_box_iou_loss"):
        first, second = (boxes.double() for boxes in _detached(cases[name]))
        inputs = (first.requires_grad_(), second)
        passes = torch.autograd.gradcheck(cases[name].fn, inputs, raise_exception=False)
        yield f"{name} fails gradcheck in float64", not passes

    first, second = _detached(case := cases["rotated_box_iou"])
    result = case.fn(first.requires_grad_(), second, **case.kwargs)
    (gradient,) = torch.autograd.grad(result.sum(), first, allow_unused=True)
    yield "box_iou gives rotated boxes no gradient", gradient is None
    try:
        torch.ops.torchvision.box_iou_rotated(first.detach().to("meta"), second.to("meta"))
        has_fake = True
    except NotImplementedError:
        has_fake = False
    yield "box_iou_rotated has no fake kernel", not has_fake

    # The operator is linear in x, so the sum of x times its gradient must be the result.
    x = torch.arange(16.0, dtype=torch.float64).view(1, 1, 4, 4).requires_grad_()
    whole_image = torch.tensor([[0.0, 0, 0, 4, 4]], dtype=torch.float64)
    result = importlib.import_module("torchvision.ops").ps_roi_pool(x, whole_image, 1).sum()
    implied = (torch.autograd.grad(result, x)[0] * x).sum()
    claim = (
        f"ps_roi_pool gives {result:g} at the image's edge, and its gradient implies {implied:g}"
    )
    yield claim, not torch.isclose(result, implied)


def liger_kernel(cases: dict[str, Case]) -> Claims:
    if is_early_liger():
        a, b = (tensor.clone().requires_grad_() for tensor in _detached(cases["swiglu"]))
        result, before = cases["swiglu"].fn(a, b), (a.clone(), b.clone())
        result.sum().backward()
        yield "swiglu's backward overwrites a and b", not any(map(torch.equal, (a, b), before))

    logits, *rest = _detached(cases["cross_entropy"])
    before_forward = logits.clone()
    loss, *_ = cases["cross_entropy"].fn(logits.requires_grad_(), *rest)
    yield "cross_entropy's forward overwrites the logits", not logits.equal(before_forward)
    before_backward = logits.clone()
    torch.autograd.grad(2 * loss, logits)
    yield "cross_entropy's backward overwrites them again", not logits.equal(before_backward)

    for name in ("cross_entropy", "fused_linear_cross_entropy"):
        x, *rest = _detached(cases[name])
        results = cases[name].fn(x.requires_grad_(), *rest)
        loss = 2 * (results[0] if isinstance(results, tuple) else results)
        first = torch.autograd.grad(loss, x, retain_graph=True)[0].clone()
        (second,) = torch.autograd.grad(loss, x)
        yield f"{name}'s second backward doubles the gradient", second.allclose(2 * first)


def _detached(case: Case) -> list[Any]:
    return [arg.detach().clone() if isinstance(arg, Tensor) else arg for arg in case.args]


def main() -> int:
    libraries = {"torchvision": torchvision, "liger-kernel": liger_kernel}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=libraries)
    library = parser.parse_args().library
    setting.prepare(library)
    claims = list(libraries[library]({case.name: case for case in LIBRARIES[library]()}))
    for claim, holds in claims:
        print("confirmed" if holds else "NOT CONFIRMED", claim, sep=": ")
    return 0 if all(holds for _, holds in claims) else 1


if __name__ == "__main__":
    sys.exit(main())
