"""Times several callables in turns, so that a busy machine slows all of them alike."""

import resource
import statistics
import time
from collections.abc import Callable, Mapping

Call = Callable[[], object]
# Gives the seconds that so many calls take.
Timer = Callable[[Call, int], float]

# Thousands of times the cost of reading the clock, and short enough for many turns.
_TURN_SECONDS = 0.01


def cpu_seconds() -> float:
    """Of this process so far, and of the children that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def cpu_time(call: Call, count: int) -> float:
    """The CPU time of the whole process, which leaves out what other programs take."""
    start = time.process_time()
    for _ in range(count):
        call()
    return time.process_time() - start


def interleaved(
    calls: Mapping[str, Call], *, turns: int = 21, timer: Timer = cpu_time
) -> dict[str, float]:
    """Returns the seconds that one call of each takes, as the median over the turns."""
    counts = {name: _calls_per_turn(call, timer) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            samples[name].append(timer(call, counts[name]) / counts[name])
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _calls_per_turn(call: Call, timer: Timer) -> int:
    call()  # The first call may build, load or allocate.
    count = 1
    while timer(call, count) < _TURN_SECONDS:
        count *= 2
    return count
