"""The moves that have to stay copies without a GPU, where each returns the tensor itself."""

import ast

from _devguard.source import flow, index
from _devguard.source.index import Source

_STATE = ("state_dict", "parameters", "named_parameters", "buffers", "named_buffers")
_SHARING = ("detach", "numpy", "data")


def is_written(file: Source, move: ast.Call) -> bool:
    """Whether its result is written to, which would reach the original."""
    source, parent = getattr(move.func, "value", move), file.parents[move]
    target = parent.targets[0] if isinstance(parent, ast.Assign) else None
    while isinstance(source, ast.Subscript):
        source = source.value
    if not isinstance(target, ast.Name) or not isinstance(source, ast.Name | ast.Attribute):
        return False
    return any(flow.is_written(file, read) for read in flow.reads(file, target))


def _walks_state(file: Source, name: ast.Name) -> bool:
    """Whether it is the variable of a loop over a module's tensors."""
    for outer in file.ancestors(name):
        for loop in getattr(outer, "generators", [outer] * isinstance(outer, ast.For)):
            names = (node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name))
            if name.id in names:
                return any(index.method_name(node) in _STATE for node in ast.walk(loop.iter))
    return False


def is_snapshot(file: Source, move: ast.Call, is_wary: bool) -> bool:
    """Whether it takes to the CPU a tensor that changes later, or if wary, any tensor.

    A module takes no `copy=`, so the source has to show that this is none.
    """
    spelling = [index.method_name(move), *map(ast.unparse, [*move.args, *move.keywords])]
    next_step = getattr(file.parents[move], "attr", "")
    if spelling not in (["cpu"], ["to", "'cpu'"]) or next_step not in ("", *_SHARING):
        return False
    receiver = source = getattr(move.func, "value", move)
    while isinstance(part := getattr(source, "func", source), ast.Attribute):
        if part.attr not in _SHARING:
            break
        source = part.value
    if isinstance(source, ast.Name):
        uses = file.find("name", source.id, file.scope(source))
        targets = (file.parents[each] for each in file.find("binding", source.id, file.scope(move)))
        if (
            _walks_state(file, source)
            or any(flow.is_written(file, use) for use in uses)
            or (is_wary and any(isinstance(each, ast.AugAssign) for each in targets))
        ):
            return True
    return is_wary and (bool(next_step) or source is not receiver)
