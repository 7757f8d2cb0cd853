"""The forward walk: where a value goes, through variables and the user's own functions.

Each rule says which expressions hand the value on, and judges the places where it ends.
"""

import ast
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from _devguard.source import flow
from _devguard.source.index import MAX_PARSED_FILES, Function, Source, method_call

MAX_STEPS = 2000

# The expressions that have the value next, or None if it ends at this one.
Step = Callable[[Source, ast.AST], Sequence[ast.AST] | None]

LOGGERS = re.compile(
    r"print|log|log_\w+|debug|info|warning|write"
    r"|add_scalars?|add_histogram|set_(postfix|description)\w*"
)


@dataclass
class Route:
    passed: set[ast.AST] = field(default_factory=set)  # With the ends.
    ends: list[tuple[Source, ast.AST]] = field(default_factory=list)


@functools.lru_cache(MAX_PARSED_FILES)
def _attributes(file: Source) -> dict[str, list[ast.Attribute]]:
    found = defaultdict(list)
    for node, parent in file.parents.items():
        # A holder may be named like a method, as `self.sum` is.
        if isinstance(node, ast.Attribute) and getattr(parent, "func", None) is not node:
            found[node.attr].append(node)
    return found


def mentions(file: Source, holder: ast.AST) -> Sequence[ast.Name | ast.Attribute]:
    """Of a variable, wherever it is visible. Of an attribute, on any object in the file."""
    if not isinstance(holder, flow.Binding):
        return _attributes(file).get(getattr(holder, "attr", ""), [])
    name = flow.name_of(holder)
    if name in file.rebound_from_outside:
        return file.find("name", name)
    home = flow.home_of(file, name, holder)
    names = file.within("name", name, home or file.tree)
    return [node for node in names if flow.home_of(file, name, node) is home]


def is_read(file: Source, node: ast.Name | ast.Attribute) -> bool:
    return isinstance(node.ctx, ast.Load) or isinstance(file.parents[node], ast.AugAssign)


def uses(file: Source, holder: ast.AST) -> list[ast.Name | ast.Attribute]:
    """The mentions that read it, also to update it."""
    return [use for use in mentions(file, holder) if is_read(file, use)]


def loads(file: Source, holder: ast.AST) -> list[ast.AST]:
    return [use for use in mentions(file, holder) if isinstance(use.ctx, ast.Load)]


def is_private(file: Source, variable: flow.Binding) -> bool:
    """Whether only its own function uses it, so that the order of the uses is known."""
    name, scope = flow.name_of(variable), file.scope(variable)
    if name in file.rebound_from_outside or flow.home_of(file, name, variable) is not scope:
        return False
    names, runs_later = mentions(file, variable), Function | ast.Lambda | ast.ClassDef
    return len(names) <= flow.MAX_LINKS and not any(
        isinstance(outer, runs_later)
        for use in names
        for outer in itertools.takewhile(lambda node: node is not scope, file.ancestors(use))
    )


def reads(file: Source, binding: flow.Binding) -> Sequence[ast.expr]:
    """All that may see this binding's value."""
    return flow.reads(file, binding) if is_private(file, binding) else uses(file, binding)


def callee(file: Source, call: ast.Call) -> tuple[Source, Function] | None:
    """As flow.callee. For an object of unknown class, the file's only method of that name."""
    if (found := flow.callee(file, call)) or not (method := method_call(call)):
        return found
    own = [each for each in file.find("function", method[1]) if flow.instance_of(file, each)]
    if len(own) != 1 or flow.qualified(file, call.func) or flow.only_value(file, method[0]):
        return None
    return None if file.contains(own[0], call) else (file, own[0])


def api_name(file: Source, node: ast.AST | None) -> str:
    """The library's own name for the function or method that is called. Empty for the user's."""
    if not isinstance(node, ast.Call) or callee(file, node):
        return ""
    alias = flow.only_value(file, node.func) or node.func
    return flow.qualified(file, alias).rpartition(".")[2] or getattr(alias, "attr", "")


def _variables(parent: ast.AST, value: ast.AST) -> list[ast.Name]:
    if not isinstance(parent, ast.Assign | ast.AnnAssign) or parent.value is not value:
        return []
    targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
    names = [target for target in targets if isinstance(target, ast.Name)]
    return names if names == targets else []


def follow(
    file: Source,
    starts: Sequence[ast.AST],
    step: Step = lambda file, node: None,
    until: Callable[[Source, ast.AST], bool] = lambda file, node: False,
    enters_calls: bool = False,
) -> Route:
    """`until` ends the walk at an expression, even if a variable or a function takes its value."""
    route, todo = Route(), [(file, start) for start in starts]
    callers: dict[ast.AST, list[tuple[Source, ast.AST]]] = defaultdict(list)
    returning: set[ast.AST] = set()

    def onward(file: Source, node: ast.AST) -> list[tuple[Source, ast.AST]] | None:
        parent = file.parents[node]
        if names := _variables(parent, node):
            return [(file, read) for name in names for read in reads(file, name)]
        if isinstance(parent, ast.Return) and (scope := file.scope(node)) in callers:
            returning.add(scope)
            return callers[scope]
        call = file.parents[parent] if isinstance(parent, ast.keyword) else parent
        found = callee(file, call) if enters_calls and isinstance(call, ast.Call) else None
        if found and isinstance(call, ast.Call) and node is not call.func:
            home, function = found
            given = [each for each, value in flow.arguments(home, function, call) if value is node]
            callers[function].append((file, call))
            inside = [(home, read) for parameter in given for read in reads(home, parameter)]
            # A function that ignores the value may be a stub, which a subclass replaces.
            return [*inside, *[(file, call)] * (function in returning)] if inside else None
        further = step(file, node)
        return None if further is None else [(file, each) for each in further]

    while todo:
        file, node = todo.pop()
        if node in route.passed:
            continue
        route.passed.add(node)
        if (
            len(route.passed) > MAX_STEPS
            or until(file, node)
            or (further := onward(file, node)) is None
        ):
            route.ends.append((file, node))
        else:
            todo += further
    return route
