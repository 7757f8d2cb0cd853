"""Where to search for the holders of GPU memory, and what the frames show about a full GPU."""

import ast
import os
import sys
from dataclasses import dataclass
from typing import Any

from _devguard import paths
from _devguard.analysis import source
from _devguard.analysis.evidence import Excerpt
from _devguard.analysis.objects import Frame, fields, is_module, name_in
from _devguard.analysis.variables import loop_around, torch_spelling

Namespace = tuple[str, dict[str, Any]]  # A function's name or nothing, and its variables.

# Whoever calls these runs the backward pass.
_TRAINING_CALLBACKS = ("training_step", "compute_loss")


@dataclass
class FullGpuEvidence:
    """guard/rules/out_of_memory.h documents the fields."""

    source: str = ""
    evaluated_module: str = ""
    evaluation: Excerpt | None = None
    torch: str = ""
    expands_segments: bool = False


def _named(variables: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """With the attributes of the namespace's own classes. IPython's `_` and its kin come last."""
    names = [n for n in list(variables) if type(n) is str and n.isidentifier() and n[:2] != "__"]
    found = {prefix + n: variables.get(n) for n in sorted(names, key=lambda n: n.startswith("_"))}
    for name, value in list(found.items()):
        if type(value) is type and value.__module__ == variables.get("__name__"):
            found |= _named(dict(vars(value)), f"{name}.")
    return found


def _locals_of(frame: Frame) -> Namespace:
    is_function = frame.code.co_name.isidentifier()
    return frame.code.co_name * is_function, _named(frame.locals)


def roots(frames: list[Frame], far: bool) -> list[Namespace]:
    """The user's frames and the libraries' beneath them, outermost first. `far` is all the rest."""
    frames = [f for f in reversed(frames) if not f.code.co_filename.startswith(paths.PACKAGE)]
    first = next((i for i, frame in enumerate(frames) if frame.is_user), 0)
    if not far:
        own = [frame for frame in frames if frame.is_user]
        files = {id(frame.globals): frame.globals for frame in own}.values()
        beneath = [frame for frame in frames[first:] if not frame.is_user]
        return [*(("", _named(names)) for names in files), *map(_locals_of, [*own, *beneath])]
    modules = [(name, fields(module)) for name, module in list(sys.modules.items())]
    users = [
        ("", _named(names, f"{name}."))
        for name, names in modules
        if type(file := names.get("__file__")) is str and source.is_editable(file)
    ]
    # A notebook keeps the frames of its latest error, with all of their tensors.
    error = "", {"sys.last_traceback": getattr(sys, "last_traceback", None)}
    return [*users, error, *map(_locals_of, frames[:first])]


def is_backward(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and source.function_name(node) in ("backward", "grad")


def _leads_to_backward(frame: Frame) -> bool:
    statement = source.statement_of(frame)
    if statement is None or frame.code.co_name in _TRAINING_CALLBACKS:
        return True
    loop = loop_around(statement.source, statement.node)
    body = loop or statement.source.scope(statement.node)
    scope = statement.source.scope
    calls: list[Any] = [node for node in ast.walk(body) if is_backward(node)]
    return any(
        scope(call) is scope(statement.node) and (loop or call.lineno >= statement.line)
        for call in calls
    )


def _add_evaluation(frames: list[Frame], site: int, evidence: FullGpuEvidence) -> None:
    if any(_leads_to_backward(frame) for frame in frames if frame.is_user):
        return
    calls = [i for i, frame in enumerate(frames) if frame.code.co_name == "_call_impl"]
    outermost = calls[-1] if calls else site
    caller = next((frame for frame in frames[outermost:] if frame.is_user), frames[site])
    variables = caller.variables()
    modules = [frames[outermost].locals.get("self")] if calls else variables.values()
    module = next((m for m in modules if is_module(m) and not fields(m).get("training")), None)
    if module is None:
        return
    evidence.evaluated_module = name_in(module, variables) or "The model"
    statement = source.statement_of(caller) if calls else None
    if statement and statement.fills_lines and not hasattr(statement.node, "body"):
        evidence.evaluation = statement.excerpt
        evidence.torch = torch_spelling(statement.source, statement.node)


def collect(frames: list[Frame], site: int) -> FullGpuEvidence:
    evidence = FullGpuEvidence(source.statement_text(frames, site))
    settings = (os.environ.get(f"PYTORCH_{kind}ALLOC_CONF", "") for kind in ("", "CUDA_"))
    evidence.expands_segments = any("expandable_segments:True" in text for text in settings)
    _add_evaluation(frames, site, evidence)
    return evidence
