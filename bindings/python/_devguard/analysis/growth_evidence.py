"""Finds the statement that adds to a growing holder, and what else the source does with it."""

import ast
import functools
import re
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from _devguard.analysis import source
from _devguard.analysis.evidence import Excerpt, Piece
from _devguard.analysis.memory_evidence import is_backward
from _devguard.analysis.objects import Frame, fields, is_module, is_tensor, members
from _devguard.analysis.source import Source, Statement, method_call
from _devguard.analysis.variables import is_condition_between, is_within, loop_around

_ADDERS = ("append", "appendleft", "add", "add_", "insert", "put")
_SPREADERS = ("extend", "update")
_REMOVERS = ("pop", "popleft", "popitem", "clear", "remove", "discard", "get_nowait")


@dataclass
class GrowthEvidence:
    """guard/rules/memory_growth.h documents the fields."""

    statement: Excerpt | None = None
    function: str = ""
    tensor: Piece | None = None
    keeps_one_per_step: bool = False
    is_limited: bool = False
    is_working_data: bool = False
    awaits_backward: bool = False
    is_differentiated: bool = False


@dataclass
class _Keeper:
    """A statement that adds `value` to `target`."""

    source: Source
    node: ast.stmt
    target: ast.expr
    value: ast.expr | None
    is_single: bool = True


def _base(node: ast.AST) -> ast.AST:
    """`totals` for totals["loss"] and totals.setdefault("loss", [])."""
    while True:
        if isinstance(node, ast.Subscript):
            node = node.value
        elif (call := method_call(node)) and call[1] == "setdefault":
            node = call[0]
        else:
            return node


def _last_name(node: ast.AST) -> str:
    return getattr(_base(node), "attr", None) or getattr(_base(node), "id", "")


def _references(node: ast.AST, names: set[str]) -> list[ast.Name | ast.Attribute]:
    """Without calls, since a holder may be named like a method, as `self.sum` is."""
    called = {call.func for call in ast.walk(node) if isinstance(call, ast.Call)}
    found = (n for n in ast.walk(node) if isinstance(n, ast.Name | ast.Attribute))
    return [n for n in found if _last_name(n) in names and n not in called]


def _mentions(node: ast.AST, names: set[str]) -> bool:
    return bool(_references(node, names))


def _keeper(file: Source, node: ast.AST, name: str) -> _Keeper | None:
    match node:
        case ast.AugAssign(target=target, value=ast.List(elts=[value])):
            return _Keeper(file, node, target, value)
        case ast.AugAssign(target=target, value=value):
            return _Keeper(file, node, target, value)
        case ast.Expr(ast.Call(ast.Attribute(target, method), [*_, value])):
            if method in _ADDERS + _SPREADERS:
                return _Keeper(
                    file, node, target, value if method in _ADDERS else None, method in _ADDERS
                )
        case ast.Assign([target], ast.BinOp(left, _, right)) if _mentions(node.value, {name}):
            added = [side for side in (left, right) if not _mentions(side, {name})]
            return _Keeper(file, node, target, added[0] if added else None)
        case ast.Assign([ast.Subscript(slice=key) as target], value):
            if not isinstance(key, ast.Constant | ast.Slice):
                return _Keeper(file, node, target, value)
    return None


def _keepers(file: Source, name: str, keys: list[str]) -> Iterator[_Keeper]:
    for node in file.parents:
        keeper = _keeper(file, node, name) if isinstance(node, ast.stmt) else None
        if keeper and _last_name(keeper.target) == name:
            key = getattr(getattr(keeper.target, "slice", None), "value", None)
            if not keys or type(key) is not str or key in keys:
                yield keeper


def _nearness(keeper: _Keeper, frames: list[Frame]) -> int:
    """2 in a loop that is running, and 1 in a function that is."""
    running = [s for f in frames if f.is_user and (s := source.statement_of(f))]
    nodes = [statement.node for statement in running if statement.source is keeper.source]
    loop, scope = loop_around(keeper.source, keeper.node), keeper.source.scope(keeper.node)
    in_loop = loop is not None and any(is_within(keeper.source, node, loop) for node in nodes)
    return in_loop + any(keeper.source.scope(node) is scope for node in nodes)


def _is_local(keeper: _Keeper) -> bool:
    scope = keeper.source.scope(keeper.node)
    return (
        isinstance(base := _base(keeper.target), ast.Name)
        and scope is not keeper.source.tree
        and bool(keeper.source.find("binding", base.id, scope))
    )


def _uses(keeper: _Keeper, name: str) -> list[ast.expr]:
    """Each other mention of the holder, with its subscripts."""
    file = keeper.source
    reach = file.scope(keeper.node) if _is_local(keeper) else file.tree
    uses: list[ast.expr] = []
    use: ast.expr
    for use in _references(reach, {name}):
        while isinstance(outer := file.parents[use], ast.Subscript) and outer.value is use:
            use = outer
        uses += [use] * (not is_within(file, use, keeper.node))
    return uses


def _is_length(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and source.function_name(node) == "len"


def _limits(file: Source, use: ast.expr, name: str) -> bool:
    parent = file.parents[use]
    match parent:
        case ast.Attribute(attr=method):
            return method in _REMOVERS
        case ast.Delete():
            return isinstance(use, ast.Subscript)
        case ast.Assign([target], ast.Subscript(slice=ast.Slice())):
            return _last_name(target) == name == _last_name(parent.value)
        case ast.Compare(ops=[ast.NotIn() | ast.In()]):  # A cache, unless it only starts a list.
            return not isinstance(file.parents[parent], ast.comprehension) and not any(
                isinstance(n, ast.List) for n in ast.walk(file.parents[parent])
            )
    if _is_length(parent) and isinstance(comparison := file.parents[parent], ast.Compare):
        sides = [comparison.left, *comparison.comparators]
        return not any(isinstance(side, ast.Constant) and side.value in (0, 1) for side in sides)
    return False


def _has_own_limit(holder: Any) -> bool:
    if issubclass(type(holder), deque):
        return deque.maxlen.__get__(holder) is not None
    return type(holder) is type(functools.cache(len))


def _is_working_data(keeper: _Keeper, uses: list[ast.expr]) -> bool:
    file = keeper.source
    scope = file.scope(keeper.node)
    step = loop_around(file, keeper.node) or scope
    for use in uses:
        parent = file.parents[use]
        if isinstance(getattr(use, "ctx", None), ast.Store):
            loop = loop_around(file, use)
            is_reset = loop is not None and is_within(file, keeper.node, loop)
            method = getattr(file.scope(use), "name", "__init__")
            if is_reset or (
                isinstance(use, ast.Attribute) and method != "__init__" and "start" not in method
            ):
                return True
        elif is_within(file, use, step) and not _is_length(parent):
            is_latest = isinstance(use, ast.Subscript) and ast.unparse(use.slice) == "-1"
            is_sampled = any(
                isinstance(n, ast.Call)
                and source.function_name(n) in ("sample", "choice", "choices")
                for n in file.ancestors(use)
            )
            is_added_to = isinstance(parent, ast.Attribute) and parent.attr in _ADDERS
            if is_sampled or not (
                is_latest or is_added_to or is_condition_between(file, use, step)
            ):
                return True
    return False


def _is_differentiated(keeper: _Keeper, name: str) -> bool:
    """Follows the holder through each function's statements, in their order."""
    file = keeper.source
    reach = file.scope(keeper.node) if _is_local(keeper) else file.tree
    nodes: list[Any] = [n for n in ast.walk(reach) if isinstance(n, ast.stmt | ast.Call)]
    derived: dict[ast.AST, set[str]] = {}
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)):
        names = derived.setdefault(file.scope(node), {name})
        if is_backward(node) and _mentions(node, names):
            return True
        targets: list[ast.expr] = []
        value: ast.expr | None = None
        match node:
            case ast.Assign():
                targets, value = node.targets, node.value
            case ast.AugAssign(target=target, value=value) | ast.For(target=target, iter=value):
                targets = [target]
            case ast.Call(ast.Attribute(target, method), [*_, value]) if method in _ADDERS:
                targets = [target]
        if value is not None and _mentions(value, names):
            names |= {_last_name(n) for t in targets for n in getattr(t, "elts", [t])}
    return False


def _awaits_backward(keeper: _Keeper, name: str, frames: list[Frame]) -> bool:
    scope = keeper.source.scope(keeper.node)
    if not isinstance(scope, source.Function) or not _is_local(keeper):
        return False
    running = next((f for f in frames if f.is_user and f.code.co_name == scope.name), None)
    modules = [
        value for value in (running.variables() if running else {}).values() if is_module(value)
    ]
    returns = source.returns_of(keeper.source, scope)
    is_returned = any(_mentions(r, {name}) for r in returns)
    is_validation = re.search("eval|valid|test|predict|infer", scope.name)
    return scope.name == "forward" or (
        is_returned and not is_validation and all(fields(m).get("training") for m in modules)
    )


def collect(
    frames: list[Frame], files: list[str], path: str, holder: object, owner: object
) -> GrowthEvidence:
    name = re.sub(r"\[.*?\]", "", path).rpartition(".")[2]
    keys = re.findall(r"\['(.*?)'\]", path)
    defined_in = fields(sys.modules.get(type(owner).__module__)).get("__file__") or ""
    searched = {defined_in, *files, *(frame.code.co_filename for frame in frames if frame.is_user)}
    sources = [source.load(file) for file in searched if file and source.is_editable(file)]
    keepers = [keeper for file in sources if file for keeper in _keepers(file, name, keys)]
    nearest = max((_nearness(keeper, frames) for keeper in keepers), default=0)
    keepers = [keeper for keeper in keepers if _nearness(keeper, frames) == nearest]
    if not keepers:
        return GrowthEvidence(is_limited=_has_own_limit(holder))

    keeper = min(keepers, key=lambda keeper: (keeper.source.file, keeper.node.lineno))
    file, uses = keeper.source, _uses(keeper, name)
    statement = Statement(file, keeper.node)
    # A store by position fills a list that already has its final length.
    fills_slots = (
        type(holder) is list
        and isinstance(keeper.node, ast.Assign)
        and isinstance(keeper.target, ast.Subscript)
    )
    wraps_around = any(isinstance(node, ast.Mod) for node in ast.walk(keeper.target))
    evidence = GrowthEvidence(
        statement.excerpt,
        getattr(file.scope(keeper.node), "name", "<module>"),
        keeps_one_per_step=keeper.is_single,
        is_limited=_has_own_limit(holder)
        or fills_slots
        or wraps_around
        or any(_limits(file, use, name) for use in uses),
        awaits_backward=_awaits_backward(keeper, name, frames),
        is_differentiated=_is_differentiated(keeper, name),
    )
    is_layer = _is_local(keeper) and evidence.function == "forward"
    evidence.is_working_data = is_layer or _is_working_data(keeper, uses)
    items = [holder] if is_tensor(holder) else list(members(holder).values())
    extends = (
        isinstance(keeper.node, ast.AugAssign)
        and keeper.value is keeper.node.value
        and not is_tensor(holder)
    )
    if len(keepers) == 1 and keeper.value and not extends and items and all(map(is_tensor, items)):
        evidence.tensor = statement.piece(keeper.value)
    return evidence
