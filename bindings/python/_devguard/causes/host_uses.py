"""Looks ahead for what the history cannot show yet: lines that need a variable on the CPU."""

import ast

from _devguard.causes.devices import has_move
from _devguard.causes.gates import Line
from _devguard.causes.scene import Running, paths_in
from _devguard.objects.values import is_gpu_tensor, is_tensor, same_memory
from _devguard.source import flow, index
from _devguard.source.index import Source

MAX_CALLS = 3  # Followed into each other.

HOST_PACKAGES = ("numpy", "scipy", "sklearn", "matplotlib", "pandas", "PIL", "cv2", "seaborn")
_HOST_METHODS = {"numpy", "pin_memory", "share_memory_"}
_LEAVE_DEVICE = {
    "cpu",
    "to",
    "cuda",
    "item",
    "tolist",
    "size",
    "shape",
    "dim",
    "numel",
    "dtype",
    "device",
    "ndim",
}


def _meets_host(at: Running | None, file: Source, read: ast.Name, calls: int) -> bool:
    """`at` has the variables of the read's scope, if they are known."""

    def value(node: ast.AST) -> object:
        return at.value(node) if at and index.is_path(node) else None

    def is_other_on_cpu(node: ast.AST) -> bool:
        other = value(node)
        return (
            is_tensor(other)
            and other.is_cpu
            and other.dim() > 0
            and not same_memory(other, value(read))
        )

    for inner in file.ancestors(read):
        match outer := file.parents[inner]:
            case ast.Attribute(attr=name) if name in _HOST_METHODS | _LEAVE_DEVICE:
                return name in _HOST_METHODS
            case ast.BinOp() | ast.Compare():
                others = [n for n in ast.iter_child_nodes(outer) if n is not inner]
                if any(
                    has_move(n) or any(is_gpu_tensor(value(p)) for p in paths_in(n)) for n in others
                ):
                    return False
                if any(map(is_other_on_cpu, others)):
                    return True
            case ast.Subscript(value=indexed) if indexed is not inner:
                return is_other_on_cpu(indexed)
            case ast.Call(func=function) if function is not inner:
                name = flow.qualified(file, function)
                if name.partition(".")[0] in HOST_PACKAGES or name.startswith("torch.utils.data"):
                    return True
                if calls and (found := flow.callee(file, outer)):
                    given = (
                        p for p, node in flow.arguments(*found, outer) if file.contains(node, read)
                    )
                    reads = (
                        each for parameter in given for each in flow.reads(found[0], parameter)
                    )
                    return any(_meets_host(None, found[0], each, calls - 1) for each in reads)
                if not name.startswith("torch."):
                    return False
            case ast.stmt():
                break
    return False


def lines_of(at: Running, binding: flow.Binding) -> set[Line]:
    file = at.file
    scope = at.statement.scope
    return {
        (file.file, file.statement(read).lineno)
        for read in flow.reads(file, binding)
        if _meets_host(at if file.scope(read) is scope else None, file, read, MAX_CALLS)
    }


def follows_writes(at: Running, expression: ast.expr, binding: ast.AST) -> bool:
    """Whether the variable shares memory with another, which a later line writes to."""
    file, tensor = at.file, at.value(binding)
    if not isinstance(binding, ast.Name) or not is_tensor(tensor) or tensor.is_sparse:
        return False
    for name in (n for n in ast.walk(expression) if isinstance(n, ast.Name) and n.id != binding.id):
        other = at.value(name)
        is_array = type(other).__name__ == "ndarray" and not tensor.untyped_storage().resizable()
        if is_array or same_memory(other, tensor):
            reads = (read for b in flow.definitions(file, name) for read in flow.reads(file, b))
            if any(read.lineno > binding.lineno and flow.is_written(file, read) for read in reads):
                return True
    return False
