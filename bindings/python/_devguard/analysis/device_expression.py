"""Spells a device the way the user's own code can, at a given statement."""

import ast

import torch

from _devguard.analysis.objects import Frame, evaluate, is_module, is_tensor
from _devguard.analysis.ownership import state_of
from _devguard.analysis.source import (
    Function,
    Statement,
    bound_inside,
    is_path,
    root_name,
    statement_of,
)

_DEVICE_TYPES = {str, torch.device}


class DeviceSpeller:
    def __init__(self, frames: list[Frame], device: str) -> None:
        self.device = torch.device(device)
        self._running = [(f, s) for f in frames if f.is_user and (s := statement_of(f))]

    def at(self, target: Statement, prefer_tensor: bool = False) -> str:
        for frame, running in self._running:
            if running.source is not target.source:
                continue
            groups = [self._variables(frame), self._tensors(frame, running)]
            first, second = reversed(groups) if prefer_tensor else groups
            for name, spelling in [*first, *second, *self._modules(frame, running)]:
                if name not in bound_inside(running) and self._same_at(name, running, target):
                    return spelling
        current = self.device.type == "cuda" and self.device.index == torch.cuda.current_device()
        return '"cuda"' if current else f'"{self.device}"'

    def _is_target(self, value: object) -> bool:
        text = str(value)
        return text == str(self.device) or (
            text == "cuda" == self.device.type and self.device.index == torch.cuda.current_device()
        )

    def _variables(self, frame: Frame) -> list[tuple[str, str]]:
        found = [item for item in frame.variables().items() if type(item[1]) in _DEVICE_TYPES]
        return [(name, name) for name, value in found if self._is_target(value)]

    def _tensors(self, frame: Frame, running: Statement) -> list[tuple[str, str]]:
        return [
            (root_name(node), f"{ast.unparse(node)}.device")
            for node in running.expressions()
            if is_path(node) and not isinstance(getattr(node, "ctx", None), ast.Store)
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
    def _same_at(name: str, running: Statement, target: Statement) -> bool:
        """Whether the name has, at `target`, the value that it has in the running frame."""
        if target.node is running.node:
            return True
        source = running.source
        scopes = (n for n in source.ancestors(running.node) if isinstance(n, Function | ast.Module))
        home = next((scope for scope in scopes if source.find("binding", name, scope)), None)
        if home is None:
            return False
        bindings = source.find("binding", name, home)
        scope = source.scope(target.node)
        if scope is home:
            # A loop may bind it again further down, but not in between.
            until = running.line - 1 if source.scope(running.node) is home else len(source.lines)
            latest = source.latest("binding", name, home, until)
            return bindings[0].lineno < target.line and (not latest or latest.lineno < target.line)
        # Another function sees it if it is a global that is set once, above all that could call.
        if not isinstance(home, ast.Module) or source.find("binding", name, scope):
            return False
        return len(bindings) == 1 and bindings[0].lineno < target.line
