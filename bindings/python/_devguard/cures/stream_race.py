"""stream-race: puts a wait between the two accesses, or tells the allocator of the other stream."""

import ast
from collections.abc import Callable
from typing import Any

import torch

from _devguard.cures.race_editor import RaceEditor, frame_of, insert_below, stream_name
from _devguard.objects.values import describe, evaluate, is_module
from _devguard.source import edits, flow, index
from _devguard.source.edits import Cure, Patch
from _devguard.source.frames import Frame
from _devguard.source.index import Statement


def _tensor_name(
    at: Statement | None, frames: list[Frame], is_racing: Callable[[Any], bool]
) -> str:
    frame = frame_of(at, frames) if at else None
    if at is None or frame is None:
        return ""
    for node in filter(index.is_path, at.expressions()):
        if is_racing(tensor := evaluate(node, frame)) and not isinstance(node, ast.Subscript):
            return f"{ast.unparse(node)} ({describe(tensor)})"
    # An optimizer's step or a model's call names no parameter.
    for name, value in frame.variables().items():
        for path, weight in torch.nn.Module.named_parameters(value) if is_module(value) else ():
            for suffix, tensor in (
                ("", weight),
                (".grad", weight.grad if weight.is_leaf else None),
            ):
                if is_racing(tensor):
                    return f"{name}.{path}{suffix} ({describe(tensor)})"
    return ""


def _target_of(statement: Statement | None) -> str:
    """The variable that gets the value of the statement's expression."""
    match statement:
        case Statement(node=ast.Assign([target], value), focus=focus) if value is focus:
            return ast.unparse(target) if index.is_path(target) else ""
    return ""


def _record_stream(editor: RaceEditor, maker: Statement | None) -> Patch:
    cuda = flow.spelling_of(maker.source, "torch.cuda", maker.node) if maker else ""
    stream = editor.stream(editor.earlier, maker, cuda) if maker and cuda else ""
    if not (maker and stream and _target_of(maker)):
        return []
    return insert_below(maker, f"{_target_of(maker)}.record_stream({stream})")


def _await_collective(editor: RaceEditor) -> Patch:
    first, second = editor.first, editor.second
    call = first.call if first and editor.earlier.is_collective else None
    if not (first and call and index.keyword_of(call, "async_op")):
        return []
    if isinstance(first.node, ast.Expr) and first.node.value is call:
        return edits.set_keyword(first.source, call, "async_op", "")
    if not (work := _target_of(first)):
        return []
    if second and editor.is_one_function and editor.later.is_current:
        bindings, is_certain = flow.reaching(second.source, work, second.node)
        if is_certain and [second.source.statement(b) for b in bindings] == [first.node]:
            return edits.insert_before(second.source, second.node, f"{work}.wait()")
    return insert_below(first, f"{work}.wait()")


def cure(
    frames: list[Frame],
    earlier: dict[str, Any],
    later: dict[str, Any],
    is_racing: Callable[[Any], bool],
    is_reuse: bool,
    maker: index.Span | None,
    needs_record: bool,
    ignores_current_stream: bool,
) -> Cure:
    """`maker` has made the freed tensor, and `needs_record` if another stream has used that."""
    editor, made = RaceEditor(frames, earlier, later), index.statement_at(maker)
    found = Cure(editor.second)
    for role, access in (("earlier", editor.earlier), ("later", editor.later)):
        names = (stream_name(access.stream, at, frames) for at in (editor.second, editor.first))
        found.names |= {role: next(filter(None, names), ""), f"{role} gpu": access.device}
    if is_reuse:
        found.names["tensor"] = _target_of(made)
    else:
        names = (_tensor_name(at, frames, is_racing) for at in (editor.second, editor.first))
        found.names["tensor"] = next(filter(None, names), "")
    # A wait would not order what the kernel writes.
    if not ignores_current_stream:
        found.patches = [
            _record_stream(editor, made if needs_record else None),
            _await_collective(editor),
            editor.wait_before(),
            editor.wait_after(),
        ]
    return found
