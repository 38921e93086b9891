"""A trial of a subject that runs on ranks: its cost and its branches are measured there."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from opvet._compare.trial import Trial
from opvet._core.case import Case
from opvet._core.coverage import Coverage, Tracer
from opvet._core.rehearsal import Cost, Rehearsal, rehearse
from opvet._hooks import frames
from opvet._ranks import control
from opvet._ranks.call import Call
from opvet._ranks.matching import RankFault
from opvet._ranks.messages import Probe, Trace

# A call of the ranks takes about as long as this many allocations. Its collectives are not counted
# one by one, or the functions that have most of them would get the fewest variations.
_CALL = 700


@dataclass(frozen=True)
class RankTrial(Trial):
    @classmethod
    def of(cls, trial: Trial) -> "RankTrial":
        return cls(**{f.name: getattr(trial, f.name) for f in dataclasses.fields(trial)})

    @property
    def example(self) -> "RankTrial":
        return self.parent.example if isinstance(self.parent, RankTrial) else self

    @functools.cached_property
    def calls(self) -> list[Call]:
        """Those that one forward makes of sharded functions, as far as it gets."""
        with control.recording() as calls:
            self.executor.attempt(self.case)
        return calls

    @functools.cached_property
    def constants(self) -> list[int]:
        _, traces, _ = self._traced(self.case, None, "constants")
        return list(dict.fromkeys(number for trace in traces for number in trace.constants))

    def rehearse(self, case: Case, tracer: Tracer | None = None) -> Rehearsal:
        found, traces, calls = self._traced(case, tracer, "trace")
        # Ranks that are stuck have not refused the case, so the reference is still asked.
        if self.reference is not None and found.refusal and found.raised == RankFault.__name__:
            answer = rehearse(self.executor.calling(self.reference), case)
            accepts = answer.finite and not answer.refusal
            found = dataclasses.replace(found, reference_accepts=accepts)
        sizes = [size for trace in traces for size in trace.sizes]
        calls = 0 if found.backward_raised else calls  # It is worth judging, whatever the budget.
        theirs = Cost(max(sizes, default=0), sum(sizes), len(sizes) + _CALL * calls)
        coverages = (trace.coverage for trace in traces)
        return dataclasses.replace(
            found,
            cost=Cost(*map(max, found.cost, theirs)),
            coverage=functools.reduce(Coverage.__or__, coverages, found.coverage),
        )

    def on_one_rank(self, *args: Any, **kwargs: Any) -> Any:
        """The subject itself, as a reference."""
        with control.changed(world_size=1):
            return frames.invoke(self.executor.fn, *args, **kwargs)

    def _traced(
        self, case: Case, tracer: Tracer | None, probe: Probe
    ) -> tuple[Rehearsal, list[Trace], int]:
        with control.recording(probe) as calls:
            found = super().rehearse(case, tracer)
        steps = [step for call in calls for step in call.steps.values()]
        traces = [answer.trace for step in steps for answer in step.answers if answer.trace]
        return found, traces, len(calls)
