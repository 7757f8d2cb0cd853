"""Collects the evidence for a stray that is the state or an attribute of a module."""

import ast
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from _devguard.analysis import definitions, uses
from _devguard.analysis.device_expression import DeviceSpeller
from _devguard.analysis.evidence import (
    Holder,
    SourceAssignment,
    StrayEvidence,
)
from _devguard.objects.ownership import Member, Owner, contents, state_of
from _devguard.objects.values import (
    OVERWRITE_BUFFERS,
    describe,
    evaluate,
    fields,
    is_module,
    name_in,
)
from _devguard.source import index as source
from _devguard.source.frames import Frame
from _devguard.source.index import Statement, is_path

MAX_STATEMENTS_SEARCHED = 10  # For the initialization of a module, after it is built.


def _assigns(node: ast.AST, target: str) -> bool:
    match node:
        case ast.Assign(targets=[assigned]) | ast.AnnAssign(target=assigned, value=ast.expr()):
            return ast.unparse(assigned) == target
    return False


def _is_also_a_number(assignment: SourceAssignment) -> bool:
    file = source.load(assignment.excerpt.file)
    values = [node.value for node in file.find("assignment", assignment.target)] if file else []
    return any(isinstance(value, ast.Constant) and value.value is not None for value in values)


def _after_initialization(built: Statement, reference: str) -> Statement | None:
    """The statement after those that draw a new module's weights, which a GPU would draw anew."""
    after = None
    for step in range(1, MAX_STATEMENTS_SEARCHED + 1):
        if (later := definitions.neighbour(built.source, built.node, step)) is None:
            break
        calls = [n for n in ast.walk(later) if isinstance(n, ast.Call)]
        # A function given to apply() usually initializes.
        draws = any(uses.is_draw(n) or source.function_name(n) == "apply" for n in calls)
        paths = {ast.unparse(n) for n in ast.walk(later) if is_path(n)}
        if reference in paths and draws and isinstance(later, ast.Expr):
            after = definitions.neighbour(built.source, later, 1)
        elif any(ast.unparse(call.func) == reference for call in calls):
            break
    following = Statement(built.source, after) if after else None
    return following if following and following.starts_line else None


class OwnerReader:
    """Finds where the user's code builds the owner, and how it can name it."""

    def __init__(
        self, frames: list[Frame], site: int, speller: DeviceSpeller, evidence: StrayEvidence
    ) -> None:
        self.frames, self.speller, self.evidence = frames, speller, evidence
        self.is_direct = site == 0

    def read(self, owner: Owner, placed: Statement | None) -> None:
        evidence, root = self.evidence, owner.root
        names = [name for _, name in self._references(root)]
        is_stock = type(root.module).__module__.startswith("torch.")
        prefix = names[0] if names and is_stock else type(root.module).__name__
        evidence.name = prefix + owner.member.path_from(root) + owner.step
        evidence.holder, evidence.description = owner.holder, describe(owner.tensor)
        if owner.hidden_by:
            self.find_attribute_assignment(*owner.hidden_by)
            if owner.holder != Holder.PLAIN_ATTRIBUTE:
                self._read_container(owner, *owner.hidden_by)
            elif evidence.assignment and self._overwrites_buffers(owner):
                evidence.buffer_would_be_overwritten = True
            elif evidence.assignment and _is_also_a_number(evidence.assignment):
                evidence.assignment = None  # A buffer takes only tensors and None.
            elif evidence.assignment is None and not self.is_direct:
                # A library's class has no line to edit, so the attribute is set from outside.
                self._find_reference(owner.member)
                evidence.reference += owner.step if evidence.before else ""
        else:
            member = self._replaced_layer(owner, placed) or owner.left_behind()
            # If more of the model is on the CPU, such as each layer's adapter, it all moves.
            left = [sum(t.is_cpu for t in state_of(m.module)) for m in (member, root)]
            self._find_reference(root if left[0] < left[1] else member)
            self._find_construction(member, placed)

    def _overwrites_buffers(self, owner: Owner) -> bool:
        modules = [member.module for member in owner.member.lineage()]
        modules += filter(is_module, (frame.locals.get("self") for frame in self.frames))
        return any(c.__name__ in OVERWRITE_BUFFERS for m in modules for c in type(m).__mro__)

    def _read_container(self, owner: Owner, holder: nn.Module, name: str) -> None:
        evidence = self.evidence
        items = [item for _, item in contents(fields(holder)[name])]
        layers = list(filter(is_module, items))
        state = [owner.tensor, *(tensor for layer in layers for tensor in state_of(layer))]
        weights = [tensor for tensor in state if issubclass(type(tensor), nn.Parameter)]
        is_frozen = bool(weights) and not any(weight.requires_grad for weight in weights)
        evidence.is_training = (
            torch.is_grad_enabled()
            and not is_frozen
            and all(fields(module).get("training") for module in [holder, *layers])
        )
        if owner.member.module is holder:
            return  # The container holds the parameter itself.
        member = next(m for m in owner.member.lineage() if m.module is holder)
        # A call that is given the model may be the one that moves it, as a trainer's fit() is.
        self._find_reference(member, unless_given=owner.root.module)
        evidence.reference += f".{name}" if evidence.before else ""
        # Anything else among the layers, such as a function, can be neither moved nor registered.
        if not all(is_module(item) or type(item) in (list, tuple) for item in items):
            evidence.before = evidence.assignment = None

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
        """One that has been put into the model after the model was built."""
        is_late = placed and getattr(placed.source.scope(placed.node), "name", "") != "__init__"
        for member in owner.member.lineage()[1:] if placed else ():
            names = (n for _, n in self._references(member) if is_late or not n.startswith("self"))
            if placed and any(_assigns(placed.node, name) for name in names):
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

    def _find_reference(self, member: Member, unless_given: nn.Module | None = None) -> None:
        evidence = self.evidence
        evidence.reference, evidence.before = "", None
        for frame, reference in self._references(member):
            if (running := source.statement_of(frame)) and running.starts_line:
                given = (evaluate(node, frame) for node in running.operands()[1:])
                if unless_given is not None and any(value is unless_given for value in given):
                    continue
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
                built, evidence = Statement(running.source, value), self.evidence
                if after := _after_initialization(built, reference):
                    evidence.reference, evidence.before = reference, after.excerpt
                    evidence.device = self.speller.at(after)
                else:
                    evidence.assignment = self._assignment(built, reference)
                return
            holder, _, name = reference.partition(".")
            if holder == "self" and name.isidentifier() and not is_module(frame.variable("self")):
                self.find_attribute_assignment(frame.variable("self"), name)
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

    def find_attribute_assignment(self, holder: object, name: str) -> None:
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
                    self.evidence.nn = (
                        name_in(nn, names) or f"{name_in(torch, names) or 'torch'}.nn"
                    )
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
