"""Collects what the source and the objects show about a tensor on the wrong device."""

import ast
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from _devguard.analysis import definitions, source, tracing
from _devguard.analysis.carriers import Carriers
from _devguard.analysis.device_expression import DeviceSpeller
from _devguard.analysis.evidence import (
    Entry,
    EntryKind,
    Holder,
    SourceAssignment,
    SourceCall,
    StrayEvidence,
)
from _devguard.analysis.objects import (
    Frame,
    evaluate,
    fields,
    is_module,
    is_tensor,
    members,
    same_memory,
)
from _devguard.analysis.optimizers import find_optimizer
from _devguard.analysis.ownership import Member, Owner, owner_for_hint, state_of
from _devguard.analysis.source import Span, Statement, bound_inside, is_path, root_name
from _devguard.torch_internals import is_view


def _reads(statement: Statement, frame: Frame) -> Iterator[tuple[ast.expr, Any]]:
    """The paths that the statement reads, those in the running expression first."""
    inside = set(ast.walk(statement.focus))
    for node in sorted(statement.expressions(), key=lambda node: node not in inside):
        stored = isinstance(getattr(node, "ctx", None), ast.Store)
        if is_path(node) and (not stored or isinstance(statement.node, ast.AugAssign)):
            yield node, evaluate(node, frame)


def _name_of(statement: Statement, frame: Frame, value: object) -> ast.expr | None:
    return next((n for n, found in _reads(statement, frame) if same_memory(found, value)), None)


def _assigns(node: ast.AST, target: str) -> bool:
    match node:
        case ast.Assign(targets=[assigned]) | ast.AnnAssign(target=assigned, value=ast.expr()):
            return ast.unparse(assigned) == target
    return False


def _spell(module: object, names: dict[str, Any]) -> str:
    return next((name for name, value in names.items() if value is module), "")


def _users(statement: Statement | None) -> Statement | None:
    return statement if statement and source.is_editable(statement.source.file) else None


class _Collector:
    def __init__(self, frames: list[Frame], site: int, stray: object, device: str) -> None:
        self.frames, self.frame, self.stray = frames, frames[site], stray
        self.site, self.is_direct = site, site == 0
        self.speller = DeviceSpeller(frames, device)
        self.statement = source.statement_of(self.frame)
        self.evidence = StrayEvidence(torch=_spell(torch, self.frame.variables()))
        self.read: tuple[ast.expr, object] | None = None  # The site's expression for the stray.

    def read_site(self, position: int | str, anchor: object) -> None:
        statement, evidence = self.statement, self.evidence
        if statement is None:
            return
        evidence.statement, evidence.device = statement.excerpt, self.speller.at(statement)
        if node := _name_of(statement, self.frame, anchor):
            evidence.anchor = ast.unparse(node)
        operand = self._operand(statement, position)
        reads = _reads(statement, self.frame)
        self.read = next(((node, value) for node, value in reads if self._holds(value)), None)
        if self.read:
            self._describe(statement, *self.read)
        elif operand:
            evidence.name = ast.unparse(operand)
        if operand and not isinstance(operand, ast.List | ast.Tuple | ast.ListComp):
            evidence.operand = statement.piece(operand)
            self.read = self.read or (operand, self.stray)

    def trace(self, made: Span | None, written: bool) -> bool:
        """Returns false if host code needs the tensor earlier, so that it cannot start on a GPU."""
        statement, evidence = self.statement, self.evidence
        if statement is None or not is_tensor(self.stray) or not self.stray.is_cpu:
            return True
        tracer = tracing.Tracer(self.frames, self.speller, made, written)
        if self.read:
            evidence.entries = tracer.trace(self.site, statement, *self.read)
        elif not self.is_direct:
            carriers = Carriers(self.frame, statement, self.speller)
            running = [frame.locals.get("self") for frame in self.frames[: self.site]]
            evidence.name = evidence.name or carriers.name_of(self.stray)
            evidence.entries = carriers.entries(self.stray, running)
            if not evidence.name:
                evidence.entries += self._trace_only_cpu_argument(statement, tracer)
        # Rebinding would take the variable away from host code, or a view away from its base.
        is_shared = written and (is_view(self.stray) or evidence.reference in self._parameters())
        if is_shared or evidence.reference in tracer.needed_on_host:
            evidence.before = None
        return not tracer.needed_on_host

    def is_only_source(self, placed: Statement | None) -> bool:
        """Whether putting that call's result on the GPU would be enough."""
        if placed is None:
            return True
        # It was on a GPU before that move, so no earlier line can be the cause.
        if (source.method_call(placed.focus) or (None, ""))[1] in ("cpu", "to"):
            entries = self.evidence.entries
            entries[:] = [entry for entry in entries if entry.kind == EntryKind.WRONG_MOVE]
        around = list(placed.source.ancestors(placed.focus))
        # A move that follows it has changed nothing, so the tensor's origin does not show it.
        for node in around[1:]:
            receiver, method = source.method_call(node) or (node, "")
            if receiver in around and tracing.goes_to_cpu(node, method, self.frame):
                call = Statement(placed.source, node)
                entry = Entry(
                    EntryKind.WRONG_MOVE, call.excerpt, "", self.speller.at(call), call.line
                )
                entry.values, entry.replaced = [call.piece(receiver)], call.piece(node)
                self.evidence.entries.insert(0, entry)
                return False
        items = self._items(self.read[1] if self.read else None)
        on_cpu = {id(item) for item in items if is_tensor(item) and item.is_cpu}
        return len(on_cpu) < 2 or any(isinstance(node, source.Comprehension) for node in around)

    def _parameters(self) -> tuple[str, ...]:
        code = self.frame.code
        return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    def _trace_only_cpu_argument(self, statement: Statement, tracer: tracing.Tracer) -> list[Entry]:
        """The library has made the stray, and only one argument can have decided its device."""
        nodes = [n.value if isinstance(n, ast.Starred) else n for n in statement.operands()[1:]]
        inputs = {node: tracing.cpu_inputs(node, self.frame) for node in nodes}
        found = [node for node in nodes if any(map(is_path, inputs[node]))]
        if len(found) != 1:
            return []
        value = evaluate(found[0], self.frame) if is_path(found[0]) else self.stray
        entries = tracer.trace(self.site, statement, found[0], value)
        if is_tensor(value):
            name, pieces = ast.unparse(found[0]), [statement.piece(found[0])]
            entries.append(
                Entry(
                    EntryKind.VALUES,
                    statement.excerpt,
                    name,
                    self.evidence.device,
                    statement.line,
                    pieces,
                )
            )
        return entries

    def _operand(self, statement: Statement, position: int | str) -> ast.expr | None:
        """The argument that is the stray, if the user's own line made the refused call."""
        operands, focus = statement.operands(), statement.focus
        if not self.is_direct or any(isinstance(node, ast.Starred) for node in operands):
            return _name_of(statement, self.frame, self.stray)
        if isinstance(position, str):
            keywords = focus.keywords if isinstance(focus, ast.Call) else []
            node = next((keyword.value for keyword in keywords if keyword.arg == position), None)
        else:
            node = operands[position + 1] if position + 1 < len(operands) else None
        return None if node is None or members(evaluate(node, self.frame)) else node

    @staticmethod
    def _items(value: object) -> list[object]:
        """The value itself, and what it holds as a container or as a library's batch."""
        items = [value, *members(value).values()]
        if not is_tensor(value) and tracing.shape_of(value) == Holder.VARIABLE:
            items += [
                item
                for inner in fields(value).values()
                for item in [inner, *members(inner).values()]
            ]
        return items

    def _holds(self, value: object) -> bool:
        return any(same_memory(item, self.stray) for item in self._items(value))

    def _describe(self, statement: Statement, node: ast.expr, value: object) -> None:
        evidence, root = self.evidence, root_name(node)
        evidence.name = evidence.reference = ast.unparse(node)
        evidence.holder = tracing.shape_of(value)
        keys = [key for key, item in members(value).items() if same_memory(item, self.stray)]
        evidence.name += f"[{keys[0]!r}]" if keys else ""
        if evidence.holder == Holder.VARIABLE:
            evidence.operand = statement.piece(node)
        assignable = isinstance(node, ast.Attribute) or (
            isinstance(node, ast.Name) and self.frame.can_assign(root)
        )
        if assignable and statement.starts_line and root not in bound_inside(statement):
            evidence.before = statement.excerpt

    def read_owner(self, owner: Owner, placed: Statement | None) -> None:
        evidence, root = self.evidence, owner.root
        names = [name for _, name in self._references(root)]
        is_stock = type(root.module).__module__.startswith("torch.")
        prefix = names[0] if names and is_stock else type(root.module).__name__
        evidence.name = prefix + owner.member.path_from(root) + owner.step
        evidence.holder = owner.holder
        if owner.hidden_by:
            self._find_attribute_assignment(*owner.hidden_by)
            if owner.holder != Holder.PLAIN_ATTRIBUTE:
                evidence.reference = f"self.{owner.hidden_by[1]}"
            elif evidence.assignment is None and not self.is_direct:
                # A library's class has no line to edit, so the attribute is set from outside.
                self._find_reference(owner.member)
                evidence.reference += owner.step if evidence.before else ""
        else:
            member = self._replaced_layer(owner, placed) or owner.left_behind()
            self._find_construction(member, placed)
            # If more of the model is on the CPU, such as each layer's adapter, it all moves.
            left = [sum(t.is_cpu for t in state_of(m.module)) for m in (member, root)]
            self._find_reference(root if left[0] < left[1] else member)

    def _references(self, member: Member) -> Iterator[tuple[Frame, str]]:
        """Each way in which a user's frame can name the module, from the outermost frame in."""
        for frame in reversed(self.frames):
            for ancestor in reversed(member.lineage()) if frame.is_user else ():
                for name, value in frame.variables().items():
                    if value is ancestor.module:
                        yield frame, name + member.path_from(ancestor)
                    elif name == "self" and not isinstance(value, nn.Module):
                        held = (k for k, item in fields(value).items() if item is ancestor.module)
                        yield from ((frame, f"self.{k}{member.path_from(ancestor)}") for k in held)

    def _replaced_layer(self, owner: Owner, placed: Statement | None) -> Member | None:
        """One that has been put into the model from outside, so after the model was built."""
        for member in owner.member.lineage()[1:] if placed else ():
            outside = (name for _, name in self._references(member) if not name.startswith("self"))
            if placed and any(_assigns(placed.node, name) for name in outside):
                # If the model has never been moved, moving the one layer is not enough.
                return member if self._has_been_moved(owner.root) else None
        return None

    def _has_been_moved(self, root: Member) -> bool:
        if not all(tensor.is_cpu for tensor in state_of(root.module)):
            return True
        for frame, reference in self._references(root):
            running = source.statement_of(frame)
            if running and (value := self._value_of(reference, root.module, running, frame)):
                return definitions.has_move(value)
        return False

    def _find_reference(self, member: Member) -> None:
        evidence = self.evidence
        evidence.reference, evidence.before = "", None
        for frame, reference in self._references(member):
            if (running := source.statement_of(frame)) and running.starts_line:
                evidence.reference, evidence.before = reference, running.excerpt
                evidence.device = self.speller.at(running)
                return

    def _find_construction(self, member: Member, placed: Statement | None) -> None:
        for frame, reference in self._references(member):
            running = source.statement_of(frame)
            value = self._value_of(reference, member.module, running, frame) if running else None
            if placed and _assigns(placed.node, reference):
                value, running = placed.node.value, placed  # type: ignore[attr-defined]
            if running and isinstance(value, ast.Call):
                self.evidence.assignment = self._assignment(
                    Statement(running.source, value), reference
                )
                return
            holder, _, name = reference.partition(".")
            if holder == "self" and name.isidentifier() and not is_module(frame.variable("self")):
                self._find_attribute_assignment(frame.variable("self"), name)
                if self.evidence.assignment:
                    return

    @staticmethod
    def _value_of(
        reference: str, module: nn.Module, running: Statement, frame: Frame
    ) -> ast.expr | None:
        """The expression that has built the module, on a line that is known to have run."""
        file = running.source
        if not reference.isidentifier():
            node = file.latest("assignment", reference, file.scope(running.node), running.line - 1)
            return (
                node.value
                if node and definitions.has_run(file, node, running.node, frame)
                else None
            )

        def builds_it(binding: definitions.Binding) -> bool:
            value = definitions.assigned_value(file, binding)
            return isinstance(value, ast.Call) and evaluate(value.func, frame) is type(module)

        binding = definitions.reaching(file, reference, running.node, frame, builds_it)
        return definitions.assigned_value(file, binding) if binding else None

    def _find_attribute_assignment(self, holder: object, name: str) -> None:
        for cls in type(holder).__mro__:
            constructor: Any = vars(cls).get("__init__")
            code = getattr(constructor, "__code__", None)
            if code is None or (found := source.definition_of(code)) is None:
                continue
            file, function = found
            target = f"{code.co_varnames[0]}.{name}"
            # `None` is only a placeholder for a value that is computed later.
            nodes = [
                n
                for n in file.find("assignment", target, function)
                if not isinstance(n.value, ast.Constant)
            ]
            # Of several in different branches, there is no telling which one has run.
            if nodes and (len(nodes) == 1 or file.parents[nodes[-1]] is function):
                if (statement := Statement(file, nodes[-1].value)).fills_lines:
                    self.evidence.assignment = self._assignment(statement, target)
                    names = constructor.__globals__
                    self.evidence.nn = _spell(nn, names) or f"{_spell(torch, names) or 'torch'}.nn"
                return

    def _assignment(self, statement: Statement, target: str) -> SourceAssignment:
        scope = statement.source.scope(statement.node)
        return SourceAssignment(
            statement.excerpt,
            target,
            statement.piece(statement.focus),
            getattr(scope, "name", "") == "__init__",
            self.speller.at(statement),
        )

    def call(self, statement: Statement | None) -> SourceCall | None:
        return statement.call(self.speller.at(statement, prefer_tensor=True)) if statement else None

    def read_optimizer(self, optimizer: Optimizer, key: str) -> None:
        evidence, statement = self.evidence, self.statement
        node = _name_of(statement, self.frame, optimizer) if statement else None
        evidence.holder = Holder.OPTIMIZER_STATE
        evidence.reference = ast.unparse(node) if node else "optimizer"
        evidence.name = f"{key} in {evidence.reference}.state"
        evidence.before = (
            statement.excerpt if node and statement and statement.starts_line else None
        )


def collect(
    frames: list[Frame],
    site: int,
    stray: object,
    position: int | str,
    anchor: object,
    device: str,
    placed_at: Span | None,
    discarded_at: Span | None,
    made_at: Span | None,
    written: bool,
) -> StrayEvidence:
    collector = _Collector(frames, site, stray, device)
    collector.read_site(position, anchor)
    placed = _users(source.statement_at(placed_at))
    if owner := owner_for_hint(frames, stray):
        collector.read_owner(owner, placed)
    elif held := find_optimizer(frames, stray):
        collector.read_optimizer(*held)
    elif not collector.trace(made_at, written) or not collector.is_only_source(placed):
        placed = None
    collector.evidence.placed = collector.call(placed)
    collector.evidence.discarded = collector.call(_users(source.statement_at(discarded_at)))
    return collector.evidence
