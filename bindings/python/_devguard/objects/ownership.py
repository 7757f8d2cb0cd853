"""Finds the module that a tensor belongs to, among those that the running frames can see."""

import enum
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn

from _devguard.objects.derived import derived_attributes
from _devguard.objects.values import fields, is_module, is_tensor, members, registered, same_memory
from _devguard.source.frames import Frame
from _devguard.torch_internals import BUFFERS, MODULE_MOVER, MODULES, PARAMETERS

MAX_DEPTH = 4  # Of plain containers inside each other.
MAX_CONTENTS = 10_000  # Items looked at in one attribute.


class Holder(enum.Enum):
    """How a module holds a tensor."""

    MODULE_STATE = enum.auto()  # As a parameter or a buffer.
    PLAIN_ATTRIBUTE = enum.auto()
    DERIVED_ATTRIBUTE = enum.auto()  # One that a hook computes, as weight_norm does.
    PLAIN_LIST = enum.auto()  # As the state of a layer in a list or tuple.
    PLAIN_DICT = enum.auto()
    PARAMETER_LIST = enum.auto()  # As a parameter in a plain list or tuple.
    PARAMETER_DICT = enum.auto()
    LIST_OF_LISTS = enum.auto()  # Of nothing but layers.
    NESTED_CONTAINER = enum.auto()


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
    tensor: torch.Tensor
    # The module and attribute that hide the tensor from .to(), if any do.
    hidden_by: tuple[nn.Module, str] | None = None

    @property
    def root(self) -> Member:
        return self.member.lineage()[0]

    def left_behind(self) -> Member:
        """The largest module around the tensor that is all on the CPU, or else its own."""
        whole = (m for m in self.member.lineage() if all(t.is_cpu for t in state_of(m.module)))
        return next(whole, self.member)


def modules_of(module: nn.Module) -> list[nn.Module]:
    # Not module.modules(), which a subclass may override.
    found, seen = [module], {id(module)}
    for parent in found:
        for child in registered(parent, MODULES).values():
            if is_module(child) and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def _own_state(module: nn.Module) -> dict[str, torch.Tensor]:
    found = registered(module, PARAMETERS) | registered(module, BUFFERS)
    return {name: value for name, value in found.items() if is_tensor(value)}


def state_of(module: nn.Module, recurse: bool = True) -> list[torch.Tensor]:
    modules = modules_of(module) if recurse else [module]
    return [tensor for each in modules for tensor in _own_state(each).values()]


def _step(parent: nn.Module, name: str) -> str:
    if name.isidentifier() and not issubclass(type(parent), nn.ModuleDict | nn.ParameterDict):
        return f".{name}"
    return f"[{name}]" if name.isdigit() else f"[{name!r}]"


_TORCH_MEMBERS = frozenset(vars(nn.Module()))


def _attributes(module: nn.Module) -> list[tuple[str, object]]:
    return [(name, value) for name, value in fields(module).items() if name not in _TORCH_MEMBERS]


def _nested(container: object, path: str, depth: int) -> Iterator[tuple[str, object]]:
    if depth == 0 or is_module(container):
        return
    cls = type(container)
    if cls is SimpleNamespace or "__dataclass_fields__" in vars(cls):
        items = [(f"{path}.{name}", item) for name, item in fields(container).items()]
    else:
        items = [(f"{path}[{key!r}]", item) for key, item in members(container).items()]
    for inner, item in items:
        yield inner, item
        if type(item) not in (int, float, str):
            yield from _nested(item, inner, depth - 1)


def contents(container: object) -> Iterator[tuple[str, object]]:
    """What plain containers hold, at any depth, each with its way from the outermost."""
    return itertools.islice(_nested(container, "", MAX_DEPTH), MAX_CONTENTS)


def _walk(frames: list[Frame], with_attributes: bool) -> list[Member]:
    """Each module once, under its outermost owner, and by a registered way if there is one."""
    running = [frame.instance for frame in reversed(frames)]
    nearby = [value for frame in frames for value in frame.variables().values()]
    if with_attributes:
        nearby += [v for each in running if not is_module(each) for v in fields(each).values()]
    is_candidate = {cls: issubclass(cls, nn.Module) for cls in set(map(type, nearby))}
    found: dict[int, Member] = {}
    for root in filter(is_module, running + [v for v in nearby if is_candidate[type(v)]]):
        by_registry, plain = deque([Member(root)]), deque[Member]()
        while by_registry or plain:
            member = (by_registry or plain).popleft()
            if found.setdefault(id(member.module), member) is not member:
                continue
            for name, child in registered(member.module, MODULES).items():
                if is_module(child):
                    by_registry.append(Member(child, member, _step(member.module, name)))
            for name, container in _attributes(member.module):
                for path, child in contents(container):
                    if is_module(child):
                        plain.append(Member(child, member, f".{name}{path}", name))
    return list(found.values())


def _container_holder(container: object, item: object) -> Holder:
    """How a module's plain container holds a layer or a parameter."""
    items = list(members(container).values())
    if any(each is item for each in items):
        is_dict = issubclass(type(container), dict)
        if is_module(item):
            return Holder.PLAIN_DICT if is_dict else Holder.PLAIN_LIST
        return Holder.PARAMETER_DICT if is_dict else Holder.PARAMETER_LIST
    sequences = all(type(each) in (list, tuple) for each in [container, *items])
    if sequences and all(is_module(layer) for each in items for layer in each):
        return Holder.LIST_OF_LISTS
    return Holder.NESTED_CONTAINER


def _registered_owner(member: Member, name: str, tensor: torch.Tensor) -> Owner:
    step = _step(member.module, name)
    hidden = next((m for m in member.lineage() if m.plain), None)
    if hidden is None or hidden.parent is None:
        return Owner(Holder.MODULE_STATE, member, step, tensor)
    holder = _container_holder(fields(hidden.parent.module)[hidden.plain], hidden.module)
    return Owner(holder, member, step, tensor, (hidden.parent.module, hidden.plain))


def _may_be_stale(frames: list[Frame], module: nn.Module, name: str) -> bool:
    """Whether a hook computes this attribute before each call, and no call is running."""
    is_running = any(frame.instance is module for frame in frames)
    return name in derived_attributes(module) and not is_running


def _moves_own_attributes(module: nn.Module) -> bool:
    """As torchmetrics does, whose states are plain attributes."""
    return any(MODULE_MOVER in vars(cls) for cls in type(module).__mro__ if cls is not nn.Module)


def owner_for_hint(frames: list[Frame], tensor: object) -> Owner | None:
    """As find_owner(), but a whole module where moving that would take the tensor along."""
    owner = find_owner(frames, tensor, with_attributes=True)
    if (
        owner
        and owner.holder == Holder.PLAIN_ATTRIBUTE
        and _moves_own_attributes(owner.member.module)
    ):
        return _registered_owner(owner.member, owner.step[1:], owner.tensor)
    return owner


def find_owner(frames: list[Frame], tensor: object, with_attributes: bool = False) -> Owner | None:
    """`with_attributes` adds the modules that a running plain object holds, such as an agent."""
    if not is_tensor(tensor):
        return None
    modules = _walk(frames, with_attributes)
    for member in modules:
        for name, state in _own_state(member.module).items():
            if same_memory(state, tensor):
                return _registered_owner(member, name, state)
    for member in modules:
        for name, value in _attributes(member.module):
            hidden_by = (member.module, name)
            if is_tensor(value) and same_memory(value, tensor):
                stale = _may_be_stale(frames, member.module, name)
                holder = Holder.DERIVED_ATTRIBUTE if stale else Holder.PLAIN_ATTRIBUTE
                return Owner(holder, member, f".{name}", value, hidden_by)
            for path, item in contents(value):
                is_parameter = issubclass(type(item), nn.Parameter)
                if is_parameter and is_tensor(item) and same_memory(item, tensor):
                    holder = _container_holder(value, item)
                    return Owner(holder, member, f".{name}{path}", item, hidden_by)
    return None
