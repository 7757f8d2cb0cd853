"""For a stray inside a library: finds the user's object or call that has carried it in."""

import ast
import inspect
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType, ModuleType

import torch

from _devguard.analysis import definitions, tracing
from _devguard.analysis.device_expression import DeviceSpeller
from _devguard.analysis.evidence import Entry, EntryKind
from _devguard.objects.keys import masked_attributes
from _devguard.objects.values import evaluate, fields, is_tensor, members, same_memory
from _devguard.source.frames import Frame
from _devguard.source.index import Statement, is_path

MAX_OBJECTS = 5000
MAX_DEPTH = 6

_LEAVES = (int, float, bool, str, bytes, type(None), ModuleType, FunctionType)


def _children(value: object) -> Iterator[tuple[str, object]]:
    if not (is_tensor(value) or issubclass(type(value), type)):
        yield from ((f".{name}", item) for name, item in fields(value).items())
        yield from ((f"[{key!r}]", item) for key, item in members(value).items())
        if type(value) is dict:
            yield from (("[...]", item) for key, item in value.items() if type(key) is tuple)


def _find(roots: list[tuple[str, object]], wanted: list[object]) -> tuple[str, list[object]] | None:
    """The shortest way from a root to one of the wanted objects: its spelling, and the objects."""
    queue = deque((name, [value]) for name, value in roots)
    seen: set[int] = set()
    while queue and len(seen) < MAX_OBJECTS:
        name, way = queue.popleft()
        if any(same_memory(way[-1], each) for each in wanted):
            return name, way
        for step, child in _children(way[-1]) if len(way) < MAX_DEPTH else ():
            if type(child) not in _LEAVES and id(child) not in seen:
                seen.add(id(child))
                queue.append((name + step, [*way, child]))
    return None


def _takes_device(callee: object) -> bool:
    function = (
        inspect.getattr_static(callee, "__init__") if issubclass(type(callee), type) else callee
    )
    return type(function) is FunctionType and "device" in inspect.signature(function).parameters


def _is_cpu(value: object) -> bool:
    return type(value) in (str, torch.device) and str(value) == "cpu"


class Carriers:
    def __init__(self, frame: Frame, statement: Statement, speller: DeviceSpeller) -> None:
        self._frame, self._statement, self._speller = frame, statement, speller
        nodes = [node for node in statement.expressions() if is_path(node)]
        self._roots = [(ast.unparse(node), evaluate(node, frame)) for node in nodes]

    def name_of(self, stray: object) -> str:
        found = _find(self._roots, [stray])
        return masked_attributes(*found) if found and "[...]" not in found[0] else ""

    def entries(self, stray: object, running: list[object]) -> list[Entry]:
        """`running` has the objects whose methods the library is in, the innermost first."""
        found = _find(self._roots, [stray])
        holders = [*reversed(found[1][:-1])] if found else []
        # The library may have made the stray just now, from what one of those objects holds.
        suspects = holders or [
            each
            for each in running
            if _is_cpu(fields(each).get("device"))
            or any(map(tracing.is_on_cpu, fields(each).values()))
        ]
        entries = [
            replace(e, leads=True) for holder in suspects for e in self._construction(holder)
        ]
        return (
            entries
            + self._stale_cache()
            + ([] if found else self._device_argument(self._statement))
        )

    def traced(self, function: object) -> list[Entry]:
        """A trace keeps the device of each tensor that the function made while it was traced."""
        if any(map(self._is_cpu_tensor, self._statement.operands()[1:])):
            return []  # The stray may be that argument.
        entries = self._construction(function)
        examples = [e for e in entries if e.kind == EntryKind.VALUES and "trace(" in e.excerpt.text]
        return [replace(entry, kind=EntryKind.TRACE) for entry in examples]

    def _device_argument(self, statement: Statement) -> list[Entry]:
        call = statement.focus
        if not isinstance(call, ast.Call) or not _takes_device(evaluate(call.func, self._frame)):
            return []
        if any(keyword.arg is None for keyword in call.keywords):
            return []
        device = self._speller.at(statement)
        return [
            Entry(
                EntryKind.ARGUMENT,
                statement.excerpt,
                "",
                device,
                statement.line,
                call=statement.call(device),
            )
        ]

    def _construction(self, holder: object) -> list[Entry]:
        file = self._statement.source
        names = [name for name, value in self._frame.variables().items() if value is holder]
        for name in names:
            binding = definitions.reaching(
                file, name, self._statement.node, self._frame, lambda _: False
            )
            call = definitions.assigned_value(file, binding) if binding else None
            if not isinstance(call, ast.Call):
                continue
            statement = Statement(file, call)
            if entries := self._device_argument(statement):
                return entries
            # Such as a distribution, whose parameters all have to move.
            given = [n for a in statement.operands()[1:] for n in getattr(a, "elts", [a])]
            tensors = [node for node in given if self._is_cpu_tensor(node)]
            if tensors:
                pieces = [statement.piece(node) for node in tensors]
                device = self._speller.at(statement)
                return [
                    Entry(EntryKind.VALUES, statement.excerpt, name, device, statement.line, pieces)
                ]
        return []

    def _is_cpu_tensor(self, node: ast.expr) -> bool:
        def is_one(found: ast.expr) -> bool:
            if isinstance(found, ast.Call):
                return evaluate(getattr(found.func, "value", found), self._frame) is torch
            return is_tensor(evaluate(found, self._frame))

        inputs = (
            [] if isinstance(node, ast.List | ast.Tuple) else tracing.cpu_inputs(node, self._frame)
        )
        return bool(inputs) and not definitions.has_move(node) and all(map(is_one, inputs))

    def _stale_cache(self) -> list[Entry]:
        """GPyTorch keeps the solves of its first prediction, and drops them in train()."""
        statement = self._statement
        return [
            Entry(EntryKind.STALE_CACHE, statement.excerpt, name, "", statement.line)
            for name, value in self._roots
            if fields(value).get("prediction_strategy") is not None and statement.starts_line
            if tracing.is_on_cpu(fields(fields(value)["prediction_strategy"]).get("train_labels"))
        ]
