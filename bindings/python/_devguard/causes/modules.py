"""The gates for a tensor that is the state or an attribute of a module."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from _devguard import _native
from _devguard.causes.buffers import register_buffer
from _devguard.causes.devices import INVENTED, MOVE, OWN, Devices, has_move, may_be_no_tensor
from _devguard.causes.gates import Gate, Route
from _devguard.causes.rebinding import join_of
from _devguard.causes.scene import Running, Scene, mentions
from _devguard.objects.keys import masked_attributes
from _devguard.objects.ownership import Holder, Member, Owner, contents, state_of
from _devguard.objects.values import OVERWRITE_BUFFERS, fields, is_module
from _devguard.parsing import parse_expression
from _devguard.source import edits, flow, index
from _devguard.source.index import Source

# In tenths of an edit.
REGISTERS, MOVES_MODULE, LATER, IN_CALL, AT_EACH_CALL = -6, -6, 3, 8, 14

LEFT_BEHIND = 'is a plain attribute, so .to("cuda") left it behind'
_INITIALIZERS = re.compile(r"apply|(\w+_)?(normal|uniform)_|(bernoulli|random|orthogonal|sparse)_")
# For each kind of plain container: the class that registers it, and how to move what it holds.
_CONTAINERS = {
    Holder.PLAIN_LIST: ("ModuleList", "[m{move} for m in {name}]"),
    Holder.PLAIN_DICT: ("ModuleDict", "{{k: m{move} for k, m in {name}.items()}}"),
    Holder.PARAMETER_LIST: ("ParameterList", ""),
    Holder.PARAMETER_DICT: ("ParameterDict", ""),
    Holder.LIST_OF_LISTS: ("ModuleList", "[[m{move} for m in row] for row in {name}]"),
    Holder.NESTED_CONTAINER: ("", ""),
}


def references(scene: Scene, member: Member) -> Iterator[tuple[Running, str]]:
    """Each way in which the user's running code can name the module, from the outermost in."""
    for running in reversed(scene.running):
        variables = running.frame.variables().items()
        for ancestor in member.lineage():
            path = member.path_from(ancestor)
            for name, value in variables:
                if value is ancestor.module:
                    yield running, name + path
        for name, value in variables:
            if not is_module(value) and not issubclass(type(value), type | type(ast)):
                for ancestor in member.lineage():
                    held = (key for key, item in fields(value).items() if item is ancestor.module)
                    yield from ((running, f"{name}.{k}{member.path_from(ancestor)}") for k in held)


def name_of(scene: Scene, owner: Owner) -> str:
    """By the user's variable if there is one, and otherwise by the outermost module's class."""
    name = type(owner.root.module).__name__ + owner.member.path_from(owner.root)
    for running, reference in references(scene, owner.member):
        if not running.is_in_layer:
            name = reference
            break
    return masked_attributes(name + owner.step, [m.module for m in owner.member.lineage()])


class _Reader:
    def __init__(self, scene: Scene, devices: Devices, owner: Owner, route: Route) -> None:
        self.scene, self.devices, self.owner, self.route = scene, devices, owner, route
        self.name = name_of(scene, owner)
        self.step = _native.Step(_native.step_of(owner.tensor))
        while self.step.kind == "write" and self.step.inputs:
            self.step = _native.Step(self.step.inputs[0].step)
        self.made = index.statement_at(self.step.span)

    def add(self, patch: edits.Patch, blemish: int) -> None:
        self.route.gates += [
            Gate(patch, self.name, blemish, cause=self.route.note, is_state=True)
        ] * bool(patch)

    def spelt(self, member: Member) -> Iterator[tuple[Running, str]]:
        """Without those that would show a key."""
        modules = [each.module for each in member.lineage()]
        return (
            r for r in references(self.scene, member) if masked_attributes(r[1], modules) == r[1]
        )

    def add_before_running(self, member: Member, step: str, pattern: str, blemish: int) -> None:
        """As far out of the loops as the name keeps its value."""
        for running, reference in self.spelt(member):
            file, statement, name = running.file, running.statement.node, reference + step
            # A call that is given the model may be the one that moves it, as a trainer's fit() is.
            given = (running.value(node) for node in running.statement.operands()[1:])
            if step and any(value is self.owner.root.module for value in given):
                continue
            bindings = flow.reaching(file, re.split(r"\W", name)[0], statement)[0]
            while (
                (loop := flow.loop_around(file, statement))
                and not step
                and not any(file.contains(loop, b) for b in bindings)
            ):
                statement = loop
            spelling = self.devices.for_statement(file, statement)
            text = spelling.statement(pattern.format(name=name, move=MOVE))
            patch = edits.insert_before(file, statement, text)
            self.add(patch, blemish + spelling.blemish)
            if patch and spelling.blemish < INVENTED:
                break

    def add_move_at(self, file: Source, target: ast.AST, extra: int = 0) -> None:
        """Where the module is built, or after the lines that draw its weights on the CPU."""
        value, statement = flow.value_of(file, target), file.statement(target)
        name, extra = ast.unparse(target), extra + MOVES_MODULE
        first = later = file.neighbour(statement, 1)
        for _ in range(flow.MAX_LINKS):
            calls = index.calls_in(later) if later else []
            if later is None or any(ast.unparse(call.func) == name for call in calls):
                break
            draws = mentions(later, name) and any(
                _INITIALIZERS.fullmatch(index.function_name(c)) for c in calls
            )
            later = file.neighbour(later, 1)
            if draws:
                first, value = later, None
        patch, blemish = self.devices.insert_move(file, first, name, name + MOVE)
        self.add(patch, extra + blemish + 1)
        if value is not None:
            spelling = self.devices.at(file, value)
            self.add(edits.append(file, value, spelling.move), extra + spelling.blemish)
            if spelling.blemish >= INVENTED and isinstance(value, ast.Call):
                self._add_in_builder(file, value)

    def _add_in_builder(self, file: Source, call: ast.Call) -> None:
        """The function that returns the module may know the device, which its caller does not."""
        if (found := flow.callee(file, call)) and len(results := index.returns_of(*found)) == 1:
            home, result = found[0], results[0].value
            if isinstance(result, ast.Name):
                self.add_where_built(self.scene.at(home, result), result.id)
            elif result and not index.moved(result):
                spelling = self.devices.at(home, result)
                self.add(edits.append(home, result, spelling.move), MOVES_MODULE + spelling.blemish)

    def add_where_built(self, running: Running, reference: str, is_original: bool = False) -> bool:
        """Returns whether the reference leads to an assignment that has left the module behind."""
        file, node = running.file, running.statement.node
        holder, _, attribute = reference.rpartition(".")
        found: list[tuple[Source, Any]]
        if reference.isidentifier():
            bindings = flow.reaching(file, reference, node)[0]
            # An optional wrapper around it leaves the module that was built before.
            built = [b for b in bindings if not mentions(flow.value_of(file, b), reference)]
            found = [(file, b) for b in built or bindings if not isinstance(b, ast.arg)]
            if len(found) > 1:
                first = join_of(file, [b for _, b in found], node)
                patch, blemish = self.devices.insert_move(file, first, reference, reference + MOVE)
                self.add(patch, MOVES_MODULE + blemish + is_original)
                return bool(patch)
        else:
            value = running.value(parse_expression(holder or "None"))
            found = (
                index.attribute_assignments(type(value), attribute) if not is_module(value) else []
            )
            # Of several branches, the one that builds this class has run.
            kind = type(running.value(parse_expression(reference))).__name__
            found = [(f, t) for f, t in found if f"{kind}(" in f.text_of(f.statement(t))] or found
        if len(found) != 1 or index.moved(flow.value_of(*found[0])):
            return False
        made, (home, target) = self.made, found[0]
        if (
            made
            and not is_original
            and made.source is home
            and home.scope(made.node) is home.scope(target)
            and made.line > target.lineno
        ):
            return False  # The layer has joined it since.
        self.add_move_at(home, target, is_original)
        return True

    def _add_for_original(self) -> None:
        """A copy is where its original was."""
        match self.made and self.made.focus:
            case ast.Call(function, [original, *_]) if self.made and index.is_path(original):
                file = self.made.source
                if flow.qualified(file, function) == "copy.deepcopy":
                    self.add_where_built(self.scene.at(file, original), ast.unparse(original), True)

    def read_state(self) -> None:
        owner = self.owner
        lineage = [m for m in owner.member.lineage() if any(self.spelt(m))] or [owner.member]
        behind = [m for m in lineage if all(t.is_cpu for t in state_of(m.module))]
        member = behind[0] if behind else owner.member
        # If more of the model is on the CPU, such as each layer's adapter, it all moves.
        left = [sum(t.is_cpu for t in state_of(m.module)) for m in (member, lineage[0])]
        reference = next((name for _, name in self.spelt(member)), "a module")
        gpu = self.devices.gpu if ":" in self.devices.gpu else "the GPU"
        self.route.note = f"belongs to {reference}, which was not moved to {gpu}"
        step, made, is_downloaded = self.step, self.made, self.step.kind == "download"
        if left[0] < left[1] or not behind:
            member = lineage[0]
        elif not is_downloaded and not any(self.add_where_built(*r) for r in self.spelt(member)):
            # A layer that has joined its model after that was moved.
            match made:
                case index.Statement(node=ast.Assign([target, *_], value), source=file):
                    if made.focus is value and index.is_editable(file.file) and not step.is_direct:
                        self.add_move_at(file, target)
        if member in behind:
            self._add_for_original()
        self.add_before_running(member, "", "{name}{move}", MOVES_MODULE + LATER + 4)

    def assignment(self, holder: nn.Module, name: str) -> tuple[Source, Any] | None:
        """The statement of the constructor that sets the attribute, unless a method has since."""
        found = index.attribute_assignments(type(holder), name)
        own = [(f, t) for f, t in found if getattr(f.scope(t), "name", "") == "__init__"]
        own = [(f, t) for f, t in own if isinstance(f.parents[t], ast.Assign | ast.AnnAssign)]
        latest = [(f, t) for f, t in found if self.made and f.statement(t) is self.made.node]
        own = [each for each in own if each in latest] if latest else own
        return own[0] if len(own) == 1 and index.Statement(*own[0]).fills_lines else None

    def read_attribute(self, holder: nn.Module, name: str) -> None:
        self.route.note = LEFT_BEHIND
        for gate in self.route.gates:
            gate.blemish += AT_EACH_CALL * (not gate.line)
        movers = (getattr(vars(cls).get("to"), "__code__", None) for cls in type(holder).__mro__)
        if any(code and name in code.co_names for code in movers):
            # The class's own to() takes it along, if that is ever called.
            any(self.add_where_built(*each) for each in self.spelt(self.owner.member))
        found = self.assignment(holder, name)
        if found and may_be_no_tensor(*found):
            return  # A buffer takes only tensors and None, and a number has no .to().
        modules = [member.module for member in self.owner.member.lineage()]
        modules += filter(is_module, (frame.instance for frame in self.scene.frames))
        is_overwritten = any(
            c.__name__ in OVERWRITE_BUFFERS for m in modules for c in type(m).__mro__
        )
        # Module.to() would replace a buffer by a non-leaf, which never trains.
        if self.owner.tensor.requires_grad:
            return
        if found and not is_overwritten:
            assignment: Any = found[0].statement(found[1])
            # A constructor that knows the device places its own tensors, and may never be moved.
            places_own = self.devices.at(*found).blemish == OWN and has_move(
                found[0].scope(found[1])
            )
            self.add(
                register_buffer(found[0], assignment),
                LATER if places_own else REGISTERS,
            )
        if is_overwritten:
            # from_pretrained runs the constructor on no real device, and ranks have their own GPUs.
            self.route.step = 0
            self.route.gates[:] = [gate for gate in self.route.gates if not gate.line]
        member = self.owner.member
        own = [r for r in self.spelt(member) if r[0].frame.instance is holder]
        for running, reference in own[-1:]:
            file, node, path = running.file, running.statement.node, f"{reference}.{name}"
            spelling = self.devices.at(file, node, True)
            text = spelling.statement(f"{path} = {path}{MOVE}")
            self.add(edits.insert_before(file, node, text), IN_CALL + spelling.blemish)
        if not own:
            self.add_before_running(member, f".{name}", "{name} = {name}{move}", LATER)

    def read_container(self, holder: nn.Module, name: str) -> None:
        owner = self.owner
        container, pattern = _CONTAINERS[owner.holder]
        items = [item for _, item in contents(fields(holder)[name])]
        layers = list(filter(is_module, items))
        state = [owner.tensor, *(tensor for layer in layers for tensor in state_of(layer))]
        weights = [tensor for tensor in state if issubclass(type(tensor), nn.Parameter)]
        # A program may hide layers on purpose, as it does a frozen teacher. Registering them would
        # change their mode and the checkpoint's keys.
        is_training = (
            torch.is_grad_enabled()
            and (not weights or any(weight.requires_grad for weight in weights))
            and all(fields(module).get("training") for module in [holder, *layers])
        )
        is_nested = owner.holder in (Holder.LIST_OF_LISTS, Holder.NESTED_CONTAINER)
        kind = "nested plain containers" if is_nested else f"a plain {container[-4:].lower()}"
        self.route.note = f"sits in {kind}, which .to() and .parameters() do not see"
        found = self.assignment(holder, name)
        if is_nested:
            self.route.note += (
                ".\nTo be trained and saved, each level has to be an nn.ModuleList or an "
                "nn.ModuleDict"
            )
        elif not (is_training and found):
            self.route.note += f".\nIf it is meant to be trained and saved, use an nn.{container}"
        # Anything else among the layers, such as a function, can be neither moved nor registered.
        if pattern and not all(is_module(item) or type(item) in (list, tuple) for item in items):
            return
        if pattern:
            member = next(m for m in owner.member.lineage() if m.module is holder)
            self.add_before_running(member, f".{name}", "{name} = " + pattern, AT_EACH_CALL)
        if is_training and found and container and (value := flow.value_of(*found)):
            cls = f"{flow.spelling_of(found[0], 'torch.nn', value) or 'torch.nn'}.{container}"
            ends = (f"{cls}(map({cls}, ", "))") if is_nested else (f"{cls}(", ")")
            self.add(edits.wrap(found[0], value, *ends), REGISTERS)


def add_gates(scene: Scene, devices: Devices, owner: Owner, route: Route) -> None:
    """`route` has the gates at the use, which only suit a tensor that is no layer's state."""
    reader = _Reader(scene, devices, owner, route)
    if owner.holder not in (Holder.PLAIN_ATTRIBUTE, Holder.PARAMETER_LIST, Holder.PARAMETER_DICT):
        route.gates.clear()
    if owner.holder != Holder.PLAIN_ATTRIBUTE:
        route.step, route.host_uses = 0, set()
    if owner.holder == Holder.DERIVED_ATTRIBUTE:
        route.note = (
            "is only brought up to date when its module is called.\n"
            "Call the module, or use torch.nn.utils.parametrize, which computes it on every access"
        )
    elif owner.hidden_by is None:
        reader.read_state()
    elif owner.holder == Holder.PLAIN_ATTRIBUTE:
        reader.read_attribute(*owner.hidden_by)
    else:
        reader.read_container(*owner.hidden_by)
