"""Collects the calls and strings that a fault in a call's arguments goes back to."""

import bisect

import torch

from _devguard.analysis import definitions
from _devguard.analysis.evidence import CallEvidence
from _devguard.objects.values import evaluate
from _devguard.source import index as source
from _devguard.source.frames import Frame
from _devguard.source.index import Statement


def _earlier(frames: list[Frame], kind: str, name: str) -> Statement | None:
    """The latest such node that the user's running functions, or their modules, have run."""
    for frame in frames if name else ():
        running = source.statement_of(frame) if frame.is_user else None
        if running is None:
            continue
        file, scope = running.source, running.source.scope(running.node)
        for owner, until in ((scope, running.excerpt.last_line), (file.tree, len(file.lines))):
            nodes = file.find(kind, name, owner)
            count = bisect.bisect(nodes, until, key=lambda node: node.lineno)
            for node in reversed(nodes[max(count - definitions.MAX_BINDINGS, 0) : count]):
                if definitions.has_run(file, node, running.node, frame) is not False:
                    return Statement(file, node)
    return None


def collect(frames: list[Frame], site: int, function: str, literal: str) -> CallEvidence:
    evidence = CallEvidence()
    if statement := source.statement_of(frames[site]):
        evidence.statement, evidence.call = statement.excerpt, statement.call()
        if site == 0 and (method := source.method_call(statement.focus)):
            evidence.calls_torch = evaluate(method[0], frames[0]) is torch
    if site > 0 and (default := _earlier(frames, "call", "set_default_device")):
        is_gpu = "cuda" in default.excerpt.text
        evidence.default_device = default.call() if is_gpu else None
    if call := _earlier(frames, "call", function):
        evidence.earlier = call.call()
    elif string := _earlier(frames, "string", literal):
        evidence.literal, evidence.literal_piece = string.excerpt, string.piece(string.focus)
    return evidence
