"""What a worker is asked and what it answers. None of it holds anything of torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Probe:
    """Asks how to call the user's operator. Any other request is the text of a script."""

    operator: str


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
