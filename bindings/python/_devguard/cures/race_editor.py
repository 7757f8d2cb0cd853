"""Finds a place for a wait between the two accesses of a race, and the names of their streams."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from _devguard.objects.values import fields, is_module, members
from _devguard.source import edits, flow, index
from _devguard.source.edits import Patch
from _devguard.source.frames import Frame
from _devguard.source.index import Statement


@dataclass
class Access:
    span: index.Span | None
    stream: int  # Its handle. The default stream has 0.
    is_direct: bool  # The expression is the operator itself.
    is_current: bool  # No library has chosen the stream, so the statement's own has the access.
    is_collective: bool
    gpu: int
    thread: int

    @property
    def statement(self) -> Statement | None:
        return index.statement_at(self.span)

    @property
    def device(self) -> str:
        """As an argument of torch.cuda's functions. A program with one GPU needs none."""
        count = torch.cuda.device_count()
        used = list(filter(torch.cuda.max_memory_allocated, range(count))) if count > 1 else []
        is_implied = self.gpu == torch.cuda.current_device() and len(used) <= 1
        return "" if is_implied or self.gpu < 0 else str(self.gpu)


def frame_of(statement: Statement, frames: list[Frame]) -> Frame | None:
    """One that runs the statement's function, though perhaps on a later line by now."""
    file = statement.source.file
    running = ((f, index.statement_of(f)) for f in frames if f.code.co_filename == file)
    return next((f for f, now in running if now and now.scope is statement.scope), None)


def _handle_of(value: Any) -> int | None:
    if not issubclass(type(value), torch.Stream) or value.device.type != "cuda":
        return None
    identity = {name: getattr(value, name) for name in ("stream_id", "device_index", "device_type")}
    stream_type: Any = torch.cuda.Stream
    return int(stream_type(**identity).cuda_stream)


def _held_by(name: str, value: object) -> Iterator[tuple[str, object]]:
    yield name, value
    if not issubclass(type(value), type | type(ast)):
        yield from ((f"{name}.{key}", item) for key, item in fields(value).items())
    if not is_module(value):
        yield from ((f"{name}[{k}]", item) for k, item in members(value).items() if type(k) is int)


def stream_name(stream: int, at: Statement | None, frames: list[Frame]) -> str:
    """A variable, or a member of one, that has this stream whenever the statement runs."""
    frame = frame_of(at, frames) if at and stream else None
    if at is None or frame is None:
        return ""
    names = [
        path
        for name, value in frame.variables().items()
        for path, item in _held_by(name, value)
        if _handle_of(item) == stream and flow.reaching(at.source, name, at.node)[1]
    ]
    return min(names, key=len, default="")


def insert_below(statement: Statement, text: str) -> Patch:
    return [] if hasattr(statement.node, "body") else edits.append_line(statement, text)


def _runs_first(access: Access, statement: Statement) -> bool:
    """Whether the statement can have run nothing of the program's before this access."""
    calls, end = statement.calls(), index.end_of(statement.focus)
    return access.is_direct and all(c is statement.focus or index.end_of(c) > end for c in calls)


class RaceEditor:
    def __init__(self, frames: list[Frame], earlier: dict[str, Any], later: dict[str, Any]) -> None:
        self.frames, self.earlier, self.later = frames, Access(**earlier), Access(**later)
        self.first, self.second = self.earlier.statement, self.later.statement

    @property
    def is_one_statement(self) -> bool:
        return bool(self.first and self.second and self.first.node is self.second.node)

    @property
    def is_one_function(self) -> bool:
        if not (self.first and self.second) or self.earlier.thread != self.later.thread:
            return False
        return self.first.scope is self.second.scope

    def stream(self, access: Access, at: Statement, cuda: str) -> str:
        """How that statement can name the stream of the access. Empty if it cannot."""
        if access.stream == 0:
            return f"{cuda}.default_stream({access.device})"
        return stream_name(access.stream, at, self.frames)

    def wait_before(self, on_host: bool = False) -> Patch:
        at = self.second
        if at is None or self.is_one_statement:
            return []
        is_between = self.is_one_function or (
            _runs_first(self.later, at) and self.earlier.thread == self.later.thread
        )
        # The head of a loop runs again, but a line above it does not.
        if isinstance(at.node, ast.For | ast.AsyncFor | ast.While):
            is_between = self.is_one_function and not (
                self.first and at.source.contains(at.node, self.first.node)
            )
        if not is_between or not (cuda := flow.spelling_of(at.source, "torch.cuda", at.node)):
            return []
        wait = f"{cuda}.synchronize({self.earlier.device})"
        if self.later.is_current and not on_host and (other := self.stream(self.earlier, at, cuda)):
            wait = f"{cuda}.current_stream({self.later.device}).wait_stream({other})"
        return edits.insert_before(at.source, at.node, wait)

    def wait_after(self, on_host: bool = False) -> Patch:
        at = self.first
        running = (now.node for _, now in index.running(self.frames))
        if at is None or self.is_one_statement or at.node in running:
            return []
        if not (cuda := flow.spelling_of(at.source, "torch.cuda", at.node)):
            return []
        if not self.earlier.is_current:
            return insert_below(at, f"{cuda}.synchronize({self.earlier.device})")
        other = "" if on_host else self.stream(self.later, at, cuda)
        current = f"{cuda}.current_stream({self.earlier.device})"
        return insert_below(
            at, f"{other}.wait_stream({current})" if other else f"{current}.synchronize()"
        )
