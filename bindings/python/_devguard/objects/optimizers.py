"""The program's optimizers and their state. A parameter does not know who trains it."""

import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from _devguard.objects.values import fields, is_tensor, members
from _devguard.source.frames import Frame

_known: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def watch() -> None:
    # torch calls this for every optimizer that is made, copied or unpickled.
    prepare = Optimizer._patch_step_function

    @functools.wraps(prepare)
    def remember(self: Optimizer) -> None:
        _known[id(self)] = self
        prepare(self)

    Optimizer._patch_step_function = remember  # type: ignore[method-assign]


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


@functools.cache
def _find_earlier_ones() -> None:
    """Searches all objects once, and only if an optimizer may be older than the guard."""
    if _were_made_earlier:
        _known.update({id(o): o for o in gc.get_objects() if issubclass(type(o), Optimizer)})


# torch marks the step() of each class of which it has made an instance.
_were_made_earlier = any(
    "hooked" in fields(vars(cls).get("step")) for cls in _subclasses(Optimizer)
)


def every_optimizer() -> list[Optimizer]:
    _find_earlier_ones()
    return [found for reference in _known.valuerefs() if (found := reference()) is not None]


def is_optimizer(value: object) -> bool:
    return issubclass(type(value), Optimizer)


def parameters_of(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
    """Each with its group. An optimizer may be half built, or wrap another."""
    groups = fields(optimizer).get("param_groups")
    for group in groups if type(groups) is list else ():
        parameters = members(group).get("params")
        for parameter in parameters if type(parameters) is list else ():
            if is_tensor(parameter):
                yield group, parameter


def state_for(optimizer: Optimizer, parameter: torch.Tensor) -> dict[Any, Any]:
    state: Any = fields(optimizer).get("state")
    entry = dict.get(state, parameter) if issubclass(type(state), dict) else None
    return entry if issubclass(type(entry), dict) else {}  # type: ignore[return-value]


def host_state(group: dict[str, Any], state: dict[Any, Any]) -> dict[Any, torch.Tensor]:
    """What is on the CPU, and belongs wherever its parameter is."""
    # Step counters stay on the CPU unless the update runs as one GPU kernel or graph.
    steps_too = group.get("fused") or group.get("capturable")
    return {
        key: value
        for key, value in members(state).items()
        if is_tensor(value) and value.is_cpu and (steps_too or key != "step")
    }


def stray_state(optimizer: Optimizer) -> Iterator[tuple[torch.Tensor, dict[Any, Any], Any]]:
    """For each tensor that a GPU parameter has left behind: the parameter, dict and key."""
    for group, parameter in parameters_of(optimizer):
        state = state_for(optimizer, parameter)
        for key in host_state(group, state) if parameter.is_cuda else ():
            yield parameter, state, key


def running_optimizers(frames: list[Frame]) -> list[Optimizer]:
    selves: list[Any] = [frame.instance for frame in frames]
    return list({id(value): value for value in selves if is_optimizer(value)}.values())


def find_optimizer(frames: list[Frame], tensor: object) -> tuple[Optimizer, str] | None:
    """The running optimizer that has the tensor in its state, and its key there."""
    for optimizer in running_optimizers(frames):
        for _, parameter in parameters_of(optimizer):
            for key, value in members(state_for(optimizer, parameter)).items():
                if value is tensor:
                    return optimizer, key
    return None


class StateCopies:
    """Replaces stray state in the running optimizers, and in the lists of their step."""

    def __init__(self, frames: list[Frame], lists: list[list[Any]]) -> None:
        self._lists = lists
        self._places = [place for o in running_optimizers(frames) for place in stray_state(o)]
        self._originals = {id(state[key]): state[key] for _, state, key in self._places}
        self._copies: dict[int, torch.Tensor] = {}
        self.originals = list(self._originals.values())

    def covers(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._originals

    def make(self) -> list[list[Any]]:
        """The lists with the copies in them. Nothing of the program's changes yet."""
        for parameter, state, key in self._places:
            self._copies[id(state[key])] = state[key].to(parameter.device)
        return [self._with_copies(column) for column in self._lists]

    def commit(self) -> None:
        for _, state, key in self._places:
            state[key] = self._copies[id(state[key])]
        for column in self._lists:
            column[:] = self._with_copies(column)

    def _with_copies(self, column: list[Any]) -> list[Any]:
        return [self._copies.get(id(item), item) for item in column]
