"""The user's code that is running, and the tensors that its variables hold."""

import ast
import functools
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from _devguard import _native
from _devguard.objects.ownership import state_of
from _devguard.objects.values import evaluate, fields, is_module, is_tensor, reachable
from _devguard.source import flow, index
from _devguard.source.frames import Frame
from _devguard.source.index import Source, Statement

MAX_OBJECTS = 200  # Searched for the tensors in one variable.


@dataclass(frozen=True)
class Running:
    frame: Frame
    statement: Statement

    @property
    def file(self) -> Source:
        return self.statement.source

    @property
    def is_in_layer(self) -> bool:
        instance = flow.instance_of(self.file, self.statement.scope)
        return instance is not None and is_module(self.frame.locals.get(instance.arg))

    def value(self, node: ast.AST) -> Any:
        return evaluate(node, self.frame)


def paths_in(node: ast.AST) -> Iterator[ast.expr]:
    """The longest names with attributes and constant subscripts, but no method's name."""
    if isinstance(node, ast.expr) and index.is_path(node):
        yield node
        return
    call = index.method_call(node)
    for part in ast.iter_child_nodes(node):
        yield from paths_in(call[0] if call and part is getattr(node, "func", None) else part)


def mentions(node: ast.AST | None, name: str) -> bool:
    """Whether it has the variable or attribute, or a part of that."""
    texts = map(ast.unparse, paths_in(node) if node else ())
    return any(text == name or text.startswith((f"{name}.", f"{name}[")) for text in texts)


def tensors_in(value: object) -> Iterator[tuple[str, Any]]:
    """Each with the way to it, such as "['image']". Modules are left closed."""
    return ((way, item) for way, item in reachable(value, MAX_OBJECTS) if is_tensor(item))


class Scene:
    def __init__(self, frames: list[Frame]) -> None:
        self.frames = frames
        self.running: list[Running] = []  # The innermost first.
        for frame, statement in index.running(frames):
            inner = self.running[-1] if self.running else None
            # A comprehension has a frame of its own, but belongs to the function around it.
            is_inside = inner and inner.frame.code.co_name.endswith(("comp>", "genexpr>"))
            if inner and is_inside and inner.statement.node is statement.node:
                merged = replace(frame, locals=frame.locals | inner.frame.locals)
                self.running[-1] = Running(merged, inner.statement)
            else:
                self.running.append(Running(frame, statement))

    def running_in(self, scope: ast.AST | None) -> Running | None:
        return next((each for each in self.running if each.statement.scope is scope), None)

    def holders_of(self, value: object) -> Iterator[tuple[Running, str, list[flow.Binding]]]:
        """The running functions' variables that have it, each with its possible bindings."""
        for at in self.running:
            for name in (name for name, each in at.frame.variables().items() if each is value):
                yield at, name, flow.reaching(at.file, name, at.statement.node)[0]

    def _callers_of(self, callee: Running) -> list[Running]:
        inner = itertools.dropwhile(lambda each: each.frame is not callee.frame, self.running)
        return list(inner)[1:]

    def caller_of(self, callee: Running) -> Running | None:
        return next(iter(self._callers_of(callee)), None)

    def is_in_forward(self, at: Running) -> bool:
        """Whether a layer's forward() has led to that statement."""
        statements = (each.statement for each in [at, *self._callers_of(at)])
        return any(getattr(each.scope, "name", "") == "forward" for each in statements)

    def at(self, file: Source, node: ast.AST) -> Running:
        """Of a function that has returned, only the globals and the instance are known."""
        scope, statement = file.scope(node), Statement(file, node)
        if running := self.running_in(scope):
            return Running(running.frame, statement)
        names = [each.frame.globals for each in self.running if each.file is file] or [
            own
            for m in list(sys.modules.values())
            if (own := fields(m)).get("__file__") == file.file
        ]
        variables = {}
        if (instance := flow.instance_of(file, scope)) and (owner := file.class_around(scope)):
            for value in self.objects:
                if any(cls.__name__ == owner.name for cls in type(value).__mro__):
                    variables[instance.arg] = value
        known = {
            name: value
            for name, value in (names[0] if names else {}).items()
            if scope is file.tree or not file.find("binding", name, scope)
        }
        return Running(Frame(self.frames[0].code, 0, known, variables, True), statement)

    @functools.cached_property
    def objects(self) -> list[object]:
        """The values of the running functions' variables, and of their attributes."""
        values = {id(v): v for each in self.running for v in each.frame.variables().values()}
        own = filter(_is_instance, values.values())
        return [*values.values(), *(item for value in own for item in fields(value).values())]

    @functools.cached_property
    def tensors_by_step(self) -> dict[int, Any]:
        found = (tensor for value in reversed(self.objects) for tensor in _shallow_tensors(value))
        layers = filter(is_module, (frame.instance for frame in reversed(self.frames)))
        state = (tensor for layer in layers for tensor in state_of(layer, recurse=False))
        return {_native.step_of(tensor): tensor for tensor in (*found, *state) if tensor.is_cpu}


def _is_instance(value: object) -> bool:
    return not issubclass(type(value), type | type(sys))


def _shallow_tensors(value: object) -> Iterator[Any]:
    if is_tensor(value) or issubclass(type(value), tuple | list | dict):
        yield from (item for _, item in reachable(value, 16) if is_tensor(item))
