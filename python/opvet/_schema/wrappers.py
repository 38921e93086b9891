"""Finds the tensors that a wrapper subclass holds."""

from torch import Tensor

Held = dict[str, tuple[Tensor, bool]]


def opened(tensor: Tensor, path: str = "") -> Held:
    """By path of attributes, each tensor that wraps no other, and whether it holds the data.

    The data is in the inner tensors of the wrapper's own shape and dtype, or else in the first. The
    rest, such as offsets, scales and masks, is commonly handed on from an argument to a result,
    and that is no alias.
    """
    inner = _inner(tensor)
    if not inner:
        return {path: (tensor, True)}
    data = list(inner)[:1]
    if len(inner) > 1:
        like = (tensor.dim(), tensor.dtype, tensor.shape)
        data = [name for name, t in inner.items() if (t.dim(), t.dtype, t.shape) == like] or data
    return {
        leaf_path: (leaf, holds_data and name in data)
        for name, held in inner.items()
        for leaf_path, (leaf, holds_data) in opened(held, f"{path}.{name}").items()
    }


def _inner(tensor: Tensor) -> dict[str, Tensor]:
    if type(tensor) is Tensor:
        return {}
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ["elem"]
    values = {name: getattr(tensor, name, None) for name in names}
    return {name: v for name, v in values.items() if isinstance(v, Tensor) and v is not tensor}
