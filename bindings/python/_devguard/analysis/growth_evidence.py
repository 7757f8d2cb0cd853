"""Finds the statement that adds to a growing holder, and what else the source does with it."""

import ast
import functools
import re
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from _devguard.analysis.evidence import Excerpt, Piece
from _devguard.analysis.gradient_flow import ADDERS, base_of, follow, last_name, references
from _devguard.analysis.variables import Loop, is_condition_between, is_within, loop_around
from _devguard.objects.values import fields, is_module, is_tensor, members, rows_of
from _devguard.source import index as source
from _devguard.source.frames import Frame
from _devguard.source.index import Source, Span, Statement

_EVALUATES = re.compile("eval|valid|predict|infer|^test$")
_SPREADERS = ("extend", "update")
_CONCATENATORS = ("cat", "concat", "concatenate", "vstack", "hstack")
_REMOVERS = ("pop", "popleft", "popitem", "clear", "remove", "discard", "get_nowait")


@dataclass
class GrowthEvidence:
    """guard/rules/memory_growth.h documents the fields."""

    statement: Excerpt | None = None
    function: str = ""
    tensor: Piece | None = None
    rows: int = 0
    keeps_one_per_step: bool = False
    is_limited: bool = False
    is_working_data: bool = False
    is_differentiated: bool = False
    may_be_differentiated: bool = False
    is_evaluation: bool = False


@dataclass
class _Keeper:
    """A statement that adds `value` to `target`."""

    source: Source
    node: ast.stmt | ast.Lambda
    target: ast.expr
    value: ast.expr | None
    is_single: bool = True
    adds_rows: bool = False


def _mentions(node: ast.AST, names: set[str]) -> bool:
    return bool(references(node, names))


def _concatenation(file: Source, node: ast.Assign) -> _Keeper | None:
    """x = torch.cat([x, more]), also as a branch of a conditional expression."""
    target, value = node.targets[0], node.value
    for call in [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]:
        match call:
            case ast.Call(args=[ast.List([first, *more]) | ast.Tuple([first, *more]), *rest]):
                function = source.function_name(call)
                if function not in _CONCATENATORS or ast.unparse(first) != ast.unparse(target):
                    continue
                dims = [*rest, *(keyword.value for keyword in call.keywords)]
                adds_rows = function != "hstack" and all(ast.unparse(d) == "0" for d in dims)
                is_plain = len(more) == 1 and not isinstance(more[0], ast.Starred)
                added = more[0] if is_plain else None
                return _Keeper(file, node, target, added, adds_rows=adds_rows)
    return None


def _keeper(file: Source, node: ast.AST, name: str) -> _Keeper | None:
    match node:
        case ast.Assign() if keeper := _concatenation(file, node):
            return keeper
        case ast.AugAssign(target=target, value=ast.List(elts=[value])):
            return _Keeper(file, node, target, value)
        case ast.AugAssign(target=target, value=value):
            return _Keeper(file, node, target, value)
        case (
            ast.Expr(ast.Call(ast.Attribute(target, method), [*_, value]))
            | ast.Lambda(body=ast.Call(ast.Attribute(target, method), [*_, value]))
        ):
            if method in ADDERS + _SPREADERS:
                return _Keeper(
                    file, node, target, value if method in ADDERS else None, method in ADDERS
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
        keeper = _keeper(file, node, name) if isinstance(node, ast.stmt | ast.Lambda) else None
        if keeper and last_name(keeper.target) == name:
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
        isinstance(base := base_of(keeper.target), ast.Name)
        and scope is not keeper.source.tree
        and bool(keeper.source.find("binding", base.id, scope))
    )


def _uses(keeper: _Keeper, name: str) -> list[ast.expr]:
    """Each other mention of the holder, with its subscripts."""
    file = keeper.source
    reach = file.scope(keeper.node) if _is_local(keeper) else file.tree
    uses: list[ast.expr] = []
    use: ast.expr
    for use in references(reach, {name}):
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
            return last_name(target) == name == last_name(parent.value)
        case ast.Compare(ops=[ast.NotIn() | ast.In()]):  # A cache, unless it only starts a list.
            return not isinstance(file.parents[parent], ast.comprehension) and not any(
                isinstance(n, ast.List) for n in ast.walk(file.parents[parent])
            )
    if _is_length(parent) and isinstance(comparison := file.parents[parent], ast.Compare):
        sides = [comparison.left, *comparison.comparators]
        return not any(isinstance(side, ast.Constant) and side.value in (0, 1) for side in sides)
    return False


def _is_bounded(keeper: _Keeper, uses: list[ast.expr], name: str) -> bool:
    file = keeper.source
    around = list(file.ancestors(keeper.node))
    tests = [node.test for node in around if isinstance(node, ast.If)]
    # A position that wraps around, on this line or where it is advanced.
    key = getattr(keeper.target, "slice", None)
    steps = file.find("assignment", ast.unparse(key)) if key and source.is_path(key) else []
    if any(isinstance(n, ast.Mod) for node in [keeper.target, *steps] for n in ast.walk(node)):
        return True
    if any(isinstance(n, ast.Lt | ast.LtE) for test in tests for n in ast.walk(test)):
        return True
    # Emptying it once, after all loops, bounds nothing.
    loops = [node for node in around if isinstance(node, Loop)]
    scope = file.scope(keeper.node)
    return any(
        _limits(file, use, name)
        for use in uses
        if not loops or file.scope(use) is not scope or is_within(file, use, loops[-1])
    )


def _is_called_later(file: Source, method: str) -> bool:
    """Other than by the constructor. A framework calls its own hooks."""
    callers = {getattr(file.scope(call), "name", "") for call in file.find("call", method)}
    return method != "__init__" and callers != {"__init__"} and method != "on_train_start"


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
            if is_reset or (isinstance(use, ast.Attribute) and _is_called_later(file, method)):
                return True
        elif is_within(file, use, step) and not _is_length(parent):
            is_latest = isinstance(use, ast.Subscript) and ast.unparse(use.slice) == "-1"
            is_sampled = any(
                isinstance(n, ast.Call)
                and source.function_name(n) in ("sample", "choice", "choices")
                for n in file.ancestors(use)
            )
            is_added_to = isinstance(parent, ast.Attribute) and parent.attr in ADDERS
            if is_sampled or not (
                is_latest or is_added_to or is_condition_between(file, use, step)
            ):
                return True
    return False


def _is_evaluation(frames: list[Frame]) -> bool:
    own = [frame for frame in frames if frame.is_user]
    if any(_EVALUATES.search(frame.code.co_name) for frame in own):
        return True
    caller = next((f for f in own if f.code.co_name != "forward"), None)
    modules = [v for v in (caller.variables() if caller else {}).values() if is_module(v)]
    networks = [module for module in modules if "Loss" not in type(module).__name__]
    return bool(networks) and not any(fields(module).get("training") for module in networks)


def only_accumulates(span: Span | None) -> bool:
    statement = source.statement_at(span) if span and source.is_editable(span[0]) else None
    if not (statement and isinstance(statement.node, ast.Assign)):
        return False
    keeper = _concatenation(statement.source, statement.node)
    return keeper is not None and not _is_working_data(
        keeper, _uses(keeper, last_name(keeper.target))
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
    evidence = GrowthEvidence(
        statement.excerpt,
        getattr(file.scope(keeper.node), "name", "<module>"),
        keeps_one_per_step=keeper.is_single,
        is_limited=_has_own_limit(holder) or fills_slots or _is_bounded(keeper, uses, name),
        is_evaluation=_is_evaluation(frames),
    )
    flow = follow(file, file.scope(keeper.node) if _is_local(keeper) else file.tree, {name})
    # With retain_graph, even a sum that is differentiated on every step keeps growing.
    evidence.is_differentiated = flow.is_differentiated and "retain_graph" not in file.text
    evidence.may_be_differentiated = flow.is_differentiated or flow.is_passed_on or flow.is_returned
    is_layer = _is_local(keeper) and evidence.function == "forward"
    evidence.is_limited |= is_layer
    evidence.is_working_data = _is_working_data(keeper, uses)
    if keeper.adds_rows and is_tensor(holder):
        evidence.rows = rows_of(holder)
    items = [holder] if is_tensor(holder) else list(members(holder).values())
    extends = (
        isinstance(keeper.node, ast.AugAssign)
        and keeper.value is keeper.node.value
        and not is_tensor(holder)
    )
    if len(keepers) == 1 and keeper.value and not extends and items and all(map(is_tensor, items)):
        evidence.tensor = statement.piece(keeper.value)
    return evidence
