"""Finds a result of a CUDA graph that the program still wants, although a replay overwrites it.

Reading the output after each replay is the normal use, so keeping it is not enough. It takes a
container that grows by it, or two names that are meant for two results.
"""

import ast
from collections import deque
from dataclasses import dataclass
from typing import Any

from _devguard import _native
from _devguard.objects.graph_variables import paths_in, spelt
from _devguard.objects.values import evaluate, is_tensor
from _devguard.source import flow, index
from _devguard.source.frames import Frame
from _devguard.source.index import Source, start_of

# Where the user's frames stood at the replays that were looked at.
_replay_frames: dict[tuple[object, int], Frame] = {}


@dataclass
class HeldResult:
    span: index.Span  # Of the expression whose value is kept.
    function: str
    is_tensor: bool  # Otherwise it is a tuple or the like around the result.


def _held(file: Source, node: ast.expr, is_plain: bool) -> HeldResult:
    return HeldResult(index.span_of(file, node), index.function_around(file, node), is_plain)


def _replays_in(file: Source, node: ast.AST | None) -> bool:
    frames = (f for f in _replay_frames.values() if f.code.co_filename == file.file)
    running = (now.focus for _, now in index.running(frames))
    return node is not None and any(file.contains(node, each) for each in running)


def _stored_values(file: Source, container: str) -> list[ast.expr]:
    """The expressions that the file adds to the container."""
    found: list[ast.expr] = []
    for node in file.parents:
        match node:
            case ast.Call(func=ast.Attribute(value=target, attr="append"), args=[value]):
                pass
            case ast.Assign(targets=[ast.Subscript(value=target)], value=value):
                pass
            case ast.AugAssign(target=target, value=ast.List(elts=[value])):
                pass
            case _:
                continue
        found += [value] * (ast.unparse(target) == container)
    return found


def _stored_between_replays(file: Source, container: str) -> ast.expr | None:
    values = _stored_values(file, container)
    looped = [value for value in values if _replays_in(file, flow.loop_around(file, value))]
    return looped[0] if len(looped) == 1 else None


def collected(frames: list[Frame]) -> HeldResult | None:
    """The running call has got a list with one output twice. Finds where it was put there."""
    statement = index.statement_of(frames[0]) if frames else None
    if statement is None or (argument := statement.argument(0)) is None:
        return None
    file, made = statement.source, flow.only_value(statement.source, argument) or argument
    if isinstance(made, ast.ListComp) and _replays_in(file, made):
        return _held(file, made.elt, True)
    value = _stored_between_replays(file, ast.unparse(argument))
    return _held(file, value, True) if value else None


class Results:
    """It keeps no tensor alive."""

    def __init__(self, graph: int) -> None:
        self._graph = graph
        self._sizes: dict[int, int] = {}  # Of the containers at the last look, by their id.
        self._own_names: set[tuple[object, str]] | None = None  # From before the first replay.

    def _is_output(self, value: object) -> bool:
        return is_tensor(value) and _native.graph_that_writes(value) == self._graph

    def _output_in(self, entry: Any) -> tuple[object, Any] | None:
        """With its key, which is None if it is the entry itself."""
        inner: Any = enumerate(entry[:8]) if type(entry) in (tuple, list) else ()
        inner = list(entry.items())[:8] if type(entry) is dict else inner
        return next((pair for pair in [(None, entry), *inner] if self._is_output(pair[1])), None)

    def find_held(self, frames: list[Frame]) -> HeldResult | None:
        """Before a replay."""
        for frame in frames:
            _replay_frames[frame.code, frame.offset] = Frame(frame.code, frame.offset, {}, {}, True)
        sizes, names, found = {}, [], None
        for frame, name, holder, key, value in paths_in(frames):
            if type(value) in (list, dict, deque):
                container: Any = value
                size = sizes[id(value)] = len(container)
                if not found and size > self._sizes.get(id(value), size):
                    found = self._in_container(frame, spelt(name, holder, key), container)
            elif key is None and self._is_output(value):
                names.append((frame.code if name in frame.locals else id(frame.globals), name))
        self._sizes = sizes
        if self._own_names is None:
            self._own_names = set(names)
        later = {name for home, name in names if (home, name) not in self._own_names}
        in_names = (self._in_name(frame, name) for frame in frames for name in sorted(later))
        return found or next(filter(None, in_names), None)

    def _in_container(self, frame: Frame, text: str, container: Any) -> HeldResult | None:
        latest = reversed(container.values() if type(container) is dict else container)
        output, earlier = (self._output_in(next(latest, None)) for _ in range(2))
        if not output or not (file := index.load(frame.code.co_filename)):
            return None
        value = _stored_between_replays(file, text)
        # Without a loop around both, it may be a table of the outputs of several graphs.
        if value is None and earlier and earlier[1].storage_offset() == output[1].storage_offset():
            values = _stored_values(file, text)
            value = values[0] if len(values) == 1 else None
        key = output[0]
        if isinstance(value, ast.Tuple | ast.List) and type(key) is int and key < len(value.elts):
            return _held(file, value.elts[key], True)
        return _held(file, value, key is None) if value else None

    def _in_name(self, frame: Frame, name: str) -> HeldResult | None:
        """The name has an earlier result, and is read after this replay beside the next one."""
        running = index.statement_of(frame)
        if running is None:
            return None
        file, now = running.source, running.node
        if flow.home_of(file, name, now) is not file.scope(now):
            return None
        target = now.targets[0] if isinstance(now, ast.Assign) else None
        for binding in flow.reaching(file, name, now)[0]:
            value = flow.value_of(file, binding)
            if value is None or file.statement(binding) is now:
                continue
            is_twin = (
                isinstance(value, ast.Call)
                and isinstance(running.focus, ast.Call)
                and ast.dump(value.func) == ast.dump(running.focus.func)
            )
            rebindings = [
                b
                for b in file.find("binding", name, file.scope(now))
                if start_of(b) >= start_of(now)
            ]
            for read in flow.reads(file, binding):
                if start_of(read) < start_of(now) or any(
                    start_of(b) < start_of(read) for b in rebindings
                ):
                    continue
                others = [
                    n
                    for n in index.Statement(file, read).expressions()
                    if index.is_path(n) and index.root_name(n) != name
                ]
                if (is_twin and target) or any(
                    self._is_output(evaluate(n, frame))
                    or (target and ast.unparse(n) == ast.unparse(target))
                    for n in others
                ):
                    return _held(file, value, True)
        return None
