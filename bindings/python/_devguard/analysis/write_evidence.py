"""Reads the user's statement for a write to a CPU tensor that has to stay on the CPU."""

import ast

from _devguard.analysis.evidence import Piece
from _devguard.objects.values import evaluate, is_tensor
from _devguard.source import index as source
from _devguard.source.frames import Frame
from _devguard.source.index import Statement


def indexed_target(frame: Frame) -> object:
    """`table` in `table[i] += x`, if one of that update's three calls is running. Else None."""
    statement = source.statement_of(frame)
    if statement is None or not isinstance(node := statement.node, ast.AugAssign):
        return None
    if not isinstance(node.target, ast.Subscript) or statement.focus not in (node, node.target):
        return None
    target = evaluate(node.target.value, frame)
    return target if is_tensor(target) else None


def _argument(statement: Statement, position: int | str) -> ast.expr | None:
    focus, operands = statement.focus, statement.operands()
    if isinstance(focus, ast.Call):
        keywords = {keyword.arg: keyword.value for keyword in focus.keywords}
        # Any other function, such as list() around map(), only passes the call on.
        if not source.function_name(focus).endswith("_") and "out" not in keywords:
            return None
        if isinstance(position, str):
            return keywords.get(position)
        operands = operands[: len(focus.args) + 1]
    if isinstance(position, str) or any(isinstance(node, ast.Starred) for node in operands):
        return None
    return operands[position + 1] if position + 1 < len(operands) else None


def gpu_arguments(frame: Frame, positions: list[int | str]) -> list[Piece]:
    """The running call's arguments at these positions, in source order. All of them, or none."""
    statement = source.statement_of(frame)
    if statement is None:
        return []
    pieces = []
    for position in positions:
        node = _argument(statement, position)
        if node is None or isinstance(node, ast.Tuple | ast.List | ast.Slice):
            return []
        if is_tensor(value := evaluate(node, frame)) and value.is_cpu:
            return []
        pieces.append(statement.piece(node))
    return sorted(pieces, key=lambda piece: piece.begin)
