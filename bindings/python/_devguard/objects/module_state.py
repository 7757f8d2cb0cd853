"""Collects the state that has to move together with a stray parameter or buffer."""

import weakref
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from _devguard.errors import DeviceError
from _devguard.objects import lazy_modules, optimizers
from _devguard.objects.ownership import Holder, Owner, contents, find_owner, modules_of, state_of
from _devguard.objects.values import fields, is_module, registered, same_memory
from _devguard.source.frames import Frame
from _devguard.torch_internals import BUFFERS, MODULE_MOVER, PARAMETERS, is_replica

MAX_STRAYS = 16  # How many are looked up for one call. Later calls move the rest.
MAX_ALIASES = 1000
_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "ReplicateModule"}

# The modules that were met by a repair inside a checkpointed function, by id.
_checkpointed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def _held(holders: list[Optimizer]) -> set[int]:
    return {id(parameter) for o in holders for _, parameter in optimizers.parameters_of(o)}


def _unit(owner: Owner) -> tuple[list[nn.Module], list[torch.Tensor]]:
    """The modules that were left behind with the stray, and their state."""
    if owner.hidden_by:
        module, name = owner.hidden_by
        items = [item for _, item in contents(fields(module)[name])]
        modules = list(filter(is_module, items))
        parameters = [item for item in items if type(item) is nn.Parameter]
        return modules, [*parameters, *(t for m in modules for t in state_of(m))]
    module = owner.left_behind().module
    # A module that is partly on the GPU may keep some of its children on the CPU on purpose.
    return [module], state_of(module, recurse=all(t.is_cpu for t in state_of(module)))


def _holdings_of_parameters(models: list[nn.Module]) -> Iterator[object]:
    """Each parameter, once for each reference that a layer or an optimizer has to it."""
    for layer in {id(layer): layer for model in models for layer in modules_of(model)}.values():
        yield from registered(layer, PARAMETERS).values()
        if issubclass(type(layer), nn.RNNBase):
            yield from fields(layer).get("_flat_weights", ())
    for optimizer in optimizers.every_optimizer():
        for _, parameter in optimizers.parameters_of(optimizer):
            yield parameter
            if optimizers.state_for(optimizer, parameter):
                yield parameter


def _is_distributed(frames: list[Frame], strays: list[torch.Tensor]) -> bool:
    """Whether a running module that DDP or FSDP wraps has a stray as a parameter or buffer."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return False
    running = {id(m): m for frame in frames if is_module(m := frame.instance)}
    wrappers = [m for m in running.values() if _WRAPPERS & {c.__name__ for c in type(m).__mro__}]
    laid_out = [tensor for wrapper in wrappers for tensor in state_of(wrapper)]
    return any(same_memory(stray, tensor) for stray in strays[:MAX_STRAYS] for tensor in laid_out)


class Survey:
    """`groups` are the tensors to move: each parameter with its optimizer state.

    `state` has the parameters and buffers among them, and a buffer once for each of its names.
    `attributes` has the strays that a running module holds as plain attributes.
    `references` counts, by id, the references to each that would follow it to the GPU had its
    module been moved. A tensor that has any other is also someone else's.
    """

    def __init__(self, frames: list[Frame], strays: list[torch.Tensor]) -> None:
        self.left_out = self.stale = self.drawn_on_host = self.has_module = False
        self.state: list[torch.Tensor] = []
        self.distributed = _is_distributed(frames, strays)
        self.attributes: list[torch.Tensor] = []
        self.references: Counter[int] = Counter()
        self._modules: list[nn.Module] = []
        self._roots: dict[int, nn.Module] = {}
        self._owners: set[int] = set()  # The modules around the strays, and their optimizers.
        lasting: dict[int, torch.Tensor] = {}
        for stray in strays[:MAX_STRAYS]:
            if id(stray) not in lasting:
                lasting |= {id(tensor): tensor for tensor in self._with(frames, stray)}
        # `parameter.data` is a second tensor on the same memory, and has to go along.
        known = list(lasting.values())
        for stray in strays[:MAX_ALIASES]:
            if id(stray) not in lasting and any(same_memory(stray, tensor) for tensor in known):
                lasting[id(stray)] = stray
        state = self._optimizer_state([tensor for tensor in known if tensor.requires_grad])
        self.groups = [[t, *state.get(id(t), ())] for t in lasting.values() if t.is_cpu]
        self.running = any(id(frame.instance) in self._owners for frame in frames)
        self._count_references(frames)
        self._callers = [m for frame in frames if is_module(m := frame.instance)]
        self.in_checkpoint = any(frame.module == "torch.utils.checkpoint" for frame in frames)

    def note_checkpointing(self, is_inside: bool) -> bool:
        """Whether a checkpointed function has used these modules, now or at an earlier repair."""
        users = {id(module): module for module in [*self._roots.values(), *self._callers]}
        if is_inside:
            _checkpointed.update(users)
        return any(key in _checkpointed for key in users)

    def settle(self, device: str) -> None:
        """Do the rest of what nn.Module.to() does."""
        for tensor in filter(nn.parameter.is_lazy, self.state):
            tensor.data = tensor.data.to(device)
        for module in self._modules:
            for layer in modules_of(module):
                if issubclass(type(layer), nn.RNNBase):
                    nn.RNNBase.flatten_parameters(layer)  # type: ignore[arg-type]

    def _with(self, frames: list[Frame], stray: torch.Tensor) -> list[torch.Tensor]:
        if held := optimizers.find_optimizer(frames, stray):
            if id(held[0]) in self._owners:
                return []
            self._owners.add(id(held[0]))
            tensors = [state[key] for _, state, key in optimizers.stray_state(held[0])]
            self.references.update(map(id, tensors))
            return tensors
        owner = find_owner(frames, stray)
        if owner is None:
            loose: list[torch.Tensor] = [stray] if type(stray) is nn.Parameter else []
            self.state += loose
            return loose
        if owner.holder in (Holder.PLAIN_ATTRIBUTE, Holder.DERIVED_ATTRIBUTE):
            self.stale |= owner.holder == Holder.DERIVED_ATTRIBUTE
            self._note_attribute(frames, owner)
            return []
        modules, tensors = _unit(owner)
        # Replicas share what is not registered, and each would move it to a GPU of its own.
        self.distributed |= any(is_replica(member.module) for member in owner.member.lineage())
        self._modules += modules
        self._roots[id(owner.root.module)] = owner.root.module
        self.has_module = True
        self.drawn_on_host |= any(
            lazy_modules.has_drawn_on_host(layer) for m in modules for layer in modules_of(m)
        )
        known = set(map(id, self.state))
        for tensor in tensors:
            if tensor.is_cpu and id(tensor) not in known:
                self.state.append(tensor)
                if issubclass(type(tensor), nn.Parameter):  # Module.to() keeps these tied.
                    known.add(id(tensor))
        self._owners.update(id(member.module) for member in owner.member.lineage())
        trainable = [tensor for tensor in tensors if tensor.requires_grad]
        trained = _held(optimizers.every_optimizer()) if trainable else set()
        if trainable and trained.isdisjoint(map(id, trainable)):
            if not trained.isdisjoint(map(id, state_of(owner.root.module))):
                self.left_out = True
            elif owner.hidden_by:
                _watch_for_optimizer(owner, trainable[0])
        return tensors

    def _note_attribute(self, frames: list[Frame], owner: Owner) -> None:
        module = owner.member.module
        is_running = any(frame.instance is module for frame in frames)
        # A module that moves its own attributes, as a metric does, may share them on purpose.
        if is_running and getattr(type(module), MODULE_MOVER) is getattr(nn.Module, MODULE_MOVER):
            self.attributes.append(owner.tensor)
            self._owners.add(id(module))

    def _optimizer_state(self, parameters: list[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
        found: dict[int, list[torch.Tensor]] = {id(parameter): [] for parameter in parameters}
        for optimizer in optimizers.every_optimizer() if found else ():
            for group, parameter in optimizers.parameters_of(optimizer):
                if id(parameter) in found:
                    state = optimizers.host_state(group, optimizers.state_for(optimizer, parameter))
                    found[id(parameter)] += state.values()
        self.references.update({id(tensor) for tensors in found.values() for tensor in tensors})
        return found

    def _count_references(self, frames: list[Frame]) -> None:
        count = self.references.update
        count(id(tensor) for group in self.groups for tensor in group)
        layers = {id(layer): layer for module in self._modules for layer in modules_of(module)}
        count(map(id, self.state + self.attributes))
        count(set(map(id, self.attributes)))  # The module's own reference.
        # Module.to() would give each name of a buffer its own copy, so only one of them counts.
        count({id(t) for layer in layers.values() for t in registered(layer, BUFFERS).values()})
        count(map(id, _holdings_of_parameters([*self._modules, *self._roots.values()])))
        # The variables of the owner's running methods, and of the library code that they call.
        own = [i for i, frame in enumerate(frames) if id(frame.instance) in self._owners]
        library = next((i for i, frame in enumerate(frames) if frame.is_user), 0)
        lists: dict[int, list[object]] = {}
        for frame in frames[: max(own[-1] + 1 if own else 0, library)]:
            names = set(frame.code.co_varnames).difference(frame.code.co_cellvars)
            values = [frame.locals[name] for name in names if name in frame.locals]
            count(map(id, values))
            if frame.module.startswith("torch.optim."):
                lists |= {id(value): value for value in values if type(value) is list}
        count(id(item) for items in lists.values() for item in items)


# Unregistered layers that were migrated before there was an optimizer would never train. Each
# entry has the model, one of those layers' parameters, and their name.
_unregistered: dict[int, tuple[weakref.ref[nn.Module], weakref.ref[torch.Tensor], str]] = {}
_hooks: list[object] = []


def _watch_for_optimizer(owner: Owner, parameter: torch.Tensor) -> None:
    model = owner.root.module
    name = type(model).__name__ + owner.member.path_from(owner.root)
    _unregistered[id(parameter)] = weakref.ref(model), weakref.ref(parameter), name
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_check_unregistered))


def _check_unregistered(optimizer: Optimizer, *arguments: object) -> None:
    for key, (model_reference, parameter_reference, name) in list(_unregistered.items()):
        model, parameter = model_reference(), parameter_reference()
        if model is not None and parameter is not None:
            if parameter.grad is None or _held([optimizer]).isdisjoint(map(id, state_of(model))):
                continue
            if id(parameter) not in _held(optimizers.every_optimizer()):
                raise DeviceError(
                    f"devguard: {name} sits in a plain container, so this optimizer holds the rest "
                    "of the model but would never train it. Use nn.ModuleList or nn.ModuleDict."
                )
        _unregistered.pop(key, None)
