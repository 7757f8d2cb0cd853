"""Looks ahead for a numpy array that reaches a copy's buffer, where no call of torch would show it.

The source cannot prove a race, so this only tells strict mode that it has not checked one.
"""

import ast
import itertools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from _devguard.objects import values as objects
from _devguard.source import index as source
from _devguard.source.frames import Frame

_MAX_STATEMENTS = 200
_WAITS = {"synchronize", "query", "item"}
_LAYOUT = {"shape", "dtype", "size", "ndim", "nbytes", "strides"}
_WRITERS = {"copyto", "put", "fill", "sort", "shuffle", "readinto", "recv_into"}


def _flattened(statements: list[Any]) -> Iterator[ast.stmt]:
    for statement in statements:
        if not isinstance(statement, source.Function | ast.ClassDef):
            yield statement
            for block in "body", "orelse", "finalbody":
                yield from _flattened(getattr(statement, block, []))


def _following(start: source.Statement) -> Iterator[ast.stmt]:
    """The statements that may run next in this function, with one more turn of each loop."""
    for node, parent in itertools.pairwise(start.source.ancestors(start.node)):
        for _, block in ast.iter_fields(parent):
            if isinstance(node, ast.stmt) and isinstance(block, list) and node in block:
                yield from _flattened(block[block.index(node) + 1 :])
        if isinstance(parent, source.Function):
            return
        if isinstance(parent, ast.For | ast.While):
            yield from itertools.takewhile(lambda n: n is not start.node, _flattened([parent]))


def _may_wait(node: ast.expr, frame: Frame) -> bool:
    if not isinstance(node, ast.Call):
        return False
    callee = objects.evaluate(node.func, frame)
    inner = callee.__code__.co_names if type(callee) is FunctionType else ()
    return not _WAITS.isdisjoint([source.function_name(node), *inner])


def _addresses(node: ast.expr, frame: Frame) -> range:
    """Of the array that the expression names, or makes with .numpy(). Empty for anything else."""
    call = source.method_call(node)
    value = objects.evaluate(call[0] if call and call[1] == "numpy" else node, frame)
    if call and objects.rows_of(value):
        return range(value.data_ptr(), value.data_ptr() + value.nbytes)
    if (type(value).__module__, type(value).__name__) != ("numpy", "ndarray"):
        return range(0)
    spans = [(size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True)]
    first = value.__array_interface__["data"][0] + sum(span for span in spans if span < 0)
    return range(first, first + sum(map(abs, spans)) + value.itemsize)


def _is_written(node: ast.AST, parent: ast.AST) -> bool:
    match parent:
        case ast.Subscript(ctx=ast.Store(), value=target) | ast.AugAssign(target=target):
            return target is node
        case ast.Call(args=[first, *_]):
            return first is node and source.function_name(parent) in _WRITERS
    return getattr(parent, "attr", getattr(parent, "arg", "")) in {"out", *_WRITERS}


def _touches(node: ast.expr, parent: ast.AST, is_result: bool) -> bool:
    if _is_written(node, parent):
        return True
    # A new .numpy() of a result is a call of torch, which is checked when it runs.
    is_load = isinstance(getattr(node, "ctx", None), ast.Load)
    return is_result and is_load and getattr(parent, "attr", "") not in _LAYOUT


def use_before_wait(frames: list[Frame], begin: int, end: int, is_result: bool) -> int:
    """The line that next touches these addresses through an array, or 0 if a wait comes first."""
    for frame in frames:
        if (start := source.statement_of(frame)) is None:
            continue
        rebound: set[str] = set()
        for statement in itertools.islice(_following(start), _MAX_STATEMENTS):
            nodes = source.Statement(start.source, statement).expressions()
            if any(_may_wait(node, frame) for node in nodes):
                return 0
            for node in nodes:
                parent = start.source.parents[node]
                whole = parent if isinstance(parent, ast.Subscript) else node
                names = {name.id for name in ast.walk(whole) if isinstance(name, ast.Name)}
                if names.isdisjoint(rebound) and _touches(node, parent, is_result):
                    addresses = _addresses(node, frame)
                    if addresses.start < end and begin < addresses.stop:
                        return node.lineno
            if isinstance(statement, ast.Return):
                break
            rebound |= {n.id for n in nodes if type(n) is ast.Name and type(n.ctx) is ast.Store}
    return 0
