"""What the program does with a value that the host has waited for."""

import ast
import re

from _devguard.advice import accumulators
from _devguard.advice.evidence import SyncEvidence, Use
from _devguard.analysis import variables
from _devguard.source.index import (
    Source,
    Statement,
    bound_inside,
    function_name,
    root_name,
)

MAX_HOPS = 4

_LOGGERS = re.compile(
    r"print|log|log_\w+|add_scalars?|add_histogram|debug|info|warning|write|set_(postfix|description)\w*"
)
_PURE_FUNCTIONS = {"abs", "dict", "float", "format", "int", "max", "min", "repr", "round", "str"}
_PURE_MODULES = {"math", "np", "numpy"}
_READS = {"bool", "cpu", "float", "int", "item", "numpy", "to", "tolist"}
_TIMERS = re.compile(
    r"\b(time|time_ns|perf_counter\w*|monotonic\w*|now|\w*timer|elapsed\w*)\(", re.I
)
_STREAMS = re.compile(r"[sS]tream|non_blocking|distributed|multiprocessing|threading|profil")
# A value that passes through one of these is still on its way.
_PASSING = (
    ast.BinOp
    | ast.UnaryOp
    | ast.Tuple
    | ast.List
    | ast.Dict
    | ast.JoinedStr
    | ast.FormattedValue
    | ast.Starred
    | ast.keyword
    | ast.Attribute
)


def _is_pure(call: ast.Call) -> bool:
    return function_name(call) in _PURE_FUNCTIONS or root_name(call.func) in _PURE_MODULES


def _adds_to(value: ast.AST, name: str) -> bool:
    """`total = total + ...`"""
    match value:
        case ast.BinOp(ast.Name(left), ast.Add()):
            return left == name
    return False


def _fate(source: Source, node: ast.AST, is_number: bool, hops: int = MAX_HOPS) -> Use:
    """NEEDED unless every way that the value takes is seen to end in a log, a sum or a list."""
    parent = source.parents[node]
    if name := variables.assigned_name(source, node):
        if is_number and _adds_to(node, name.id):
            return Use.NEEDED if _steers_loop(source, name) else Use.SUMMED
        uses = variables.all_uses(source, name.id, name)
        if uses is None or hops == 0:
            return Use.NEEDED
        fates = {_fate(source, read, is_number, hops - 1) for read in variables.reads(uses)}
        return Use.NEEDED if Use.NEEDED in fates else max(fates, default=Use.UNUSED)
    match parent:
        case ast.Expr():
            return Use.UNUSED
        case ast.AugAssign(op=ast.Add(), target=total) if is_number:
            if _steers_loop(source, total):
                return Use.NEEDED
            return Use.COLLECTED if isinstance(node, ast.List) else Use.SUMMED
        case ast.Call() if node is parent.func or _is_pure(parent):
            return _fate(source, parent, is_number, hops)
        case ast.Call() if _LOGGERS.fullmatch(function_name(parent)):
            return Use.LOGGED
        case ast.Call(func=ast.Attribute(attr="append", value=items)) if is_number:
            return Use.NEEDED if _steers_loop(source, items) else Use.COLLECTED
        case ast.Call(func=ast.Attribute(attr="update", value=meter)) if is_number:
            made = variables.only_value(source, meter)
            is_meter = "meter" in ast.unparse(getattr(made, "func", meter)).lower()
            return Use.SUMMED if is_meter else Use.NEEDED
        case ast.ListComp(elt=item) if is_number and item is node:
            return Use.COLLECTED
        case ast.GeneratorExp(elt=item) if is_number and item is node:
            taker = source.parents[parent]
            is_sum = isinstance(taker, ast.Call) and function_name(taker) == "sum"
            return Use.SUMMED if is_sum else Use.NEEDED
    return _fate(source, parent, is_number, hops) if isinstance(parent, _PASSING) else Use.NEEDED


def _steers_loop(source: Source, target: ast.expr) -> bool:
    """Whether each turn of the loop goes on with the sum or the list, and not only to log it."""
    loop, text = variables.loop_around(source, target), ast.unparse(target)
    if loop is None:
        return False
    calls = [call.func for call in ast.walk(loop) if isinstance(call, ast.Call)]
    helpers = [f for c in calls if isinstance(c, ast.Name) for f in source.find("function", c.id)]
    return any(
        isinstance(node, type(target))
        and isinstance(getattr(node, "ctx", None), ast.Load)
        and ast.unparse(node) == text
        and getattr(source.parents[node], "attr", "") != "append"
        and not _adds_to(source.parents[node], text)
        and not variables.is_occasional(source, node, outer)
        and (outer is loop or not variables.bindings(source, root_name(node), node))
        and _fate(source, node, is_number=False) == Use.NEEDED
        for outer in (loop, *helpers)
        for node in ast.walk(outer)
    )


def _scalar_read(source: Source, focus: ast.AST) -> tuple[ast.Call, ast.expr] | None:
    """The whole and the `t` of `t.item()`, `t.detach().cpu().item()` or `float(t)`."""
    if isinstance(focus, ast.Call) and function_name(focus) == "cpu":
        outer = source.parents[focus]
        focus = source.parents[outer] if isinstance(outer, ast.Attribute) else outer
    match focus:
        case ast.Call(func=ast.Attribute(attr="item", value=tensor)):
            pass
        case ast.Call(func=ast.Name(id="float" | "int"), args=[tensor]):
            pass
        case _:
            return None
    while isinstance(tensor, ast.Call) and function_name(tensor) in ("cpu", "detach"):
        if (inner := variables.receiver_of(tensor)) is None or tensor.args:
            break
        tensor = inner
    return focus, tensor


def _only_serves(statement: Statement, name: str, loop: variables.Loop) -> bool:
    """Whether, from the loop on, the variable is only subscripted here or asked for its length."""
    source = statement.source
    outermost = [n for n in source.ancestors(loop) if isinstance(n, variables.Loop)][-1]
    uses = [
        use
        for use in variables.all_uses(source, name, loop) or []
        if use.lineno >= loop.lineno
        or (use.lineno >= outermost.lineno and isinstance(use.ctx, ast.Load))
    ]
    parents = [source.parents[use] for use in uses]
    other = [p for p in parents if not (isinstance(p, ast.Call) and function_name(p) == "len")]
    is_shared = variables.has_alias_in(source, name, loop)
    return len(other) == 1 and name not in bound_inside(statement) and not is_shared


def _one_by_one(statement: Statement, element: ast.expr) -> SyncEvidence | None:
    source, loop = statement.source, variables.loop_around(statement.source, statement.focus)
    match element, loop:
        case ast.Subscript(value=ast.Name(id=name) as whole, slice=index), ast.stmt() as start:
            # Only the loop's own counter is known not to be a GPU tensor.
            counts = "range(" in ast.unparse(getattr(start, "iter", ast.Constant(0)))
            counters = {n.id for n in variables.names_in(getattr(start, "target", index))}
            if (
                counts
                and {n.id for n in variables.names_in(index)} <= counters
                and _only_serves(statement, name, start)
                and Statement(source, start).starts_line
            ):
                return SyncEvidence(Use.ELEMENT, tensor=statement.piece(whole))
        case ast.Name(id=name), ast.For(target=ast.Name(id=target), iter=whole) as start:
            uses = [use for use in variables.names_in(start) if use.id == name]
            # A list of tensors has no .cpu(), and a copy would miss the loop's writes.
            if (
                name == target
                and len(uses) == 2
                and variables.is_made_as_tensor(source, whole)
                and not variables.is_changed_in_place(source, whole, start)
            ):
                iterated = Statement(source, start).piece(whole)
                return SyncEvidence(Use.LOOP_VARIABLE, iterated=iterated)
    return None


def _wait(statement: Statement) -> SyncEvidence:
    source = statement.source
    if _TIMERS.search(ast.unparse(source.scope(statement.focus))):
        return SyncEvidence(Use.NEEDED)
    doubtful = _TIMERS.search(source.text) or _STREAMS.search(source.text)
    is_statement = source.parents[statement.focus] is statement.node and statement.fills_lines
    use = Use.IDLE_WAIT if is_statement and not doubtful else Use.DOUBTFUL_WAIT
    return SyncEvidence(use, statement.piece(statement.focus))


def _selection(statement: Statement, selected: ast.Subscript) -> SyncEvidence:
    parents = statement.source.parents
    summing = parents[parents[selected]]
    is_sum = isinstance(summing, ast.Call) and variables.receiver_of(summing) is selected
    is_sum = is_sum and ast.unparse(summing).endswith(".sum()")
    whole, tensor, mask = map(statement.piece, (selected, selected.value, selected.slice))
    return SyncEvidence(Use.MASKED_SUM if is_sum else Use.MASKED, whole, tensor, mask)


def _accumulation(statement: Statement, read: ast.Call, tensor: ast.expr) -> SyncEvidence:
    source = statement.source
    evidence = SyncEvidence(
        _fate(source, read, True), statement.piece(read), statement.piece(tensor)
    )
    outer: ast.AST = read
    arithmetic = ast.Add | ast.Sub | ast.Mult | ast.Div
    while isinstance(getattr(source.parents[outer], "op", None), arithmetic) and isinstance(
        source.parents[outer], ast.BinOp
    ):
        outer = source.parents[outer]
    if function_name(read) == "int":
        return evidence
    match statement.node:
        case ast.AugAssign(op=ast.Add(), value=value) as adding if value is outer:
            evidence.accumulator = accumulators.running_total(source, adding, read)
        case ast.AugAssign(op=ast.Add(), target=items, value=ast.List(elts=[item])) if item is read:
            evidence.accumulator = accumulators.collection(source, items)
        case ast.Expr(ast.Call(ast.Attribute(items, "append"), [item])) if item is read:
            evidence.accumulator = accumulators.collection(source, items)
    return evidence


def collect(statement: Statement) -> SyncEvidence:
    source, focus = statement.source, statement.focus
    if not isinstance(focus, ast.expr):
        return SyncEvidence(Use.NEEDED)
    if isinstance(focus, ast.Call) and function_name(focus) == "synchronize":
        return _wait(statement)
    read = _scalar_read(source, focus)
    # An element may also be read by being used as an index.
    is_subscript = isinstance(focus, ast.Subscript)
    for element in [read[1]] if read else statement.operands()[1:2] * is_subscript:
        if evidence := _one_by_one(statement, element):
            return evidence
    if read:
        return _accumulation(statement, *read)
    if isinstance(focus, ast.Subscript):
        return _selection(statement, focus)
    name = function_name(focus) if isinstance(focus, ast.Call) else ""
    if _LOGGERS.fullmatch(name):
        return SyncEvidence(Use.LOGGED)
    use = _fate(source, focus, is_number=False)
    # Any other call is made for its effect, as backward() and copy_() are.
    return SyncEvidence(Use.NEEDED if use == Use.UNUSED and name not in _READS else use)
