"""Works out which binding of a variable has given it the value that a statement reads."""

import ast
import bisect
import operator
from collections.abc import Callable, Iterator
from typing import Any

from _devguard.objects.values import evaluate
from _devguard.source.frames import Frame
from _devguard.source.index import Comprehension, Source, is_path, method_call, root_name

MAX_BINDINGS = 50  # Looked at for one read.

Binding = ast.Name | ast.arg
_LOOPS = ast.For | ast.AsyncFor | ast.While
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}


def statement_around(source: Source, node: ast.AST) -> ast.stmt:
    return next(n for n in source.ancestors(node) if isinstance(n, ast.stmt))


def block_of(source: Source, statement: ast.stmt) -> list[ast.stmt]:
    parent = source.parents[statement]
    blocks = [getattr(parent, name, []) for name in ("finalbody", "orelse", "body")]
    return next(block for block in blocks if block and block[0].lineno <= statement.lineno)


def neighbour(source: Source, statement: ast.stmt, step: int) -> ast.stmt | None:
    block = block_of(source, statement)
    key = operator.attrgetter("lineno", "col_offset")
    index = bisect.bisect_left(block, key(statement), key=key) + step
    return block[index] if 0 <= index < len(block) else None


def _is_before(a: Any, b: Any) -> bool:
    return bool((a.end_lineno, a.end_col_offset) <= (b.lineno, b.col_offset))


def _is_in_block(source: Source, node: ast.AST, block: list[ast.stmt]) -> bool:
    around = (n for n in source.ancestors(node) if isinstance(n, ast.stmt))
    return any(block_of(source, statement) is block for statement in around)


def always_precedes(source: Source, binding: ast.AST, node: ast.AST) -> bool:
    """Whether no path reaches `node` without passing the binding."""
    if isinstance(binding, ast.arg):
        return True
    statement = statement_around(source, binding)
    if isinstance(statement, ast.For | ast.AsyncFor):
        return _is_in_block(source, node, statement.body)
    if not _is_before(binding if hasattr(statement, "body") else statement, node):
        return False
    while not _is_in_block(source, node, block_of(source, statement)):
        parent = source.parents[statement]
        if not isinstance(parent, ast.With | ast.AsyncWith):
            return False
        statement = parent
    return True


def assigned_value(source: Source, binding: ast.AST) -> ast.expr | None:
    """The expression of a plain assignment, also one of several that are assigned at once."""
    parent = source.parents[binding]
    if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
        return parent.value if len(getattr(parent, "targets", [binding])) == 1 else None
    whole = assigned_value(source, parent) if isinstance(parent, ast.Tuple) else None
    if not isinstance(parent, ast.Tuple) or not isinstance(whole, ast.Tuple):
        return None
    if any(isinstance(item, ast.Starred) for item in [*parent.elts, *whole.elts]):
        return None
    return next((v for t, v in zip(parent.elts, whole.elts, strict=False) if t is binding), None)


def has_move(node: ast.AST) -> bool:
    """Whether the code chooses a device anywhere."""
    return any(
        (method_call(part) or (None, ""))[1] in ("to", "cuda")
        or (isinstance(part, ast.keyword) and part.arg == "device")
        for part in ast.walk(node)
    )


def _is_own(source: Source, binding: ast.AST) -> bool:
    """Comprehensions have variables of their own, and `x += 1` keeps the tensor."""
    around = (n for n in source.ancestors(binding) if isinstance(n, ast.expr | ast.stmt))
    holder = next(n for n in around if isinstance(n, Comprehension | ast.Lambda | ast.stmt))
    is_declaration = isinstance(holder, ast.AnnAssign) and holder.value is None
    return isinstance(holder, ast.stmt) and not (
        isinstance(holder, ast.AugAssign) or is_declaration
    )


def is_bound_in(source: Source, name: str, scope: ast.AST) -> bool:
    return any(_is_own(source, b) for b in source.find("binding", name, scope)[:MAX_BINDINGS])


def _setting(source: Source, node: ast.expr, frame: Frame) -> list[object]:
    """The value of a constant, or of an option that is set once. Empty for anything else."""
    if not isinstance(node, ast.Constant):
        bindings = source.find("binding", root_name(node), source.scope(node))
        in_loop = (isinstance(n, _LOOPS) for b in bindings[:1] for n in source.ancestors(b))
        if not is_path(node) or len(bindings) > 1 or any(in_loop):
            return []
    value = evaluate(node, frame)
    return [value] if type(value) in (bool, int, str, type(None)) else []


def _outcome(source: Source, test: ast.expr, frame: Frame) -> bool | None:
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=inner):
            outcome = _outcome(source, inner, frame)
            return None if outcome is None else not outcome
        case ast.Compare(left=left, ops=[sign], comparators=[right]) if type(sign) in _COMPARISONS:
            sides = _setting(source, left, frame) + _setting(source, right, frame)
            return _COMPARISONS[type(sign)](*sides) if len(sides) == 2 else None
    return next(map(bool, _setting(source, test, frame)), None)


def has_run(source: Source, node: ast.AST, reader: ast.AST, frame: Frame) -> bool | None:
    """What the conditions around it say, for a node above the reader. None if they do not."""
    shared, known = set(source.ancestors(reader)), True
    for inner in source.ancestors(node):
        outer = source.parents.get(inner)
        if isinstance(outer, ast.If) and isinstance(inner, ast.stmt):
            if outer in shared:
                return (
                    known or None
                    if _is_in_block(source, reader, block_of(source, inner))
                    else False
                )
            outcome = _outcome(source, outer.test, frame)
            if outcome is not None and outcome != (block_of(source, inner) is outer.body):
                return False
            known &= outcome is not None
        elif outer in shared:
            break
        elif isinstance(outer, _LOOPS | ast.Try | ast.TryStar | ast.Match):
            known = False
    return known or None


def _candidates(source: Source, name: str, reader: Any, frame: Frame) -> Iterator[Binding]:
    """The bindings that can reach the reader: those above it, then those from a loop's last lap."""
    bindings = source.find("binding", name, source.scope(reader))
    split = bisect.bisect(bindings, reader.end_lineno, key=lambda node: node.lineno)
    own = statement_around(source, reader)
    seen: list[Binding] = []

    def is_replaced(binding: Binding) -> bool:
        block = (block_of(source, statement_around(source, later)) for later in seen)
        return not isinstance(binding, ast.arg) and any(
            _is_in_block(source, binding, b) for b in block
        )

    certain = None
    for binding in reversed(bindings[max(split - MAX_BINDINGS, 0) : split]):
        if not _is_own(source, binding) or statement_around(source, binding) is own:
            continue
        ran = always_precedes(source, binding, reader) or has_run(source, binding, reader, frame)
        if ran is not False and not is_replaced(binding):
            yield binding
        if ran:
            certain = binding
            break
        seen.append(binding)
    outside = set(source.ancestors(certain)) if certain else set()
    loops = [n for n in source.ancestors(reader) if isinstance(n, _LOOPS) and n not in outside]
    seen.clear()
    for binding in reversed(bindings[split : split + MAX_BINDINGS]) if loops else ():
        if loops[-1] in source.ancestors(binding) and _is_own(source, binding):
            if not is_replaced(binding):
                yield binding
            seen.append(binding)


def reaching(
    source: Source, name: str, reader: ast.AST, frame: Frame, is_it: Callable[[Binding], bool]
) -> Binding | None:
    """The binding that has made a CPU value, or None if that is in doubt.

    `is_it` is the caller's own evidence for a binding, such as the line of the tensor's origin.
    """

    def is_on_cpu(binding: Binding) -> bool:
        value = assigned_value(source, binding)
        return value is None or not (has_move(value) or isinstance(value, ast.Constant))

    def is_no_update(binding: Binding) -> bool:
        """An optional `x = f(x)` keeps the device, so the binding before it is the one to mend."""
        value = assigned_value(source, binding)
        reads = ast.walk(value) if value else ()
        derives = any(isinstance(node, ast.Name) and node.id == name for node in reads)
        return not derives or always_precedes(source, binding, reader)

    found = list(_candidates(source, name, reader, frame))
    for test in is_on_cpu, is_no_update, is_it:
        found = [binding for binding in found if len(found) == 1 or test(binding)]
    return found[0] if len(found) == 1 else None
