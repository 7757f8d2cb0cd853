"""Looks at the program's variables without running any of its code."""

import ast
import inspect
import itertools
import sys
from collections import UserDict, deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard

from _devguard.source.frames import MAX_ITEMS, MISSING, Frame
from _devguard.torch_internals import BUFFERS, MODULES, PARAMETERS

# Other libraries' adapters use this with no torch in the process.
if TYPE_CHECKING:
    import torch

# from_pretrained and the broadcast between ranks both replace the values of a buffer.
OVERWRITE_BUFFERS = ("PreTrainedModel", "DistributedDataParallel")

_LEAVES = (int, float, bool, str, bytes, type(None))

_torch: Any = None


def use_torch(module: object) -> None:
    """Keeps the real one, since a test may put a stub in sys.modules later."""
    global _torch
    _torch = module


# isinstance() would ask a lazy proxy for its __class__, and so load it.
def is_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    return _torch is not None and issubclass(type(value), _torch.Tensor)


def is_module(value: object) -> TypeGuard["torch.nn.Module"]:
    is_one = _torch is not None and issubclass(type(value), _torch.nn.Module)
    return is_one and MODULES in fields(value)


def fields(value: object) -> dict[str, Any]:
    """As vars(), but it goes past the class's own attribute methods, and may be empty."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def file_of(cls: type) -> str:
    """That of the class's module, or nothing."""
    file = fields(sys.modules.get(cls.__module__)).get("__file__")
    return file if type(file) is str else ""


def registered(module: object, kind: str) -> dict[str, Any]:
    """A module's PARAMETERS, BUFFERS or MODULES."""
    table: Any = fields(module).get(kind)
    if issubclass(type(table), dict):
        return dict(dict.items(table))
    # A scripted module keeps them in C++, behind a wrapper of torch's.
    return dict(table.items()) if type(table).__module__ == "torch.jit._script" else {}


def is_gpu_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    return is_tensor(value) and value.is_cuda


def rows_of(tensor: "torch.Tensor") -> int:
    """0 for a subclass, whose own code would have to answer."""
    return len(tensor) if type(tensor) is _torch.Tensor and tensor.dim() else 0


def same_memory(a: object, b: object) -> bool:
    if a is b or not (is_tensor(a) and is_tensor(b)):
        return a is b
    torch_c = _torch._C
    return all(map(torch_c._has_storage, (a, b))) and bool(torch_c._is_alias_of(a, b))


def tuple_fields(value: object) -> tuple[str, ...]:
    """The names in a named tuple. Empty for anything else."""
    is_tuple = issubclass(type(value), tuple)
    return inspect.getattr_static(type(value), "_fields", ()) if is_tuple else ()


def is_frozen(value: object) -> bool:
    """Whether its attributes cannot be assigned."""
    options = inspect.getattr_static(type(value), "__dataclass_params__", None)
    return issubclass(type(value), tuple) or getattr(options, "frozen", False)


def attribute(owner: object, name: str) -> Any:
    if is_module(owner):
        for kind in (PARAMETERS, BUFFERS, MODULES):
            if name in (table := registered(owner, kind)):
                return table[name]
    if is_tensor(owner) and name in ("data", "T", "mT"):
        return owner
    if name in (names := tuple_fields(owner)):
        return members(owner)[names.index(name)]
    value = MISSING if owner is MISSING else inspect.getattr_static(owner, name, MISSING)
    is_property = any("__set__" in vars(cls) for cls in type(value).__mro__)
    return MISSING if is_property else value


def members(container: object) -> dict[Any, Any]:
    """What a plain container, or a container of modules, holds under each index or key."""
    if issubclass(type(container), UserDict):
        container = attribute(container, "data")
    if is_module(container):
        children = registered(container, MODULES)
        return {int(k) if k.isdecimal() else k: value for k, value in children.items()}
    if issubclass(type(container), dict):
        # Other keys would have to be hashed by the program's code.
        items: Any = itertools.islice(dict.items(container), MAX_ITEMS)  # type: ignore[arg-type]
        return {key: value for key, value in items if type(key) in (str, int)}
    base: Any = next((b for b in (list, tuple, deque) if issubclass(type(container), b)), None)
    return dict(zip(range(MAX_ITEMS), base.__iter__(container), strict=False)) if base else {}


def reachable(value: object, limit: int) -> Iterator[tuple[str, object]]:
    """The value, and what its containers and plain objects hold, the nearest first.

    Each comes with the way to it, such as ".data['x']". Modules and classes are left closed.
    """
    queue, seen = deque([("", value)]), {id(value)}
    while queue:
        yield (item := queue.popleft())
        way, holder = item
        if len(seen) < limit and not (
            is_tensor(holder)
            or is_module(holder)
            or issubclass(type(holder), type | ModuleType | FunctionType)
        ):
            inner = [(f"{way}[{key!r}]", each) for key, each in members(holder).items()]
            inner += [(f"{way}.{name}", each) for name, each in fields(holder).items()]
            for each in inner:
                if type(each[1]) not in _LEAVES and id(each[1]) not in seen and len(seen) < limit:
                    seen.add(id(each[1]))
                    queue.append(each)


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


def name_in(wanted: object, names: dict[str, Any]) -> str:
    return next((name for name, value in names.items() if value is wanted), "")


def describe(tensor: object) -> str:
    if not is_tensor(tensor) or tensor.is_nested:
        return ""
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
