"""What a worker sends back. It crosses a process boundary, so it holds nothing of torch."""

from dataclasses import dataclass

from opvet._fuzz.program import Operator


@dataclass(frozen=True)
class Environment:
    torch_version: str
    operator: Operator | None


@dataclass(frozen=True)
class Raised:
    line: int  # At the script's top level.
    compared: bool  # The script's own comparison raised, and not torch.
    kind: str
    message: str
    function: str  # The innermost of torch's.


@dataclass(frozen=True)
class Outcome:
    raised: Raised | None
