"""Finds the module that a tensor belongs to, among those that the running frames can see."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import nn
from torch.optim import Optimizer

from _devguard.evidence import Holder
from _devguard.objects import Frame, is_module, is_tensor, members, same_memory


@dataclass(frozen=True, eq=False)
class Member:
    """A module, and the way to it from the outermost one."""

    module: nn.Module
    parent: "Member | None" = None
    step: str = ""  # ".encoder", "[2]"
    plain: str = ""  # The parent's attribute, if that is a plain container.

    def lineage(self) -> list["Member"]:
        """Outermost first."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    def path_from(self, ancestor: "Member") -> str:
        lineage = self.lineage()
        return "".join(member.step for member in lineage[lineage.index(ancestor) + 1 :])


@dataclass(frozen=True)
class Owner:
    holder: Holder
    member: Member
    step: str  # From the member to the tensor.
    # The module and attribute that hide the tensor from .to(), if any do.
    hidden_by: tuple[nn.Module, str] | None = None

    @property
    def root(self) -> Member:
        return self.member.lineage()[0]

    def left_behind(self) -> Member:
        """The largest module around the tensor that is all on the CPU, or else its own."""
        whole = (m for m in self.member.lineage() if all(t.is_cpu for t in state_of(m.module)))
        return next(whole, self.member)


def state_of(module: nn.Module, recurse: bool = True) -> list[torch.Tensor]:
    # Not module.parameters(), which a subclass may override.
    found = [*module._parameters.values(), *module._buffers.values()]
    tensors = [tensor for tensor in found if tensor is not None]
    for child in list(nn.Module.modules(module))[1:] if recurse else ():
        tensors += state_of(child, recurse=False)
    return tensors


def _step(parent: nn.Module, name: str) -> str:
    if name.isidentifier() and not isinstance(parent, nn.ModuleDict):
        return f".{name}"
    return f"[{name}]" if name.isdigit() else f"[{name!r}]"


def _containers(module: nn.Module) -> Iterator[tuple[str, object]]:
    return ((name, value) for name, value in vars(module).items() if name not in _TORCH_MEMBERS)


_TORCH_MEMBERS = frozenset(vars(nn.Module()))


def _walk(frames: list[Frame]) -> list[Member]:
    """Each module once, under its outermost owner, and by a registered way if there is one."""
    running = [frame.locals.get("self") for frame in reversed(frames)]
    nearby = [value for frame in frames for value in frame.variables().values()]
    found: dict[int, Member] = {}
    for root in filter(is_module, running + nearby):
        registered, plain = deque([Member(root)]), deque[Member]()
        while registered or plain:
            member = (registered or plain).popleft()
            if found.setdefault(id(member.module), member) is not member:
                continue
            for name, child in member.module._modules.items():
                if is_module(child):
                    registered.append(Member(child, member, _step(member.module, name)))
            for name, container in _containers(member.module):
                for key, child in () if is_module(container) else members(container).items():
                    if is_module(child):
                        plain.append(Member(child, member, f".{name}[{key!r}]", name))
    return list(found.values())


def _registered_owner(member: Member, name: str) -> Owner:
    step = _step(member.module, name)
    hidden = next((m for m in member.lineage() if m.plain), None)
    if hidden is None or hidden.parent is None:
        return Owner(Holder.MODULE_STATE, member, step)
    is_dict = isinstance(vars(hidden.parent.module)[hidden.plain], dict)
    holder = Holder.PLAIN_DICT if is_dict else Holder.PLAIN_LIST
    return Owner(holder, member, step, (hidden.parent.module, hidden.plain))


def find_optimizer(frames: list[Frame], tensor: object) -> tuple[Optimizer, str] | None:
    """The running optimizer that has the tensor in its state, and its key there."""
    for frame in frames:
        optimizer = frame.locals.get("self")
        if not issubclass(type(optimizer), Optimizer):
            continue
        for state in optimizer.state.values():  # type: ignore[union-attr]
            for key, value in members(state).items():
                if value is tensor:
                    return cast(Optimizer, optimizer), key
    return None


def find_owner(frames: list[Frame], tensor: object) -> Owner | None:
    if not is_tensor(tensor):
        return None
    modules = _walk(frames)
    for member in modules:
        for name, state in (member.module._parameters | member.module._buffers).items():
            if same_memory(state, tensor):
                return _registered_owner(member, name)
    for member in modules:
        for name, value in _containers(member.module):
            hidden_by = (member.module, name)
            if same_memory(value, tensor):
                return Owner(Holder.PLAIN_ATTRIBUTE, member, f".{name}", hidden_by)
            for key, item in members(value).items():
                if issubclass(type(item), nn.Parameter) and same_memory(item, tensor):
                    is_dict = isinstance(value, dict)
                    holder = Holder.PARAMETER_DICT if is_dict else Holder.PARAMETER_LIST
                    return Owner(holder, member, f".{name}[{key!r}]", hidden_by)
    return None
