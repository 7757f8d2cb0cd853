"""What the cures for uploads share: a move's device, and the way of the data to the move."""

import ast

from _devguard.source import edits, fates, flow, index, loops
from _devguard.source.index import Source, Statement, function_name, keyword_of, moved

COMPUTING = {
    *("abs", "amax", "amin", "argmax", "argmin", "clamp", "exp", "log", "mean", "sqrt", "square"),
    *("log_softmax", "relu", "sigmoid", "softmax", "sum", "tanh", "tril", "triu"),
}
# They give the same result on both devices, and take no second tensor.
PORTABLE = {
    *COMPUTING,
    *("bool", "clone", "contiguous", "detach", "double", "float", "half", "int", "long"),
    *("flatten", "flip", "permute", "reshape", "squeeze", "t", "transpose", "unsqueeze", "view"),
}
_DEVICE_MAKERS = ("torch.device", "torch.cuda.current_device", "builtins.int")


def _taker(file: Source, node: ast.AST) -> ast.Call | None:
    """The call whose destination it is."""
    call = next((n for n in file.ancestors(file.parents[node]) if isinstance(n, ast.Call)), None)
    return call if call and index.device_argument(call) is node else None


def _is_device(file: Source, node: ast.AST | None, hops: int = 4) -> bool:
    """By its value, or by what else the file does with it."""
    if isinstance(node, ast.IfExp):
        return _is_device(file, node.body, hops)
    if isinstance(node, ast.Call) and hops and (found := fates.callee(file, node)):
        return any(_is_device(found[0], each.value, hops - 1) for each in index.returns_of(*found))
    if isinstance(node, ast.Call):
        return flow.qualified(file, node.func) in _DEVICE_MAKERS
    if not isinstance(node, ast.Name | ast.Attribute) or hops == 0:
        return isinstance(node, ast.Constant | ast.JoinedStr)
    value = flow.only_value(file, node)
    if getattr(node, "attr", "") == "device" or _is_device(file, value, hops - 1):
        return True
    reads = fates.uses(file, node)
    takers = [_taker(file, use) for use in reads]
    if any(call and (function_name(call) != "to" or keyword_of(call, "device")) for call in takers):
        return True
    # A tensor would not be passed in only for others to be moved like it.
    given = value if isinstance(node, ast.Attribute) else node
    bindings = flow.definitions(file, given) if isinstance(given, ast.Name) else []
    uses = fates.follow(file, reads, enters_calls=True).ends
    is_parameter = bool(bindings) and all(isinstance(each, ast.arg) for each in bindings)
    return is_parameter and all(_taker(*use) for use in uses)


def _portable_step(file: Source, node: ast.AST) -> list[ast.AST] | None:
    match parent := file.parents[node]:
        case ast.Attribute(attr=method) if isinstance(call := file.parents[parent], ast.Call):
            has_tensor = method == "clamp" and loops.names_in(ast.Tuple(call.args))
            is_portable = call.func is parent and method in {*PORTABLE, *index.MOVES}
            return [call] if is_portable and not has_tensor else None
        case ast.BinOp(left=left, right=right):
            return None if loops.names_in(right if left is node else left) else [parent]
        case ast.Call(func) if flow.qualified(file, func) in ("torch.tril", "torch.triu"):
            return [parent]
    return [parent] if isinstance(parent, ast.UnaryOp) else None


def way_up(made: Statement, upload: Statement) -> set[ast.AST]:
    """The expressions that take the data. Empty unless all would work on the GPU, and end there."""
    move = upload.focus
    route = fates.follow(made.source, [made.focus], _portable_step, lambda _, node: node is move)
    return route.passed if route.ends == [(upload.source, move)] else set()


def earlier_device(made: Statement | None, upload: Statement) -> str:
    """How the move names its device, if the data can be there from where it is made."""
    file, move = upload.source, upload.focus
    if made is None or not isinstance(move, ast.Call) or not moved(move):
        return ""
    if not way_up(made, upload) or file.scope(made.node) is not file.scope(move):
        return ""
    if (argument := index.device_argument(move)) is None:
        return '"cuda"' if function_name(move) == "cuda" else ""
    is_bound = made.node is upload.node or all(
        binding.lineno < made.line
        for name in loops.names_in(argument)
        for binding in flow.definitions(file, name)
    )
    is_device = len(move.args) > 1 or _is_device(file, argument)
    return file.text_of(argument) if is_bound and is_device else ""


def drop_move(made: Statement, upload: Statement) -> edits.Patch:
    """If it follows at once, and does nothing else."""
    if not (move := upload.call) or moved(move) is not made.focus:
        return []
    given = [*move.args, *(keyword for keyword in move.keywords if keyword.arg != "non_blocking")]
    return edits.drop_method(upload.source, move) if len(given) <= 1 else []
