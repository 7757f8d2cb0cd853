"""Finds the expressions in a statement that hand GPU data to host-only code."""

import ast
from collections.abc import Iterator
from types import FunctionType

import torch

from _devguard.analysis import uses
from _devguard.analysis.evidence import HostReadEvidence, HostValue
from _devguard.objects.values import evaluate, is_gpu_tensor, is_module, members, same_memory
from _devguard.source import index as source
from _devguard.source.frames import MISSING, Frame
from _devguard.source.index import Statement, is_path, method_call, root_name

_HOST_RESULTS = {"item", "tolist", "cpu", "numpy", "size", "dim", "numel"}


class _Collector:
    def __init__(self, statement: Statement, frame: Frame, tensor: torch.Tensor) -> None:
        self.statement, self.frame, self.tensor = statement, frame, tensor

    def numpy_calls(self) -> Iterator[tuple[ast.expr, HostValue]]:
        """Each `.numpy()` of the statement, since the next would fail once this one is mended."""
        for node in self.statement.expressions():
            receiver, name = method_call(node) or (node, "")
            is_failing = node is self.statement.focus
            if name != "numpy" or not (is_failing or self._is_tensor(receiver)):
                continue
            detached = False
            while (step := method_call(receiver)) and self._is_idle(receiver, step[1]):
                receiver, detached = step[0], detached or step[1] == "detach"
            tensors = [self.tensor] if is_failing else self._tensors_in(receiver)
            yield receiver, self._value(node, receiver, tensors, detach=detached)

    def arguments(self, nodes: list[ast.expr]) -> Iterator[tuple[ast.expr, HostValue]]:
        for node in nodes:
            items = list(members(evaluate(node, self.frame)).values())
            if isinstance(node, ast.List | ast.Tuple):
                yield from self.arguments(node.elts)
            elif isinstance(node, ast.Dict) and all(node.keys):
                yield from self.arguments(node.values)
            elif isinstance(node, ast.ListComp) and (
                self._tensors_in(node) or self._is_tensor(node.elt)
            ):
                yield node.elt, self._value(node.elt, node.elt, [self.tensor])
            elif items and all(map(is_gpu_tensor, items)):
                yield node, self._value(node, node, items, sequence=True)
            elif self._is_tensor(node):
                tensors = self._tensors_in(node) if is_path(node) else [self.tensor]
                yield node, self._value(node, node, tensors)

    def _value(
        self,
        whole: ast.expr,
        node: ast.expr,
        tensors: list[torch.Tensor],
        detach: bool = False,
        sequence: bool = False,
    ) -> HostValue:
        tensors = tensors or [self.tensor]
        return HostValue(
            self.statement.piece(whole),
            self.statement.piece(node),
            sequence,
            detach or any(tensor.requires_grad for tensor in tensors),
            str(tensors[0].dtype).removeprefix("torch."),
        )

    def _is_idle(self, call: ast.expr, name: str) -> bool:
        """A step that the fix repeats or makes pointless, such as `.to(device)`."""
        if name != "to" or not isinstance(call, ast.Call):
            return name in ("detach", "cuda")
        values = [evaluate(argument, self.frame) for argument in call.args]
        return not call.keywords and [type(value) for value in values] in ([str], [torch.device])

    def _tensors_in(self, node: ast.AST) -> list[torch.Tensor]:
        values = [evaluate(part, self.frame) for part in ast.walk(node)]
        return [
            t for value in values for t in [value, *members(value).values()] if is_gpu_tensor(t)
        ]

    def _is_tensor(self, node: ast.AST) -> bool:
        """Whether the expression gives a GPU tensor, as far as one can tell without running it."""
        value = evaluate(node, self.frame)
        if value is not MISSING:
            return is_gpu_tensor(value)
        match node:
            case ast.BinOp() | ast.UnaryOp() | ast.Compare():
                return any(map(self._is_tensor, ast.iter_child_nodes(node)))
            case ast.Subscript(value=inner) | ast.Attribute(value=inner, attr="grad"):
                return self._is_tensor(inner)
            case ast.Call(func=function) if is_module(evaluate(function, self.frame)):
                return True
            case ast.Call(func=ast.Attribute(value=inner, attr=name), args=arguments):
                if id(self.frame.variable(root_name(inner))) in (
                    id(torch),
                    id(torch.nn.functional),
                ):
                    return any(map(self._tensors_in, arguments))
                return name not in _HOST_RESULTS and self._is_tensor(inner)
        return False


def _from_callback(
    statement: Statement, frame: Frame, tensor: torch.Tensor
) -> HostReadEvidence | None:
    """For a library that got the tensor from the one callback that the user has given it."""
    given = [evaluate(node, frame) for node in statement.operands()[1:]]
    functions = [source.definition_of(f.__code__) for f in given if type(f) is FunctionType]
    found = functions[0] if len(functions) == 1 else None
    results = [node.value for node in source.returns_of(*found) if node.value] if found else []
    items = [
        item
        for result in results
        for item in (result.elts if isinstance(result, ast.Tuple) else [result])
        if (method_call(item) or (None, ""))[1] not in _HOST_RESULTS
        if not isinstance(item, ast.Constant)
    ]
    if not found or len(items) != 1:
        return None
    inner = Statement(found[0], items[0])
    piece, dtype = inner.piece(items[0]), str(tensor.dtype).removeprefix("torch.")
    value = HostValue(piece, piece, False, tensor.requires_grad, dtype)
    return HostReadEvidence(statement.excerpt, ast.unparse(items[0]), inner.excerpt, [value])


def collect(frames: list[Frame], site: int, tensor: torch.Tensor) -> HostReadEvidence:
    frame = frames[site]
    statement = source.statement_of(frame)
    if statement is None:
        return HostReadEvidence()
    collector = _Collector(statement, frame, tensor)
    is_numpy_call = (method_call(statement.focus) or (None, ""))[1] == "numpy"
    found = list(
        collector.numpy_calls() if is_numpy_call else collector.arguments(statement.operands())
    )
    if not found and (evidence := _from_callback(statement, frame, tensor)):
        return evidence
    # Pieces are replaced one by one, so none may lie inside another.
    values: list[HostValue] = []
    for value in sorted((value for _, value in found), key=lambda value: value.whole.begin):
        if not values or values[-1].whole.end <= value.whole.begin:
            values.append(value)
    nodes = [node for node, _ in found]
    named = [node for node in nodes if same_memory(evaluate(node, frame), tensor)] or nodes
    name = ast.unparse(named[0]) if named else ""
    goes_back = uses.goes_back_to_torch(statement.source, statement.focus, frame)
    return HostReadEvidence(statement.excerpt, name, None, values, goes_back)
