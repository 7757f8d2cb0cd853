"""Follows a value through the source, to see whether a backward pass may need its graph."""

import ast
import builtins
import re
from dataclasses import dataclass

from _devguard.source.index import Source, function_name, method_call, root_name

ADDERS = ("append", "appendleft", "add", "add_", "insert", "put")

_LIBRARIES = ("torch", "F", "nn", "np", "numpy", "math")
# Calls that are known by their names to run no backward pass.
_HARMLESS = re.compile(
    r"loss|criterion|model|net$|^log|^add_|write|info|postfix|extend|accuracy", re.I
)
_CUTS = ("item", "detach", "tolist", "numpy", "len", "float", "int", "argmax")


@dataclass
class Flow:
    is_differentiated: bool = False
    is_passed_on: bool = False  # To code that cannot be read here.
    is_returned: bool = False


def base_of(node: ast.AST) -> ast.AST:
    """`totals` for totals["loss"] and totals.setdefault("loss", [])."""
    while True:
        if isinstance(node, ast.Subscript):
            node = node.value
        elif (call := method_call(node)) and call[1] == "setdefault":
            node = call[0]
        else:
            return node


def last_name(node: ast.AST) -> str:
    return getattr(base_of(node), "attr", None) or getattr(base_of(node), "id", "")


def references(node: ast.AST, names: set[str]) -> list[ast.Name | ast.Attribute]:
    """Without calls, since a holder may be named like a method, as `self.sum` is."""
    called = {call.func for call in ast.walk(node) if isinstance(call, ast.Call)}
    found = (n for n in ast.walk(node) if isinstance(n, ast.Name | ast.Attribute))
    return [n for n in found if last_name(n) in names and n not in called]


def _carries_graph(file: Source, node: ast.AST, names: set[str]) -> bool:
    def is_cut(use: ast.AST) -> bool:
        for outer in file.ancestors(use):
            if isinstance(outer, ast.Call) and function_name(outer) in _CUTS:
                return True
            if outer is node:
                break
        return False

    return not all(map(is_cut, references(node, names)))


def _runs_backward(file: Source, call: ast.Call, hops: int = 3) -> bool:
    if function_name(call).removeprefix("manual_") in ("backward", "grad"):
        return True
    callees = file.find("function", function_name(call)) if hops else []
    inner = (n for callee in callees for n in ast.walk(callee) if isinstance(n, ast.Call))
    return any(_runs_backward(file, node, hops - 1) for node in inner)


def _is_unknown(file: Source, call: ast.Call) -> bool:
    name = function_name(call)
    is_known = (
        root_name(call.func) in _LIBRARIES
        or name in ADDERS
        or (isinstance(call.func, ast.Name) and hasattr(builtins, name))
        or _HARMLESS.search(name)
        or file.find("function", name)
    )
    return not is_known


def follow(file: Source, reach: ast.AST, seeds: set[str], first_line: int = 0) -> Flow:
    """Through each function within `reach`, in the order of its statements."""
    flow, attributes = Flow(), set[str]()
    nodes = [
        n for n in ast.walk(reach) if isinstance(n, ast.stmt | ast.Call) and n.lineno >= first_line
    ]
    nodes.sort(key=lambda node: (node.lineno, node.col_offset))
    # Twice, because one method may read an attribute that a later one derives.
    for _ in range(2):
        derived: dict[ast.AST, set[str]] = {}
        for node in nodes:
            names = derived.setdefault(file.scope(node), seeds | attributes)
            targets: list[ast.expr] = []
            value: ast.AST | None = None
            match node:
                case ast.Return():
                    flow.is_returned |= _carries_graph(file, node, names)
                case ast.Assign():
                    targets, value = node.targets, node.value
                case ast.AugAssign():
                    targets, value = [node.target], node.value
                case ast.For():
                    targets, value = [node.target], node.iter
                case ast.Call() if _carries_graph(file, node, names):
                    given = [*node.args, *node.keywords]
                    is_argument = any(_carries_graph(file, part, names) for part in given)
                    flow.is_differentiated |= _runs_backward(file, node)
                    flow.is_passed_on |= is_argument and _is_unknown(file, node)
                    if (call := method_call(node)) and call[1] in ADDERS:
                        targets, value = [call[0]], node
            if value is not None and _carries_graph(file, value, names):
                parts = [part for target in targets for part in getattr(target, "elts", [target])]
                names |= set(map(last_name, parts))
                attributes |= {last_name(p) for p in parts if isinstance(base_of(p), ast.Attribute)}
    return flow
