"""Whether a backward pass may need the graph of a value."""

import ast
import enum
from collections.abc import Sequence

import torch

from _devguard.objects.values import evaluate, is_module
from _devguard.source import fates, flow
from _devguard.source.frames import Frame
from _devguard.source.index import Source, method_call, statement_of

ADDERS = ("append", "appendleft", "add", "add_", "insert", "put")
SPREADERS = ("extend", "update")

_CUTS = ("item", "detach", "tolist", "numpy", "len", "float", "int", "argmax")
_BACKWARD = ("backward", "manual_backward", "grad")
_LIBRARIES = ("torch.", "numpy.", "math.", "builtins.", "sklearn.", "torchmetrics.")


class Need(enum.IntEnum):
    NONE = enum.auto()
    UNKNOWN = enum.auto()  # It goes to code that cannot be read.
    LIBRARY = enum.auto()  # It is returned to the library that has called the user's function.
    BACKWARD = enum.auto()


def base_of(node: ast.AST) -> ast.AST:
    """`totals` for totals["loss"] and totals.setdefault("loss", [])."""
    if (call := method_call(node)) and call[1] == "setdefault":
        return base_of(call[0])
    return base_of(node.value) if isinstance(node, ast.Subscript | ast.Starred) else node


def contents(file: Source, target: ast.AST) -> list[ast.AST]:
    """The expressions that read what is put into a variable, an attribute or a container."""
    if isinstance(target, ast.Tuple | ast.List):
        return [read for part in target.elts for read in contents(file, part)]
    if isinstance(target, ast.Name) and not fates.is_read(file, target):
        return list(fates.reads(file, target))
    return fates.loads(file, base_of(target))


def _is_known(file: Source, call: ast.Call, frames: list[Frame]) -> bool:
    """Whether it is known to run no backward pass."""
    name, made = fates.api_name(file, call), flow.only_value(file, call.func)
    return (
        flow.qualified(file, getattr(made, "func", call.func)).startswith(_LIBRARIES)
        or bool(fates.LOGGERS.fullmatch(name))
        or (bool(name) and hasattr(torch.Tensor, name))
        or any(is_module(evaluate(call.func, frame)) for frame in frames if frame.is_user)
    )


def _after_return(function: ast.AST, frames: list[Frame]) -> Need:
    """The frames show who gets the result of a function that is running."""
    for depth, frame in enumerate(frames):
        running = statement_of(frame) if frame.is_user else None
        if running and running.scope is function:
            outer = [f for f in frames[depth + 1 :] if not _only_calls(f)]
            caller = statement_of(outer[0]) if outer and outer[0].is_user else None
            return need_of(caller.source, [caller.focus], outer) if caller else Need.LIBRARY
    return Need.UNKNOWN


def _only_calls(frame: Frame) -> bool:
    """As those of a module's call or of torch.no_grad() do."""
    return frame.module.startswith("torch.")


def need_of(file: Source, starts: Sequence[ast.AST], frames: list[Frame]) -> Need:
    def is_backward(file: Source, node: ast.AST) -> bool:
        return fates.api_name(file, node) in _BACKWARD

    def step(file: Source, node: ast.AST) -> list[ast.AST] | None:
        parent = file.parents[node]
        name = fates.api_name(file, parent)
        match parent:
            case ast.Call(func) if name in _CUTS:
                # Of a tensor, float() and int() only cast.
                return [parent] if name in ("float", "int") and node is func else []
            case ast.Call(ast.Attribute(items) as func) if (
                node is not func and name in ADDERS + SPREADERS
            ):
                return [parent, *contents(file, items)]
            case ast.Call(func):
                is_seen = node is func or name in _BACKWARD or _is_known(file, parent, frames)
                return [parent] if is_seen else None
            case ast.Assign(targets):
                return [read for target in targets for read in contents(file, target)]
            case (
                ast.AugAssign(target)
                | ast.AnnAssign(target)
                | ast.For(target)
                | ast.comprehension(target)
            ):
                return contents(file, target)
            case ast.NamedExpr(target):
                return [parent, *contents(file, target)]
            case ast.Return() | ast.Yield() | ast.YieldFrom():
                return None
        return [] if isinstance(parent, ast.stmt | ast.Module) else [parent]

    def need_at(file: Source, end: ast.AST) -> Need:
        if is_backward(file, end):
            return Need.BACKWARD
        is_returned = isinstance(file.parents[end], ast.Return)
        return _after_return(file.scope(end), frames) if is_returned else Need.UNKNOWN

    values = [start.value if isinstance(start, ast.AugAssign) else start for start in starts]
    route = fates.follow(file, values, step, is_backward, enters_calls=True)
    return max((need_at(*end) for end in route.ends), default=Need.NONE)
