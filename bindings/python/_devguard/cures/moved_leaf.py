"""moved-leaf: moves the data, so that what requires grad is still a leaf."""

import ast

from _devguard.source import edits, index
from _devguard.source.edits import Cure


def cure(move: index.Span | None) -> Cure:
    statement = index.statement_at(move)
    method = index.method_call(statement.focus) if statement else None
    if statement is None or method is None or not (call := statement.call):
        return Cure(statement, "Move the data first, and make it require grad afterwards.")
    file, (receiver, name), node = statement.source, method, statement.node
    suffix = f".{name}{file.text_of(call)[len(file.text_of(call.func)) :]}"
    if data := index.first_argument(receiver, "Parameter"):
        patch = edits.append(file, data, suffix) + edits.drop_method(file, call)
    elif (
        isinstance(node, ast.Assign)
        and node.value is call
        and ast.unparse(node.targets[0]) == ast.unparse(receiver)
    ):
        patch = edits.append(file, node.targets[0], ".data") + edits.append(file, receiver, ".data")
    else:
        patch = edits.append(file, call, ".detach().requires_grad_()")
    return Cure(statement, patches=[patch])
