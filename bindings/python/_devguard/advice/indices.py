"""An index on the host that a subscript of a GPU tensor uploads."""

import ast
from collections.abc import Iterator

from _devguard.advice.evidence import IndexEvidence
from _devguard.analysis import variables
from _devguard.analysis.evidence import Excerpt
from _devguard.source.index import Source, Span, Statement, function_name, is_path, root_name

# Each index that has been on the host, with the GPU tensor that it has indexed.
Seen = dict[ast.expr, ast.expr]

_MAKE_ONE_ARRAY = {
    *(f"torch.{name}" for name in ("tensor", "stack", "randint", "triu_indices", "tril_indices")),
    *("torch.from_numpy", "np.array", "np.stack", "np.random.randint"),
}


def _host_items(subscript: ast.AST | None, places: int) -> Iterator[tuple[ast.expr, ast.expr]]:
    if not isinstance(subscript, ast.Subscript):
        return
    key = subscript.slice
    items = key.elts if isinstance(key, ast.Tuple) else []
    if not any(isinstance(item, ast.Starred) for item in items):
        for bit, index in enumerate([key, *items]):
            if places >> bit & 1:
                yield index, subscript.value


def _is_slice(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)


def _is_part(node: ast.AST) -> bool:
    """A slice, or one fixed row as in `x[i[0], i[1]]`."""
    is_row = isinstance(node, ast.Subscript) and type(getattr(node.slice, "value", None)) is int
    return is_row or _is_slice(node)


def _only_indexes(source: Source, node: ast.expr, seen: Seen) -> bool:
    """Whether this use of the index works as well with a GPU tensor."""
    parent = source.parents[node]
    if node in seen or (isinstance(parent, ast.Call) and function_name(parent) == "len"):
        return True
    if name := variables.assigned_name(source, node):
        uses = variables.all_uses(source, name.id, name)
        return _is_slice(node) and uses is not None and _all_index(source, uses, seen)
    if not isinstance(parent, ast.Subscript):
        return False
    if parent.value is node:
        is_read = isinstance(parent.ctx, ast.Load)
        return is_read and _is_part(parent) and _only_indexes(source, parent, seen)
    # In a branch that has not run, it may index a tensor that is known from another line.
    return ast.unparse(parent.value) in map(ast.unparse, seen.values())


def _all_index(source: Source, uses: list[ast.Name], seen: Seen) -> bool:
    changed = any(isinstance(source.parents[use], ast.AugAssign) for use in uses)
    return not changed and all(_only_indexes(source, use, seen) for use in variables.reads(uses))


def _place_to_move(source: Source, use: ast.Name, tensor: ast.expr) -> Excerpt | None:
    """As far out of the loops as the variable and the tensor keep their values."""
    point = variables.insertion_point(source, use)
    if (
        point is None
        or not is_path(tensor)
        or use.id in _bound_by(point)
        or root_name(tensor) in _bound_by(point)
    ):
        return None
    while (loop := variables.loop_around(source, point)) and not (
        any(variables.is_bound_within(source, name, loop) for name in (use.id, root_name(tensor)))
        or variables.is_condition_between(source, point, loop)
    ):
        point = loop
    return Statement(source, point).excerpt


def _bound_by(statement: ast.stmt) -> set[str]:
    """The variables of the comprehensions in it."""
    loops = [node for node in ast.walk(statement) if isinstance(node, ast.comprehension)]
    return {name.id for loop in loops for name in variables.names_in(loop.target)}


def _can_be_copied(source: Source, use: ast.Name) -> bool:
    """Not if it is sometimes a slice, or if a loop may write to it under another name."""
    values = [variables.value_of(source, b) for b in variables.bindings(source, use.id, use)]
    if any("slice(" in ast.unparse(value) for value in values if value):
        return False
    loops = [
        s for s in variables.enclosing_statements(source, use) if isinstance(s, variables.Loop)
    ]
    return not any(variables.has_alias_in(source, use.id, loop) for loop in loops)


def _is_made_whole(source: Source, name: ast.Name) -> bool:
    value = variables.only_value(source, name)
    return isinstance(value, ast.Call) and ast.unparse(value.func) in _MAKE_ONE_ARRAY


def _variable(source: Source, index: ast.expr, seen: Seen) -> IndexEvidence | None:
    name = getattr(index, "value", None) if _is_part(index) else index
    if not isinstance(name, ast.Name) or not (uses := variables.all_uses(source, name.id, name)):
        return None
    reads = [use for use in variables.reads(uses) if use in seen or source.parents[use] in seen]
    loop = variables.loop_around(source, index)
    outlives_turn = loop is not None and not variables.is_bound_within(source, name.id, loop)
    first = reads[0]
    tensor = seen.get(first) or seen[source.parents[first]]  # type: ignore[index]
    if len(reads) == 1 and not outlives_turn:
        # It may be a slice, taken on an earlier line, of an index that lasts.
        whole = variables.only_value(source, name)
        is_known = all(
            b.lineno < getattr(whole, "lineno", 0)
            for b in variables.bindings(source, root_name(tensor), index)
        )
        if whole is None or not _is_slice(whole) or not is_known or index is not name:
            return None
        return (
            _variable(source, whole, {**seen, whole: tensor})
            if _all_index(source, uses, seen)
            else None
        )
    evidence = IndexEvidence(name.id, f"{ast.unparse(tensor)}.device", is_reused=True)
    # Rows may also be those of a tuple, as nonzero() returns, and that cannot move as a whole.
    is_whole = index is name or _is_slice(index) or _is_made_whole(source, name)
    if is_whole and _all_index(source, uses, seen) and _can_be_copied(source, first):
        evidence.before = _place_to_move(source, first, tensor)
    return evidence


def _arange(source: Source, index: ast.expr, seen: Seen) -> IndexEvidence | None:
    tensor, call = seen[index], variables.only_value(source, index) or index
    if not isinstance(call, ast.Call) or call.keywords or not is_path(tensor):
        return None
    if ast.unparse(call.func) not in ("torch.arange", "np.arange", "numpy.arange"):
        return None
    if call is not index:
        # A range that is made once, outside the loop, is a repeated upload.
        uses = variables.all_uses(source, index.id, index) if isinstance(index, ast.Name) else None
        bound = variables.bindings(source, root_name(tensor), index)
        if (
            uses is None
            or not _all_index(source, uses, seen)
            or variables.loop_around(source, call) is not variables.loop_around(source, index)
            or any(binding.lineno >= call.lineno for binding in bound)
        ):
            return None
    device = f"{ast.unparse(tensor)}.device"
    return IndexEvidence(device=device, arange=Statement(source, call).call())


def collect(statement: Statement, host_indices: dict[Span, int]) -> IndexEvidence | None:
    source = statement.source
    seen: Seen = {}
    for span, places in host_indices.items():
        if span[0] == source.file:
            seen.update(_host_items(source.node_at(span), places))
    tensor = getattr(statement.focus, "value", None)
    own = [index for index in seen if seen[index] is tensor]
    found = (find(source, index, seen) for find in (_arange, _variable) for index in own)
    return next(filter(None, found), None)
