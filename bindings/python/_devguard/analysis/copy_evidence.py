"""What the source shows about an expression that copies or waits. Its frame may be long gone."""

import ast
import bisect

from _devguard.analysis.evidence import CopyEvidence, Excerpt, SourceAssignment, SourceCall, Use
from _devguard.analysis.objects import Frame
from _devguard.analysis.source import (
    Function,
    Source,
    Span,
    Statement,
    bound_inside,
    function_name,
    is_path,
    statement_at,
    statement_of,
)

_Loop = ast.For | ast.AsyncFor | ast.While
_OFF_TORCH = {"numpy", "item", "tolist", "from_numpy", "tensor", "as_tensor"}


def _receiver(node: ast.AST) -> ast.expr | None:
    is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return node.func.value if is_method else None  # type: ignore[attr-defined]


def _loop_around(statement: Statement) -> _Loop | None:
    outwards = statement.source.ancestors(statement.node)
    found = next(n for n in outwards if isinstance(n, _Loop | Function | ast.Module))
    return found if isinstance(found, _Loop) else None


def _names(source: Source, scope: ast.AST, name: str) -> list[ast.Name]:
    """Its uses in the scope, and in the functions inside that."""
    uses = source.find("name", name)
    if scope is source.tree:
        return uses
    first, last = scope.lineno, scope.end_lineno  # type: ignore[attr-defined]
    begin, end = (bisect.bisect(uses, n, key=lambda use: use.lineno) for n in (first - 1, last))
    return uses[begin:end]


def _only_serves(statement: Statement, name: str, start: ast.stmt) -> bool:
    """Whether, from `start` on, the variable is only subscripted here or asked for its length."""
    source = statement.source
    outer = [n for n in source.ancestors(start) if isinstance(n, _Loop)][-1]
    uses = [
        use
        for use in _names(source, source.scope(start), name)
        if use.lineno >= start.lineno
        or (use.lineno >= outer.lineno and isinstance(use.ctx, ast.Load))
    ]
    parents = [source.parents[use] for use in uses]
    other = [p for p in parents if not (isinstance(p, ast.Call) and function_name(p) == "len")]
    return len(other) == 1 and name not in bound_inside(statement)


def _scalar_read(node: ast.AST) -> ast.expr | None:
    """The `t` of `t.item()`, `t.cpu().item()` or `float(t)`."""
    match node:
        case ast.Call(func=ast.Attribute(attr="item", value=tensor)):
            return tensor
        case ast.Call(func=ast.Name(id="float" | "int"), args=[tensor]):
            return tensor
    return None


def _classify_read(statement: Statement, evidence: CopyEvidence) -> None:
    focus, parents = statement.focus, statement.source.parents
    tensor = _scalar_read(focus)
    loop = _loop_around(statement)
    # An element may also be read by being used as an index.
    for candidate in [tensor] if tensor else statement.operands()[1:]:
        match candidate, loop:
            case ast.Subscript(value=ast.Name(id=name) as whole), ast.stmt() as start:
                if (
                    _only_serves(statement, name, start)
                    and Statement(statement.source, start).starts_line
                ):
                    evidence.use, evidence.tensor = Use.ELEMENT, statement.piece(whole)
                    return
            case ast.Name(id=name), ast.For(target=ast.Name(id=target), iter=whole) as start:
                uses = _names(statement.source, start, name)
                if name == target and len(uses) == 2 and is_path(whole):
                    evidence.use = Use.LOOP_VARIABLE
                    evidence.iterated = Statement(statement.source, start).piece(whole)
                    return
    if tensor is None:
        return
    evidence.tensor = statement.piece(tensor)
    outer = focus
    while isinstance(parents[outer], ast.BinOp):
        outer = parents[outer]
    match parents[outer]:
        case ast.AugAssign(op=ast.Add()):
            evidence.use = Use.SUMMED
        case ast.Call(func=ast.Attribute(attr="append", value=items)):
            evidence.use, evidence.other = Use.COLLECTED, statement.piece(items)


def _classify(statement: Statement, evidence: CopyEvidence) -> None:
    focus, node = statement.focus, statement.node
    if isinstance(node, ast.If | ast.While):
        evidence.use, evidence.whole = Use.CONDITION, statement.piece(node.test)
        return
    if not isinstance(focus, ast.expr):
        return
    evidence.whole = statement.piece(
        focus.value if isinstance(focus, ast.FormattedValue) else focus
    )
    _classify_read(statement, evidence)
    if evidence.use == Use.ELEMENT and isinstance(focus, ast.Subscript) and is_path(focus.slice):
        evidence.use = Use.OTHER
    if evidence.use != Use.OTHER:
        return
    parent = statement.source.parents[focus]
    receiver = _receiver(focus)
    if isinstance(focus, ast.Subscript) and not isinstance(focus.slice, ast.Tuple):
        summed = getattr(parent, "attr", "") == "sum" and not getattr(
            statement.source.parents[parent], "args", True
        )
        evidence.use = Use.MASKED_SUM if summed else Use.MASKED
        evidence.tensor, evidence.other = statement.piece(focus.value), statement.piece(focus.slice)
    elif parent is node and statement.fills_lines:
        if isinstance(node, ast.Expr):
            evidence.use = Use.STATEMENT
        elif (
            isinstance(node, ast.Assign)
            and receiver
            and ast.unparse(node.targets[0]) == ast.unparse(receiver)
        ):
            evidence.use = Use.REBOUND


def _constructor_assignment(statement: Statement, attribute: ast.expr) -> SourceAssignment | None:
    owners = (n for n in statement.source.ancestors(attribute) if isinstance(n, ast.ClassDef))
    owner, target = next(owners, None), ast.unparse(attribute)
    if owner is None or not any(ast.unparse(base).endswith("Module") for base in owner.bases):
        return None
    found = [
        n
        for n in ast.walk(owner)
        if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == target
    ]
    if len(found) != 1 or target.rpartition(".")[0] != "self":
        return None
    there = Statement(statement.source, found[0])
    if getattr(statement.source.scope(found[0]), "name", "") != "__init__" or not there.fills_lines:
        return None
    return SourceAssignment(there.excerpt, target, there.piece(found[0].value), True, "")


def _device_argument(move: ast.AST) -> ast.expr | None:
    if not isinstance(move, ast.Call) or function_name(move) != "to":
        return None
    named = [keyword.value for keyword in move.keywords if keyword.arg == "device"]
    return next(iter(named + move.args), None)


def _describe_cause(statement: Statement, cause: Statement, evidence: CopyEvidence) -> None:
    move = statement.focus
    argument = _device_argument(move)
    # On an earlier line, only what is bound above that line is known to exist.
    usable = argument is not None and (
        cause.node is statement.node
        or (
            cause.source is statement.source
            and all(
                use.lineno < cause.line
                for name in ast.walk(argument)
                if isinstance(name, ast.Name)
                for use in _names(statement.source, statement.source.scope(move), name.id)
                if isinstance(use.ctx, ast.Store)
            )
            and cause.source.scope(cause.node) is statement.source.scope(move)
        )
    )
    device = (
        ast.get_source_segment(statement.source.text, argument) if argument and usable else None
    )
    evidence.cause = cause.call(device or '"cuda"')
    if isinstance(move, ast.Call) and _receiver(move) is cause.focus:
        plain = [keyword for keyword in move.keywords if keyword.arg != "non_blocking"]
        evidence.chained = len(move.args) + len(plain) <= 1
    link: ast.AST | None = _receiver(move)
    while (
        isinstance(link, ast.Call)
        and link is not cause.focus
        and function_name(link) not in _OFF_TORCH
    ):
        link = _receiver(link)
    evidence.stays_in_torch = (
        link is cause.focus and isinstance(link, ast.Call) and function_name(link) in ("cpu", "to")
    )


def _loader(source: Source, loop: _Loop | None) -> SourceCall | None:
    if not isinstance(loop, ast.For):
        return None
    names = {node.id for node in ast.walk(loop.iter) if isinstance(node, ast.Name)}
    for call in source.find("call", "DataLoader"):
        targets = map(ast.unparse, getattr(source.parents[call], "targets", []))
        if names.intersection(targets) or loop.iter in source.ancestors(call):
            return Statement(source, call).call()
    return None


def collect(span: Span | None, cause_span: Span | None) -> CopyEvidence:
    evidence = CopyEvidence()
    if (statement := statement_at(span)) is None:
        return evidence
    evidence.statement, evidence.call = statement.excerpt, statement.call()
    _classify(statement, evidence)
    loop = _loop_around(statement)
    evidence.loop = Statement(statement.source, loop).excerpt if loop else None
    evidence.loader = _loader(statement.source, loop)
    if receiver := _receiver(statement.focus):
        evidence.receiver_call = Statement(statement.source, receiver).call()
        evidence.assignment = _constructor_assignment(statement, receiver)
        # Only a variable of the loop's own scope can be rebound, and only if nothing else uses it.
        scope = statement.source.scope(receiver)
        uses = (
            _names(statement.source, scope, receiver.id) if isinstance(receiver, ast.Name) else []
        )
        evidence.rebindable = (
            loop is not None
            and statement.starts_line
            and all(use is receiver or use.lineno < loop.lineno for use in reversed(uses))
            and any(isinstance(use.ctx, ast.Store) for use in uses)
        )
    if cause := statement_at(cause_span):
        _describe_cause(statement, cause, evidence)
    return evidence


def excerpt_before(frames: list[Frame], site: int) -> Excerpt | None:
    """The running statement, if a line inserted above it would run just before it."""
    statement = statement_of(frames[site])
    return statement.excerpt if statement and statement.starts_line else None
