"""Spells a device the way the user's own code can, at a given statement."""

import ast
from types import ModuleType

import torch

from _devguard.objects.ownership import state_of
from _devguard.objects.values import evaluate, fields, is_module, is_tensor
from _devguard.source.frames import Frame
from _devguard.source.index import (
    Function,
    Statement,
    bound_inside,
    is_path,
    root_name,
    statement_of,
)

_DEVICE_TYPES = {str, torch.device}
_NO_DEVICE = {ModuleType, torch.Tensor}  # Their `device` is not a setting of the user's.


class DeviceSpeller:
    def __init__(self, frames: list[Frame], device: str) -> None:
        self.device = torch.device(device)
        self._running = [(f, s) for f in frames if f.is_user and (s := statement_of(f))]
        # For each running frame, since one can have thousands of variables.
        self._found: dict[int, list[tuple[str, str]]] = {}

    def at(self, target: Statement, prefer_tensor: bool = False) -> str:
        # In a method, a tensor's own device also holds for copies of the module on other GPUs.
        scope = target.source.scope(target.node)
        prefer_tensor &= isinstance(target.source.parents.get(scope), ast.ClassDef)
        for frame, running in self._running:
            if running.source is not target.source:
                continue
            if id(frame) not in self._found:
                self._found[id(frame)] = self._variables(frame)
            groups = [self._found[id(frame)], self._tensors(frame, running)]
            first, second = reversed(groups) if prefer_tensor else groups
            for name, spelling in [*first, *second, *self._modules(frame, running)]:
                if name not in bound_inside(running) and self._same_at(name, running, target):
                    return spelling
        current = self.device.type == "cuda" and self.device.index == torch.cuda.current_device()
        return self._in_idle_function(target) or ('"cuda"' if current else f'"{self.device}"')

    def after_return(self, target: Statement, frame: Frame) -> str:
        """The user's own name for the device in a function that has returned, or nothing."""
        file, scope = target.source, target.source.scope(target.node)
        for name, spelling in self._variables(frame):
            bindings = file.find("binding", name, scope)
            if len(bindings) == 1 if name in frame.locals else self._is_global(name, target):
                return spelling
        return ""

    def _in_idle_function(self, target: Statement) -> str:
        """For a line that has run earlier, such as a constructor's."""
        file, function = target.source, target.source.scope(target.node)
        if not isinstance(function, Function):
            return ""
        parameters = [*function.args.posonlyargs, *function.args.args]
        required = parameters[: len(parameters) - len(function.args.defaults)]
        if any(parameter.arg == "device" for parameter in required):
            return "device"
        owner = file.parents[function]
        if not isinstance(owner, ast.ClassDef) or not parameters:
            return ""
        attribute = f"{parameters[0].arg}.device"
        if function.name == "__init__" and not file.latest(
            "assignment", attribute, function, target.line - 1
        ):
            return ""
        nearby = (value for frame, _ in self._running for value in frame.variables().values())
        instances = (v for v in nearby if any(c.__name__ == owner.name for c in type(v).__mro__))
        return attribute if any(self._is_target(fields(v).get("device")) for v in instances) else ""

    def _is_target(self, value: object) -> bool:
        text = str(value) if type(value) in _DEVICE_TYPES else ""
        return text == str(self.device) or (
            text == "cuda" == self.device.type and self.device.index == torch.cuda.current_device()
        )

    def _variables(self, frame: Frame) -> list[tuple[str, str]]:
        variables = [item for item in frame.variables().items() if type(item[1]) not in _NO_DEVICE]
        found = [(name, name) for name, value in variables if self._is_target(value)]
        # Such as self.device or args.device. Lightning's property reads a private attribute.
        for name, value in variables:
            own = fields(value)
            is_property = "_device" in own and any("device" in vars(c) for c in type(value).__mro__)
            if own and self._is_target(own.get("_device" if is_property else "device")):
                found.append((name, f"{name}.device"))
        for name, value in fields(frame.locals.get("self")).items():
            if type(value) is not ModuleType and self._is_target(fields(value).get("device")):
                found.append(("self", f"self.{name}.device"))
        return found

    def _tensors(self, frame: Frame, running: Statement) -> list[tuple[str, str]]:
        return [
            (root_name(node), f"{ast.unparse(node)}.device")
            for node in running.expressions()
            if is_path(node) and not isinstance(getattr(node, "ctx", None), ast.Store)
            if getattr(node, "attr", "") not in ("T", "mT", "data")
            if is_tensor(value := evaluate(node, frame)) and value.device == self.device
        ]

    def _modules(self, frame: Frame, running: Statement) -> list[tuple[str, str]]:
        return [
            (root_name(node), f"next({ast.unparse(node)}.parameters()).device")
            for node in running.expressions()
            if is_path(node) and is_module(module := evaluate(node, frame))
            if any(issubclass(type(t), torch.nn.Parameter) for t in state_of(module))
            if all(tensor.device == self.device for tensor in state_of(module))
        ]

    @staticmethod
    def _is_global(name: str, target: Statement) -> bool:
        """Whether a function sees it as a global that is set above it, also when it is imported."""
        file = target.source
        bindings = file.find("binding", name, file.tree)
        if not bindings or file.find("binding", name, file.scope(target.node)):
            return False
        tests = (n.test for b in bindings for n in file.ancestors(b) if isinstance(n, ast.If))
        is_script_only = any("__name__" in ast.unparse(test) for test in tests)
        return not is_script_only and bindings[-1].lineno < target.line

    def _same_at(self, name: str, running: Statement, target: Statement) -> bool:
        """Whether the name has, at `target`, the value that it has in the running frame."""
        source = running.source
        scopes = (n for n in source.ancestors(running.node) if isinstance(n, Function | ast.Module))
        home = next((scope for scope in scopes if source.find("binding", name, scope)), None)
        scope = source.scope(target.node)
        if isinstance(home, ast.Module) and scope is not home:
            return self._is_global(name, target)
        if target.node is running.node or home is None:
            return target.node is running.node
        bindings = source.find("binding", name, home)
        if scope is home:
            # A loop may bind it again further down, but not in between.
            until = running.line - 1 if source.scope(running.node) is home else len(source.lines)
            latest = source.latest("binding", name, home, until)
            return bindings[0].lineno < target.line and (not latest or latest.lineno < target.line)
        # A function inside another sees what that has set once, above it.
        is_inside = home in source.ancestors(scope) and not source.find("binding", name, scope)
        return is_inside and len(bindings) == 1 and bindings[0].lineno < target.line
