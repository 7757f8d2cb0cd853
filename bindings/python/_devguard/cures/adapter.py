"""Any rule that an adapter reports. The adapter brings its own function."""

import ast
from collections.abc import Callable

from _devguard.objects.values import evaluate
from _devguard.source import edits, index
from _devguard.source.edits import Cure
from _devguard.source.frames import Frame


def cure(frames: list[Frame], site: int, explain: Callable[[index.Statement | None], Cure]) -> Cure:
    statement = index.statement_of(frames[site])
    if statement:
        statement.frame = frames[site]
    found = explain(statement)
    found.statement = statement
    return found


def convert(statement: index.Statement | None, message: str, value: object, pattern: str) -> Cure:
    before, _, after = pattern.partition("{}")
    if statement and statement.frame:
        nodes = [
            n
            for n in [*statement.operands(), *statement.expressions()]
            if not isinstance(getattr(n, "ctx", None), ast.Store)
        ]
        found = [node for node in nodes if evaluate(node, statement.frame) is value]
        # A temporary has no name, but it is the only argument that is not a variable's value.
        arguments = statement.operands()[1:]
        found += arguments if len(arguments) == 1 and isinstance(statement.focus, ast.Call) else []
        for node in found[:1]:
            file = statement.source
            patch = (
                edits.wrap(file, node, before, after) if before else edits.append(file, node, after)
            )
            return Cure(message=message, patches=[patch])
    return Cure(message=f"{message}\nConvert it first, with {before}{after}.")
