"""Autotuning without a clock: the experiment names the winner.

Triton's own code still builds the key, prunes, calls the hooks, resets and restores. The tuner's
cache is neither read nor written, so a call does not depend on the calls before it.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from opvet._hooks import frames
from opvet._hooks.attributes import replaced
from opvet._triton import private
from opvet._triton.experiment import Experiment, KernelCall, Site, Tuning, state

_PLAIN = Experiment()


def _skipped_errors() -> tuple[type[Exception], ...]:
    """The tuner passes over a configuration that raises one of these."""
    return private.OutOfResources, private.CompileTimeAssertionFailure, private.PTXASError


def cause_of(error: BaseException) -> str:
    """On one line, and without the source that the compiler's errors quote."""
    while error.__cause__:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {' '.join(text.split())}"


def innermost(kernel: Any) -> Any:
    """The jitted function under its decorators."""
    while hasattr(kernel.fn, "fn"):
        kernel = kernel.fn
    return kernel


@contextlib.contextmanager
def without_a_clock() -> Iterator[None]:
    original = private.Autotuner.run

    @frames.forwarding
    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        choice = _Choice(tuner, args, kwargs)
        while True:
            try:
                with choice.imposed():
                    result = original(tuner, *args, **kwargs)
            except _skipped_errors() as error:
                if not choice.reject(error):
                    raise
            else:
                choice.record()
                return result

    with replaced(private.Autotuner, run=run):
        yield


class _Choice:
    """Stands in for the tuner's cache during one call."""

    def __init__(self, tuner: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._tuner, self._args, self._kwargs = tuner, args, kwargs
        self._prune: Callable[..., Any] = tuner.prune_configs
        self._bench: Callable[..., Any] = getattr(tuner, private.BENCH)
        self._experiment = state.experiment or _PLAIN
        self._pruned: Sequence[Any] = tuner.configs
        self._tuning: Tuning | None = None
        self._winner: Any = None
        self._rejected: list[Any] = []

    def imposed(self) -> contextlib.ExitStack:
        stand_ins = {"cache": self, "cache_results": False}
        if self._tuner in self._experiment.tunes:
            stand_ins |= {
                "prune_configs": self._trials,
                private.BENCH: self._time,
                "do_bench": _launch_once,
            }
        stack = contextlib.ExitStack()
        stack.enter_context(replaced(self._tuner, **stand_ins))
        stack.enter_context(replaced(state, is_tuned=True))
        return stack

    def __contains__(self, key: Hashable) -> bool:
        self._pruned = frames.invoke(self._prune, self._kwargs)
        usable = [config for config in self._pruned if config not in self._rejected]
        self._tuning = Tuning(self._tuner, key, self._distinct(usable))
        self._winner = self._experiment.choose(self._tuning)
        if self._winner in self._rejected:
            self._winner = usable[0]
        return self._tuner not in self._experiment.tunes

    def __getitem__(self, key: Hashable) -> Any:
        return self._winner

    def __setitem__(self, key: Hashable, config: Any) -> None:
        self._winner = config

    def reject(self, error: Exception) -> bool:
        """Rules the winner out. Whether another is left."""
        self._rejected.append(self._winner)
        if state.experiment and self._tuning:
            state.experiment.rejections.append((self._tuning, self._winner, cause_of(error)))
        return self._tuning is not None and any(c not in self._rejected for c in self._pruned)

    def record(self) -> None:
        if experiment := state.experiment:
            site, kernel = Site.of(self._tuner.base_fn), self._tuner.fn
            experiment.calls.append(
                KernelCall(site, kernel, self._args, self._kwargs, self._pruned)
            )
            if self._tuning:
                experiment.tunings.append((self._tuning, self._winner))

    def _distinct(self, configs: Sequence[Any]) -> Sequence[Any]:
        """Warps and stages mean nothing to the interpreter, unless the kernel takes them."""
        kernel = innermost(self._tuner)
        if isinstance(kernel, private.JITFunction):
            return configs
        taken = [name for name in ("num_warps", "num_stages") if name in kernel.arg_names]
        first: dict[Hashable, Any] = {}
        for config in configs:
            options = (getattr(config, name) for name in taken)
            first.setdefault((repr(config.kwargs), config.pre_hook, *options), config)
        return list(first.values())

    def _trials(self, _kwargs: Mapping[str, Any]) -> list[Any]:
        configs, count = self._distinct(self._pruned), self._experiment.trials
        ends = [*configs[:count], *configs[-count:]]
        trials = [c for c in self._pruned if c in ends or c is self._winner]
        if len(self._pruned) == 1:
            return trials
        # Triton may not time a lone one, and an even number of sign flips or swaps would cancel.
        return trials + [self._winner] * (2 if len(trials) == 1 else 1 - len(trials) % 2)

    def _time(self, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        time = frames.invoke(self._bench, *args, config=config, **kwargs)[0]
        return [time + (config is not self._winner)]


def _launch_once(launch: Callable[[], None], **_options: Any) -> list[float]:
    frames.invoke(launch)
    return [0.0]
