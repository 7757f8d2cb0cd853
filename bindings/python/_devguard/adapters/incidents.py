"""How adapters hand a fault to the policy, which decides what becomes of it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from _devguard import _native

if TYPE_CHECKING:
    import ast

    from _devguard.reports.results import Edit
    from _devguard.source.frames import Frame
    from _devguard.source.index import Statement


@dataclass
class Hint:
    message: str
    hint: str
    edit: "Edit | None" = None
    source: str = ""


Explain = Callable[["Statement | None"], Hint]


def explain_at(frames: "list[Frame]", site: int, explain: Explain) -> Hint:
    from _devguard.source.index import statement_of

    statement = statement_of(frames[site])
    if statement:
        statement.frame = frames[site]
    hint = explain(statement)
    hint.source = statement.excerpt.text if statement else ""
    return hint


def replaced(message: str, statement: "Statement", node: "ast.AST", new: str) -> Hint:
    """The statement with `new` in place of `node`."""
    from _devguard.reports.results import Edit  # Its module is slow to load.

    excerpt, piece = statement.excerpt, statement.piece(node)
    text = excerpt.text.encode()
    edit = Edit(excerpt.file, excerpt.line, excerpt.last_line, False)
    return Hint(message, (text[: piece.begin] + new.encode() + text[piece.end :]).decode(), edit)


def rewritten(message: str, statement: "Statement", node: "ast.AST", pattern: str) -> Hint:
    """The statement with `node` replaced by `pattern`, in which {} stands for the node."""
    piece = statement.piece(node)
    old = statement.excerpt.text.encode()[piece.begin : piece.end].decode()
    bare = piece.primary or not pattern.startswith("{}")
    return replaced(message, statement, node, pattern.replace("{}", old if bare else f"({old})", 1))


def converted(message: str, value: object, pattern: str) -> Explain:
    """Wraps the expression whose value is `value` in `pattern`."""

    def explain(statement: "Statement | None") -> Hint:
        from _devguard.objects.values import evaluate

        if statement and statement.frame:
            for node in [*statement.operands(), *statement.expressions()]:
                stored = type(getattr(node, "ctx", None)).__name__ == "Store"
                if not stored and evaluate(node, statement.frame) is value:
                    return rewritten(message, statement, node, pattern)
            # A temporary has no name, but it is the only argument that is not a variable's value.
            arguments = statement.operands()[1:]
            if len(arguments) == 1 and type(statement.focus).__name__ == "Call":
                return rewritten(message, statement, arguments[0], pattern)
        return Hint(f"{message}\nConvert it first, with {pattern.replace('{}', '')}.", "")

    return explain


def raiser(error: BaseException) -> Callable[[], Any]:
    def refuse() -> None:
        raise error

    return refuse


def repair(
    rule: str,
    error: BaseException,
    explain: Explain,
    attempt: Callable[[], Any],
    outcome: str,
    size: int = 0,
) -> Any:
    """Return what `attempt` does in migrate mode. Otherwise raise `error`, with the hint."""
    return _native.respond(rule, type(error), raiser(error), explain, attempt, outcome, size, "")


def annotate(rule: str, error: BaseException, explain: Explain, obstacle: str = "") -> None:
    """Add the hint to an error for which there is no repair. The caller raises it."""
    noted = _Noted(error)
    with contextlib.suppress(_Noted):
        _native.respond(rule, type(error), raiser(noted), explain, None, "", 0, obstacle)
    for note in getattr(noted, "__notes__", []):
        error.add_note(note)


class _Noted(Exception):
    """Stands in for the error, so that the program's handlers for that error are not consulted."""


def flag(rule: str, explain: Explain) -> None:
    """For a fault with no error: warn once per line, or raise DeviceError in strict mode."""
    _native.flag(rule, explain)
