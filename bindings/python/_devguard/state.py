"""Collects the lasting state that has to move together with a stray parameter or buffer."""

import gc
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from _devguard.errors import DeviceError
from _devguard.evidence import Holder
from _devguard.objects import Frame, is_module, is_tensor, members, same_memory
from _devguard.ownership import Owner, find_optimizer, find_owner, state_of

MAX_STRAYS = 16  # Looked up for one call. The rest follow on later calls.
MAX_ALIASES = 1000
_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "ReplicateModule"}


def _optimizers() -> list[Optimizer]:
    # Parameters do not know their optimizers. This runs once for each module that moves.
    found = [o for o in gc.get_objects() if issubclass(type(o), Optimizer)]
    return [o for o in found if "param_groups" in vars(o) and "state" in vars(o)]


def _held(optimizers: list[Optimizer]) -> set[int]:
    return {id(p) for o in optimizers for group in o.param_groups for p in group["params"]}


def _follows_parameter(group: dict[str, Any], key: str, value: object) -> bool:
    # Step counters stay on the CPU unless the update runs as one GPU kernel or graph.
    on_device = key != "step" or group.get("fused") or group.get("capturable")
    return is_tensor(value) and value.is_cpu and bool(on_device)


def _stray_state(optimizer: Optimizer) -> list[torch.Tensor]:
    return [
        value
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.is_cuda
        for key, value in members(optimizer.state.get(parameter)).items()
        if _follows_parameter(group, key, value)
    ]


def _unit(owner: Owner) -> tuple[list[nn.Module], list[torch.Tensor]]:
    """The modules that were left behind with the stray, and their state."""
    if owner.hidden_by:
        module, name = owner.hidden_by
        items = list(members(vars(module)[name]).values())
        modules = list(filter(is_module, items))
        return modules, [*filter(is_tensor, items), *(t for m in modules for t in state_of(m))]
    module = owner.left_behind().module
    # A module that is partly on the GPU may keep some of its children on the CPU on purpose.
    return [module], state_of(module, recurse=all(t.is_cpu for t in state_of(module)))


def _is_distributed(frames: list[Frame], strays: list[torch.Tensor]) -> bool:
    """Whether a running module that DDP or FSDP wraps owns one of the strays as lasting state."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return False
    running = {id(m): m for frame in frames if is_module(m := frame.locals.get("self"))}
    wrappers = [m for m in running.values() if _WRAPPERS & {c.__name__ for c in type(m).__mro__}]
    laid_out = [tensor for wrapper in wrappers for tensor in state_of(wrapper)]
    return any(same_memory(stray, tensor) for stray in strays[:MAX_STRAYS] for tensor in laid_out)


class Survey:
    """`groups` are the tensors to move: each parameter with its optimizer state."""

    def __init__(self, frames: list[Frame], strays: list[torch.Tensor]) -> None:
        self.left_out = False
        self.distributed = _is_distributed(frames, strays)
        self._modules: list[nn.Module] = []
        self._optimizers: list[Optimizer] | None = None
        lasting: dict[int, torch.Tensor] = {}
        for stray in strays[:MAX_STRAYS]:
            if id(stray) in lasting:
                continue
            held = find_optimizer(frames, stray)
            tensors = (
                _stray_state(held[0]) if held else self._with(stray, find_owner(frames, stray))
            )
            lasting |= {id(tensor): tensor for tensor in tensors}
        # `parameter.data` is a second tensor on the same memory, and has to go along.
        known = list(lasting.values())
        for stray in strays[:MAX_ALIASES]:
            if any(same_memory(stray, tensor) for tensor in known):
                lasting[id(stray)] = stray
        self.groups = [[t, *self._optimizer_state(t)] for t in lasting.values() if t.is_cpu]

    def settle(self) -> None:
        """Do what nn.Module.to() does after a move."""
        for module in self._modules:
            for layer in module.modules():
                if isinstance(layer, nn.RNNBase):
                    layer.flatten_parameters()

    def _all_optimizers(self) -> list[Optimizer]:
        if self._optimizers is None:
            self._optimizers = _optimizers()
        return self._optimizers

    def _with(self, stray: torch.Tensor, owner: Owner | None) -> list[torch.Tensor]:
        if owner is None:
            return [stray] if isinstance(stray, nn.Parameter) else []
        if owner.holder == Holder.PLAIN_ATTRIBUTE:
            return []
        modules, tensors = _unit(owner)
        self._modules += modules
        trainable = [tensor for tensor in tensors if tensor.requires_grad]
        held = _held(self._all_optimizers()) if trainable else set()
        if trainable and held.isdisjoint(map(id, trainable)):
            if not held.isdisjoint(map(id, state_of(owner.root.module))):
                self.left_out = True
            elif owner.hidden_by:
                _OptimizerWatch(owner, trainable[0])
        return tensors

    def _optimizer_state(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return [
            value
            for optimizer in (self._all_optimizers() if tensor.requires_grad else ())
            if tensor in optimizer.state
            for group in optimizer.param_groups
            if any(parameter is tensor for parameter in group["params"])
            for key, value in optimizer.state[tensor].items()
            if _follows_parameter(group, key, value)
        ]


class _OptimizerWatch:
    """Unregistered layers that were migrated before there was an optimizer would never train."""

    def __init__(self, owner: Owner, parameter: torch.Tensor) -> None:
        self._model, self._parameter = weakref.ref(owner.root.module), weakref.ref(parameter)
        self._name = type(owner.root.module).__name__ + owner.member.path_from(owner.root)
        self._done = False
        register_optimizer_step_pre_hook(self)

    def __call__(self, optimizer: Optimizer, *arguments: object) -> None:
        model, parameter = self._model(), self._parameter()
        if self._done or model is None or parameter is None or parameter.grad is None:
            return
        if _held([optimizer]).isdisjoint(map(id, state_of(model))):
            return
        if id(parameter) not in _held(_optimizers()):
            raise DeviceError(
                f"devguard: {self._name} sits in a plain container, so this optimizer holds the "
                "rest of the model but would never train it. Use nn.ModuleList or nn.ModuleDict."
            )
        self._done = True
