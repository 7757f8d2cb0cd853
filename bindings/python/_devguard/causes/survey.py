"""Reads the running program for the gates along the steps of its history."""

from dataclasses import replace
from typing import Any

from torch import nn

from _devguard import _native
from _devguard.causes import makers, modules
from _devguard.causes.devices import Devices
from _devguard.causes.gates import Maker, Route
from _devguard.causes.network import Link, Network, Vertex
from _devguard.causes.routes import Router
from _devguard.causes.scene import Running, Scene
from _devguard.objects.ownership import owner_for_hint
from _devguard.objects.values import is_module
from _devguard.source import index

_ANY_DEVICE = {"__getitem__", "__setitem__"}  # They take an index from the CPU.
_NEED_ALL_ON_ONE = {"stack", "cat", "concat", "concatenate", "hstack", "vstack"}
_CPU_ONLY = {"pin_memory", "share_memory_", "apply_", "map_"}


class Survey:
    """Under `devguard fix`, it sees each step as that first runs. Otherwise it only sees the fault,
    and can follow just the tensors that are still alive then."""

    def __init__(self) -> None:
        self._makers: dict[int, Maker] = {}
        self.routes: dict[tuple[int, int], Route] = {}  # By the step and the input's position.

    def observe(self, scene: Scene, devices: Devices, id: int, operands: dict[int, Any]) -> None:
        step = _native.Step(id)
        if id not in self._makers:
            self._makers[id] = makers.read(scene, devices, step)
            for gate in self._makers[id].gates:
                gate.has_gradient = any(tensor.requires_grad for tensor in operands.values())
        statement = index.statement_at(step.span)
        at = scene.at(statement.source, statement.focus) if statement else None
        for position, tensor in operands.items():
            given = step.inputs[position]
            self.routes[id, position] = _route(scene, devices, at, step, given, tensor)

    def observe_earlier(self, scene: Scene, devices: Devices, ids: list[int]) -> None:
        for id in ids:
            inputs = enumerate(_native.Step(id).inputs)
            alive = {at: scene.tensors_by_step.get(given.step) for at, given in inputs}
            self.observe(scene, devices, id, {at: t for at, t in alive.items() if t is not None})

    def network(self, ids: list[int]) -> Network:
        return Network({id: self._vertex(id) for id in ids})

    def _vertex(self, id: int) -> Vertex:
        step = _native.Step(id)
        maker, inputs = self._makers.get(id) or Maker(stays_on_cpu=True), step.inputs
        has_index = step.function in _ANY_DEVICE and any(each.position == 0 for each in inputs)
        links = [Link(route, step.count, step.bytes) for route in maker.leaders]
        for position, given in enumerate(() if maker.ignores_inputs else inputs):
            is_free = (
                not given.is_written
                and step.kind != "fault"
                and (
                    (given.position == 0 and step.function in _ANY_DEVICE)
                    or step.function == "copy_"
                    or (step.function == "__setitem__" and not has_index)
                    or (
                        given.is_scalar
                        and step.function not in _NEED_ALL_ON_ONE
                        and not all(each.is_scalar for each in inputs)
                    )
                )
            )
            route = self.routes.get((id, position)) or Route(given.step)
            # Such as a gradient in an optimizer's step, which follows its parameter.
            if not step.is_direct and not route.gates and _native.Step(given.step).kind == "unseen":
                is_free |= step.kind != "fault" and len(inputs) > 1
            links.append(Link(route, given.count, given.bytes, is_free, given.is_written))
        stays_on_cpu = (
            maker.stays_on_cpu
            or not links
            or not step.has_all_inputs
            or step.kind == "host read"
            or step.function in _CPU_ONLY
            or (step.kind == "write" and step.draws)  # The GPU would draw other numbers.
        )
        is_fault = step.kind == "fault"
        return Vertex(
            **vars(replace(maker, stays_on_cpu=stays_on_cpu and not is_fault)),
            line=(step.span or ("", 0))[:2],
            count=step.count,
            bytes=step.bytes,
            links=links,
            is_fault=is_fault,
            shares_array=step.shares_array,
            gradient_bytes=step.gradient_bytes,
            is_assignment=step.function == "__setitem__",
        )


def _route(
    scene: Scene,
    devices: Devices,
    at: Running | None,
    step: _native.Step,
    given: _native.Input,
    tensor: Any,
) -> Route:
    router = Router(scene, devices, tensor, given)
    is_live = at is not None and scene.running_in(at.statement.scope)
    for start in [at] if at and is_live else scene.running:
        position = given.position if step.is_direct and start is at else None
        if operand := router.find_operand(start, position):
            router.follow(start, operand, position is not None)
            break
    route = router.route
    if not is_live:  # The gates at this other use are not on the way.
        route.gates[:] = [gate for gate in route.gates if gate.line]
    selves = [(frame.code.co_name, frame.instance) for frame in scene.frames]
    # Weights are built and drawn before their module is moved.
    is_early = any(name == "__init__" and is_module(each) for name, each in selves)
    if not (is_early or (step.draws and given.is_written)):
        is_likely = isinstance(tensor, nn.Parameter) or any(is_module(each) for _, each in selves)
        if (is_likely or step.kind == "fault") and (owner := owner_for_hint(scene.frames, tensor)):
            modules.add_gates(scene, devices, owner, route)
    return route
