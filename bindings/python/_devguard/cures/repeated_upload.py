"""repeated-upload: keeps the copy, as a buffer or in a variable."""

import ast
import re

from _devguard.causes import buffers
from _devguard.cures import indices, uploads
from _devguard.source import edits, fates, flow, index, loops
from _devguard.source.index import Source, Span, Statement, is_path, statement_at

_MAKERS = re.compile(r"tensor|as_tensor|from_numpy|\w*Tensor|array|asarray|to|cuda")
_SAME = "The same bytes are uploaded on every step."


def _data_names(file: Source, node: ast.AST) -> list[ast.Name]:
    """The variables that go into the data, and not only into its device or type."""
    places = [place for part in ast.walk(node) if (place := index.device_argument(part))]
    return [
        name
        for name in loops.names_in(node)
        if getattr(file.parents[name], "attr", "") not in ("device", "dtype")
        and not any(file.contains(place, name) for place in places)
        and not flow.qualified(file, name)
    ]


def _varies(file: Source, name: ast.Name, loop: flow.Loop | None) -> bool:
    value = flow.only_value(file, name)
    if loop is not None and loops.binds(file, loop, name.id):
        is_alone = len(loops.bindings(file, name.id, name)) == 1
        return not (is_alone and value and not loops.names_in(value))
    if loop is not None or flow.is_instance(file, name) or (value and not loops.names_in(value)):
        return False
    return file.scope(name) is not file.tree and bool(loops.bindings(file, name.id, name))


def _as_buffer(file: Source, data: ast.expr | None) -> edits.Patch:
    if not isinstance(data, ast.Attribute) or not flow.is_instance(file, data.value):
        return []
    # Any other use may need the tensor on the host.
    uses = fates.mentions(file, data)
    match [use for use in uses if getattr(file.parents[use], "attr", "") not in index.MOVES]:
        case [target] if value := flow.value_of(file, target):
            assignment, owner = file.statement(target), file.class_around(data)
            if (
                isinstance(assignment, ast.Assign | ast.AnnAssign)
                and getattr(file.scope(target), "name", "") == "__init__"
                and owner is not None
                and owner is file.class_around(target)
                and all(fates.api_name(file, part) != "Parameter" for part in ast.walk(value))
                and buffers.may_get_buffer(file, owner)
            ):
                return buffers.register_buffer(file, assignment)
    return []


def _hoisted(file: Source, move: ast.Call, loop: flow.Loop) -> edits.Patch:
    parts, data = list(ast.walk(move)), _data_names(file, move)
    calls = [fates.api_name(file, call) for call in index.calls_in(move)]
    if (
        not all(_MAKERS.fullmatch(name) or name in uploads.PORTABLE for name in calls)
        or any(loops.binds(file, loop, name.id) for name in loops.names_in(move))
        or any(loops.writes(file, loop, p) for p in parts if isinstance(p, ast.expr) and is_path(p))
        or (data and any(loops.conditions(file, move, loop)))
    ):
        return []
    named = [index.moved(move) or next(iter(move.args), None)]
    named += getattr(file.parents[move], "targets", [])
    words = filter(None, (getattr(node, "id", "") or getattr(node, "attr", "") for node in named))
    name = loops.spare_name(file, f"{next(words, 'constant')}_on_gpu")
    upload = edits.insert_before(file, loop, f"{name} = {_text_of(file, move)}")
    return upload and upload + edits.replace_node(file, move, name)


def _rebound(upload: Statement, loop: flow.Loop) -> edits.Patch:
    """Only a variable of the loop's own scope can be rebound, and only if nothing else uses it."""
    file, data = upload.source, index.moved(upload.focus)
    if not isinstance(data, ast.Name) or not fates.is_private(file, data):
        return []
    if any(use is not data and use.lineno >= loop.lineno for use in fates.mentions(file, data)):
        return []
    return edits.insert_before(file, data, f"{data.id} = {_text_of(file, upload.focus)}")


def _text_of(file: Source, node: ast.AST) -> str:
    """On one line, since it moves to another indentation."""
    return ast.unparse(node) if "\n" in file.text_of(node) else file.text_of(node)


def cure(
    site: Span | None,
    inside: object,
    host_indices: dict[Span, int],
    often: bool,
    always: bool,
    is_small: bool,
    **_: object,
) -> edits.Cure | None:
    upload = statement_at(site)
    if upload and (found := indices.cure_variable(upload, host_indices)):
        return found
    if not often or inside:
        return None
    if upload is None:
        return edits.Cure()
    file, move = upload.source, upload.focus
    loop = flow.loop_around(file, move)
    # Of a subscript, it is the index or the assigned value that is uploaded.
    data = upload.operands()[1:] if isinstance(move, ast.Subscript) else [move]
    # Small data can be the same by chance, as a reward or a flag is.
    if is_small and any(_varies(file, n, loop) for part in data for n in _data_names(file, part)):
        return None
    if not always:
        return edits.Cure(upload, "The same bytes are uploaded on nearly every step.")
    if patch := _as_buffer(file, index.moved(move)):
        advice = "\nAs a buffer it moves once, when its module is moved, and is cast with it too."
    elif loop and isinstance(move, ast.Call) and (patch := _hoisted(file, move, loop)):
        advice = " Upload them once, before the loop."
    elif loop and (patch := _rebound(upload, loop)):
        advice = "\nKeep the copy. Moving it again then costs nothing."
    else:
        advice = " Upload them once, and keep the copy."
    return edits.Cure(upload, _SAME + advice, [patch])
