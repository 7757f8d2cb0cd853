"""memory-growth: tells a leak from a store that is meant to fill, and detaches what is kept."""

import ast
import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

from _devguard.cures import adders
from _devguard.cures.adders import Adder
from _devguard.cures.gradients import ADDERS, Need, base_of
from _devguard.objects.values import fields, is_module, is_tensor, registered, rows_of
from _devguard.source import edits, fates, flow, index, loops
from _devguard.source.frames import Frame
from _devguard.source.index import Source, Span, Statement
from _devguard.torch_internals import MODULES, PARAMETERS

_REMOVERS = ("pop", "popleft", "popitem", "clear", "remove", "discard", "get_nowait")


def _limits(file: Source, use: ast.expr) -> bool:
    match parent := file.parents[use]:
        case ast.Attribute(attr=method):
            return method in _REMOVERS
        case ast.Delete():
            return isinstance(use, ast.Subscript)
        case ast.Assign([target], ast.Subscript(slice=ast.Slice())):
            return adders.name_of(target) == adders.name_of(parent.value)
        case ast.Compare(ops=[ast.NotIn() | ast.In()]):  # A cache, unless it only starts a list.
            return not isinstance(file.parents[parent], ast.comprehension) and not any(
                isinstance(n, ast.List) for n in ast.walk(file.parents[parent])
            )
    if fates.api_name(file, parent) == "len" and isinstance(
        test := file.parents[parent], ast.Compare
    ):
        sides = [test.left, *test.comparators]
        return not any(isinstance(side, ast.Constant) and side.value in (0, 1) for side in sides)
    return False


def _is_bounded(adder: Adder, holder: object) -> bool:
    file, scope = adder.file, adder.file.scope(adder.node)
    key = getattr(adder.target, "slice", None)
    # A store by position fills a list that already has its final length.
    if key and type(holder) is list and isinstance(adder.node, ast.Assign):
        return True
    # What a layer collects lasts for one call.
    is_local = flow.home_of(file, getattr(base_of(adder.target), "id", ""), adder.node) is scope
    if is_local and getattr(scope, "name", "") == "forward":
        return True
    # A position that wraps around, on this line or where it is advanced.
    text = ast.unparse(key) if key else ""
    steps = [
        file.statement(n)
        for kind in ("binding", "target")
        for n in file.find(kind, text)
        if not isinstance(n, ast.arg) and flow.value_of(file, n)
    ]
    if any(isinstance(n, ast.Mod) for node in [adder.target, *steps] for n in ast.walk(node)):
        return True
    tests = loops.conditions(file, adder.node, file.tree)
    if any(isinstance(n, ast.Lt | ast.LtE) for test in tests for n in ast.walk(test)):
        return True
    # Emptying it once, after all loops, bounds nothing.
    around = loops.around(file, adder.node)
    return any(
        _limits(file, use)
        for use in adder.uses()
        if not around or file.scope(use) is not scope or file.contains(around[-1], use)
    )


def _has_own_limit(holder: Any) -> bool:
    if issubclass(type(holder), deque):
        return deque.maxlen.__get__(holder) is not None
    return type(holder) is type(functools.cache(len))


def _is_called_later(file: Source, method: str) -> bool:
    """Other than by the constructor. A framework calls its own hooks."""
    callers = {getattr(file.scope(call), "name", "") for call in file.find("call", method)}
    return method != "__init__" and callers != {"__init__"} and method != "on_train_start"


def _is_working_data(adder: Adder) -> bool:
    """Whether each step reads it, or each epoch starts it anew."""
    file = adder.file
    step = flow.loop_around(file, adder.node) or file.scope(adder.node)
    for use in adder.uses():
        parent = file.parents[use]
        if isinstance(getattr(use, "ctx", None), ast.Store):
            is_reset = flow.loop_around(file, use) in loops.around(file, adder.node)
            method = getattr(file.scope(use), "name", "__init__")
            if is_reset or (isinstance(use, ast.Attribute) and _is_called_later(file, method)):
                return True
        elif file.contains(step, use) and fates.api_name(file, parent) != "len":
            is_latest = isinstance(use, ast.Subscript) and ast.unparse(use.slice) == "-1"
            calls = {fates.api_name(file, node) for node in file.ancestors(use)}
            if calls & {"sample", "choice", "choices"} or not (
                is_latest
                or getattr(parent, "attr", "") in ADDERS
                or any(loops.conditions(file, use, step))
            ):
                return True
    return False


def _is_evaluation(frames: list[Frame]) -> bool:
    caller = next((f for f in frames if f.is_user and f.code.co_name != "forward"), None)
    modules = filter(is_module, caller.variables().values() if caller else ())
    # A loss has no weights, and nobody puts it in eval mode.
    networks = [m for m in modules if registered(m, PARAMETERS) or registered(m, MODULES)]
    return bool(networks) and not any(fields(module).get("training") for module in networks)


def only_accumulates(span: Span | None) -> bool:
    """Whether it is the call in `x = torch.cat([x, ...])`, and the loop does not use x."""
    statement = index.statement_at(span) if span and index.is_editable(span[0]) else None
    if not (statement and isinstance(statement.node, ast.Assign)):
        return False
    adder = adders.concatenation(statement.source, statement.node)
    return adder is not None and not _is_working_data(adder)


def cure(
    frames: list[Frame],
    is_graph: bool,
    trains: bool,
    path: str = "",
    holder: object = None,
    owner: object = None,
    files: Sequence[str] = (),
) -> edits.Cure | None:
    """None if the growth looks meant. `trains` is whether backward passes have run meanwhile."""
    adder = adders.find(frames, files, path, owner)
    if _has_own_limit(holder) or (adder and _is_bounded(adder, holder)):
        return None
    found = edits.Cure(
        message="If no backward pass needs that graph, detach what is kept, or compute it under "
        "torch.no_grad()."
        if is_graph
        else "Keep only the part that is needed, or move it to the CPU."
    )
    if adder is None:
        return found
    if is_graph:
        need = adder.need(frames)
        if need == Need.BACKWARD or not (need == Need.NONE or trains or _is_evaluation(frames)):
            return None
        if (need == Need.NONE or not trains) and (patch := adder.detach(holder)):
            found = edits.Cure(patches=[patch])
    elif _is_working_data(adder):
        return None
    found.statement = Statement(adder.file, adder.node)
    found.names = {
        "file": adder.file.file,
        "line": str(found.statement.line),
        "function": index.function_around(adder.file, adder.node),
        "unit": "step" if adder.is_single else "item",
        "rows": str(rows_of(holder) if adder.adds_rows and is_tensor(holder) else 0),
    }
    return found
