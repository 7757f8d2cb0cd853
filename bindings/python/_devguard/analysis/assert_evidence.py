"""What the source shows about a call that was given a value out of range."""

import ast
from dataclasses import dataclass, field

from _devguard.analysis import keys, source
from _devguard.analysis.evidence import Excerpt, Piece, SourceCall
from _devguard.analysis.objects import Frame, evaluate, is_tensor, members, name_in, same_memory


@dataclass
class AssertEvidence:
    """guard/rules/device_assert.h documents the fields."""

    statement: Excerpt | None = None
    call: SourceCall | None = None
    subscript: list[Piece] = field(default_factory=list)
    name: str = ""
    library_line: str = ""


def _has_same_elements(a: object, b: object) -> bool:
    """Libraries often pass on a view of the whole tensor."""
    if not (is_tensor(a) and is_tensor(b) and same_memory(a, b)):
        return a is b
    return (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())


def _name_of(values: object, statement: source.Statement, frame: Frame) -> str:
    for node in filter(source.is_path, statement.expressions()):
        found = evaluate(node, frame)
        if _has_same_elements(found, values) and not isinstance(node, ast.Subscript):
            return ast.unparse(node)
        for key, member in members(found).items():
            if _has_same_elements(member, values):
                return keys.masked([f"{ast.unparse(node)}[{key!r}]"])[0]
    return name_in(values, frame.variables())


def collect(
    expression: source.Span | None, library: source.Span | None, frame: Frame | None, values: object
) -> AssertEvidence:
    statement, inner = source.statement_at(expression), source.statement_at(library)
    if statement is None:
        return AssertEvidence()
    evidence = AssertEvidence(statement.excerpt, statement.call())
    evidence.library_line = ast.unparse(getattr(inner.focus, "func", inner.focus)) if inner else ""
    evidence.name = _name_of(values, statement, frame) if frame else ""
    if isinstance(focus := statement.focus, ast.Subscript):
        items = focus.slice.elts if isinstance(focus.slice, ast.Tuple) else [focus.slice]
        # A variable may hold a whole tuple of indices.
        is_tuple = frame and issubclass(type(evaluate(focus.slice, frame)), tuple)
        if is_tuple or any(isinstance(item, ast.Starred) for item in items):
            items = []
        evidence.subscript = [statement.piece(node) for node in [focus.value, *items]]
    return evidence
