"""The gates at the expression that has made a tensor, and what decides that expression's device."""

import ast
import inspect
from types import FunctionType
from typing import Any

import torch

from _devguard import _native
from _devguard.causes.devices import MOVE, TENSOR, Devices, Spelling, as_device, device_of
from _devguard.causes.gates import NOT_GIVEN, Gate, Maker, Runs
from _devguard.causes.leaders import followed, pass_device
from _devguard.causes.routes import Router
from _devguard.causes.scene import Running, Scene, paths_in, tensors_in
from _devguard.objects.values import fields, is_gpu_tensor, is_tensor
from _devguard.source import edits, flow, index

# In tenths of an edit.
AS_ARGUMENT, INSIDE_EXPRESSION, AFTER_DOWNLOADS, UNDOES_DOWNLOAD = -2, 1, 3, 6
INSTEAD_OF_TABLE = 7

_FACTORIES = {
    *("arange", "as_tensor", "asarray", "empty", "eye", "full", "linspace", "logspace", "ones"),
    *("tensor", "zeros", "tril_indices", "triu_indices", "hann_window", "hamming_window"),
    *("blackman_window", "bartlett_window", "kaiser_window"),
}
_CASTS = {"BFloat16Tensor": "bfloat16"} | {
    f"{name.title()}Tensor": name
    for name in ("long", "int", "short", "float", "double", "half", "bool", "byte", "char")
}


def _takes_device(callee: object) -> bool:
    if issubclass(type(callee), type):
        if issubclass(callee, torch.nn.Module):  # type: ignore[arg-type]
            return False  # Its weights would be drawn on the GPU.
        callee = inspect.getattr_static(callee, "__init__")
    return type(callee) is FunctionType and "device" in inspect.signature(callee).parameters


class _Reader:
    def __init__(self, scene: Scene, devices: Devices, step: _native.Step, at: Running) -> None:
        self.scene, self.devices, self.step, self.at = scene, devices, step, at
        self.file, self.node = at.file, at.statement.focus
        self.maker = Maker(is_in_layer=scene.is_in_forward(at))
        targets = (n for n in at.statement.expressions() if index.is_path(n))
        named = (n for n in targets if flow.value_of(self.file, n) is self.node)
        self.subject = (
            ast.unparse(next(named, self.node)) if isinstance(self.node, ast.expr) else ""
        )

    def add(self, patch: edits.Patch, blemish: int, **more: Any) -> None:
        if patch:
            gate = Gate(patch, self.subject, blemish, is_in_layer=self.maker.is_in_layer, **more)
            self.maker.gates.append(gate)

    def move_after(self, statement: ast.stmt) -> tuple[edits.Patch, int]:
        first, name = self.file.neighbour(statement, 1), self.subject
        return self.devices.insert_move(self.file, first, name, f"{name} = {name}{MOVE}")

    def lead_by(self, node: ast.expr) -> None:
        for _, tensor in tensors_in(self.at.value(node)):
            if tensor.is_cpu and tensor.dim():
                route = Router(self.scene, self.devices, tensor).follow(self.at, node, True)
                self.maker.leaders.append(route)

    def read_library_call(self, call: ast.Call) -> None:
        takes_it = _takes_device(self.at.value(call.func)) and not index.keyword_of(call, None)
        if chooser := call if takes_it else self._built_for_cpu(call):
            spelling = self.devices.at(self.file, chooser)
            self.subject = f"{index.function_name(chooser)}()"
            patch = edits.set_keyword(self.file, chooser, "device", spelling.device)
            self.add(patch, spelling.blemish, cause=NOT_GIVEN)
            self.maker.stays_on_cpu = True
        elif not self.step.inputs:
            # A library makes its own tensors on the device of those that it is given.
            for path in (p for node in self.at.statement.operands()[1:] for p in paths_in(node)):
                self.lead_by(path)

    def _built_for_cpu(self, call: ast.Call) -> ast.Call | None:
        """The call that has built the called object, if that sends its inputs to the CPU."""
        for holder in call.func, getattr(call.func, "value", call.func):
            built = flow.only_value(self.file, holder)
            if as_device(fields(self.at.value(holder)).get("device")) == "cpu" and isinstance(
                built, ast.Call
            ):
                return built if _takes_device(self.at.value(built.func)) else None
        return None

    def read_download(self, call: ast.Call) -> None:
        file, device = self.file, index.device_argument(call)
        if self.step.function == "type" and call.args:
            legacy = ast.unparse(call.args[0])
            name = getattr(self.at.value(call.args[0]), "__name__", "") or legacy
            if cast := next((c for kind, c in _CASTS.items() if kind in name + legacy), None):
                cause = f"left the GPU because {legacy} is a CPU type"
                self.add(edits.drop_method(file, call, f".{cast}()"), AS_ARGUMENT, cause=cause)
        elif device and (leader := followed(self.at, device)):
            self.lead_by(leader)
        elif device or index.function_name(call) == "cpu":
            spelling = self.devices.at(file, call)
            patch = (
                edits.replace_node(file, device, spelling.device)
                if device
                else edits.drop_method(file, call)
            )
            self.maker.gates += pass_device(self.scene, self.devices, self.at, device)
            self.add(patch, UNDOES_DOWNLOAD, cause="is put on the CPU")

    def read_factory(self, call: ast.Call) -> bool:
        """Returns whether a move may still follow it."""
        file, name = self.file, self.step.function
        device, spelling = index.keyword_of(call, "device"), self.devices.at(file, call, True)
        if device and (leader := followed(self.at, device)):
            self.lead_by(leader)
            return False
        if device and not isinstance(device, ast.Constant):
            self.maker.gates += pass_device(self.scene, self.devices, self.at, device)
            if device_of(self.at, device) != "cpu":
                return False
        cause = f"comes from a call of {name}() with {'the wrong' if device else 'no'} device"
        is_bound = any(
            index.keyword_of(call, key) for key in ("generator", "pin_memory", "out", None)
        )
        needs_gradient = index.keyword_of(call, "requires_grad")
        if spelling.blemish > TENSOR and (partner := self._partner(call)):
            spelling = Spelling(TENSOR, f"{partner}.device")
        if name in _FACTORIES and not is_bound and not self.step.shares_array:
            runs = Runs.WHEN_MADE if name in ("tensor", "as_tensor", "asarray") else Runs.NEVER
            patch = edits.set_keyword(file, call, "device", spelling.device)
            self.add(patch, spelling.blemish + AS_ARGUMENT, cause=cause, runs=runs)
            return False
        if needs_gradient or self.step.draws:
            # A GPU would draw other numbers, and a moved copy is no leaf.
            flag = file.text_of(needs_gradient).removeprefix("True") if needs_gradient else None
            suffix = spelling.move + f".requires_grad_({flag})" * (flag is not None)
            patch = edits.set_keyword(file, call, "requires_grad", "") + edits.append(
                file, call, suffix
            )
            self.add(
                patch, spelling.blemish + self.blemish_of_place(), cause=cause, runs=Runs.WHEN_MADE
            )
            return False
        return True

    def _partner(self, call: ast.Call) -> str:
        """The input of a layer that the result meets. It has to be moved too, before the layer."""
        outer = self.file.parents[call]
        paths = paths_in(outer) if isinstance(outer, ast.BinOp) and self.at.is_in_layer else ()
        for name in (n for path in paths for n in ast.walk(path) if isinstance(n, ast.Name)):
            is_given = all(isinstance(b, ast.arg) for b in flow.definitions(self.file, name))
            if is_given and is_tensor(self.at.value(name)):
                return name.id
        return ""

    def read_assignment(self) -> None:
        """A variable of its own that is filled piece by piece can move once it is full."""
        file, target = self.file, getattr(self.node, "value", None)
        sources = (path for node in self.at.statement.operands()[2:] for path in paths_in(node))
        self.maker.is_fed_by_gpu = any(is_gpu_tensor(self.at.value(path)) for path in sources)
        bindings = flow.definitions(file, target) if isinstance(target, ast.Name) else []
        if len(bindings) != 1 or not isinstance(
            value := flow.value_of(file, bindings[0]), ast.Call
        ):
            return
        name, first = flow.name_of(bindings[0]), file.statement(bindings[0])
        writes = [read for read in flow.reads(file, bindings[0]) if flow.is_written(file, read)]
        around = (
            n
            for n in file.ancestors(max(writes, key=index.start_of, default=first))
            if isinstance(n, ast.stmt)
        )
        last = next((n for n in around if file.block(n) is file.block(first)), None)
        if last and not any(is_tensor(self.at.value(path)) for path in paths_in(value)):
            self.subject = name
            patch, blemish = self.move_after(last)
            self.add(patch, blemish + AFTER_DOWNLOADS * self.maker.is_fed_by_gpu, runs=Runs.ONCE)

    def read_fault(self) -> None:
        match self.node:
            case ast.Subscript(_, key, ast.Load()) if self.step.is_direct and index.is_path(key):
                if is_gpu_tensor(tensor := self.at.value(key)):
                    self.maker.index_download = Gate(
                        edits.append(self.file, key, ".cpu()"),
                        ast.unparse(key),
                        INSTEAD_OF_TABLE,
                        size=tensor.nbytes,
                        cause="indexes a tensor that is needed on the CPU",
                    )

    def add_move(self) -> None:
        """A program that moves under an `if` gets a statement there, and no condition inline."""
        file, spelling = self.file, self.devices.at(self.file, self.node)
        patch, blemish = edits.append(file, self.node, spelling.move), spelling.blemish
        match file.parents[self.node]:
            case ast.Assign([target]) as statement if spelling.condition and index.is_path(target):
                own = self.move_after(statement)
                patch, blemish = own if own[0] else (patch, blemish)
        self.add(patch, blemish + self.blemish_of_place(), runs=Runs.WHEN_MADE)

    def blemish_of_place(self) -> int:
        is_inside = isinstance(
            self.file.parents[self.node], ast.Attribute | ast.BinOp | ast.Subscript
        )
        return INSIDE_EXPRESSION * is_inside

    def read(self) -> None:
        node, step, parent = self.node, self.step, self.file.parents[self.node]
        call = self.at.statement.call
        is_iterated = (
            isinstance(node, ast.For | index.Comprehension) or getattr(parent, "iter", None) is node
        )
        is_builtin = call is not None and flow.qualified(self.file, call.func).startswith(
            "builtins."
        )
        if is_iterated or is_builtin:
            # A loader's collation, or a call that map() has made.
            self.maker.stays_on_cpu = not step.is_direct
        elif step.kind == "host read":
            if call and step.is_direct and (method := index.method_call(call)):
                patch = edits.append(self.file, method[0], ".cpu()")
                cause = "goes to numpy, which needs it on the CPU"
                self.maker.download = Gate(
                    patch, ast.unparse(method[0]), 0, Runs.WHEN_USED, cause=cause
                )
        elif step.function == "__setitem__":
            self.read_assignment()
        elif call and not step.is_direct:
            self.read_library_call(call)
        elif call and (step.kind == "download" or index.function_name(call) == "cpu"):
            # After a repair, .cpu() copies a tensor that is on the CPU already.
            self.maker.ignores_inputs = step.kind != "download"
            self.read_download(call)
        elif (
            isinstance(node, ast.expr) and not isinstance(parent, ast.Expr) and step.kind != "part"
        ):
            # The legacy types, such as torch.FloatTensor, also choose the CPU.
            self.maker.stays_on_cpu = (
                step.function == "type" and "Tensor" in ast.unparse(node).rpartition(".type(")[2]
            )
            # A write returns its target, which others may hold too.
            is_own = step.kind != "write" or isinstance(
                (index.method_call(node) or [None])[0], ast.Call
            )
            if is_own and (step.inputs or not call or self.read_factory(call)):
                self.add_move()


def read(scene: Scene, devices: Devices, step: _native.Step) -> Maker:
    statement = index.statement_at(step.span)
    if statement is None or not index.is_editable(statement.source.file):
        return Maker(stays_on_cpu=True)
    reader = _Reader(scene, devices, step, scene.at(statement.source, statement.focus))
    if step.kind == "fault":
        reader.read_fault()
    elif step.kind != "unseen":
        reader.read()
    return reader.maker
