"""What became of one variation of the example."""

from dataclasses import dataclass
from typing import Literal

Fate = Literal["tried", "refused", "skipped"]


@dataclass(frozen=True)
class Attempt:
    """`detail` is what the operator raised, or why the variation was skipped."""

    subject: str
    variation: str  # Its kind, as `vary` names it.
    description: str
    status: Fate
    detail: str = ""
