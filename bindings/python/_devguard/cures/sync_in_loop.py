"""sync-in-loop: the cure follows from what the host does with the value that it waits for."""

import ast

from _devguard.cures import accumulators, sync_causes, waits
from _devguard.cures.waits import Use
from _devguard.source import edits, fates, flow, loops
from _devguard.source.edits import Cure
from _devguard.source.index import Source, Span, Statement, keyword_of, method_call, statement_at

_READS = {"bool", "cpu", "float", "int", "item", "numpy", "to", "tolist"}
_MAKERS = ("to", "cuda", "argmax", "flatten", "view", "reshape", "squeeze", "long", "float")
_WAITS = "The host waits here for all queued GPU work, on every step"
_ADVICE = {
    Use.UNUSED: ", for a value that nothing uses.",
    Use.LOGGED: ", only to log a value.\nLogging less often would spare it that.",
    Use.SUMMED: ".\nAdd up on the GPU, and read the total when it is needed.",
    Use.COLLECTED: ".\nCollect the tensors, and read them all at once.",
}


def _only_forwards(inside: sync_causes.Place) -> bool:
    """These frames of torch's only pass on what the user's own line has asked for."""
    file, _, function = inside
    is_wait = "/torch/" in file and function == "synchronize"
    return is_wait or file.endswith(("/torch/_tensor.py", "/torch/_tensor_str.py"))


def _scalar_read(file: Source, focus: ast.AST) -> tuple[ast.Call, ast.expr] | None:
    """The whole and the `t` of `t.item()`, `t.detach().cpu().item()` or `float(t)`."""
    if fates.api_name(file, focus) == "cpu":
        outer = file.parents[focus]
        focus = file.parents[outer] if isinstance(outer, ast.Attribute) else outer
    match focus, fates.api_name(file, focus):
        case (ast.Call(ast.Attribute(tensor)) as read, "item") | (
            ast.Call(ast.Name(), [tensor]) as read,
            "float" | "int",
        ):
            while (step := method_call(tensor)) and step[1] in ("cpu", "detach"):
                if getattr(tensor, "args", None):
                    break
                tensor = step[0]
            return read, tensor
    return None


def _is_made_as_tensor(file: Source, path: ast.expr) -> bool:
    value = flow.only_value(file, path)
    if isinstance(value, ast.Call):
        return fates.api_name(file, value) in _MAKERS or bool(keyword_of(value, "device"))
    return isinstance(value, ast.Subscript) and isinstance(value.slice, ast.Tuple)


def _only_serves(file: Source, whole: ast.Name, loop: ast.For) -> bool:
    """Whether, from the loop on, the variable is only subscripted here or asked for its length."""
    outermost = loops.around(file, loop)[-1]
    others = [
        use
        for use in fates.mentions(file, whole)
        if use.lineno >= (outermost if isinstance(use.ctx, ast.Load) else loop).lineno
        and fates.api_name(file, file.parents[use]) != "len"
    ]
    is_own = fates.is_private(file, whole) and not flow.inner_binding(file, whole.id, whole)
    return others == [whole] and is_own and not loops.uses_alias(file, loop, whole.id)


def _all_at_once(file: Source, element: ast.expr) -> edits.Patch:
    match element, flow.loop_around(file, element):
        case ast.Subscript(ast.Name() as whole, index), ast.For(target, turns) as loop:
            # Only the loop's own counter is known not to be a GPU tensor.
            if (
                any(fates.api_name(file, part) in ("range", "trange") for part in ast.walk(turns))
                and all(loops.binds(file, target, name.id) for name in loops.names_in(index))
                and _only_serves(file, whole, loop)
            ):
                return edits.insert_before(file, loop, f"{whole.id} = {whole.id}.cpu()")
        case ast.Name(), ast.For(ast.Name() as target, whole) as loop:
            # A list of tensors has no .cpu(), and a copy would miss the loop's writes.
            if (
                fates.reads(file, target) == [element]
                and _is_made_as_tensor(file, whole)
                and not loops.writes(file, loop, whole)
            ):
                return edits.append(file, whole, ".cpu()")
    return []


def _cure_wait(statement: Statement) -> Cure | None:
    file, wait = statement.source, statement.focus
    if waits.has_timer(file, file.scope(wait)):
        return None
    message = f"{_WAITS}.\ntorch keeps the work of one stream in order by itself."
    is_alone = isinstance(file.parents[wait], ast.Expr) and statement.fills_lines
    if not is_alone or waits.may_need_waits(file):
        return Cure(statement, f"{message} Only a timer or a second stream needs this.")
    return Cure(
        statement, message, [edits.replace_node(file, wait, f"pass  # was: {ast.unparse(wait)}")]
    )


def _cure_mask(statement: Statement, selected: ast.Subscript, is_partial: bool) -> Cure:
    file = statement.source
    found = Cure(
        statement,
        "A boolean mask makes the host wait while the GPU counts the hits. torch.where() keeps the "
        "shape, and does not.",
    )
    match file.parents[file.parents[selected]], flow.spelling_of(file, "torch", selected):
        case ast.Call(ast.Attribute(summed, "sum"), [], []), torch if summed is selected and torch:
            where = (
                f"{torch}.where({file.text_of(selected.slice)}, {file.text_of(selected.value)}, 0)"
            )
            found.patches = [] if is_partial else [edits.replace_node(file, selected, where)]
    return found


def _cure_read(statement: Statement, read_bytes: int) -> Cure | None:
    file, focus = statement.source, statement.focus
    patch: edits.Patch = []
    if found := _scalar_read(file, focus):
        read, tensor = found
        use = waits.use_of(file, read, is_number=True)
        if use == Use.SUMMED and fates.api_name(file, read) != "int":
            patch = accumulators.sum_on_gpu(file, read, tensor, read_bytes)
        elif use == Use.COLLECTED and fates.api_name(file, read) != "int":
            patch = accumulators.collect_on_gpu(file, read, tensor)
    elif fates.LOGGERS.fullmatch(name := fates.api_name(file, focus)):
        use = Use.LOGGED
    # Any other call is made for its effect, as backward() and copy_() are.
    elif (use := waits.use_of(file, focus, is_number=False)) == Use.UNUSED and name not in _READS:
        return None
    return None if use == Use.NEEDED else Cure(statement, _WAITS + _ADVICE[use], [patch])


def cure(
    site: Span | None,
    inside: sync_causes.Place | None,
    innermost: sync_causes.Place,
    read_bytes: int,
    has_mask: bool,
    is_partial_mask: bool,
    **_: object,
) -> Cure | None:
    statement = statement_at(site)
    if cause := sync_causes.of_library(inside, innermost):
        return cause.explain(statement)
    # The user can do nothing about the rest of a library's syncs. The ledger still lists them.
    if inside and not _only_forwards(inside):
        return None
    if statement is None:
        return Cure(None, f"{_WAITS}.")
    file, focus = statement.source, statement.focus
    if cause := sync_causes.of_operator(name := fates.api_name(file, focus)):
        return cause.explain(statement)
    if name == "synchronize":
        return _cure_wait(statement)
    # An element may also be read by being used as an index.
    read = _scalar_read(file, focus)
    element = read[1] if read else getattr(focus, "slice", None)
    if element and (patch := _all_at_once(file, element)):
        message = "Each element is fetched from the GPU on its own. Fetch them all at once."
        return Cure(statement, message, [patch])
    if isinstance(focus, ast.Subscript):
        return _cure_mask(statement, focus, is_partial_mask) if has_mask else None
    return _cure_read(statement, read_bytes) if isinstance(focus, ast.expr) else None
