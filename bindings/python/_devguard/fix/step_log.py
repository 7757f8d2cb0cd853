"""Runs inside the program that `devguard fix` starts, and surveys each step of its history."""

from typing import Any

import torch

from _devguard import _native
from _devguard.causes.devices import Devices
from _devguard.causes.gates import Line
from _devguard.causes.network import Network
from _devguard.causes.scene import Scene
from _devguard.causes.survey import Survey
from _devguard.source.frames import Frame
from _devguard.torch_internals import base_of


class StepLog:
    def __init__(self) -> None:
        self._survey = Survey()
        self.model_on_cpu: set[Line] = set()
        self._without_gradient: set[int] = set()  # Downloads that no backward pass has come to.

    def observe(self, frames: list[Frame], id: int, operands: dict[int, Any]) -> None:
        scene, step = Scene(frames), _native.Step(id)
        self._survey.observe(scene, Devices(scene), id, operands)
        if step.gradient_bytes and step.count == 1:
            self._await_gradient(
                id, [t for at, t in operands.items() if step.inputs[at].is_written]
            )
        layers = [frame for frame in frames if frame.code.co_name == "forward"]
        inputs = [
            f.locals.get(name)
            for f in layers[-1:]
            if f.is_user
            for name in f.code.co_varnames[: f.code.co_argcount]
        ]
        if (
            step.span
            and step.kind in ("result", "part")
            and layers
            and any(
                (tensor.requires_grad and torch.is_grad_enabled())
                or any(tensor is each for each in inputs)
                for tensor in operands.values()
                if tensor.is_floating_point() and tensor.dim()
            )
        ):
            self.model_on_cpu.add(step.span[:2])

    def _await_gradient(self, id: int, written: list[Any]) -> None:
        for tensor in written:
            # A write to a view is a node of its base.
            if node := base_of(tensor).grad_fn:
                self._without_gradient.add(id)
                node.register_prehook(lambda _: self._without_gradient.discard(id))

    def network(self) -> Network | None:
        ids = list(range(1, _native.step_count()))
        network = self._survey.network(ids)
        for id in self._without_gradient:
            network.vertices[id].gradient_bytes = 0
        return network if any(vertex.is_fault for vertex in network.vertices.values()) else None
