"""Tells a call that only tries whether there is a GPU from one that works on it."""

import ast
import re

from _devguard.source import flow, index
from _devguard.source.frames import Frame

# What lies beneath the program's own `model.cuda()`. None of it has a handler.
_PASSAGES = re.compile(r"(_devguard|torch\.nn\.modules)(\..*)?|torch\.cuda")


def is_gpu_probe(frames: list[Frame], site: int) -> bool:
    """A library's own try, or a `try` outside any loop that calls only torch, moves and print."""
    if not all(_PASSAGES.fullmatch(frame.module) for frame in frames[:site]):
        return True
    if (statement := index.statement_of(frames[site])) is None:
        return False
    file = statement.source
    block, scope = file.parents[statement.node], file.scope(statement.node)
    loops = (n for n in file.ancestors(block) if isinstance(n, ast.For | ast.While))
    if not isinstance(block, ast.Try) or any(file.scope(loop) is scope for loop in loops):
        return False
    return all(
        index.is_move(node)
        or index.function_name(node) in ("print", "item")
        or flow.qualified(file, node.func).startswith("torch.")
        for each in block.body
        for node in index.calls_in(each)
    )
