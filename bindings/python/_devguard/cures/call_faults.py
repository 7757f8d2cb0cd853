"""cpu-argument and missing-device: rewrites the call that has asked for the wrong device."""

import ast
from typing import Any

import torch

from _devguard.causes.scene import Scene
from _devguard.objects.values import evaluate
from _devguard.source import edits, flow, index
from _devguard.source.edits import Cure, Patch
from _devguard.source.frames import Frame
from _devguard.source.index import Source, Statement

# For each kind of fault: the earlier call that decides it, with a keyword and its position.
_SETTINGS = {
    "generator": ("Generator", "device", 0),
    "pinning": ("DataLoader", "pin_memory", 7),
    "checkpoint": ("load", "map_location", 1),
    "meta weights": ("load_state_dict", "assign", 2),
}
_VALUES = {"pinning": "False", "meta weights": "True"}


def _earlier(scene: Scene, kind: str, name: str) -> tuple[Source, Any] | None:
    """The latest such node that the user's running functions, or their modules, have run."""
    for running in scene.running:
        file, statement = running.file, running.statement
        for scope in statement.scope, file.tree:
            nodes = index.nearest(file.find(kind, name, scope), statement.last_line, flow.MAX_LINKS)
            for node in sorted(nodes, key=index.start_of, reverse=True):
                is_above = scope is not statement.scope or node.lineno <= statement.last_line
                if is_above and not _is_skipped(file, node, statement.node, running.frame):
                    return file, node
    return None


def _is_skipped(file: Source, node: ast.AST, reader: ast.AST, frame: Frame) -> bool:
    """Whether it lies in a branch that is known not to have run."""
    for inner in file.ancestors(node):
        if isinstance(outer := file.parents.get(inner), ast.If) and isinstance(inner, ast.stmt):
            block = file.block(inner)
            if file.contains(outer, reader):
                return not any(file.contains(each, reader) for each in block) and not file.contains(
                    outer.test, reader
                )
            is_negated = isinstance(outer.test, ast.UnaryOp)
            test = evaluate(getattr(outer.test, "operand", outer.test), frame)
            if type(test) is bool and (test != is_negated) != (block is outer.body):
                return True
    return False


def _move_result(statement: Statement, call: ast.Call) -> Patch:
    """f(..., device=d) becomes f(...).to(d)."""
    file, device = statement.source, index.keyword_of(call, "device")
    if device is None:
        return []
    return edits.set_keyword(file, call, "device", "") + edits.append(
        file, call, f".to({file.text_of(device)})"
    )


def _drop(statement: Statement, call: ast.Call, *methods: str) -> Patch:
    """Not if the call may also cast."""
    is_plain = len(call.args) <= 1 and not index.keyword_of(call, "dtype")
    is_it = index.method_name(call) in methods
    return edits.drop_method(statement.source, call) if is_it and is_plain else []


def cure(frames: list[Frame], site: int, kind: str, found: str, wanted: str) -> Cure:
    """`wanted` is spelt as a literal."""
    scene, statement = Scene(frames), index.statement_of(frames[site])
    result = Cure(statement)
    if kind == "checkpoint" and any(f.code.co_name == "_load_from_bytes" for f in frames[:site]):
        result.message = (
            "It is a plain pickle, which takes no map_location. Save CPU tensors in it,"
        )
        result.message += " or use torch.save()."
        result.names["has advice"] = "yes"
        return result
    default = _earlier(scene, "call", "set_default_device") if site > 0 else None
    if kind in ("generator", "pinning") and default and "cuda" in ast.unparse(default[1]):
        result.message = "The library expects the CPU to be the default device."
        result.patches += [edits.replace_node(default[0], n, '"cpu"') for n in default[1].args[:1]]
    if statement and (call := statement.call):
        if kind == "legacy constructor" or (kind == "generator" and found == "cpu"):
            patch = _move_result(statement, call)
            # Where torch accepts the device, .to() does nothing. Elsewhere it makes the copy that
            # the call has asked for.
            is_torchs = (
                site == 0 and evaluate(getattr(call.func, "value", call), frames[0]) is torch
            )
            result.patches.append(
                edits.marked_safe(patch) if is_torchs and kind != "generator" else patch
            )
        elif kind in ("pinning", "fork"):
            result.patches.append(
                _drop(statement, call, *(["to", "cuda"] if kind == "fork" else ["pin_memory"]))
            )
    if kind in _SETTINGS and (earlier := _earlier(scene, "call", _SETTINGS[kind][0])):
        _, keyword, position = _SETTINGS[kind]
        result.patches.append(
            edits.set_keyword(*earlier, keyword, _VALUES.get(kind, wanted), position)
        )
    if kind == "ordinal" and (literal := _earlier(scene, "string", found)):
        result.patches.append(edits.replace_node(*literal, wanted))
    return result
