"""The thing under test, made repeatable: every run starts from the same state, on fresh copies."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opvet._hooks import tree
from opvet._model.errors import OpvetError
from opvet._subject import guard, modules, settings
from opvet._subject.copies import Copy, copy_all
from opvet._subject.identity import identify
from opvet._subject.modules import ModuleState
from opvet._subject.randomness import RandomState
from opvet._subject.sample import Sample


class Raised(Exception):
    """The operator raised. Its own exception is `error`."""

    def __init__(self, error: Exception) -> None:
        lines = str(error).strip().splitlines()
        super().__init__(type(error).__name__ + (f": {lines[0]}" if lines else ""))
        self.error = error


class ForwardRaised(Raised):
    pass


class BackwardRaised(Raised):
    pass


@contextlib.contextmanager
def blaming(kind: type[Raised]) -> Iterator[None]:
    """Marks what the enclosed code raises as the operator's doing."""
    try:
        yield
    except (OpvetError, Raised):
        raise
    except Exception as error:
        raise kind(error) from error


@dataclass(frozen=True)
class Run:
    """One forward, and the way to its backward."""

    inputs: Mapping[str, Copy]
    output: Any
    # The tensors in the output, and the inputs that autograd saw overwritten, as "x (written)".
    results: Mapping[str, Tensor]
    state: ModuleState
    leaked_settings: dict[str, str]  # The subject's.

    @property
    def differentiable(self) -> dict[str, Tensor]:
        return {name: result for name, result in self.results.items() if result.requires_grad}

    def backward(
        self,
        cotangents: Mapping[str, Tensor],
        wrt: Sequence[str],
        *,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> dict[str, Tensor | None]:
        """The gradients of the inputs `wrt`. Backward gets the cotangents themselves, uncopied."""
        with (
            self.state.applied(),
            settings.restored(self.leaked_settings, "backward"),
            blaming(BackwardRaised),
        ):
            gradients = torch.autograd.grad(
                [self.results[name] for name in cotangents],
                [self.inputs[name].leaf for name in wrt],
                list(cotangents.values()),
                retain_graph=retain_graph or create_graph,
                create_graph=create_graph,
                allow_unused=True,
            )
        return dict(zip(wrt, gradients, strict=True))


class Subject:
    def __init__(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], seed: int) -> None:
        self.identity = identify(fn, args, kwargs)
        self.name = self.identity.name
        self.backward_location = self.identity.backward_location or self.identity.location
        names, module = self.identity.argument_names, self.identity.module
        # A parameter that is called like an argument is told apart as `self.weight`.
        self.module_tensors = {
            f"self.{name}" if name in names or name in kwargs else name: tensor
            for name, tensor in (modules.own_tensors(module) if module is not None else {}).items()
        }
        rows = modules.padding_rows(module) if module is not None else {}
        # The row of a parameter that is a constant by contract, by the parameter's name.
        self.constant_rows = {
            k: rows[id(t)] for k, t in self.module_tensors.items() if id(t) in rows
        }
        self.example = Sample.of(names, args, kwargs, self.module_tensors)
        reachable = [module, *self.example.values.values()]
        if module is None and self.identity.operator is None:
            reachable += modules.captured_by(fn)
        self._modules = [value for value in reachable if isinstance(value, nn.Module)]
        self._stateful = [*reachable, *(p for m in self._modules for p in m.parameters())]
        self._random = RandomState.seeded(seed, self._stateful)
        # The global settings that some run has left changed, each with how. They were put back.
        self.leaked_settings: dict[str, str] = {}

    @property
    def has_modules(self) -> bool:
        return bool(self._modules)

    @property
    def captured(self) -> list[Tensor]:
        """The tensors within the operator's reach that are no inputs, such as a closure's."""
        inputs = set(map(id, self.example.values.values()))
        return [v for v in self._stateful if isinstance(v, Tensor) and id(v) not in inputs]

    def sample_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sample:
        """Another call, which may pass more or fewer of the declared parameters."""
        names = self.identity.argument_names
        names = [*names, *(p.name for p in self.identity.parameters[len(names) :])]
        return Sample.of(names[: len(args)], args, kwargs, self.module_tensors)

    def random_state(self, seed: int | None = None) -> RandomState:
        """Of the generators within the operator's reach: as they are, or as `seed` sets them."""
        if seed is None:
            return RandomState(self._stateful)
        return RandomState.seeded(seed, self._stateful)

    def draws_random_numbers(self, sample: Sample) -> bool:
        """Whether forward advances a generator. Raises ForwardRaised."""
        self.run(sample)
        return not all(self.random_state().agreement(self._random))

    def calling(self, fn: Callable[..., Any]) -> "Subject":
        """The same subject, with `fn` called in the operator's place."""
        twin = copy.copy(self)
        twin.identity = dataclasses.replace(self.identity, call=fn)
        return twin

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Encloses all runs. Afterwards the random generators are as they were."""
        with (
            RandomState(self._stateful).restored_after(),
            torch.inference_mode(False),
            torch.enable_grad(),
            guard.cushioned(),
        ):
            yield

    def run(
        self,
        sample: Sample,
        inputs: Mapping[str, Copy] | None = None,
        *,
        random: RandomState | None = None,
        after: Run | None = None,
    ) -> Run:
        """Calls the operator on `inputs`, by default fresh copies of the sample's tensors.

        It starts from the same state each time, unless it is given other `random` numbers, or is
        to find the modules' attributes as they were `after` an earlier run.
        """
        inputs = copy_all(sample.tensors) if inputs is None else inputs
        tensors = {name: copy.tensor for name, copy in inputs.items()}
        histories = {name: tensor.grad_fn for name, tensor in tensors.items()}
        with blaming(ForwardRaised):
            output, state = self.call(sample.replace(tensors), random=random, after=after)
        results = tree.tensors_in(output, "result")
        returned = set(map(id, results.values()))
        for name, tensor in tensors.items():
            if id(tensor) not in returned and _history_changed(tensor, histories[name]):
                results[f"{name} (written)"] = tensor
        return Run(inputs, output, results, state, self.leaked_settings)

    def call(
        self,
        sample: Sample,
        fn: Callable[..., Any] | None = None,
        *,
        random: RandomState | None = None,
        after: Run | None = None,
    ) -> tuple[Any, ModuleState]:
        """Calls the operator, or `fn` in its place, on the sample's very tensors."""
        before = ModuleState(self._modules)
        # The buffers of modules that are merely within reach are no inputs, yet must not change.
        lent = {id(b): b.clone() for module in self._bystanders() for b in module.buffers()}
        lent.update((id(t), sample.values[name]) for name, t in self.module_tensors.items())
        args, kwargs = sample.arguments()
        (random or self._random).restore()
        try:
            if after is not None:
                after.state.restore()
            before.substitute(lent)
            with settings.restored(self.leaked_settings, "forward"):
                return (fn or self.identity.call)(*args, **kwargs), ModuleState(self._modules)
        finally:
            before.restore()

    @property
    def modules(self) -> list[nn.Module]:
        """The subject if it is a module, and those that it is handed or can reach."""
        return self._modules

    def _bystanders(self) -> list[nn.Module]:
        return [module for module in self._modules if module is not self.identity.module]


def _history_changed(tensor: Tensor, before: Any) -> bool:
    return tensor.requires_grad and tensor.grad_fn is not before
