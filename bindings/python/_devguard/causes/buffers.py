"""Turns a module's plain attribute into a buffer."""

import ast

from _devguard.objects.values import OVERWRITE_BUFFERS, fields
from _devguard.source import edits, flow
from _devguard.source.index import Source, calls_in, end_of, start_of


def register_buffer(
    file: Source, assignment: ast.Assign | ast.AnnAssign, persistent: bool = False
) -> edits.Patch:
    """`self.x = value` becomes `self.register_buffer("x", value, persistent=False)`."""
    match assignment:
        case ast.Assign([ast.Attribute() as target], value) | ast.AnnAssign(
            ast.Attribute() as target, value=ast.expr() as value
        ):
            pass
        case _:
            return []
    # The value's own range leaves out the parentheses around it, and comments within those.
    line, column = end_of(getattr(assignment, "annotation", target))
    while b"=" not in file.lines[line - 1][column:]:
        line, column = line + 1, 0
    rest = file.lines[line - 1][column:].partition(b"=")[2].lstrip()
    begin, end = (line, len(file.lines[line - 1]) - len(rest)), end_of(assignment)
    head = f'{file.text_of(target.value)}.register_buffer("{target.attr}", '
    tail = ")" if persistent else ", persistent=False)"
    patch = edits.replace_range(file, assignment, start_of(assignment), begin, head)
    patch += edits.replace_range(file, assignment, end, end, tail)
    return [] if isinstance(value, ast.Tuple) else patch


def _ancestry(file: Source, owner: ast.ClassDef) -> set[str]:
    """The names of the imported classes that it derives from, by their real bases."""
    names = set()
    for base in owner.bases:
        module, _, name = flow.qualified(file, base).rpartition(".")
        if module:
            homes = flow.modules_named(module)
            real = [c for home in homes if issubclass(type(c := fields(home).get(name)), type)]
            names |= {name, *(each.__name__ for c in real if c for each in c.__mro__)}
        else:
            earlier = [c for c in file.find("class", ast.unparse(base)) if c.lineno < owner.lineno]
            names |= _ancestry(file, earlier[-1]) if earlier else set()
    return names


def may_get_buffer(file: Source, owner: ast.ClassDef) -> bool:
    """Only a module, and not if the file has one that overwrites the buffers of those below it."""
    classes = [node for node in file.parents if isinstance(node, ast.ClassDef)]
    above = {flow.qualified(file, call.func).rpartition(".")[2] for call in calls_in(file.tree)}
    above.update(*(_ancestry(file, each) for each in classes))
    return "Module" in _ancestry(file, owner) and above.isdisjoint(OVERWRITE_BUFFERS)
