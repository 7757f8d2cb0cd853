"""Looks at the program's variables without running any of its code."""

import ast
import builtins
import inspect
import sys
from collections import UserDict
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING, Any, TypeGuard

# Other libraries' adapters use Frame with no torch in the process.
if TYPE_CHECKING:
    import torch

MISSING: Any = object()
MAX_ITEMS = 1000  # Of any one container.


@dataclass
class Frame:
    code: CodeType
    offset: int
    globals: dict[str, Any]
    locals: dict[str, Any]
    is_user: bool

    def variable(self, name: str) -> Any:
        for names in (self.locals, self.globals, vars(builtins)):
            if name in names:
                return names[name]
        return MISSING

    def variables(self) -> dict[str, Any]:
        return {**self.globals, **self.locals} if self.is_user else self.locals

    def can_assign(self, name: str) -> bool:
        """Whether `name = name.to(...)` would rebind the variable that the frame reads."""
        is_function = self.code.co_flags & inspect.CO_OPTIMIZED
        return not is_function or name in self.code.co_varnames + self.code.co_cellvars


# isinstance() would ask a lazy proxy for its __class__, and so load it.
def is_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def is_module(value: object) -> TypeGuard["torch.nn.Module"]:
    module = getattr(sys.modules.get("torch.nn"), "Module", ())
    return issubclass(type(value), module) and "_modules" in vars(value)


def is_gpu_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    return is_tensor(value) and value.is_cuda


def same_memory(a: object, b: object) -> bool:
    torch_c: Any = sys.modules["torch._C"]
    return a is b or (is_tensor(a) and is_tensor(b) and torch_c._is_alias_of(a, b))


def attribute(owner: object, name: str) -> Any:
    if is_module(owner):
        for members in (owner._parameters, owner._buffers, owner._modules):
            if name in members:
                return members[name]
    if is_tensor(owner) and name in ("data", "T", "mT"):
        return owner
    value = MISSING if owner is MISSING else inspect.getattr_static(owner, name, MISSING)
    return MISSING if inspect.isdatadescriptor(value) else value


def members(container: object) -> dict[Any, Any]:
    """What a plain container, or a container of modules, holds under each index or key."""
    if issubclass(type(container), UserDict):
        container = attribute(container, "data")
    if is_module(container):
        return {int(k) if k.isdigit() else k: value for k, value in container._modules.items()}
    if issubclass(type(container), dict):
        pairs: Any = dict.items(container)  # type: ignore[arg-type]
    elif issubclass(type(container), list | tuple):
        pairs = enumerate(container)  # type: ignore[arg-type]
    else:
        return {}
    return dict(pair for pair, _ in zip(pairs, range(MAX_ITEMS), strict=False))


def evaluate(node: ast.AST, frame: Frame) -> Any:
    """The value of a name with attributes and subscripts. A tensor's slice counts as the tensor."""
    match node:
        case ast.Name():
            return frame.variable(node.id)
        case ast.Constant():
            return node.value
        case ast.Attribute():
            return attribute(evaluate(node.value, frame), node.attr)
        case ast.Subscript():
            container, key = evaluate(node.value, frame), evaluate(node.slice, frame)
            if is_tensor(container):
                return container
            if type(key) in (int, str):
                return members(container).get(key, MISSING)
    return MISSING
