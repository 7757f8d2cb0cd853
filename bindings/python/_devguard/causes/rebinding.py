"""How and where a statement of its own can move what a variable holds."""

import ast
from typing import Any

from _devguard.causes.scene import tensors_in
from _devguard.objects.values import is_module, is_tensor, members, tuple_fields
from _devguard.source import flow, index

_REBINDINGS: dict[type, str] = {
    list: "[t{move} for t in {name}]",
    tuple: "tuple(t{move} for t in {name})",
    dict: "{{k: t{move} for k, t in {name}.items()}}",
}


def rebinding(value: Any) -> str:
    """The pattern of an expression that moves all that a variable holds, or else nothing."""
    has_method = not is_module(value) and any("to" in vars(cls) for cls in type(value).__mro__)
    if has_method:
        return "{name}{move}"  # A tensor, or a library's batch.
    items = list(members(value).values())
    pattern = _REBINDINGS.get(type(value), "")
    if tuple_fields(value):
        pattern = "{name}._make(t{move} for t in {name})"
    if not pattern or len(items) != len(value) or all(map(is_tensor, items)):
        return pattern if items and pattern and len(items) == len(value) else ""
    # A nested container with tensors would stay behind, and a module would be moved by mistake.
    is_flat = not any(is_module(v) or (not is_tensor(v) and any(tensors_in(v))) for v in items)
    mixed = '{{k: v{move} if hasattr(v, "to") else v for k, v in {name}.items()}}'
    return mixed if is_flat and type(value) is dict else ""


def join_of(file: index.Source, bindings: list[flow.Binding], use: ast.AST) -> ast.stmt | None:
    """The first statement on the way to the use that comes after all of these bindings."""
    last = max(bindings, key=index.start_of)
    if isinstance(last, ast.arg) or index.start_of(last) > index.start_of(use):
        return None
    around = {id(file.block(n)) for n in file.ancestors(use) if isinstance(n, ast.stmt)}
    statements = (n for n in file.ancestors(last) if isinstance(n, ast.stmt))
    branching = next((n for n in statements if id(file.block(n)) in around), None)
    return file.neighbour(branching, 1) if branching and not file.contains(branching, use) else None
