"""What an expression takes its device from: another tensor, or an argument of its function."""

import ast
from typing import Any

from _devguard.causes.devices import Devices
from _devguard.causes.gates import NOT_GIVEN, Gate
from _devguard.causes.scene import Running, Scene
from _devguard.objects.values import is_tensor
from _devguard.source import edits, flow, index

AS_INTENDED = -3  # In tenths of an edit.


def device_named_by(at: Running, node: ast.expr) -> ast.expr | None:
    """The device or tensor on which a move or a gradient has its result."""
    if isinstance(node, ast.Attribute) and node.attr == "grad":
        return node.value
    if not isinstance(node, ast.Call):
        return None
    if flow.qualified(at.file, node.func) == "torch.autograd.grad":
        inputs = index.keyword_of(node, "inputs") or next(iter(node.args[1:]), None)
        items = getattr(inputs, "elts", [inputs])
        return items[0] if len(items) == 1 else None
    if (method := index.method_name(node)) == "type_as":
        return next(iter(node.args), None)
    return index.device_argument(node) if method == "to" else None


def followed(at: Running, device: ast.expr) -> ast.expr | None:
    """`x`, for `x.device` or for a variable that has been given that."""
    if isinstance(device, ast.Name):
        device = flow.only_value(at.file, device) or device
    is_read = isinstance(device, ast.Attribute) and device.attr == "device"
    owner = getattr(device, "value", None) if is_read else None
    return owner if owner and is_tensor(at.value(owner)) else None


def pass_device(scene: Scene, devices: Devices, at: Running, device: ast.expr | None) -> list[Gate]:
    """For a device that is the CPU because a caller has left out an argument."""
    file, call = at.file, None
    if isinstance(device, ast.Attribute) and (given := flow.only_value(file, device)):
        holder, device = at.value(device.value), given
        for outer, _, bindings in scene.holders_of(holder):
            for binding in bindings:
                if isinstance(built := flow.value_of(outer.file, binding), ast.Call):
                    call = outer.file, built
    elif (caller := scene.caller_of(at)) and isinstance(caller.statement.focus, ast.Call):
        call = caller.file, caller.statement.focus
    bindings = flow.definitions(file, device) if isinstance(device, ast.Name) else []
    parameter = next((each for each in bindings if isinstance(each, ast.arg)), None)
    if call is None or parameter is None or index.keyword_of(call[1], None):
        return []
    while (
        (step := index.method_call(call[1])) and step[1] == "to" and isinstance(step[0], ast.Call)
    ):
        call = call[0], step[0]
    function: Any = file.scope(parameter)
    if parameter in dict(flow.arguments(file, function, call[1])):
        return []
    spelling, name = devices.at(*call), index.function_name(call[1])
    patch = edits.set_keyword(*call, parameter.arg, spelling.device)
    blemish = spelling.blemish + AS_INTENDED
    return [Gate(patch, f"{name}()", blemish, cause=NOT_GIVEN)]
