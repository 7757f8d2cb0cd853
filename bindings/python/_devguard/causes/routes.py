"""Follows one operand back through variables and calls, for as long as they hold its memory."""

import ast
from typing import Any

from _devguard import _native
from _devguard.causes import host_uses
from _devguard.causes.devices import (
    MOVE,
    Devices,
    device_of,
    gpu_test_around,
    has_move,
    may_be_no_tensor,
)
from _devguard.causes.gates import Gate, Route, Runs
from _devguard.causes.leaders import device_named_by, followed, pass_device
from _devguard.causes.rebinding import join_of, rebinding
from _devguard.causes.scene import Running, Scene, paths_in, tensors_in
from _devguard.objects.values import (
    fields,
    is_frozen,
    is_module,
    is_tensor,
    same_memory,
)
from _devguard.source import edits, flow, index
from _devguard.source.edits import Patch
from _devguard.source.frames import MISSING

# In tenths of an edit.
BESIDE_OWN_MOVES, AFTER_BRANCHES, MEANT_TO_MOVE = -1, -3, -8
AT_USE, AT_PARAMETER, OF_LEAF = 2, 4, 8


class Router:
    def __init__(
        self, scene: Scene, devices: Devices, tensor: Any, given: _native.Input | None = None
    ) -> None:
        """`given` is the use that the route leads to. A write has since replaced its step."""
        self._scene, self._devices, self._tensor = scene, devices, tensor
        self._is_written = given is not None and given.is_written
        self.route = Route(given.step if given else _native.step_of(tensor))
        self._step = _native.Step(self.route.step)
        self._made = index.statement_at(self._step.span)
        self._seen: set[ast.AST] = set()

    def holds(self, value: object) -> bool:
        return any(same_memory(item, self._tensor) for _, item in tensors_in(value))

    def _has_made(self, at: Running, node: ast.AST) -> bool:
        if self._made is None:
            return False
        callee = flow.callee(at.file, node) if isinstance(node, ast.Call) else None
        return self._made.source.contains(node, self._made.focus) or (
            callee is not None and self._made.source.contains(callee[1], self._made.focus)
        )

    def _is_maker(self, node: ast.AST) -> bool:
        """Whether the node is the very expression or statement that has made the tensor."""
        return self._made is not None and node in (self._made.focus, self._made.node)

    def carries(self, at: Running, node: ast.AST) -> bool:
        return self._has_made(at, node) or any(self.holds(at.value(p)) for p in paths_in(node))

    def find_operand(self, at: Running, position: int | None) -> ast.expr | None:
        """`position` is known if the user's own expression has made the call."""
        operands, focus = at.statement.operands(), at.statement.focus
        if position is not None and (argument := at.statement.argument(position)):
            # A reflected operator takes its operands the other way round.
            is_operator = isinstance(focus, ast.BinOp | ast.Compare)
            if (
                not is_operator
                or self.carries(at, argument)
                or not any(self.carries(at, node) for node in operands)
            ):
                return argument
        same = (node for node in operands if at.value(node) is self._tensor)
        return next(same, None) or next((n for n in operands[::-1] if self.carries(at, n)), None)

    def follow(self, at: Running, operand: ast.expr, is_whole: bool) -> Route:
        """`is_whole` if the operand's value is known to be the tensor, and not to hold it."""
        self._expression(at, operand, is_whole, None)
        # A write to a moved copy would be lost, unless nothing has seen the original.
        if self._is_written:
            self.route.gates[:] = [
                g for g in self.route.gates if g.runs in (Runs.WHEN_MADE, Runs.NEVER)
            ]
        return self.route

    def _add(
        self,
        at: Running,
        patch: Patch,
        subject: str,
        blemish: int,
        binding: ast.AST | None,
        value: object,
    ) -> Gate:
        """`binding` is None for a gate at a use."""
        file = at.file
        gate = Gate(patch, subject, blemish, Runs.WHEN_USED, _bytes_of(value))
        gate.has_gradient = self._tensor.requires_grad
        gate.is_in_layer = self._scene.is_in_forward(at)
        if binding is not None:
            statement = file.statement(binding)
            gate.line = statement.lineno
            is_for = isinstance(statement, ast.For | ast.AsyncFor)
            if self._is_maker(statement) or (is_for and self._step.kind == "unseen"):
                gate.runs = Runs.WHEN_MADE
            elif not (is_for or isinstance(binding, ast.arg) or flow.loop_around(file, statement)):
                if file.scope(statement) is file.tree:
                    gate.runs = Runs.ONCE
                # A part, or what a layer is given, may be another one on each call.
                elif gate.size >= self._step.bytes and not gate.is_in_layer:
                    gate.runs = Runs.AT_MOST_WHEN_MADE
            if isinstance(binding, flow.Binding):
                gate.readers = {(file.file, read.lineno) for read in flow.reads(file, binding)}
            nearby = (file.neighbour(statement, step) for step in (-1, 0, 1))
            if any(isinstance(each, ast.Assign) and has_move(each) for each in nearby):
                gate.blemish += BESIDE_OWN_MOVES
            gate.blemish += AFTER_BRANCHES * bool(gpu_test_around(file, statement))
        if patch:
            self.route.gates.append(gate)
        return gate

    def _expression(
        self, at: Running, node: ast.expr, is_whole: bool, binding: ast.AST | None
    ) -> None:
        """`binding` is the variable that gets the expression's value."""
        file, value = at.file, at.value(node)
        if node in self._seen or len(self._seen) > flow.MAX_LINKS:
            return
        self._seen.add(node)
        if may_be_no_tensor(file, node):
            self.route.gates.clear()
            is_whole &= isinstance(node, ast.IfExp)
        elif value is not MISSING:
            is_whole = is_tensor(value)
        if isinstance(node, ast.IfExp | ast.List | ast.Tuple):
            parts = [node.body, node.orelse] if isinstance(node, ast.IfExp) else node.elts
            parts = [each for each in parts if self.carries(at, each)]
            # If both branches have the memory, one of them is not enough.
            for part in parts[:1] if len(parts) == 1 or not isinstance(node, ast.IfExp) else ():
                is_item = self._is_maker(part) and self._step.is_direct
                self._expression(
                    at, part, is_whole if isinstance(node, ast.IfExp) else is_item, binding
                )
            return
        if self._is_put_on_cpu(at, node):
            return
        is_placed = isinstance(node, ast.Call) and index.keyword_of(node, "device")
        if is_whole and not is_placed and not isinstance(node, ast.Starred | index.Comprehension):
            spelling, is_leaf = self._devices.at(file, node), _is_leaf(self._tensor)
            blemish = spelling.blemish + AT_USE * (binding is None) + OF_LEAF * is_leaf
            subject = ast.unparse(binding if isinstance(binding, ast.expr) else node)
            moved = at.value(binding) if isinstance(binding, ast.expr) else value
            # The stray may be a view of the leaf, whose gradient would then stay None.
            if not (binding and (is_leaf or (is_tensor(moved) and _is_leaf(moved)))):
                self._add(
                    at, edits.append(file, node, spelling.move), subject, blemish, binding, moved
                )
        for call in (call for call in index.calls_in(node) if call is not node):
            is_gradient = flow.qualified(file, call.func) == "torch.autograd.grad"
            if (is_gradient or self.carries(at, call)) and self._is_put_on_cpu(at, call):
                return
        # Names in the expression that has made it may have got the tensor only since.
        paths = () if self._made and file.contains(node, self._made.focus) else paths_in(node)
        if path := next((p for p in paths if self.holds(at.value(p))), None):
            if path is not node and is_tensor(at.value(path)) and not is_whole:
                self._expression(at, path, True, None)
            else:
                self._path(at, path)
        if binding is not None and host_uses.follows_writes(at, node, binding):
            self.route.step = 0
            del self.route.gates[sum(g.runs is Runs.WHEN_USED for g in self.route.gates) :]

    def _is_put_on_cpu(self, at: Running, node: ast.expr) -> bool:
        """A move that has changed nothing does not show in the history."""
        receiver, method = index.method_call(node) or (node, "")
        device = device_named_by(at, node)
        leader = device and (device if is_tensor(at.value(device)) else followed(at, device))
        if leader and at.value(leader).is_cpu:
            other = Router(self._scene, self._devices, at.value(leader)).follow(at, leader, False)
            self.route.step, self.route.host_uses = other.step, other.host_uses
            self.route.gates += [gate for gate in other.gates if gate.line]
            return True
        is_to_cpu = method == "cpu" or (device and device_of(at, device) == "cpu")
        if not is_to_cpu or not isinstance(node, ast.Call) or self._is_maker(node):
            return False
        spelling = self._devices.at(at.file, node)
        patch = (
            edits.replace_node(at.file, device, spelling.device)
            if device
            else edits.drop_method(at.file, node, spelling.move)
        )
        self.route.step = 0
        self.route.gates.clear()
        gate = self._add(at, patch, ast.unparse(receiver), spelling.blemish, None, None)
        gate.cause = "is put on the CPU"
        self.route.gates += pass_device(self._scene, self._devices, at, device)
        return True

    def _path(self, at: Running, path: ast.expr) -> None:
        if isinstance(path, ast.Name):
            return self._variable(at, path)
        inner: Any = getattr(path, "value", None)
        owner = at.value(inner)
        if isinstance(path, ast.Subscript) or is_tensor(owner) or rebinding(owner):
            return self._path(at, inner)
        found = index.attribute_assignments(type(owner), getattr(path, "attr", ""))
        if found and not is_module(owner):
            self._held_by(owner, found, getattr(path, "attr", ""))
        own = (
            self._latest(found)
            or [each for each in found if self._is_maker(each[0].statement(each[1]))]
            or found
        )
        for file, target in own if len(own) == 1 else ():
            if value := flow.value_of(file, target):
                there = self._scene.at(file, value)
                self._expression(there, value, is_tensor(at.value(path)), target)
        if not found and isinstance(inner, ast.Name) and not is_frozen(owner):
            self._variable(at, inner)
        return None

    def _held_by(self, owner: object, found: list[tuple[index.Source, Any]], name: str) -> None:
        """What only a constructor sets can also be moved by the code that has built the object."""
        if is_frozen(owner) or any(getattr(f.scope(t), "name", "") != "__init__" for f, t in found):
            return
        self.route.is_table = self._step.kind != "write"
        value = fields(owner).get(name)
        if (
            not is_tensor(value)
            or _is_leaf(value)
            or any(may_be_no_tensor(*each) for each in found)
        ):
            return
        for at, variable, bindings in self._scene.holders_of(owner):
            file, path = at.file, f"{variable}.{name}"
            if len(bindings) == 1 and isinstance(flow.value_of(file, bindings[0]), ast.Call):
                first = file.neighbour(file.statement(bindings[0]), 1)
                text = f"{path} = {path}{MOVE}"
                patch, blemish = self._devices.insert_move(file, first, variable, text)
                self._add(at, patch, path, blemish + AT_PARAMETER, bindings[0], value)
                return

    def _latest(self, targets: list[tuple[index.Source, Any]]) -> list[tuple[index.Source, Any]]:
        """The last that has run, if all are in one method and that one is under no condition."""
        if len({file.scope(target) for file, target in targets}) != 1:
            return []
        file, method = targets[0][0], targets[0][0].scope(targets[0][1])
        now = self._scene.running_in(method)
        earlier = [t for _, t in targets if not now or t.lineno < now.statement.line]
        return [(file, t) for t in earlier[-1:] if file.parents[file.statement(t)] is method]

    def _variable(self, at: Running, read: ast.Name) -> None:
        file, name, value = at.file, read.id, at.value(read)
        home = flow.home_of(file, name, read)
        near: ast.AST = read
        if home is not file.scope(read) and (outer := self._scene.running_in(home)):
            at, near = outer, outer.statement.node
        bindings = flow.reaching(file, name, near)[0]
        binding = self._choose(at, bindings)
        if len(bindings) > 1 and not may_be_no_tensor(file, read):
            is_choice = all(isinstance(file.parents[file.statement(b)], ast.If) for b in bindings)
            blemish = AFTER_BRANCHES if binding is None or is_choice else AT_USE
            self._rebind(at, join_of(file, bindings, near), bindings[0], value, blemish)
        if binding is None:
            return self._common_source(at, bindings)
        if self._is_before_write(at, binding):
            return None
        self.route.host_uses |= host_uses.lines_of(at, binding)
        holder = file.parents[binding]
        if flow.inner_binding(file, name, read):
            loop = next(
                (n for n in file.ancestors(binding) if isinstance(n, ast.comprehension)), None
            )
            return self._expression(at, loop.iter, False, None) if loop else None
        self._keep_discarded_move(at, binding)
        if isinstance(binding, ast.arg):
            return self._parameter(at, binding, value)
        statement, expression = file.statement(binding), flow.value_of(file, binding)
        if home is not at.statement.scope:
            at = self._scene.at(file, binding)
        reads = [] if is_tensor(value) else flow.reads(file, binding)
        is_filled_later = any(flow.is_written(file, read) for read in reads)
        # Its items get names of their own, and not all of them may have to move.
        is_taken_apart = bool(reads) and all(_is_unpacked(file, read) for read in reads)
        if not (is_filled_later or is_taken_apart):
            is_header = bool(index.blocks_of(statement))
            first = index.blocks_of(statement)[0][0] if is_header else file.neighbour(statement, 1)
            self._rebind(
                at, first, binding, value, int(expression is not None and is_tensor(value))
            )
        source = expression or getattr(statement, "iter", None) or getattr(statement, "value", None)
        if source is not None and not isinstance(holder, ast.withitem):
            self._expression(at, source, expression is not None and is_tensor(value), binding)
        return None

    def _common_source(self, at: Running, bindings: list[flow.Binding]) -> None:
        """Whichever has run, it may have got the tensor from the same other variable."""
        values = [flow.value_of(at.file, binding) or binding for binding in bindings]
        reads = [n for value in values for n in ast.walk(value) if isinstance(n, ast.Name)]
        reads = [n for n in reads if n.id != flow.name_of(bindings[0]) and self.holds(at.value(n))]
        sources = {(read.id, *flow.definitions(at.file, read)) for read in reads}
        if len(sources) == 1 and reads[0] not in self._seen:
            self._seen.add(reads[0])
            self._variable(at, reads[0])

    def _choose(self, at: Running, bindings: list[flow.Binding]) -> flow.Binding | None:
        """The one that has given the variable this value."""
        file = at.file

        def is_possible(binding: flow.Binding) -> bool:
            value = flow.value_of(file, binding)
            return value is None or not (has_move(value) or isinstance(value, ast.Constant))

        def has_other_holder(binding: flow.Binding) -> bool:
            paths = paths_in(flow.value_of(file, binding) or binding)
            return any(
                index.root_name(p) != flow.name_of(binding) and self.holds(at.value(p))
                for p in paths
            )

        def is_no_update(binding: flow.Binding) -> bool:
            value = flow.value_of(file, binding)
            return value is None or not self.carries(at, value) or self._has_made(at, value)

        for test in (
            lambda binding: self._is_maker(file.statement(binding)),
            is_possible,
            has_other_holder,
            lambda binding: gpu_test_around(file, binding) is not None,
            is_no_update,
        ):
            bindings = list(filter(test, bindings)) or bindings
        return bindings[0] if len(bindings) == 1 else None

    def _is_before_write(self, at: Running, binding: flow.Binding) -> bool:
        """Then the variable is on the write's own route."""
        made, file = self._made, at.file
        if made is None or made.source is not file or self._step.kind != "write":
            return False
        return file.scope(made.node) is file.scope(binding) and binding.lineno < made.line

    def _rebind(
        self, at: Running, first: ast.stmt | None, binding: flow.Binding, value: Any, blemish: int
    ) -> None:
        name, pattern = flow.name_of(binding), rebinding(value)
        target = name
        if is_tensor(value) and _is_leaf(value):
            # A moved copy would be no leaf, and no optimizer would hold it.
            target, pattern, blemish = f"{name}.data", "{name}.data{move}", blemish + AT_PARAMETER
        if pattern and self.holds(value):
            text = f"{target} = {pattern.format(name=name, move=MOVE)}"
            patch, spelling = self._devices.insert_move(at.file, first, name, text)
            self._add(at, patch, name, blemish + spelling, binding, value)

    def _keep_discarded_move(self, at: Running, binding: flow.Binding) -> None:
        for read in flow.reads(at.file, binding):
            match at.file.statement(read):
                case ast.Expr(ast.Call(ast.Attribute(receiver, "to" | "cuda" as method)) as call):
                    if receiver is read and is_tensor(at.value(read)):
                        patch = edits.wrap(at.file, call, f"{read.id} = ", "")
                        gate = self._add(at, patch, read.id, MEANT_TO_MOVE, binding, None)
                        place = edits.place_of(at.file.file, call.lineno)
                        gate.cause = (
                            f"was not moved at {place}: .{method}() returns a copy, which was "
                            "thrown away"
                        )
                        gate.runs = Runs.NEVER

    def _parameter(self, at: Running, parameter: ast.arg, value: object) -> None:
        function: Any = at.file.scope(parameter)
        body = function.body[ast.get_docstring(function) is not None :]
        if parameter is flow.instance_of(at.file, function):
            return
        self.route.enters_layer |= self._scene.is_in_forward(at)
        if flow.default_of(at.file, parameter) is None:
            self._rebind(at, next(iter(body), None), parameter, value, AT_PARAMETER)
        caller = self._scene.caller_of(at)
        if caller is None or not (call := caller.statement.call):
            return
        callee = caller.value(call.func)
        instance = at.frame.instance
        is_direct = index.function_name(call) == function.name or (
            callee is (type(instance) if function.name == "__init__" else instance)
            and function.name in ("forward", "__call__", "__init__")
        )
        argument = (
            dict(flow.arguments(at.file, function, call)).get(parameter) if is_direct else None
        )
        # If a library stands between the two, only the object itself tells.
        if operand := argument or self.find_operand(caller, None):
            self._expression(caller, operand, argument is not None and is_tensor(value), None)


def _is_unpacked(file: index.Source, read: ast.Name) -> bool:
    match file.parents[read]:
        case ast.Assign([ast.Tuple(targets)]):
            return all(isinstance(target, ast.Name) for target in targets)
    return False


def _is_leaf(tensor: Any) -> bool:
    return bool(tensor.requires_grad and tensor.is_leaf)


def _bytes_of(value: Any) -> int:
    return int(value.numel() * value.element_size()) if is_tensor(value) else 0
