"""Whether a running total or a list can hold tensors, and where it has to become numbers again."""

import ast

from _devguard.advice.evidence import Accumulator
from _devguard.analysis import variables
from _devguard.analysis.definitions import statement_around
from _devguard.source.index import Source, Statement, function_name

MAX_READERS = 3


def _is_number(node: ast.AST | None, kind: type = object) -> bool:
    is_number = isinstance(node, ast.Constant) and type(node.value) in (int, float)
    return is_number and isinstance(node.value, kind)  # type: ignore[union-attr]


def _first_of_their_blocks(
    source: Source, readers: list[ast.stmt], adding: ast.stmt
) -> list[ast.stmt]:
    """Drops a reader that an earlier one always precedes, with no addition in between."""
    kept: list[ast.stmt] = []
    for reader in readers:
        if not any(
            variables.sibling_around(source, reader, earlier)
            and not earlier.lineno <= adding.lineno <= reader.lineno
            for earlier in kept
        ):
            kept.append(reader)
    return kept


def _loops_around(source: Source, node: ast.AST) -> set[ast.AST]:
    return {
        n for n in variables.enclosing_statements(source, node) if isinstance(n, variables.Loop)
    }


def _can_reach(source: Source, adding: ast.stmt, use: ast.Name, stores: list[ast.Name]) -> bool:
    """Whether the use can see what was added, and not only a later value of the name."""
    shared = _loops_around(source, adding) & _loops_around(source, use)
    if use.lineno < adding.lineno and not shared:
        return False
    return not any(
        store.lineno < use.lineno
        and variables.sibling_around(source, use, store)
        and not store.lineno <= adding.lineno <= use.lineno
        and shared <= _loops_around(source, store)
        for store in stores
    )


def _only_adds(statement: ast.stmt, name: str) -> bool:
    """`total += x` or `total = total + x`, which work on a tensor too."""
    match statement:
        case ast.AugAssign(ast.Name(target), ast.Add(), added):
            pass
        case ast.Assign([ast.Name(target)], ast.BinOp(ast.Name(left), ast.Add(), added)) if (
            left == name
        ):
            pass
        case _:
            return False
    return target == name and name not in {other.id for other in variables.names_in(added)}


def running_total(source: Source, adding: ast.AugAssign, read: ast.expr) -> Accumulator | None:
    """For `total += read`, perhaps with arithmetic around the read."""
    loop = variables.loop_around(source, adding)
    if not isinstance(adding.target, ast.Name) or loop is None:
        return None
    name = adding.target.id
    uses = variables.all_uses(source, name, adding) or []
    if source.find("binding", "float"):
        return None
    others = [
        use
        for use in uses
        if use is not adding.target
        and variables.is_within(source, use, loop)
        and _only_adds(statement_around(source, use), name)
    ]
    uses = [use for use in uses if use not in others]
    stores = [
        use
        for use in uses
        if isinstance(use.ctx, ast.Store)
        and not isinstance(statement_around(source, use), ast.AugAssign)
    ]
    starts: list[ast.expr | None] = []
    readers = []
    for use in uses:
        if use is adding.target:
            continue
        if use in stores:
            value = variables.value_of(source, use)
            if use.lineno < adding.lineno and variables.sibling_around(source, adding, use):
                starts = []  # The name had another job before.
            # As in `total = total / n`, it may get another value once the loop is over.
            starts += [value] * (use.lineno <= (loop.end_lineno or 0))
            continue
        if not _can_reach(source, adding, use, stores):
            continue
        point = variables.insertion_point(source, use)
        if point is None or variables.is_within(source, adding, point):
            return None
        if variables.is_within(source, point, loop) and not variables.is_occasional(
            source, point, loop
        ):
            return None  # Every turn reads it, so every turn would still wait.
        readers.append(point)
    readers = _first_of_their_blocks(source, readers, adding)
    if not starts or not all(map(_is_number, starts)) or not 0 < len(readers) <= MAX_READERS:
        return None
    is_float = (
        any(_is_number(start, float) for start in starts)
        or (isinstance(read, ast.Call) and function_name(read) == "float")
        or any(
            _is_number(node, float) or isinstance(node, ast.Div)
            for outer in source.ancestors(read)
            if isinstance(outer, ast.BinOp)
            for node in (outer.op, outer.left, outer.right)
        )
    )
    excerpts = [Statement(source, reader).excerpt for reader in readers]
    return Accumulator(name, excerpts, is_float, adding.value is not read)


def collection(source: Source, items: ast.expr) -> Accumulator | None:
    """For the list in `items.append(read)` or `items += [read]`."""
    if not isinstance(items, ast.Name):
        return None
    uses = [use for use in variables.all_uses(source, items.id, items) or [] if use is not items]
    if not uses or not isinstance(uses[0].ctx, ast.Store):
        return None
    start, *others = uses
    value, filling = (
        variables.value_of(source, start),
        variables.sibling_around(source, items, start),
    )
    if not isinstance(value, ast.List) or value.elts or filling is None or not others:
        return None
    # It is converted once, after the statement that fills it and before it is read.
    first = variables.sibling_around(source, others[0], start)
    if first is None or first.lineno <= filling.lineno or not Statement(source, first).starts_line:
        return None
    return Accumulator(items.id, [Statement(source, first).excerpt])
