"""Where a file binds and reads its variables, and which loops they live in."""

import ast
import itertools

from _devguard.analysis.definitions import block_of, statement_around
from _devguard.source.index import Function, Source, Statement, function_name, method_call

Loop = ast.For | ast.AsyncFor | ast.While

_VIEWS = (
    "view",
    "reshape",
    "flatten",
    "ravel",
    "squeeze",
    "unsqueeze",
    "t",
    "transpose",
    "permute",
    "detach",
    "numpy",
)


def receiver_of(node: ast.AST) -> ast.expr | None:
    return (method_call(node) or (None, ""))[0]


def is_within(source: Source, node: ast.AST, outer: ast.AST) -> bool:
    return outer in source.ancestors(node)


def loop_around(source: Source, node: ast.AST) -> Loop | None:
    """The innermost one that runs the node on every turn. What a `for` runs through is outside."""
    for inner, outer in itertools.pairwise(source.ancestors(node)):
        if isinstance(outer, Function | ast.Lambda):
            break
        if isinstance(outer, Loop) and inner is not getattr(outer, "iter", None):
            return outer
    return None


def names_in(node: ast.AST) -> list[ast.Name]:
    return [name for name in ast.walk(node) if isinstance(name, ast.Name)]


def bindings(source: Source, name: str, near: ast.AST) -> list[ast.Name | ast.arg]:
    return source.find("binding", name, source.scope(near))


def is_bound_within(source: Source, name: str, statement: ast.AST) -> bool:
    return any(is_within(source, node, statement) for node in bindings(source, name, statement))


def all_uses(source: Source, name: str, near: ast.AST) -> list[ast.Name] | None:
    """Those of a local variable. None if it is not local, or if another function can reach it."""
    scope = source.scope(near)
    if not bindings(source, name, near) or name in source.rebound_from_outside:
        return None
    uses = []
    for use in source.within("name", name, scope):
        if (owner := source.scope(use)) is scope:
            uses.append(use)
        elif is_within(source, use, scope) and not source.find("binding", name, owner):
            return None
    runs_later = ast.Lambda | ast.ClassDef
    for use in uses:
        inside = itertools.takewhile(lambda node: node is not scope, source.ancestors(use))
        if any(isinstance(node, runs_later) for node in inside):
            return None
    return uses


def reads(uses: list[ast.Name]) -> list[ast.Name]:
    return [use for use in uses if isinstance(use.ctx, ast.Load)]


def assigned_name(source: Source, value: ast.AST) -> ast.Name | None:
    match source.parents[value]:
        case ast.Assign(targets=[ast.Name() as name]) | ast.AnnAssign(target=ast.Name() as name):
            return name if name is not value else None
    return None


def value_of(source: Source, binding: ast.AST) -> ast.expr | None:
    """What an assignment gives the name, also as one of `a, b = 0, 1`."""
    parent = source.parents[binding]
    if isinstance(parent, ast.Assign | ast.AnnAssign):
        return parent.value
    values = getattr(source.parents.get(parent), "value", None)
    if isinstance(parent, ast.Tuple) and isinstance(values, ast.Tuple):
        same_length = len(parent.elts) == len(values.elts)
        return values.elts[parent.elts.index(binding)] if same_length else None  # type: ignore[arg-type]
    return None


def only_value(source: Source, path: ast.AST) -> ast.expr | None:
    """The value of a variable, or of an attribute of `self`, that is assigned in just one place."""
    if isinstance(path, ast.Name):
        found = bindings(source, path.id, path) or source.find("binding", path.id, source.tree)
        return value_of(source, found[0]) if len(found) == 1 else None
    owner = next((n for n in source.ancestors(path) if isinstance(n, ast.ClassDef)), None)
    if not isinstance(path, ast.Attribute) or owner is None:
        return None
    assignments = source.find("assignment", ast.unparse(path))
    own = [assignment for assignment in assignments if is_within(source, assignment, owner)]
    return own[0].value if len(own) == 1 else None


def enclosing_statements(source: Source, node: ast.AST) -> list[ast.stmt]:
    """Within its function, the innermost first."""
    inside = itertools.takewhile(
        lambda n: not isinstance(n, Function | ast.ClassDef), source.ancestors(node)
    )
    return [statement for statement in inside if isinstance(statement, ast.stmt)]


def insertion_point(source: Source, node: ast.AST) -> ast.stmt | None:
    """The nearest statement around the node above which a line can go."""
    around = enclosing_statements(source, node)
    return next((s for s in around if Statement(source, s).starts_line), None)


def is_condition_between(source: Source, node: ast.AST, outer: ast.AST) -> bool:
    """Whether a turn of `outer` may pass the node by."""
    inside = itertools.takewhile(lambda n: n is not outer, source.ancestors(node))
    return any(
        isinstance(parent := source.parents[child], ast.If | ast.IfExp) and child is not parent.test
        for child in inside
    )


def is_occasional(source: Source, node: ast.AST, outer: ast.AST) -> bool:
    """Whether a test such as `step % 10 == 0` lets only some turns of `outer` reach the node."""
    inside = itertools.takewhile(lambda n: n is not outer, source.ancestors(node))
    return any(
        isinstance(parent := source.parents[child], ast.If | ast.IfExp)
        and child is not parent.test
        and any(isinstance(part, ast.Mod | ast.Eq) for part in ast.walk(parent.test))
        for child in inside
    )


def is_made_as_tensor(source: Source, path: ast.expr) -> bool:
    """Whether its only assignment shows that it is a tensor."""
    value = only_value(source, path)
    if isinstance(value, ast.Subscript):
        return isinstance(value.slice, ast.Tuple)
    makers = ("to", "cuda", "argmax", "flatten", "view", "reshape", "squeeze", "long", "float")
    return isinstance(value, ast.Call) and (
        function_name(value) in makers or any(k.arg == "device" for k in value.keywords)
    )


def is_changed_in_place(source: Source, path: ast.expr, within: ast.AST) -> bool:
    """By an assignment to its elements, or by a method such as fill_()."""
    text = ast.unparse(path)
    for use in (n for n in ast.walk(within) if type(n) is type(path) and ast.unparse(n) == text):
        while isinstance(parent := source.parents[use], ast.Subscript) and parent.value is use:
            use = parent
        is_store = isinstance(use, ast.Subscript) and isinstance(use.ctx, ast.Store)
        is_target = isinstance(parent, ast.AugAssign) and parent.target is use
        if is_store or is_target or getattr(parent, "attr", "").endswith("_"):
            return True
    return False


def _viewed_name(value: ast.expr | None) -> str:
    """The variable whose memory the value may share."""
    while True:
        match value:
            case ast.Name(id=name):
                return name
            case ast.Subscript(value=inner) | ast.Attribute(value=inner):
                value = inner
            case ast.Call(ast.Attribute(attr="from_numpy" | "as_tensor" | "asarray"), [inner, *_]):
                value = inner
            case ast.Call(ast.Attribute(inner, method)) if method in _VIEWS:
                value = inner
            case _:
                return ""


def has_alias_in(source: Source, name: str, loop: ast.stmt) -> bool:
    """Whether the loop uses another variable that has shared memory with this one since before."""
    used = {other.id for other in names_in(loop)} - {name}
    for other in used | {name}:
        for binding in bindings(source, other, loop):
            viewed = (
                "" if is_within(source, binding, loop) else _viewed_name(value_of(source, binding))
            )
            if viewed in used if other == name else viewed == name:
                return True
    return False


def sibling_around(source: Source, node: ast.AST, other: ast.AST) -> ast.stmt | None:
    """The statement around `node` that is in the same block as the statement of `other`."""
    block = block_of(source, statement_around(source, other))
    return next((s for s in enclosing_statements(source, node) if s in block), None)


def spare_name(source: Source, wanted: str) -> str:
    names = (f"{wanted}{number if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if name not in source.words)


def torch_spelling(source: Source, near: ast.AST) -> str:
    """Empty if torch is not known to be imported there."""
    scopes = [source.tree, source.scope(near)]
    for node in (statement for scope in scopes for statement in getattr(scope, "body", [])):
        for alias in node.names if isinstance(node, ast.Import) else ():
            if alias.name == "torch" or (alias.name.startswith("torch.") and not alias.asname):
                return alias.asname or "torch"
    # A notebook's cell uses what an earlier one has imported.
    is_used = source.find("name", "torch") and not source.find("binding", "torch")
    return "torch" if is_used else ""
