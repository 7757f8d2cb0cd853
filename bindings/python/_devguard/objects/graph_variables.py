"""The program's variables that held a CUDA graph's inputs when it was captured."""

import ast
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from _devguard import _native
from _devguard.objects.values import fields, is_module, is_tensor, same_memory
from _devguard.source.frames import MISSING, Frame

if TYPE_CHECKING:
    from _devguard.source.index import Span

MAX_FRAMES = 8
MAX_ENTRIES = 64  # Of a dict or an object.

_CLOSED = (type, ModuleType, FunctionType, int, float, str, type(None))


def entries_of(value: object) -> dict[Any, Any]:
    """What a small dict or a plain object holds. A module's tensors are followed in C++."""
    if issubclass(type(value), _CLOSED) or is_tensor(value):
        return {}
    entries = value if type(value) is dict else fields(value)
    return entries if len(entries) <= MAX_ENTRIES else {}


def paths_in(frames: list[Frame]) -> Iterator[tuple[Frame, str, Any, Any, object]]:
    """For each variable and each of its entries: the frame, name, holder, key and value."""
    seen: set[int] = set()
    for frame in frames[:MAX_FRAMES]:
        is_known = id(frame.globals) in seen
        seen.add(id(frame.globals))
        for name, value in list((frame.locals if is_known else frame.variables()).items()):
            yield frame, name, None, None, value
            for key, entry in list(entries_of(value).items()):
                if type(key) in (str, int):
                    yield frame, name, value, key, entry


def spelt(name: str, holder: object, key: object) -> str:
    if key is None:
        return name
    return f"{name}[{key!r}]" if type(holder) is dict else f"{name}.{key}"


@dataclass
class _Variable:
    home: CodeType | int  # Its function, or the id of its module's globals.
    name: str
    key: Any
    text: str
    holder: "weakref.ref[Any] | None"  # The object whose attribute it is.
    layout: tuple[object, ...]
    offset: int
    base: "weakref.ref[Any] | None"  # The tensor, or the one that it is a view of.
    version: int
    is_on_host: bool

    def is_view(self, tensor: Any) -> bool:
        """Whether the tensor starts where the captured one did."""
        base = self.base and self.base()
        return same_memory(tensor, base) and tensor.storage_offset() == self.offset

    def value(self, frames: list[Frame]) -> Any:
        """MISSING if it is gone, or belongs to a function that is not running."""
        if self.holder:
            return fields(self.holder()).get(self.key, MISSING)
        for frame in frames:
            if self.home is frame.code or self.home == id(frame.globals):
                names = frame.locals if self.home is frame.code else frame.globals
                value = names.get(self.name, MISSING)
                return value if self.key is None else entries_of(value).get(self.key, MISSING)
        return MISSING


def _layout(tensor: Any) -> tuple[object, ...]:
    return () if tensor.is_nested else (tensor.shape, tensor.dtype, tensor.device)


class Variables:
    """It keeps no tensor alive."""

    def __init__(self, graph: int, frames: list[Frame]) -> None:
        self._by_input: dict[int, list[_Variable]] = {}
        self._capture = [Frame(f.code, f.offset, {}, {}, True) for f in frames[:MAX_FRAMES]]
        _living.add(self)
        for frame, name, holder, key, value in paths_in(frames):
            if not is_tensor(value) or (position := _native.position_in_graph(graph, value)) < 0:
                continue
            base = value if value._base is None else value._base
            # torch.utils.swap_tensors refuses a parameter that has a weak reference.
            is_followed = not (base.requires_grad or base.is_inference())
            can_hold = key is not None and type(holder) is not dict
            self._by_input.setdefault(position, []).append(
                _Variable(
                    frame.code if name in frame.locals else id(frame.globals),
                    name,
                    key,
                    spelt(name, holder, key),
                    weakref.ref(holder) if can_hold and type(holder).__weakrefoffset__ else None,
                    _layout(value),
                    int(value.storage_offset()),
                    weakref.ref(base) if is_followed and not is_module(holder) else None,
                    base._version if is_followed else 0,
                    value.is_cpu,
                )
            )

    def successor(self, position: int, frames: list[Frame]) -> tuple[str, object, bool]:
        """The input's name, the other tensor that has it now, and whether that has its shape."""
        variables = self._by_input.get(position, [])
        for variable in variables:
            now, base = variable.value(frames), variable.base and variable.base()
            is_other = is_tensor(now) and not variable.is_view(now)
            # A loop over several captures gives the name to each graph's input in turn.
            if is_other and (_native.position_in_graph(0, now) < 0 or same_memory(now, base)):
                return variable.text, now, _layout(now) == variable.layout
        return variables[0].text if variables else "", None, False

    def find_rebound(self, frames: list[Frame]) -> int:
        """An input that lives on and has never been fed, while its name has new data. Or -1."""
        for position, (first, *_) in self._by_input.items():
            base = first.base() if first.base else None
            # The end of GPU memory is seen by itself, but a number outlives its tensor.
            if base is None and not (first.base and first.is_on_host):
                continue
            if base is not None and base._version != first.version:
                continue
            name, now, fits = self.successor(position, frames)
            if fits and not _native.graph_that_writes(base) and self._is_meant(name, now):
                return position
        return -1

    def _is_meant(self, name: str, now: Any) -> bool:
        """Whether the captured code reads the name, and no other graph has its new tensor."""
        from _devguard.source import index

        captured = (each for other in list(_living) for each in other._by_input.values())
        if any(variable.is_view(now) for each in captured for variable in each):
            return False
        for statement in filter(None, map(index.statement_of, self._capture)):
            # It may only name a function, which then reads the name as a global.
            names = {getattr(n, "id", getattr(n, "attr", "")) for n in ast.walk(statement.node)}
            functions = [f for each in names for f in statement.source.find("function", each)]
            parts = (node for top in (statement.node, *functions) for node in ast.walk(top))
            if any(index.is_path(node) and ast.unparse(node) == name for node in parts):
                return True
        return False


def reads_attribute(use: "Span | None", name: str) -> bool:
    """Whether the captured statement has taken its tensor from an attribute of this name."""
    from _devguard.source import index

    statement = index.statement_at(use)
    nodes = (
        n for n in (statement.expressions() if statement else ()) if isinstance(n, ast.Attribute)
    )
    return any(node.attr == name and isinstance(node.ctx, ast.Load) for node in nodes)


def is_made_anew(drop: "Span | None") -> bool:
    """Whether the statement only empties a place, which its function goes on to fill again."""
    from _devguard.source import flow, index

    if not (statement := index.statement_at(drop)):
        return False
    file = statement.source
    match statement.node:
        case ast.Delete(places) | ast.Assign(places, ast.Constant(None)):
            emptied = {ast.unparse(place) for place in places}
        case ast.Expr(ast.Call(ast.Attribute(container, "pop" | "clear"))):
            emptied = {ast.unparse(container)}
        case _:
            return False
    loop = flow.loop_around(file, statement.node)
    for node in ast.walk(statement.scope):
        if isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", None), ast.Store):
            is_later = node.lineno > statement.line or (loop and file.contains(loop, node))
            places = [node, node.value] if isinstance(node, ast.Subscript) else [node]
            is_other = file.statement(node) is not statement.node
            if is_later and is_other and not emptied.isdisjoint(map(ast.unparse, places)):
                return True
    return False


_living: "weakref.WeakSet[Variables]" = weakref.WeakSet()
