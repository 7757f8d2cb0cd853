"""What else the program does with a variable, which decides whether it can move to the GPU."""

import ast
import bisect
import functools
import re
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType

from _devguard.analysis import definitions
from _devguard.objects.values import evaluate, fields, is_gpu_tensor, is_tensor
from _devguard.source.frames import MAX_CACHED, Frame
from _devguard.source.index import Source, function_name, is_path, method_call, root_name

MAX_READS = 40  # Looked at for one variable.

_HOST_PACKAGES = {"numpy", "scipy", "sklearn", "matplotlib", "pandas", "PIL", "cv2", "seaborn"}
_MAKES_TENSOR = re.compile(r"from_numpy|(as_|new_)?tensor|\w*Tensor")
_HOST_METHODS = {"numpy", "pin_memory", "share_memory_"}
_DRAWS = re.compile(
    r"rand(n|int)?_like|(\w+_)?(normal|uniform|dropout)_?|bernoulli_?|multinomial|poisson"
    r"|(random|exponential|cauchy|geometric|orthogonal)_|gumbel_softmax"
)
_LEAVES_DEVICE = {"cpu", "to", "cuda", "item", "tolist", "size", "shape", "dim", "numel", "dtype"}


# One variable may be behind thousands of findings.
@functools.lru_cache(MAX_CACHED)
def reads_of(source: Source, binding: definitions.Binding, name: str) -> list[ast.Name]:
    """Those that may see this binding's value."""
    return list(_find_reads(source, binding, name))


def _find_reads(source: Source, binding: definitions.Binding, name: str) -> Iterator[ast.Name]:
    scope, names = source.scope(binding), source.find("name", name)
    start = bisect.bisect(names, binding.lineno, key=lambda node: node.lineno)
    own = definitions.statement_around(source, binding)
    last_line = sys.maxsize
    for node in names[start : start + MAX_READS]:
        home = source.scope(node)
        if node.lineno > last_line or scope not in source.ancestors(node):
            return
        if home is not scope and definitions.is_bound_in(source, name, home):
            continue
        statement = definitions.statement_around(source, node)
        if isinstance(node.ctx, ast.Load) or isinstance(statement, ast.AugAssign):
            yield node
        elif definitions.block_of(source, statement) is definitions.block_of(source, own):
            last_line = (statement.end_lineno or 0) if isinstance(statement, ast.Assign) else 0


def package_of(callee: ast.expr, frame: Frame) -> str:
    """The module that a function or class comes from, such as "torch.utils.data.dataset"."""
    if isinstance(callee, ast.Attribute) and is_tensor(evaluate(callee.value, frame)):
        return ""
    for value in evaluate(callee, frame), frame.variable(root_name(callee)):
        if type(value) is ModuleType:
            return str(fields(value).get("__name__"))
        if issubclass(type(value), type):
            return str(type.__getattribute__(value, "__module__"))
        is_function = type(value) in (FunctionType, BuiltinFunctionType)
        if is_function and value.__module__:
            return str(value.__module__)
    return ""


def _is_other_cpu_tensor(node: ast.AST, name: str, frame: Frame) -> bool:
    value = evaluate(node, frame) if is_path(node) and root_name(node) != name else None
    return is_tensor(value) and value.is_cpu and value.dim() > 0


def _uses_gpu(node: ast.AST, frame: Frame) -> bool:
    if isinstance(node, ast.Name):
        return is_gpu_tensor(frame.variable(node.id))
    values = (evaluate(part, frame) for part in ast.walk(node) if is_path(part))
    return definitions.has_move(node) or any(map(is_gpu_tensor, values))


def flows_to_host(source: Source, node: ast.AST, frame: Frame) -> bool:
    """Whether this value, or what its statement makes of it, has to be on the CPU."""
    name = root_name(node)
    for inner in source.ancestors(node):
        outer = source.parents[inner]
        beside = (
            n for n in ast.iter_child_nodes(outer) if n is not inner and isinstance(n, ast.expr)
        )
        # From here on the value is on the GPU anyway.
        if isinstance(outer, ast.BinOp | ast.Compare) and any(_uses_gpu(n, frame) for n in beside):
            return False
        match outer:
            case ast.Attribute(attr=attribute) if attribute in _HOST_METHODS | _LEAVES_DEVICE:
                return attribute in _HOST_METHODS
            case ast.BinOp() | ast.Compare():
                if any(_is_other_cpu_tensor(n, name, frame) for n in ast.iter_child_nodes(outer)):
                    return True
            case ast.Subscript(value=indexed) if indexed is not inner:
                return _is_other_cpu_tensor(indexed, name, frame)
            case ast.Call(func=callee) if callee is not inner:
                package = package_of(callee, frame)
                if package.partition(".")[0] in _HOST_PACKAGES or package.startswith(
                    "torch.utils.data"
                ):
                    return True
                if not package.startswith("torch"):
                    return False
            case ast.stmt():
                break
    return False


def is_draw(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and bool(_DRAWS.fullmatch(function_name(node)))


@functools.lru_cache(2 * MAX_READS)
def feeds_draw(source: Source, node: ast.AST) -> bool:
    """Whether its device decides which random stream a call draws from."""
    for outer in source.ancestors(node):
        if isinstance(outer, ast.stmt) or getattr(outer, "attr", "") in _LEAVES_DEVICE:
            break
        if is_draw(outer):
            return True
        if isinstance(outer, ast.Call) and outer is not node and not method_call(outer):
            break
        if isinstance(outer, ast.Call) and root_name(outer.func) == "self":
            break  # A layer, whose result is on the GPU.
    return False


def goes_back_to_torch(source: Source, node: ast.AST, frame: Frame, hops: int = 3) -> bool:
    """Whether a host value, or one that is computed from it, is made into a tensor."""
    for outer in source.ancestors(node):
        if (
            isinstance(outer, ast.Call)
            and outer is not node
            and _MAKES_TENSOR.fullmatch(function_name(outer))
        ):
            return (
                package_of(outer.func, frame).startswith("torch")
                or function_name(outer) == "new_tensor"
            )
    targets = getattr(definitions.statement_around(source, node), "targets", ()) if hops else ()
    names = [target for target in targets if isinstance(target, ast.Name)]
    reads = (read for name in names for read in reads_of(source, name, name.id))
    return any(goes_back_to_torch(source, read, frame, hops - 1) for read in reads)


def is_changed_after(source: Source, read: ast.Name) -> bool:
    """Whether a later line writes into what this variable holds."""
    return any(is_changed(source, later) for later in reads_of(source, read, read.id))


@functools.lru_cache(2 * MAX_READS)
def is_changed(source: Source, read: ast.Name) -> bool:
    """Whether this use writes into the tensor or container."""
    node: ast.AST = read
    while isinstance(source.parents[node], ast.Subscript | ast.Attribute):
        outer = source.parents[node]
        if getattr(outer, "value", None) is not node:
            break
        node = outer
    method = (method_call(source.parents[node]) or (None, ""))[1] if node is not read else ""
    in_place = method.endswith("_") or method in ("append", "extend", "insert", "update")
    return isinstance(getattr(node, "ctx", None), ast.Store) or in_place
