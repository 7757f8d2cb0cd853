"""Collects the calls and strings that a fault in a call's arguments goes back to."""

import ast
from collections.abc import Iterator

from _devguard import source
from _devguard.evidence import CallEvidence
from _devguard.objects import Frame
from _devguard.source import Statement


def _earlier_nodes(frames: list[Frame]) -> Iterator[tuple[source.Source, ast.expr]]:
    """What the user's running functions and their modules have run, the latest first."""
    for frame in frames:
        running = source.statement_of(frame) if frame.is_user else None
        if running is None:
            continue
        file, scope = running.source, running.source.scope(running.node)
        for owner, until in ((scope, running.excerpt.last_line), (file.tree, len(file.lines))):
            nodes = [n for n in file.walk_scope(owner) if isinstance(n, ast.expr)]
            for node in sorted(nodes, key=lambda node: -node.lineno):
                if node.lineno <= until:
                    yield file, node


def collect(frames: list[Frame], site: int, function: str, literal: str) -> CallEvidence:
    evidence = CallEvidence()
    if statement := source.statement_of(frames[site]):
        evidence.statement, evidence.call = statement.excerpt, statement.call()
    for file, node in _earlier_nodes(frames) if function or literal else ():
        if isinstance(node, ast.Call) and function and source.function_name(node) == function:
            evidence.earlier = Statement(file, node).call()
            break
        if isinstance(node, ast.Constant) and literal and node.value == literal:
            found = Statement(file, node)
            evidence.literal, evidence.literal_piece = found.excerpt, found.piece(node)
            break
    return evidence
