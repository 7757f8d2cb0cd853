"""host-read: brings GPU data to the host where host-only code gets it."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch

from _devguard import _native
from _devguard.causes import host_uses
from _devguard.causes.scene import Running, Scene
from _devguard.objects.values import is_gpu_tensor, is_module, members, same_memory
from _devguard.source import edits, flow, index
from _devguard.source.edits import Cure, Patch
from _devguard.source.frames import MISSING, Frame
from _devguard.source.index import Source
from _devguard.torch_internals import is_view

MAX_HOPS = 3

_HOST_RESULTS = {"item", "tolist", "cpu", "numpy", "size", "dim", "numel"}
_MAKE_TENSORS = ("from_numpy", "tensor", "Tensor")
# numpy's arrays and Python's lists have none of these.
_ONLY_OF_TENSORS = {
    "detach",
    "to",
    "cuda",
    "cpu",
    "numpy",
    "dim",
    "device",
    "float",
    "long",
    "permute",
    "unsqueeze",
    "numel",
}


def _steps(tensors: list[Any], detach: bool | None = None) -> str:
    """All that the tensors need, so that the fix does not just lead to the next error."""
    if detach is None:
        detach = any(tensor.requires_grad for tensor in tensors)
    lacks_type = str(tensors[0].dtype).startswith(("torch.bfloat16", "torch.float8"))
    return ".detach()" * detach + ".float()" * lacks_type + ".cpu()"


class _Reader:
    def __init__(self, at: Running, tensor: Any) -> None:
        self.at, self.file, self.tensor = at, at.file, tensor
        self.nodes: list[ast.expr] = []  # Those that give GPU data.

    def numpy_calls(self) -> Iterator[Patch]:
        """Each `.numpy()` of the statement, since the next would fail once this one is mended."""
        for node in self.at.statement.expressions():
            whole, name = index.method_call(node) or (node, "")
            is_failing = node is self.at.statement.focus
            if name != "numpy" or not (is_failing or self.is_tensor(whole)):
                continue
            receiver, outermost = whole, None
            detach = False if getattr(whole, "attr", "") == "data" else None
            while (step := index.method_call(receiver)) and self._is_idle(receiver, step[1]):
                receiver, outermost, detach = step[0], receiver, step[1] == "detach" or detach
            self.nodes.append(receiver)
            steps = _steps(
                [self.tensor] if is_failing else self.tensors_in(receiver) or [self.tensor],
                detach,
            )
            if outermost is None:
                yield _before_method(self.file, node, steps)
            else:
                start = edits.drop_method(self.file, outermost)[0].start  # type: ignore[arg-type]
                yield edits.replace_range(self.file, node, start, index.end_of(whole), steps)

    def arguments(self, nodes: list[ast.expr]) -> Iterator[Patch]:
        for node in nodes:
            items = list(members(self.at.value(node)).values())
            if isinstance(node, ast.List | ast.Tuple):
                yield from self.arguments(node.elts)
            elif isinstance(node, ast.Dict) and all(node.keys):
                yield from self.arguments(node.values)
            elif items and all(map(is_gpu_tensor, items)):
                self.nodes.append(node)
                yield edits.wrap(self.file, node, f"[t{_steps(items)}.numpy() for t in ", "]")
            elif self.is_tensor(value := node.elt if isinstance(node, ast.ListComp) else node) or (
                value is not node and self.tensors_in(node)
            ):
                self.nodes.append(value)
                tensors = self.tensors_in(value) if index.is_path(value) else []
                yield edits.append(self.file, value, _steps(tensors or [self.tensor]) + ".numpy()")

    def _is_idle(self, call: ast.expr, name: str) -> bool:
        """A step that the fix repeats or makes pointless, such as `.to(device)`."""
        if name != "to" or not isinstance(call, ast.Call):
            return name in ("detach", "cuda")
        values = [type(self.at.value(argument)) for argument in call.args]
        return not call.keywords and values in ([str], [torch.device])

    def tensors_in(self, node: ast.AST) -> list[Any]:
        values = map(self.at.value, ast.walk(node))
        return [t for v in values for t in [v, *members(v).values()] if is_gpu_tensor(t)]

    def is_tensor(self, node: ast.AST) -> bool:
        """Whether the expression gives a GPU tensor, as far as one can tell without running it."""
        if (value := self.at.value(node)) is not MISSING:
            return is_gpu_tensor(value)
        match node:
            case ast.BinOp() | ast.UnaryOp() | ast.Compare():
                return any(map(self.is_tensor, ast.iter_child_nodes(node)))
            case ast.Subscript(value=inner) | ast.Attribute(value=inner, attr="grad" | "data"):
                return self.is_tensor(inner)
            case ast.Call(func=function) if is_module(self.at.value(function)):
                return True
            case ast.Call(func=ast.Attribute(value=inner, attr=name), args=arguments):
                if flow.qualified(self.file, inner) in ("torch", "torch.nn.functional"):
                    return any(map(self.tensors_in, arguments))
                return name not in _HOST_RESULTS and self.is_tensor(inner)
        return False


def _before_method(file: Source, call: Any, steps: str) -> Patch:
    start = edits.drop_method(file, call)[0].start
    return edits.replace_range(file, call, start, start, steps)


def _in_callback(at: Running, tensor: Any, found: Cure) -> None:
    """For a library that got the tensor from the one callback that the user has given it."""
    given = [at.value(node) for node in at.statement.operands()[1:]]
    functions = [index.definition_of(f.__code__) for f in given if type(f) is FunctionType]
    if len(functions) != 1 or (function := functions[0]) is None:
        return
    results = [node.value for node in index.returns_of(*function) if node.value]
    items = [item for result in results for item in getattr(result, "elts", [result])]
    items = [
        i
        for i in items
        if index.method_name(i) not in _HOST_RESULTS and not isinstance(i, ast.Constant)
    ]
    if len(items) == 1:
        found.names["tensor"] = ast.unparse(items[0])
        found.patches = [edits.append(function[0], items[0], _steps([tensor]) + ".numpy()")]


def _at_definition(scene: Scene, at: Running, node: ast.expr) -> tuple[Patch, bool]:
    """Downloads a variable once, if only host code reads it. Also says whether that is the better
    cure: because several lines read it, or because a helper's other callers may pass no tensor."""
    file = at.file
    names = [n for n in ast.walk(node) if isinstance(n, ast.Name) and is_gpu_tensor(at.value(n))]
    bindings = flow.definitions(file, names[0]) if len(names) == 1 else []
    if len(bindings) != 1:
        return [], False
    binding, steps = bindings[0], _steps([at.value(names[0])])
    reads = flow.reads(file, binding)
    lines = host_uses.lines_of(at, binding)
    if isinstance(binding, ast.arg):
        caller = scene.caller_of(at)
        function: Any = file.scope(binding)
        is_proved = binding.annotation or any(
            getattr(file.parents[r], "attr", "") in _ONLY_OF_TENSORS for r in reads
        )
        call = caller.statement.call if caller else None
        if caller and call and index.function_name(call) == getattr(function, "name", None):
            argument = dict(flow.arguments(file, function, call)).get(binding)
            has_others = caller.file is not file or len(file.find("call", function.name)) > 1
            patch = edits.append(caller.file, argument, steps) if argument else []
            return patch, has_others and not is_proved
    elif value := flow.value_of(file, binding):
        is_only_for_host = all(
            (file.file, file.statement(r).lineno) in lines
            or getattr(file.parents[r], "attr", "") in ("shape", "size")
            for r in reads
        )
        patch = edits.append(file, value, steps) if is_only_for_host else []
        return patch, len(reads) > 1 and len(lines) > 1
    return [], False


def _goes_back_to_torch(file: Source, node: ast.AST, hops: int = MAX_HOPS) -> bool:
    """Whether a host value, or one that is computed from it, is made into a tensor."""
    for outer in file.ancestors(node):
        if (
            isinstance(outer, ast.Call)
            and outer is not node
            and index.function_name(outer).endswith(_MAKE_TENSORS)
        ):
            return (
                flow.qualified(file, outer.func).startswith("torch.")
                or index.function_name(outer) == "new_tensor"
            )
    targets = getattr(file.statement(node), "targets", ()) if hops else ()
    reads = (read for t in targets if isinstance(t, ast.Name) for read in flow.reads(file, t))
    return any(_goes_back_to_torch(file, read, hops - 1) for read in reads)


def _is_proved(at: Running, tensor: Any, patch: Patch) -> bool:
    """Whether `.cpu()` goes before the `.numpy()` of a tensor that an operator in that very
    expression has made. For every caller it then does nothing, or turns an error into a copy that
    nothing else could have seen."""
    receiver = (index.method_call(at.statement.focus) or (None, ""))[0]
    is_torchs = isinstance(receiver, ast.Call) and flow.qualified(
        at.file, receiver.func
    ).startswith("torch.")
    is_new = (_native.where(tensor)[0] or ())[:2] == (
        at.file.file,
        at.statement.line,
    ) and not is_view(tensor)
    return is_torchs and is_new and [change.text for change in patch] == [".cpu()"]


def cure(frames: list[Frame], site: int, tensor: Any) -> Cure:
    found = Cure(statement := index.statement_of(frames[site]))
    if statement is not None:
        at = Running(frames[site], statement)
        reader = _Reader(at, tensor)
        is_numpy_call = index.method_name(statement.focus) == "numpy"
        patches = reader.numpy_calls() if is_numpy_call else reader.arguments(statement.operands())
        found.patches = [at_use := [change for patch in patches for change in patch]]
        named = [n for n in reader.nodes if same_memory(at.value(n), tensor)] or reader.nodes
        if not named:
            _in_callback(at, tensor, found)
        else:
            found.names["tensor"] = ast.unparse(named[0])
            if len(reader.nodes) == 1:
                scene = Scene(frames)
                patch, is_better = _at_definition(scene, next(iter(scene.running), at), named[0])
                found.patches.insert(0 if is_better else 1, patch)
            if not is_numpy_call:
                # A library may take tensors, but no arrays.
                found.patches.append(
                    [replace(c, text=c.text.replace(".numpy()", "")) for c in at_use]
                )
        if (
            tensor.requires_grad
            and torch.is_grad_enabled()
            and _goes_back_to_torch(at.file, statement.focus)
        ):
            found.patches = []
            found.message = (
                "The result becomes a tensor again, and a host copy would cut its gradient.\n"
                "Compute it with torch's own functions, or detach() the input if no gradient is "
                "wanted."
            )
            return found
        if is_numpy_call and _is_proved(at, tensor, found.patches[0]):
            found.patches[0] = edits.marked_safe(found.patches[0])
    if not any(found.patches):
        found.message = f"It needs {_steps([tensor])}.numpy() before it gets there."
    return found
