"""What stays the same over the turns of a loop, and so where a new line can go."""

import ast
import itertools
from collections.abc import Iterator

from _devguard.source import flow
from _devguard.source.index import Function, Source, Statement

_VIEWS = (
    *("view", "reshape", "flatten", "ravel", "squeeze", "unsqueeze", "t", "transpose", "permute"),
    *("detach", "numpy"),
)


def names_in(node: ast.AST) -> list[ast.Name]:
    return [name for name in ast.walk(node) if isinstance(name, ast.Name)]


def spare_name(file: Source, wanted: str) -> str:
    names = (f"{wanted}{number if number > 1 else ''}" for number in itertools.count(1))
    return next(name for name in names if name not in file.words)


def _statements_around(file: Source, node: ast.AST) -> list[ast.stmt]:
    inside = itertools.takewhile(
        lambda n: not isinstance(n, Function | ast.ClassDef), file.ancestors(node)
    )
    return [statement for statement in inside if isinstance(statement, ast.stmt)]


def around(file: Source, node: ast.AST) -> list[flow.Loop]:
    """Within its function, the innermost first."""
    return [each for each in _statements_around(file, node) if isinstance(each, flow.Loop)]


def insertion_point(file: Source, node: ast.AST) -> ast.stmt | None:
    """The nearest statement around the node above which a line can go."""
    return next((s for s in _statements_around(file, node) if Statement(file, s).starts_line), None)


def sibling_around(file: Source, node: ast.AST, other: ast.AST) -> ast.stmt | None:
    """The statement around `node` that is in the same block as the statement of `other`."""
    block = file.block(file.statement(other))
    return next((s for s in _statements_around(file, node) if file.block(s) is block), None)


def conditions(file: Source, node: ast.AST, outer: ast.AST) -> Iterator[ast.expr]:
    """The tests by which a turn of `outer` may pass the node by."""
    for child in itertools.takewhile(lambda n: n is not outer, file.ancestors(node)):
        parent = file.parents.get(child)
        if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
            yield parent.test


def is_occasional(file: Source, node: ast.AST, outer: ast.AST) -> bool:
    """Whether a test such as `step % 10 == 0` lets only some turns of `outer` reach the node."""
    parts = (part for test in conditions(file, node, outer) for part in ast.walk(test))
    return any(isinstance(part, ast.Mod | ast.Eq) for part in parts)


def bindings(file: Source, name: str, near: ast.AST) -> list[flow.Binding]:
    """With updates such as `+=`, which give a number or a string a new value."""
    return file.find("binding", name, file.scope(near))


def binds(file: Source, statement: ast.AST, name: str) -> bool:
    return any(file.contains(statement, node) for node in bindings(file, name, statement))


def writes(file: Source, within: ast.AST, path: ast.expr) -> bool:
    """Whether it changes the tensor or container in place."""
    text = ast.unparse(path)
    return any(
        isinstance(file.parents[use], ast.AugAssign) or isinstance(use.ctx, ast.Load)
        for use in ast.walk(within)
        if isinstance(use, ast.Name | ast.Attribute) and ast.unparse(use) == text
        if flow.is_written(file, use)
    )


def _viewed_name(value: ast.expr | None) -> str:
    """The variable whose memory the value may share."""
    match value:
        case ast.Subscript(value=inner) | ast.Attribute(value=inner):
            return _viewed_name(inner)
        case ast.Call(ast.Attribute(attr="from_numpy" | "as_tensor" | "asarray"), [inner, *_]):
            return _viewed_name(inner)
        case ast.Call(ast.Attribute(inner, method)) if method in _VIEWS:
            return _viewed_name(inner)
    return getattr(value, "id", "")


def uses_alias(file: Source, loop: ast.stmt, name: str) -> bool:
    """Whether the loop uses another variable that has shared memory with this one since before."""
    used = {other.id for other in names_in(loop)} - {name}
    return any(
        _viewed_name(flow.value_of(file, binding)) in (used if other == name else {name})
        for other in used | {name}
        for binding in bindings(file, other, loop)
        if not file.contains(loop, binding)
    )
