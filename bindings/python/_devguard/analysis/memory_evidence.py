"""Where to search for the holders of GPU memory, and what the frames show about a full GPU."""

import ast
import os
import sys
from dataclasses import dataclass
from typing import Any

from _devguard import paths
from _devguard._native import Keeper
from _devguard.analysis.evidence import Excerpt, SourceCall
from _devguard.analysis.gradient_flow import ADDERS, Flow, follow, last_name
from _devguard.analysis.variables import torch_spelling
from _devguard.objects.values import fields, is_module, name_in
from _devguard.source import index as source
from _devguard.source.frames import Frame

Namespace = tuple[str, dict[str, Any], Keeper]  # A function's name or nothing, and its variables.

# Whoever calls these runs the backward pass.
_TRAINING_CALLBACKS = ("training_step", "compute_loss")


@dataclass
class FullGpuEvidence:
    """guard/rules/full_gpu.h documents the fields."""

    source: str = ""
    evaluated_module: str = ""
    evaluation: Excerpt | None = None
    torch: str = ""
    expands_segments: bool = False
    is_loading: bool = False
    load: SourceCall | None = None


def _named(variables: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """With the attributes of the namespace's own classes. IPython's `_` and its kin come last."""
    names = [n for n in list(variables) if type(n) is str and n.isidentifier() and n[:2] != "__"]
    names = [name for name in names if name not in ("get_ipython", "exit", "quit")]
    found = {prefix + n: variables.get(n) for n in sorted(names, key=lambda n: n.startswith("_"))}
    for name, value in list(found.items()):
        if type(value) is type and value.__module__ == variables.get("__name__"):
            found |= _named(dict(vars(value)), f"{name}.")
    return found


def _locals_of(frame: Frame) -> Namespace:
    is_function = frame.code.co_name.isidentifier()
    return frame.code.co_name * is_function, _named(frame.locals), Keeper.VARIABLE


def _in_libraries(frames: list[Frame]) -> Namespace:
    """Their variables' names would mean nothing to the user."""
    calls: dict[str, list[object]] = {}
    for frame in frames:
        package = str(frame.globals.get("__name__")).partition(".")[0]
        calls.setdefault(f"a running call of {package}", []).extend(frame.locals.values())
    return "", calls, Keeper.RUNNING_CALL


def _is_in(frame: Frame, module: str, function: str) -> bool:
    return (frame.globals.get("__name__"), frame.code.co_name) == (module, function)


def _predictions(frames: list[Frame]) -> Namespace:
    loops = [f for f in frames if _is_in(f, "transformers.trainer", "evaluation_loop")]
    gathered = [value for f in loops for name, value in f.locals.items() if name.startswith("all_")]
    return "", {"the Trainer's predictions": gathered}, Keeper.PREDICTIONS


def roots(frames: list[Frame], distance: int) -> list[Namespace]:
    """0: the user's frames, outermost first. 1: the libraries' beneath them. 2: all the rest."""
    frames = [f for f in reversed(frames) if not f.code.co_filename.startswith(paths.PACKAGE)]
    first = next((i for i, frame in enumerate(frames) if frame.is_user), 0)
    if distance == 0:
        own = [frame for frame in frames if frame.is_user]
        files = {id(frame.globals): frame.globals for frame in own}.values()
        handled = "", {"the exception being handled": [sys.exception()]}, Keeper.HANDLED_ERROR
        globals_ = [("", _named(names), Keeper.VARIABLE) for names in files]
        return [handled, *globals_, *map(_locals_of, own)]
    if distance == 1:
        beneath = [frame for frame in frames[first:] if not frame.is_user]
        return [_predictions(beneath), _in_libraries(beneath)]
    modules = [(name, fields(module)) for name, module in list(sys.modules.items())]
    users = [
        ("", _named(names, f"{name}."), Keeper.VARIABLE)
        for name, names in modules
        if type(file := names.get("__file__")) is str and source.is_editable(file)
    ]
    # A notebook keeps the frames of its latest error, with all of their tensors.
    error = "", {"sys.last_traceback": getattr(sys, "last_traceback", None)}, Keeper.LATEST_ERROR
    return [*users, error, _in_libraries(frames[:first])]


def _flow_of_result(frames: list[Frame]) -> Flow:
    """Of the running statement, up through each caller that gets it."""
    for frame in (frame for frame in frames if frame.is_user):
        statement = source.statement_of(frame)
        if statement is None or frame.code.co_name in _TRAINING_CALLBACKS:
            break
        file, node = statement.source, statement.node
        if ".backward(" in statement.excerpt.text:
            return Flow(is_differentiated=True)
        if isinstance(node, ast.Return):
            continue
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        names = {
            last_name(part) for target in targets for part in getattr(target, "elts", [target])
        }
        if isinstance(node, ast.Expr) and (call := source.method_call(node.value)):
            names = {last_name(call[0])} if call[1] in ADDERS else set()
        flow = follow(file, file.scope(node), names - {""}, node.lineno)
        if flow.is_differentiated or flow.is_passed_on or not flow.is_returned:
            return flow
    return Flow(is_differentiated=True)  # A library gets it.


def _add_evaluation(frames: list[Frame], site: int, evidence: FullGpuEvidence) -> None:
    calls = [i for i, frame in enumerate(frames) if frame.code.co_name == "_call_impl"]
    outermost = calls[-1] if calls else site
    caller = next((frame for frame in frames[outermost:] if frame.is_user), frames[site])
    variables = caller.variables()
    modules = [frames[outermost].locals.get("self")] if calls else variables.values()
    module = next((m for m in modules if is_module(m) and not fields(m).get("training")), None)
    if module is None or (flow := _flow_of_result(frames[outermost:])).is_differentiated:
        return
    evidence.evaluated_module = name_in(module, variables) or "The model"
    statement = source.statement_of(caller) if calls and not flow.is_passed_on else None
    if statement and statement.fills_lines and not hasattr(statement.node, "body"):
        evidence.evaluation = statement.excerpt
        evidence.torch = torch_spelling(statement.source, statement.node)


def _add_load(frames: list[Frame], site: int, evidence: FullGpuEvidence) -> None:
    loads = [frame for frame in frames[:site] if _is_in(frame, "torch.serialization", "load")]
    evidence.is_loading = bool(loads)
    statement = source.statement_of(frames[site])
    if statement is None or not loads or loads[-1] is not frames[site - 1]:
        return
    # That copies to wherever the weights are. Any other use may need the tensors on the GPU.
    match statement.source.parents[statement.focus]:
        case ast.Call(func=ast.Attribute(attr="load_state_dict"), args=[_], keywords=keywords):
            if all(keyword.arg == "strict" for keyword in keywords):
                evidence.load = statement.call()


def collect(frames: list[Frame], site: int) -> FullGpuEvidence:
    evidence = FullGpuEvidence(source.statement_text(frames, site))
    settings = (os.environ.get(f"PYTORCH_{kind}ALLOC_CONF", "") for kind in ("", "CUDA_"))
    evidence.expands_segments = any(
        "expandable_segments:True" in text or "cudaMallocAsync" in text for text in settings
    )
    _add_evaluation(frames, site, evidence)
    _add_load(frames, site, evidence)
    return evidence
