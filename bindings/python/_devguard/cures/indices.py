"""Cures for an index on the host, which a subscript of a GPU tensor uploads."""

import ast
from collections.abc import Sequence

from _devguard.source import edits, fates, flow, loops
from _devguard.source.index import Source, Span, Statement, is_path, root_name

# Each index that has been on the host, with the GPU tensor that it has indexed.
Seen = dict[ast.AST, ast.expr]

_MAKE_ONE_ARRAY = {
    *(f"torch.{name}" for name in ("tensor", "stack", "randint", "triu_indices", "tril_indices")),
    *("torch.from_numpy", "numpy.array", "numpy.stack", "numpy.random.randint"),
}


def _locate(statement: Statement, host_indices: dict[Span, int]) -> tuple[Seen, list[ast.AST]]:
    """Those of the whole file, and those of the statement's own subscript."""
    file, seen = statement.source, Seen()
    for span, places in host_indices.items():
        if span[0] == file.file and isinstance(node := file.node_at(span), ast.Subscript):
            items = node.slice.elts if isinstance(node.slice, ast.Tuple) else []
            if not any(isinstance(item, ast.Starred) for item in items):
                keys = enumerate([node.slice, *items])
                seen |= {index: node.value for bit, index in keys if places >> bit & 1}
    return seen, [index for index in seen if seen[index] is getattr(statement.focus, "value", None)]


def _is_slice(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)


def _whole_of(node: ast.AST) -> ast.AST | None:
    """What it is a slice of, or one fixed row of, as in `x[i[0], i[1]]`."""
    if not isinstance(node, ast.Subscript) or not isinstance(node.ctx, ast.Load):
        return None
    return node.value if _is_slice(node) or type(getattr(node.slice, "value", 0.0)) is int else None


def _only_indexes(file: Source, starts: Sequence[ast.AST], seen: Seen) -> bool:
    """Whether all of their uses work as well with a GPU tensor."""

    def step(file: Source, node: ast.AST) -> list[ast.AST] | None:
        return [file.parents[node]] if _whole_of(file.parents[node]) is node else None

    def is_harmless(node: ast.AST) -> bool:
        parent = file.parents[node]
        if isinstance(parent, ast.Subscript) and parent.slice is node and node not in seen:
            # In a branch that has not run, it may index a tensor that is known from another line.
            return ast.unparse(parent.value) in map(ast.unparse, seen.values())
        return node in seen or fates.api_name(file, parent) == "len"

    route = fates.follow(file, starts, step, lambda _, node: node in seen)
    return all(is_harmless(end) for _, end in route.ends)


def _place_to_move(file: Source, use: ast.Name, tensor: ast.expr) -> ast.stmt | None:
    """As far out of the loops as the variable and the tensor keep their values."""
    point, names = loops.insertion_point(file, use), (use.id, root_name(tensor))
    values = [flow.value_of(file, binding) for binding in loops.bindings(file, use.id, use)]
    if (
        point is None
        or not is_path(tensor)
        or any(flow.inner_binding(file, name, use) for name in names)
        or any(fates.api_name(file, n) == "slice" for v in values if v for n in ast.walk(v))
        or any(loops.uses_alias(file, loop, use.id) for loop in loops.around(file, use))
    ):
        return None
    while (loop := flow.loop_around(file, point)) and not (
        any(loops.binds(file, loop, name) for name in names)
        or any(loops.conditions(file, point, loop))
    ):
        point = loop
    return point


def _is_known_at(file: Source, tensor: ast.expr, earlier: ast.expr) -> bool:
    names = loops.names_in(tensor)
    return all(b.lineno < earlier.lineno for name in names for b in flow.definitions(file, name))


def _variable(statement: Statement, index: ast.AST, seen: Seen) -> edits.Cure | None:
    file, name = statement.source, _whole_of(index) or index
    if not isinstance(name, ast.Name) or not fates.is_private(file, name):
        return None
    uses = fates.uses(file, name)
    first, *others = [use for use in uses if use in seen or file.parents[use] in seen]
    tensor = seen.get(first) or seen[file.parents[first]]
    loop, made = flow.loop_around(file, index), flow.only_value(file, name)
    only_indexes = _only_indexes(file, uses, seen)
    if not others and (loop is None or loops.binds(file, loop, name.id)):
        # It may be a slice, taken on an earlier line, of an index that lasts.
        if made and _is_slice(made) and index is name and _is_known_at(file, tensor, made):
            return _variable(statement, made, {**seen, made: tensor}) if only_indexes else None
        return None
    message = "is on the host, so each use as an index uploads it again and waits for that."
    found = edits.Cure(statement, f"{name.id} {message}")
    # Rows may also be those of a tuple, as nonzero() returns, and that cannot move as a whole.
    maker = flow.qualified(file, made.func) if isinstance(made, ast.Call) else ""
    is_whole = index is name or _is_slice(index) or maker in _MAKE_ONE_ARRAY
    point = _place_to_move(file, first, tensor) if isinstance(first, ast.Name) else None
    if is_whole and only_indexes and point and (torch := flow.spelling_of(file, "torch", point)):
        move = f"{name.id} = {torch}.as_tensor({name.id}, device={ast.unparse(tensor)}.device)"
        found.patches = [edits.insert_before(file, point, move)]
    return found


def cure_variable(statement: Statement, host_indices: dict[Span, int]) -> edits.Cure | None:
    """For one value that is uploaded several times, or slice by slice."""
    seen, own = _locate(statement, host_indices)
    return next(filter(None, (_variable(statement, index, seen) for index in own)), None)


def cure_range(statement: Statement, host_indices: dict[Span, int]) -> edits.Cure | None:
    file = statement.source
    seen, own = _locate(statement, host_indices)
    for index in own:
        tensor, call = seen[index], flow.only_value(file, index) or index
        if (
            not isinstance(call, ast.Call)
            or flow.qualified(file, call.func) not in ("torch.arange", "numpy.arange")
            or call.keywords
            or not is_path(tensor)
            # A range that is made once, outside the loop, is a repeated upload.
            or file.scope(call) is not file.scope(index)
            or flow.loop_around(file, call) is not flow.loop_around(file, index)
            or not (call is index or _is_known_at(file, tensor, call))
            or not _only_indexes(file, [call], seen)
        ):
            continue
        # numpy's arange takes the same positional arguments.
        torch = flow.spelling_of(file, "torch", call)
        patch = edits.set_keyword(file, call, "device", f"{ast.unparse(tensor)}.device")
        if flow.qualified(file, call.func) != "torch.arange":
            patch = edits.replace_node(file, call.func, f"{torch}.arange") + patch if torch else []
        message = "The index is counted out on the CPU and then uploaded. Make it on the GPU."
        return edits.Cure(statement, message, [patch])
    return None
