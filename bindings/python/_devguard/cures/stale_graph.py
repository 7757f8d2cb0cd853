"""stale-graph: has the program change what the graph has, or keep it, in place of replacing it."""

import ast
from dataclasses import dataclass
from typing import Any

import torch

from _devguard.objects.graph_variables import is_made_anew
from _devguard.objects.values import describe, evaluate, fields, is_module, is_tensor, name_in
from _devguard.source import edits, flow, index
from _devguard.source.edits import Cure, Patch
from _devguard.source.frames import Frame
from _devguard.source.index import Statement

_AGAIN = "Capture it again after this change."


@dataclass
class _Change:
    frames: list[Frame]  # The user's own, at the replay.
    made: Statement | None
    captured: Statement | None
    changed: Statement | None
    name: str
    successor: Any
    fits: bool
    owner: Any  # The module or optimizer that has the name.
    makers: set[index.Span]  # Of live tensors that have the old size.
    was_named: bool  # A variable had it at the capture.

    def owner_name(self) -> str:
        for frame in self.frames:
            for name, value in frame.variables().items():
                inner = dict(torch.nn.Module.named_modules(value)) if is_module(value) else {}
                if value is self.owner:
                    return name
                if path := name_in(self.owner, inner | fields(value)):
                    return f"{name}.{path}"
        return type(self.owner).__name__

    @property
    def store(self) -> ast.AST | None:
        """The target whose assignment has freed the tensor, and so had it until then."""
        node = self.changed.focus if self.changed else None
        return node if isinstance(getattr(node, "ctx", None), ast.Store) else None

    def is_target(self, node: ast.AST) -> bool:
        if self.store is not None:
            return node is self.store
        text = ast.unparse(node).removesuffix(".data")
        if self.owner is None and text.rpartition(".")[2] == self.name.rpartition(".")[2]:
            return True
        return text.endswith((f".{self.name}", f"[{self.name!r}]"))

    def find_assignment(self) -> Statement | None:
        """The only one after the capture, for a change that has freed nothing."""
        files = {now.source for _, now in index.running(self.frames)}
        found = [
            Statement(file, node)
            for file in files
            for node in file.parents
            if isinstance(getattr(node, "ctx", None), ast.Store) and self.is_target(node)
            if not self.captured
            or file is not self.captured.source
            or node.lineno > self.captured.line  # type: ignore[attr-defined]
        ]
        return found[0] if len(found) == 1 else None


def _is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _copy_in(change: _Change, at: Statement) -> Patch:
    file, method = at.source, "fill_" if type(change.successor) in (int, float) else "copy_"
    match at.node:
        case ast.Assign([target], value) if change.is_target(target) and not _is_none(value):
            is_trained = getattr(change.successor, "requires_grad", False)
            value = index.first_argument(value, "Parameter") or value
            receiver = file.text_of(target)
            receiver += ".data" * (is_trained and not receiver.endswith(".data"))
            return edits.replace_node(file, at.node, f"{receiver}.{method}({file.text_of(value)})")
        case ast.For(target=targets, body=[first, *_]):
            for target in (n for n in ast.walk(targets) if isinstance(n, ast.Name)):
                fresh = f"new_{target.id}"
                if target.id == change.name and fresh not in file.words:
                    insertion = edits.insert_before(file, first, f"{target.id}.copy_({fresh})")
                    return insertion and edits.replace_node(file, target, fresh) + insertion
    if (call := at.call) and index.keyword_of(call, "assign"):
        return edits.set_keyword(file, call, "assign", "")
    return []


def _own_copy(change: _Change) -> Patch:
    """The old tensor lives on, perhaps in the data set, which the copies must not overwrite."""
    at = change.captured
    bindings = flow.reaching(at.source, change.name, at.node)[0] if at else []
    value = flow.value_of(at.source, bindings[0]) if at and len(bindings) == 1 else None
    return edits.append(at.source, value, ".clone()") if at and value else []


def _keep(change: _Change) -> Patch:
    """Ties a variable of the capturing function to the graph."""
    at = change.captured
    if not (at and isinstance(at.node, ast.With) and change.name.isidentifier()):
        return []
    graphs = (index.first_argument(item.context_expr, "graph") for item in at.node.items)
    graph = next(filter(None, graphs), None)
    if not (graph and index.is_path(graph) and flow.reaching(at.source, change.name, at.node)[1]):
        return []
    attribute = "kept_" * hasattr(torch.cuda.CUDAGraph, change.name) + change.name
    line = f"{at.source.text_of(graph)}.{attribute} = {change.name}  # The graph uses its memory."
    return edits.insert_before(at.source, at.node, line)


def _call_in(statement: Statement, name: str) -> ast.Call | None:
    return next((call for call in statement.calls() if index.function_name(call) == name), None)


def _for_lost_tensor(change: _Change, found: Cure, is_freed: bool) -> None:
    at = change.changed
    if at and isinstance(at.node, ast.With) and (autocast := _call_in(at, "autocast")):
        found.names |= {"name": change.name or "a weight in autocast's cache"}
        found.message = "autocast frees its cached casts at the end of its block."
        found.patches = [edits.set_keyword(at.source, autocast, "cache_enabled", "False")]
        return
    value = getattr(at.node, "value", None) if at and change.store else None
    is_update = any(
        ast.unparse(n) == change.name
        for n in (ast.walk(value) if value else ())
        if index.is_path(n)
    )
    # The line that has made the input has run again, and an edit there would break its first run.
    is_remade = bool(at and change.made and at.node is change.made.node and not is_update)
    is_assigned = change.store is not None and not _is_none(value)
    if change.successor is not None:
        fits = change.fits or (change.owner is not None and type(change.successor) in (int, float))
    else:
        fits = bool(
            at and value and not is_remade and index.span_of(at.source, value) in change.makers
        )
    # Its variable has been deleted, has ended with its function, or serves the next capture.
    is_dropped = change.was_named and change.owner is None and (is_remade or not is_assigned)
    if not fits and change.successor is not None:
        found.message = f"It is now {describe(change.successor) or 'another object'}. {_AGAIN}"
        found.message += " Or give it its final size first." * is_tensor(change.successor)
    elif not fits and at and is_dropped and not is_made_anew(index.span_of(at.source, at.node)):
        found.names["is dropped"] = "yes"
        found.message = "Keep a reference to it for as long as the graph is used."
        found.patches, found.kind = [_keep(change)], edits.KEEPS_MEMORY
    elif not fits:
        found.message = "Keep it for as long as the graph is used, and copy any new values into it."
    else:
        found.message = "A graph replays addresses. Copy the new values into the old tensor."
        found.message += " Or capture it again." * (at is not None and change.store is None)
        at = at or change.find_assignment()
        patch = _copy_in(change, at) if at and not is_remade else []
        if patch and not is_freed and change.owner is None:
            patch = (own := _own_copy(change)) and own + patch
        elif not is_freed and change.name in fields(change.owner):
            patch = []  # The old tensor is in use elsewhere, and a copy would overwrite it.
        found.patches = [patch]
        found.names["line"] = edits.place_of(at.source.file, at.line) if at else ""


def _spelt_number(value: object) -> str:
    if type(value) in (tuple, list):
        return f"({', '.join(map(_spelt_number, value))})"  # type: ignore[call-overload]
    return f"{value:.10g}" if isinstance(value, int | float) else ""


def _for_setting(change: _Change, found: Cure, before: object) -> None:
    found.names |= {"before": _spelt_number(before), "after": _spelt_number(change.successor)}
    writer, constructor = change.find_assignment(), None
    for frame, now in index.running(change.frames):
        for call in now.source.find("call", "step"):
            scheduler = evaluate(getattr(call.func, "value", call), frame)
            if fields(scheduler).get("optimizer") is change.owner:
                writer = writer or Statement(now.source, call)
        for call in now.source.find("call", type(change.owner).__name__):
            target = getattr(now.source.parents[call], "targets", [call])[0]
            if evaluate(target, frame) is change.owner:
                constructor = Statement(now.source, call)
    found.names["line"] = edits.place_of(writer.source.file, writer.line) if writer else ""
    groups = change.owner.param_groups
    # The other kernels would read a tensor on the host, which a capture forbids.
    takes_tensor = all(group.get("capturable") or group.get("fused") for group in groups)
    if change.name != "lr" or not takes_tensor:
        found.message = _AGAIN + " Or, with fused=True, make lr a tensor on the GPU." * (
            change.name == "lr"
        )
        return
    found.message = "Make lr a tensor on the GPU, and change it in place, as torch's schedulers do."
    if not (constructor and (call := constructor.call) and len(groups) == 1):
        return
    file, rate = constructor.source, index.keyword_of(call, "lr") or next(iter(call.args[1:]), None)
    if rate and (module := flow.spelling_of(file, "torch", call)):
        device = _device_of(groups[0]["params"][0].device)
        patch = edits.wrap(file, rate, f"{module}.tensor(", f", device={device})")
        is_assigned = writer is not None and isinstance(writer.node, ast.Assign)
        fill = _copy_in(change, writer) if writer and is_assigned else []
        found.patches = [patch + fill if fill or not is_assigned else []]


def _device_of(device: torch.device) -> str:
    """Code that captures a graph cannot run on a CPU, so a literal does no harm."""
    return '"cuda"' if device.index in (None, torch.cuda.current_device()) else f'"{device}"'


def _make_on_gpu(made: Statement | None) -> Patch:
    call = made.call if made else None
    if not (made and call and flow.qualified(made.source, call.func).startswith("torch.")):
        return []
    if index.function_name(call) not in ("tensor", "as_tensor", "full", "zeros", "ones", "empty"):
        return []
    return edits.set_keyword(made.source, call, "device", _device_of(torch.device("cuda")))


def cure(
    kind: str,
    frames: list[Frame],
    made: index.Span | None,
    captured: index.Span | None,
    changed: index.Span | None,
    name: str,
    successor: object,
    fits: bool,
    owner: object,
    before: object,
    makers: set[index.Span],
    is_operand: bool,
) -> Cure:
    """`successor` is what the input's name has now, and it `fits` if it has the old shape."""
    made_at, captured_at, changed_at = map(index.statement_at, (made, captured, changed))
    change = _Change(
        frames, made_at, captured_at, changed_at, name, successor, fits, owner, makers, bool(name)
    )
    if not name and change.store:
        name = change.name = ast.unparse(change.store)
    found = Cure(index.statement_of(frames[0]) if frames else None)
    found.names["name"] = name if owner is None else f"{change.owner_name()}.{name}"
    if owner is not None and not is_module(owner):
        found.names["name"] = f"{change.owner_name()}'s {name}"
    if kind == "setting":
        _for_setting(change, found, before)
    elif kind == "gradient":
        found.message = "Leave them in place: zero them, or let the graph overwrite them."
        if change.changed and (call := _call_in(change.changed, "zero_grad")):
            found.patches = [
                edits.set_keyword(change.changed.source, call, "set_to_none", "False", 0)
            ]
    elif kind == "host value":
        found.message = "Keep it on the GPU, and change it in place."
        found.patches = [_make_on_gpu(change.made) if is_operand else []]
    elif kind == "moved":
        found.message = f"Give it its final size before the capture. Or {_AGAIN.lower()}"
    elif kind == "replaced" and is_tensor(successor) and successor.is_cpu and is_operand:
        found.message = (
            "A capture reads a CPU tensor once. Keep it on the GPU, and change it in place."
        )
    elif kind in ("freed", "replaced"):
        _for_lost_tensor(change, found, kind == "freed")
    return found
