"""mixed-devices: moves each stray where the program should have."""

import ast
import os
from typing import Any

import torch

from _devguard import _native
from _devguard.causes import modules
from _devguard.causes.devices import Devices, as_device
from _devguard.causes.gates import Gate, Route
from _devguard.causes.network import Link
from _devguard.causes.routes import Router
from _devguard.causes.scene import Running, Scene, paths_in, tensors_in
from _devguard.causes.survey import Survey
from _devguard.objects import keys
from _devguard.objects.optimizers import find_optimizer
from _devguard.objects.ownership import owner_for_hint
from _devguard.objects.values import (
    describe,
    fields,
    file_of,
    is_module,
    is_tensor,
    reachable,
    same_memory,
)
from _devguard.source import edits, flow, index
from _devguard.source.edits import Cure
from _devguard.source.frames import Frame

MAX_STEPS = 48  # Of the history, read for one finding.
MAX_PATCHES = 3
MAX_OBJECTS = 5000  # Searched for the name of a tensor inside a library's object.


def name_at(at: Running, wanted: object) -> tuple[str, object]:
    """How the statement can name the object or the tensor's memory, and what it names so."""
    inside = list(paths_in(at.statement.focus))
    paths = inside + [node for node in at.statement.expressions() if index.is_path(node)]
    for limit in 1, MAX_OBJECTS:
        for path in paths:
            for way, item in reachable(at.value(path), limit):
                if same_memory(item, wanted) and "[...]" not in way:
                    return keys.masked_attributes(ast.unparse(path) + way, [at.value(path)]), item
    return "", None


def names_for(
    scene: Scene, stray: object, anchor: object, operand: ast.expr | None
) -> dict[str, str]:
    at = scene.running[0]
    name, named = name_at(at, stray)
    if owner := owner_for_hint(scene.frames, stray):
        name, named = modules.name_of(scene, owner), owner.tensor
    anchor_name = name_at(at, anchor)[0] if is_tensor(anchor) else ""
    name = name or (ast.unparse(operand) if operand else "")
    return {"stray": name, "description": describe(named), "anchor": anchor_name}


def _story(provenance: str, cause: str, subject: str = "It") -> str:
    words = " and ".join(filter(None, [provenance, cause]))
    return f"{subject} {words}." if words else ""


def _cause(gate: Gate, made_at: int, name: str) -> str:
    change = gate.patch[0]
    line = gate.line or change.start[0]
    is_there = change.first_line <= made_at < change.first_line + len(change.lines)
    is_same = line == made_at or (is_there and not change.is_insertion)
    if gate.subject == name or (is_same and not gate.is_state):
        return gate.cause
    if gate.is_state:
        return f"goes back to {gate.subject}, which {gate.cause}"
    return f"goes back to {gate.subject} at {edits.place_of(change.file, line)}, which {gate.cause}"


def _reload_optimizer(at: Running, optimizer: object, key: str, provenance: str) -> Cure:
    """Loading puts each state tensor on its parameter's device."""
    name = name_at(at, optimizer)[0]
    text = f"{name}.load_state_dict({name}.state_dict())"
    patch = edits.insert_before(at.file, at.statement.node, text) if name else []
    message = _story(
        provenance, "stayed behind when the model was moved after the optimizer had its state"
    )
    message += "\nLoading its own state_dict() into the optimizer moves that state." * (not patch)
    return Cure(
        at.statement, message, [patch], names={"stray": f"{key} in {name or 'optimizer'}.state"}
    )


def _is_forked_from(device: str) -> bool:
    """Whether this process was forked after that device had started, and so cannot use it."""
    try:
        torch.empty(0, device=device)
    except RuntimeError as error:
        return "forked subprocess" in str(error)
    return False


def _bring_anchor_to_host(at: Running, anchor: object, cure: Cure, provenance: str) -> None:
    cure.message = _story(provenance, "has to stay there, since a forked worker cannot use CUDA")
    other = cure.names["anchor"] or "the other operand"
    cure.message += f"\nBring {other} to the CPU before the workers start."
    for path in paths_in(at.statement.focus):
        if isinstance(path, ast.Attribute) and same_memory(at.value(path), anchor):
            holder = at.value(path.value)
            found = index.attribute_assignments(type(holder), path.attr)
            if len(found) == 1 and not is_module(holder) and (value := flow.value_of(*found[0])):
                cure.patches = [edits.append(found[0][0], value, ".cpu()")]


def _trace_on_gpu(at: Running, callee: ast.AST, devices: Devices, cure: Cure) -> None:
    """A trace keeps the device of each tensor that the function made while it was traced."""
    traced = flow.only_value(at.file, callee)
    if isinstance(traced, ast.Call) and flow.qualified(at.file, traced.func) == "torch.jit.trace":
        move = devices.at(at.file, traced).move
        examples = [n for given in traced.args[1:2] for n in getattr(given, "elts", [given])]
        cure.patches = [[c for node in examples for c in edits.append(at.file, node, move)]]
        cure.message = (
            f"The function was traced on the CPU at {edits.place_of(at.file.file, traced.lineno)}."
        )


def _library_line(frames: list[Frame], site: int) -> tuple[str, str]:
    """The package other than torch that the user's line has called into, and its line."""
    for frame in frames[:site]:
        package = frame.module.partition(".")[0]
        if package not in ("torch", "_devguard", "contextlib", "functools", "None"):
            return package, f"{os.path.basename(frame.code.co_filename)}:{index.line_of(frame)}"
    return "", ""


def _is_librarys_own(frames: list[Frame], stray: object, fault: int) -> bool:
    """Whether only this call's own factories are behind it, and nothing has asked for the CPU."""
    behind = [_native.step_of(stray)]
    for id in behind:
        step = _native.Step(id)
        is_factory = step.inputs or (step.kind == "result" and step.is_librarys)
        if not is_factory or step.span != _native.Step(fault).span or len(behind) > MAX_STEPS:
            return False
        behind += [given.step for given in step.inputs if given.step not in behind]
    values = [value for frame in frames for value in frame.locals.values()]
    values += [fields(frame.instance).get("device") for frame in frames]
    outermost = frames[-1].locals.values()
    has_cpu_input = any(
        t.is_cpu and not same_memory(t, stray) for value in outermost for _, t in tensors_in(value)
    )
    return not has_cpu_input and all(as_device(value) != "cpu" for value in values)


def _fellow_routes(scene: Scene, devices: Devices, stray: object) -> list[Route]:
    """A library's object, such as a distribution, needs all of its tensors on one device."""
    at = scene.running[0]
    for receiver in at.statement.operands()[:1]:
        holder = at.value(receiver)
        tensors = [tensor for _, tensor in tensors_in(holder) if tensor.is_cpu]
        is_librarys = type(holder).__module__.startswith("torch.distributions")
        if is_module(holder):
            # Plain attributes that the user has made and passed in, which .to() leaves behind.
            tensors = [t for t in fields(holder).values() if is_tensor(t) and t.is_cpu]
            tensors = [t for t in tensors if _native.Step(_native.step_of(t)).is_direct]
            is_librarys = bool(home := file_of(type(holder))) and not index.is_editable(home)
        if is_librarys and any(same_memory(tensor, stray) for tensor in tensors):
            return [Router(scene, devices, each).follow(at, receiver, False) for each in tensors]
    return []


def _is_proved(at: Running, operands: dict[int, Any], patch: edits.Patch) -> bool:
    """Whether the patch adds `device=x.device` in `x + torch.zeros(n)`, where torch has made x.

    The history shows that this factory has made the stray, which nothing else can have seen. It has
    the same numbers on every device. Where x is on the CPU nothing changes, and elsewhere the line
    has failed.
    """
    focus, file = at.statement.focus, at.file
    if not isinstance(focus, ast.BinOp) or len(operands) != 1 or len(patch) != 1:
        return False
    (stray,) = operands.values()
    step = _native.Step(_native.step_of(stray))
    made = index.statement_at(step.span)
    for factory, other in (focus.left, focus.right), (focus.right, focus.left):
        value = flow.only_value(file, other) if isinstance(other, ast.Name) else None
        if made and made.focus is factory and isinstance(value, ast.Call):
            maker = getattr(torch._C._VariableFunctions, index.function_name(value), None)
            return (
                step.function in ("zeros", "ones", "eye")
                and stray.dim() > 0
                and not stray.requires_grad
                and maker is not None
                and at.value(value.func) is maker
                and patch[0].text == f", device={ast.unparse(other)}.device"
            )
    return False


def cure(
    frames: list[Frame],
    site: int,
    stray: Any,
    position: int | str,
    anchor: object,
    fault: int,
    operands: dict[int, Any],
    device: str,
    provenance: str,
    made_at: int,
) -> Cure:
    """`operands` have to get to `device`, and are the inputs of the step `fault`."""
    scene = Scene(frames)
    if not frames[site].is_user or not scene.running or index.statement_of(frames[site]) is None:
        return Cure(index.statement_of(frames[site]), _story(provenance, ""))
    at, devices = scene.running[0], Devices(scene, device)
    if held := find_optimizer(frames, stray):
        return _reload_optimizer(at, *held, provenance)
    operand = None
    if is_tensor(stray):
        known = position if site == 0 and isinstance(position, int) else None
        operand = Router(scene, devices, stray).find_operand(at, known)
    found = Cure(at.statement, names=names_for(scene, stray, anchor, operand))
    if _is_forked_from(device):
        _bring_anchor_to_host(at, anchor, found, provenance)
        return found
    if device == "cpu":
        found.message = _story(provenance, "")
        if operand and not isinstance(operand, ast.List | ast.Tuple | ast.Starred):
            found.patches = [edits.append(at.file, operand, ".cpu()")]
        return found
    callee = getattr(at.statement.focus, "func", at.statement.focus)
    if not operands and type(at.value(callee)) is torch.jit.ScriptFunction:
        _trace_on_gpu(at, callee, devices, found)
        return found

    survey, steps = Survey(), _native.steps_around(fault, MAX_STEPS)
    # The same code may also have run on the CPU, and go on doing so.
    own = _native.Step(fault)
    steps[1:] = [
        id
        for id in steps[1:]
        if (s := _native.Step(id)).span != own.span
        or s.function != own.function
        or not own.is_direct
    ]
    survey.observe(scene, devices, fault, operands)
    fellows = _fellow_routes(scene, devices, stray)
    steps += [route.step for route in fellows if route.step and route.step not in steps]
    survey.observe_earlier(scene, devices, steps[1:])
    network = survey.network(steps)
    # Earlier runs of this line may have had other strays.
    links = network.vertices[fault].links
    links[:] = [links[at] for at in operands] + [Link(route, 1, 0) for route in fellows]
    for link in links:
        if maker := network.vertices.get(link.route.step):
            # array_write.py has the arrays that the program still holds.
            maker.shares_array = False
    banned: list[object] = []
    best = choices = network.choose()
    while choices and len(found.patches) < MAX_PATCHES:
        found.patches.append([change for choice in choices for change in choice.gate.patch])
        banned += [choice.gate.key for choice in choices]
        choices = network.choose(banned)

    if len(best) == 1 and _is_proved(at, operands, found.patches[0]):
        found.patches[0] = edits.marked_safe(found.patches[0])
    name = found.names["stray"]
    gates = sorted((choice.gate for choice in best), key=lambda gate: gate.subject != name)
    if not name and gates and gates[0].is_state:
        found.names["stray"] = f"a tensor made from {gates[0].subject}"
    notes = [link.route.note for link in links]
    cause = _cause(gates[0], made_at, name) if gates else "".join(notes[:1])
    is_indexed = bool(operands) and not any(tensor is stray for tensor in operands.values())
    lines = [
        _story(provenance, cause, "The indexed tensor" if is_indexed and is_tensor(stray) else "It")
    ]
    lines += [f"{gate.subject} {gate.cause}." for gate in gates[1:]]
    package, place = _library_line(frames, site)
    if package:
        is_own = not best and _is_librarys_own(frames[:site], stray, fault)
        lines.append(
            f"{package} has made it on the CPU itself, and fails at {place}. "
            "That is the library's fault."
            if is_own
            else f"The call is in {package}, at {place}."
        )
    found.message = "\n".join(filter(None, lines))
    return found
