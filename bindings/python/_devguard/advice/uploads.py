"""Where uploaded data comes from, and whether the upload can move."""

import ast
import re

from _devguard.advice.evidence import UploadEvidence, WayBack
from _devguard.analysis import variables
from _devguard.analysis.evidence import SourceAssignment, SourceCall
from _devguard.objects.values import OVERWRITE_BUFFERS
from _devguard.source.index import Source, Statement, function_name, is_path, root_name

MAX_HOPS = 4

_NUMERIC_MODULES = {"torch", "F", "np", "numpy", "math"}
_NUMERIC_FUNCTIONS = {"abs", "float", "int", "max", "min", "round", "sum"}
_COMPUTING = {
    *("abs", "amax", "amin", "argmax", "argmin", "clamp", "exp", "log", "mean", "sqrt", "square"),
    *("log_softmax", "relu", "sigmoid", "softmax", "sum", "tanh", "tril", "triu"),
}
# They give the same result on both devices, and take no second tensor.
_PORTABLE_METHODS = {
    *_COMPUTING,
    *("bool", "clone", "contiguous", "detach", "double", "float", "half", "int", "long"),
    *("flatten", "flip", "permute", "reshape", "squeeze", "t", "transpose", "unsqueeze", "view"),
}
_MAKERS = re.compile(r"tensor|as_tensor|from_numpy|\w*Tensor|array|asarray|to|cuda")
_NAMES_DEVICE = re.compile(r"device|\bdev\b|gpu|cuda|rank", re.I)


def _device_argument(move: ast.AST) -> ast.expr | None:
    if not isinstance(move, ast.Call) or function_name(move) not in ("to", "cuda"):
        return None
    named = [keyword.value for keyword in move.keywords if keyword.arg == "device"]
    return next(iter(named + move.args), None)


def _device_at(statement: Statement, cause: Statement) -> str:
    """How the move names its device, if that is valid at the cause too."""
    source, move = statement.source, statement.focus
    if (argument := _device_argument(move)) is None:
        return '"cuda"' if isinstance(move, ast.Call) and function_name(move) == "cuda" else ""
    text = ast.get_source_segment(source.text, argument) or ""
    # The argument of .to() may also be a tensor or a dtype.
    if not _NAMES_DEVICE.search(text) or cause.source is not source:
        return ""
    if variables.is_made_as_tensor(source, argument):
        return ""
    is_bound = source.scope(cause.node) is source.scope(move) and all(
        binding.lineno < cause.line
        for name in variables.names_in(argument)
        for binding in variables.bindings(source, name.id, move)
    )
    return text if cause.node is statement.node or is_bound else ""


def _next_in_flow(source: Source, node: ast.AST) -> ast.AST | None:
    """The one expression that takes the value, if it works alike with the value on the GPU."""
    if name := variables.assigned_name(source, node):
        reads = variables.reads(variables.all_uses(source, name.id, name) or [])
        return reads[0] if len(reads) == 1 and reads[0].lineno > name.lineno else None
    parent = source.parents[node]
    outer = source.parents.get(parent)
    if isinstance(parent, ast.Attribute) and isinstance(outer, ast.Call):
        is_portable = parent.attr in _PORTABLE_METHODS | {"to", "cuda"}
        has_tensor = parent.attr == "clamp" and variables.names_in(ast.Tuple(outer.args))
        return outer if is_portable and not has_tensor else None
    if isinstance(parent, ast.BinOp):
        other = parent.right if parent.left is node else parent.left
        return None if variables.names_in(other) else parent
    if isinstance(parent, ast.Call) and ast.unparse(parent.func) in ("torch.tril", "torch.triu"):
        return parent
    return parent if isinstance(parent, ast.UnaryOp) else None


def _flow(source: Source, cause: ast.AST, move: ast.AST) -> list[ast.AST]:
    """The expressions that take the value in turn, up to the move or as far as they are known."""
    steps = [cause]
    while steps[-1] is not move and (step := _next_in_flow(source, steps[-1])):
        steps.append(step)
    return steps


def _derives(source: Source, node: ast.AST, download: ast.AST, hops: int = MAX_HOPS) -> bool:
    """Whether only arithmetic, numpy and torch lead from the download to this value."""
    if node is download:
        return True
    if isinstance(node, ast.Name):
        latest = source.latest("binding", node.id, source.scope(node), node.lineno - 1)
        value = variables.value_of(source, latest) if latest and hops else None
        return value is not None and _derives(source, value, download, hops - 1)
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        is_numeric = root_name(node.func) in _NUMERIC_MODULES or (
            isinstance(node.func, ast.Name) and node.func.id in _NUMERIC_FUNCTIONS
        )
        parts = parts if is_numeric else [node.func]
    elif isinstance(node, ast.Subscript):
        parts = [node.value]  # An index only picks from other data.
    return any(_derives(source, part, download, hops) for part in parts)


def _describe_cause(statement: Statement, cause: Statement, evidence: UploadEvidence) -> None:
    source, move = statement.source, statement.focus
    evidence.cause = cause.call(_device_at(statement, cause))
    if isinstance(move, ast.Call) and variables.receiver_of(move) is cause.focus:
        plain = [keyword for keyword in move.keywords if keyword.arg != "non_blocking"]
        evidence.chained = len(move.args) + len(plain) <= 1
    if cause.source is not source:
        return
    steps = _flow(source, cause.focus, move)
    evidence.feeds_only_upload = steps[-1] is move
    called = {function_name(step) for step in steps if isinstance(step, ast.Call)}
    is_download = ast.unparse(cause.focus).endswith((".cpu()", ".to('cpu')"))
    # view() may need the gapless layout that the download has given the data.
    if evidence.feeds_only_upload and is_download and "view" not in called:
        evidence.way_back = WayBack.CHAIN
        evidence.only_views_between = _COMPUTING.isdisjoint(called) and not any(
            isinstance(step, ast.BinOp) for step in steps
        )
    elif _derives(source, move, cause.focus):
        evidence.way_back = WayBack.NUMERIC


def _constructor_assignment(source: Source, attribute: ast.expr) -> SourceAssignment | None:
    owner = next((n for n in source.ancestors(attribute) if isinstance(n, ast.ClassDef)), None)
    target, value = ast.unparse(attribute), variables.only_value(source, attribute)
    if owner is None or value is None or target.rpartition(".")[0] != "self":
        return None
    is_module = any(ast.unparse(base).endswith("Module") for base in owner.bases)
    may_get_buffer = is_module and source.words.isdisjoint(OVERWRITE_BUFFERS)
    # Any other use may need the tensor on the host.
    uses = [n for n in ast.walk(source.tree) if getattr(n, "attr", "") == target[len("self.") :]]
    moves = [use for use in uses if getattr(source.parents[use], "attr", "") in ("to", "cuda")]
    there = Statement(source, value)
    in_constructor = getattr(source.scope(value), "name", "") == "__init__"
    if (
        not may_get_buffer
        or len(moves) + 1 < len(uses)
        or not in_constructor
        or not there.fills_lines
    ):
        return None
    is_parameter = "Parameter(" in ast.unparse(value)
    return (
        None
        if is_parameter
        else SourceAssignment(there.excerpt, target, there.piece(value), True, "")
    )


def _loader(source: Source, batch: ast.expr | None) -> SourceCall | None:
    loop = variables.loop_around(source, batch) if batch else None
    if not batch or not isinstance(loop, ast.For):
        return None
    if root_name(batch) not in {name.id for name in variables.names_in(loop.target)}:
        return None
    for node in ast.walk(loop.iter):
        made = variables.only_value(source, node) or node
        if isinstance(made, ast.Call) and function_name(made) == "DataLoader":
            is_set = any(keyword.arg in ("pin_memory", None) for keyword in made.keywords)
            return None if is_set else Statement(source, made).call()
    return None


def _varies(source: Source, name: ast.Name, loop: variables.Loop | None) -> bool:
    if name.id == "self":
        return False
    value = variables.only_value(source, name)
    if value is not None and not variables.names_in(value):
        return False
    if loop is not None:
        return variables.is_bound_within(source, name.id, loop)
    return source.scope(name) is not source.tree and bool(variables.bindings(source, name.id, name))


def _can_hoist(source: Source, call: ast.AST, loop: variables.Loop) -> bool:
    calls = [function_name(node) for node in ast.walk(call) if isinstance(node, ast.Call)]
    if not all(_MAKERS.fullmatch(name) or name in _PORTABLE_METHODS for name in calls):
        return False
    names = variables.names_in(call)
    paths = [node for node in ast.walk(call) if isinstance(node, ast.Name | ast.Attribute)]
    is_literal = all(n.id in _NUMERIC_MODULES or _NAMES_DEVICE.search(n.id) for n in names)
    return (
        not any(variables.is_bound_within(source, name.id, loop) for name in names)
        and not any(variables.is_changed_in_place(source, path, loop) for path in paths)
        and (is_literal or not variables.is_condition_between(source, call, loop))
        and Statement(source, loop).starts_line
    )


def _is_only_read(source: Source, node: ast.AST) -> bool:
    """A call might write to its argument, or hand it on, so only arithmetic counts."""
    if name := variables.assigned_name(source, node):
        uses = variables.all_uses(source, name.id, name)
        return (
            uses is not None
            and all(
                isinstance(source.parents[use], ast.BinOp | ast.Compare | ast.Assign)
                for use in uses
            )
            and all(
                not isinstance(source.parents[use], ast.Assign) for use in variables.reads(uses)
            )
        )
    return isinstance(source.parents[node], ast.BinOp | ast.Compare)


def _hoist_name(source: Source, call: ast.Call) -> str:
    data = [variables.receiver_of(call), *call.args[:1], variables.assigned_name(source, call)]
    paths = [ast.unparse(node) for node in data if node is not None and is_path(node)]
    words = [path.rpartition(".")[2] for path in paths if path not in _NUMERIC_MODULES]
    words = [word for word in words if word.isidentifier() and not _NAMES_DEVICE.search(word)]
    return variables.spare_name(source, f"{words[0] if words else 'constant'}_on_gpu")


def collect(statement: Statement, cause: Statement | None) -> UploadEvidence:
    source, move = statement.source, statement.focus
    loop, receiver = variables.loop_around(source, move), variables.receiver_of(move)
    evidence = UploadEvidence(
        loader=_loader(source, receiver), only_read=_is_only_read(source, move)
    )
    # Of a subscript, it is the index or the assigned value that is uploaded.
    data = statement.operands()[1:] if isinstance(move, ast.Subscript) else [move]
    evidence.depends_on_step = any(
        _varies(source, name, loop)
        for part in data
        for name in variables.names_in(part)
        if getattr(source.parents[name], "attr", "") not in ("device", "dtype")
        and not _NAMES_DEVICE.search(name.id)
    )
    if isinstance(move, ast.Call) and loop is not None and _can_hoist(source, move, loop):
        evidence.hoist_name = _hoist_name(source, move)
    if (receiver is not None and _device_argument(move)) or ast.unparse(move).endswith(".cuda()"):
        evidence.assignment = _constructor_assignment(source, receiver) if receiver else None
        # Only a variable of the loop's own scope can be rebound, and only if nothing else uses it.
        uses = (
            variables.all_uses(source, receiver.id, move)
            if isinstance(receiver, ast.Name)
            else None
        )
        evidence.rebindable = (
            loop is not None
            and uses is not None
            and statement.starts_line
            and not evidence.hoist_name
            and all(use is receiver or use.lineno < loop.lineno for use in uses)
        )
    if cause is not None:
        _describe_cause(statement, cause, evidence)
    return evidence
