"""What the program does with a value that the host has waited for, or with the wait itself."""

import ast
import enum
import functools
import re
from collections.abc import Iterator

from _devguard.cures.accumulators import total_of
from _devguard.source import fates, flow, loops
from _devguard.source.index import MAX_PARSED_FILES, Source, calls_in

_PURE_FUNCTIONS = {"abs", "dict", "float", "format", "int", "max", "min", "repr", "round", "str"}
# A value that passes through one of these is still on its way.
_PASSING = (
    *(ast.BinOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Dict, ast.JoinedStr, ast.FormattedValue),
    *(ast.Starred, ast.keyword, ast.Attribute),
)
_TIMERS = re.compile(r"^(time\.(?!sleep)|timeit\.)|\.(now|\w*[tT]imer|elapsed_time)$")
_STREAMS = re.compile(r"[sS]tream|non_blocking|distributed|multiprocessing|threading|[pP]rofil")


class Use(enum.IntEnum):
    """Of a value with several, the highest counts."""

    UNUSED = enum.auto()
    LOGGED = enum.auto()
    SUMMED = enum.auto()
    COLLECTED = enum.auto()
    NEEDED = enum.auto()  # The host goes on with it, as an environment does with an action.


def _step(file: Source, node: ast.AST) -> list[ast.AST] | None:
    parent = file.parents[node]
    if isinstance(parent, ast.Call):
        is_pure = fates.api_name(file, parent) in _PURE_FUNCTIONS
        is_pure |= flow.qualified(file, parent.func).startswith(("math.", "numpy."))
        return [parent] if is_pure or node is parent.func else None
    if isinstance(parent, ast.AugAssign) and node is parent.target:
        return []
    return [parent] if isinstance(parent, _PASSING) else None


def _ending(file: Source, node: ast.AST, site: ast.AST) -> tuple[Use, ast.expr | None]:
    """With what keeps the value, if anything does."""
    parent = file.parents[node]
    if total := total_of(file, node):
        return Use.COLLECTED if isinstance(node, ast.List) else Use.SUMMED, total
    match parent, fates.api_name(file, parent):
        case ast.Expr(), _:
            return Use.UNUSED, None
        case ast.Call(), name if fates.LOGGERS.fullmatch(name):
            return Use.LOGGED, None
        case ast.Call(ast.Attribute(items)), "append":
            return Use.COLLECTED, items
        case ast.Call(ast.Attribute(meter)), "update":
            made = flow.only_value(file, meter)
            if fates.api_name(file, made).endswith("AverageMeter"):  # As timm has one.
                return Use.SUMMED, meter
        case ast.Assign([ast.Attribute() as latest]), _ if file.scope(node) is not file.scope(site):
            return Use.SUMMED, latest  # A meter keeps the latest value beside the total.
        case ast.ListComp(item), _ if item is node:
            return Use.COLLECTED, None
        case ast.GeneratorExp(item), _ if item is node:
            if fates.api_name(file, file.parents[parent]) == "sum":
                return Use.SUMMED, None
    return Use.NEEDED, None


def _run_by(file: Source, part: ast.AST, hops: int = 3) -> Iterator[ast.AST]:
    """It, and the user's functions that it calls each time."""
    yield part
    for call in calls_in(part) if hops else ():
        if (found := fates.callee(file, call)) and not loops.is_occasional(file, call, part):
            yield from _run_by(*found, hops - 1)


def _steers(turn: set[ast.AST], home: Source, keeper: ast.expr) -> bool:
    """Whether each turn goes on with the sum or the list, and not only to log it."""

    def is_bookkeeping(use: ast.AST) -> bool:
        """Such as a meter's `self.mean = self.total / self.count`."""
        targets = getattr(home.statement(use), "targets", [None])
        is_derived = isinstance(targets[0], ast.Attribute) and home.scope(use) is home.scope(keeper)
        is_added_to = getattr(home.parents[use], "attr", "") in ("append", "update")
        return (
            is_added_to
            or bool(total_of(home, home.parents[use]))
            or (is_derived and home.scope(use) in turn)
        )

    base = keeper
    while isinstance(base, ast.Subscript):
        base = base.value
    uses = fates.loads(home, base)
    if base is not keeper:
        outer = (
            node for use in uses for node in home.ancestors(use) if type(node) is ast.Subscript
        )
        same = (node for node in outer if ast.unparse(node) == ast.unparse(keeper))
        uses = [node for node in same if isinstance(node.ctx, ast.Load)]
    return any(
        use_of(home, use, is_number=False) == Use.NEEDED
        for use in uses
        if not is_bookkeeping(use)
        and any(not loops.is_occasional(home, use, part) for part in turn & {*home.ancestors(use)})
    )


def use_of(file: Source, value: ast.AST, is_number: bool) -> Use:
    """NEEDED unless every way that the value takes is seen to end in a log, a sum or a list."""

    def is_added(file: Source, node: ast.AST) -> bool:
        return total_of(file, node) not in (None, node)

    def judge(home: Source, end: ast.AST) -> Use:
        use, keeper = _ending(home, end, value)
        if not is_number or keeper is None:
            return use if is_number or use <= Use.LOGGED else Use.NEEDED
        turn = set(_run_by(file, flow.loop_around(file, value) or file.statement(value)))
        if loop := flow.loop_around(home, end):
            turn.update(_run_by(home, loop))
        return Use.NEEDED if _steers(turn, home, keeper) else use

    route = fates.follow(file, [value], _step, is_added, enters_calls=True)
    return max((judge(*end) for end in route.ends), default=Use.UNUSED)


def has_timer(file: Source, within: ast.AST, hops: int = 1) -> bool:
    """Also in a function that it calls, or a class that it makes."""
    for call in calls_in(within):
        if found := fates.callee(file, call):
            home, function = found
            is_made = function.name == "__init__"
            if hops and has_timer(home, home.parents[function] if is_made else function, hops - 1):
                return True
        elif _TIMERS.search(flow.qualified(file, call.func) or f".{fates.api_name(file, call)}"):
            return True
    return False


@functools.lru_cache(MAX_PARSED_FILES)
def may_need_waits(file: Source) -> bool:
    """Whether the file has timers, streams or other threads anywhere."""
    calls = [call for call in calls_in(file.tree) if fates.api_name(file, call)]
    words = [flow.qualified(file, call.func) or fates.api_name(file, call) for call in calls]
    words += [keyword.arg or "" for call in calls for keyword in call.keywords]
    return has_timer(file, file.tree) or any(map(_STREAMS.search, words))
