"""How a forward is declared and called."""

from collections.abc import Sequence
from dataclasses import dataclass

from opvet._fuzz.program import Extra, Returns, Scale

# The tensors after `x`, as the body names them, and how a caller packs them into `y`.
_EXTRAS: dict[Extra, tuple[tuple[str, ...], str]] = {
    "none": ((), ""),
    "positional": (("y",), "{}"),
    "keyword": (("y",), "{}"),
    "list": (("y[0]", "y[1]"), "[{}, {}]"),
    "dict": (('y["a"]', 'y["b"][0]'), '{{"a": {}, "b": ({},)}}'),
}
# How the results are packed, and how a caller unpacks them.
_RESULTS: dict[Returns, tuple[str, str]] = {
    "tensor": ("{0}", "{0} = {call}"),
    "tuple": ("{0}, {1}", "{0}, {1} = {call}"),
    "dict": ('{{"out": {0}, "more": {1}}}', "{0}, {1} = {call}.values()"),
    "constant": ("{0}, None, 3", "{0} = {call}[0]"),
}


@dataclass(frozen=True)
class Signature:
    extra: Extra = "none"
    scale: Scale = "none"
    returns: Returns = "tensor"

    @property
    def tensors(self) -> tuple[str, ...]:
        return ("x", *_EXTRAS[self.extra][0])

    @property
    def results(self) -> int:
        return 2 if self.returns in ("tuple", "dict") else 1

    @property
    def first_result(self) -> str:
        """What follows the result to pick its first tensor."""
        return {"tensor": "", "dict": '["out"]'}.get(self.returns, "[0]")

    def features(self) -> set[str]:
        present = {
            "several-arguments": self.extra != "none",
            "keyword-argument": "keyword" in (self.extra, self.scale),
            "constant-argument": self.scale != "none",
            "several-results": self.returns != "tensor",
        }
        return {name for name, there in present.items() if there}

    def parameters(self) -> str:
        positional, keywords = self._sorted("x", "y", "scale")
        return ", ".join(["self", *positional, *["*"] * bool(keywords), *keywords])

    def pack(self, tensors: Sequence[str], scale: float) -> tuple[list[str], dict[str, str]]:
        return self._sorted(tensors[0], _EXTRAS[self.extra][1].format(*tensors[1:]), str(scale))

    def arguments(self, tensors: Sequence[str], scale: float) -> str:
        positional, keywords = self.pack(tensors, scale)
        return ", ".join([*positional, *(f"{name}={value}" for name, value in keywords.items())])

    def returning(self, first: str, second: str) -> str:
        return "return " + _RESULTS[self.returns][0].format(first, second)

    def unpacking(self, call: str, names: Sequence[str]) -> str:
        return _RESULTS[self.returns][1].format(*names, call=call)

    def _sorted(self, x: str, y: str, scale: str) -> tuple[list[str], dict[str, str]]:
        given = [("y", y, self.extra), ("scale", scale, self.scale)]
        positional = [value for _, value, kind in given if kind not in ("none", "keyword")]
        return [x, *positional], {name: value for name, value, kind in given if kind == "keyword"}
