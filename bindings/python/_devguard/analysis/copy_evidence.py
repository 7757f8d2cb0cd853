"""What the source shows about an expression that copies a tensor. Its frame may be long gone."""

import ast

from _devguard.analysis.evidence import CopyEvidence, Excerpt
from _devguard.source.frames import Frame
from _devguard.source.index import Span, Statement, method_call, statement_at, statement_of


def collect(span: Span | None) -> CopyEvidence:
    if (statement := statement_at(span)) is None:
        return CopyEvidence()
    evidence, node = CopyEvidence(statement.excerpt, statement.call()), statement.node
    if method := method_call(statement.focus):
        evidence.receiver_call = Statement(statement.source, method[0]).call()
        evidence.rebound = (
            isinstance(node, ast.Assign)
            and node.value is statement.focus
            and statement.fills_lines
            and ast.unparse(node.targets[0]) == ast.unparse(method[0])
        )
    return evidence


def excerpt_before(frames: list[Frame], site: int) -> Excerpt | None:
    """The running statement, if a line inserted above it would run just before it."""
    statement = statement_of(frames[site])
    return statement.excerpt if statement and statement.starts_line else None
