"""Has a running total or a list hold tensors, and become numbers again where it is read."""

import ast

from _devguard.source import edits, fates, flow, loops
from _devguard.source.index import PRIMARY, Source, end_of, start_of

MAX_READERS = 3


def total_of(file: Source, value: ast.AST | None) -> ast.expr | None:
    """The target of `total += value`, or of `total = value` where that is `total + ...`."""
    match file.parents.get(value or file.tree), value:
        case ast.AugAssign(target, ast.Add()), _:
            return target
        case ast.Assign([target]), ast.BinOp(left, ast.Add()):
            return target if ast.unparse(left) == ast.unparse(target) else None
    return None


def _is_number(node: ast.AST | None, *kinds: type) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in kinds


def _keep(file: Source, read: ast.expr, tensor: ast.expr, suffix: str) -> edits.Patch:
    """Leaves the tensor's own text alone, since it may get advice too."""
    left, right = ("", "") if isinstance(tensor, PRIMARY) else ("(", ")")
    head = edits.replace_range(file, read, start_of(read), start_of(tensor), left)
    tail = edits.replace_range(file, read, end_of(tensor), end_of(read), right + suffix)
    return tail if start_of(read) == start_of(tensor) else head + tail


def _readers(file: Source, adding: ast.AugAssign, total: ast.Name) -> list[ast.stmt]:
    """The statements that need a number. Empty if every turn would still wait for one."""
    loop, *outer = loops.around(file, adding)

    def step(file: Source, node: ast.AST) -> list[ast.AST] | None:
        """Further additions work on a tensor too."""
        parent = file.parents[node]
        if not file.contains(loop, node):
            return None
        if total_of(file, node) is node:
            return []
        return [parent] if total_of(file, parent) and node is getattr(parent, "left", 0) else None

    def is_copied(file: Source, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and isinstance(
            file.parents[node], ast.Assign | ast.AnnAssign
        )

    starts = [use for binding in flow.definitions(file, total) for use in flow.reads(file, binding)]
    readers: list[ast.stmt] = []
    for use in sorted(
        (end for _, end in fates.follow(file, starts, step, is_copied).ends), key=start_of
    ):
        line = start_of(use)[0]
        if line < adding.lineno and not file.contains([loop, *outer][-1], use):
            continue
        point = loops.insertion_point(file, use)
        if point is None or file.contains(point, adding):
            return []
        if file.contains(loop, point) and not loops.is_occasional(file, point, loop):
            return []
        # An earlier reader may always precede it, with no addition in between.
        if not any(
            loops.sibling_around(file, point, each) and not each.lineno <= adding.lineno <= line
            for each in readers
        ):
            readers.append(point)
    return readers if len(readers) <= MAX_READERS else []


def sum_on_gpu(file: Source, read: ast.Call, tensor: ast.expr, read_bytes: int) -> edits.Patch:
    """For `total += read`, perhaps with arithmetic around the read."""
    adding, arithmetic = file.statement(read), ast.Add | ast.Sub | ast.Mult | ast.Div
    if not isinstance(adding, ast.AugAssign) or not isinstance(total := adding.target, ast.Name):
        return []
    around = [node for node in file.ancestors(file.parents[read]) if isinstance(node, ast.expr)]
    if (
        not isinstance(adding.op, ast.Add)
        or not all(isinstance(n, ast.BinOp) and isinstance(n.op, arithmetic) for n in around)
        or not flow.loop_around(file, adding)
        or not fates.is_private(file, total)
    ):
        return []
    values = [flow.value_of(file, binding) for binding in flow.definitions(file, total)]
    starts = [value for value in values if not total_of(file, value)]
    readers = _readers(file, adding, total)
    if not (readers and values and all(_is_number(start, int, float) for start in starts)):
        return []
    # Python adds in double precision, or in integers. The sum on the GPU has to do the same.
    parts = [*starts, *(part for node in around for part in ast.iter_child_nodes(node))]
    is_float = any(_is_number(part, float) or isinstance(part, ast.Div) for part in parts)
    name, torch = total.id, flow.spelling_of(file, "torch", read)
    # A count has eight bytes, and nearly everything of two or four is a float.
    if is_float or fates.api_name(file, read) == "float" or read_bytes in (2, 4):
        suffix, number = ".double()", "" if file.find("binding", "float") else f"float({name})"
    else:
        is_count = read_bytes == 8 and torch and not around
        suffix, number = "", f"{torch}.as_tensor({name}).item()" if is_count else ""
    patch = _keep(file, read, tensor, f".detach(){suffix}")
    for reader in readers:
        patch += edits.insert_before(file, reader, f"{name} = {number}")
    return patch if number else []


def collect_on_gpu(file: Source, read: ast.Call, tensor: ast.expr) -> edits.Patch:
    """For `items.append(read)` or `items += [read]`."""
    match file.statement(read):
        case ast.AugAssign(ast.Name() as items, ast.Add(), ast.List([item])) | ast.Expr(
            ast.Call(ast.Attribute(ast.Name() as items, "append"), [item])
        ) if item is read and fates.is_private(file, items):
            starts = flow.definitions(file, items)
        case _:
            return []
    value = flow.value_of(file, starts[0]) if len(starts) == 1 else None
    if not isinstance(value, ast.List) or value.elts:
        return []
    # It is converted once, after the statement that fills it and before it is read.
    others = sorted((use for use in flow.reads(file, starts[0]) if use is not items), key=start_of)
    filling, *later = (loops.sibling_around(file, use, value) for use in [items, *others[:1]])
    name, torch = items.id, flow.spelling_of(file, "torch", read)
    if not (torch and filling and later and later[0] and later[0].lineno > filling.lineno):
        return []
    numbers = f"{name} = {torch}.stack({name}).flatten().tolist() if {name} else []"
    conversion = edits.insert_before(file, later[0], numbers)
    return conversion and _keep(file, read, tensor, ".detach().clone()") + conversion
