"""Where to search for the holders of GPU memory."""

import sys
from typing import Any

from _devguard import paths
from _devguard._native import Keeper
from _devguard.objects.values import fields
from _devguard.source import index as source
from _devguard.source.frames import Frame

Namespace = tuple[str, dict[str, Any], Keeper]  # A function's name or nothing, and its variables.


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
        package = frame.module.partition(".")[0]
        calls.setdefault(f"a running call of {package}", []).extend(frame.locals.values())
    return "", calls, Keeper.RUNNING_CALL


def is_in(frame: Frame, module: str, function: str) -> bool:
    return (frame.module, frame.code.co_name) == (module, function)


def _predictions(frames: list[Frame]) -> Namespace:
    loops = [f for f in frames if is_in(f, "transformers.trainer", "evaluation_loop")]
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
