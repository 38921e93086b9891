"""Whether an operator's answer depends on something other than its arguments."""

from typing import Any

from opvet._checks.baseline import Baseline, forward_answer
from opvet._subject.randomness import RandomState
from opvet._subject.subject import ForwardRaised


def depends_on_seed(baseline: Baseline, seed: int) -> bool:
    """A random operator need not draw the same numbers in another dtype, or as its reference."""
    subject, sample = baseline.subject, baseline.sample
    other = RandomState.seeded(seed + 1, sample.values.values())

    def reseeded(*args: Any, **kwargs: Any) -> Any:
        other.restore()
        return subject.identity.call(*args, **kwargs)

    try:
        run = subject.calling(reseeded).run(sample)
    except ForwardRaised:
        return True
    return any(baseline.disagreements(forward_answer(run, baseline.written)))
