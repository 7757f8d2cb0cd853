"""Collects what the source and the objects show about a tensor on the wrong device."""

import ast
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch.optim import Optimizer

from _devguard.analysis import tracing, uses
from _devguard.analysis.carriers import Carriers
from _devguard.analysis.device_expression import DeviceSpeller
from _devguard.analysis.evidence import (
    Entry,
    EntryKind,
    Holder,
    SourceCall,
    StrayEvidence,
)
from _devguard.analysis.owner_evidence import OwnerReader
from _devguard.objects.keys import masked, masked_attributes
from _devguard.objects.optimizers import find_optimizer
from _devguard.objects.ownership import Owner, owner_for_hint
from _devguard.objects.values import (
    describe,
    evaluate,
    fields,
    is_frozen,
    is_module,
    is_tensor,
    members,
    name_in,
    same_memory,
)
from _devguard.source import index as source
from _devguard.source.frames import Frame
from _devguard.source.index import Span, Statement, bound_inside, is_path, root_name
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


def _users(statement: Statement | None) -> Statement | None:
    return statement if statement and source.is_editable(statement.source.file) else None


def _is_forked_from(device: str) -> bool:
    """Whether this process was forked after that device had started, and so cannot use it."""
    try:
        torch.empty(0, device=device)
    except RuntimeError as error:
        return "forked subprocess" in str(error)
    return False


class _Collector:
    def __init__(self, frames: list[Frame], site: int, stray: object, device: str) -> None:
        self.frames, self.frame, self.stray = frames, frames[site], stray
        self.site, self.is_direct = site, site == 0
        self.speller = DeviceSpeller(frames, device)
        self.statement = source.statement_of(self.frame)
        self.evidence = StrayEvidence(torch=name_in(torch, self.frame.variables()))
        self.read: tuple[ast.expr, object] | None = None  # The site's expression for the stray.

    def read_site(self, position: int | str, anchor: object, made: Statement | None) -> None:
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
        elif operand := operand or self._argument_that_made(statement, made):
            evidence.name = ast.unparse(operand)
        if operand and not isinstance(operand, ast.List | ast.Tuple | ast.ListComp):
            evidence.operand = statement.piece(operand)
            self.read = self.read or (operand, self.stray)

    def _argument_that_made(self, statement: Statement, made: Statement | None) -> ast.expr | None:
        """For a call into a library: the argument whose own code has just made the stray."""
        if made is None or self.is_direct:
            return None
        for node in statement.operands()[1:]:
            callee = evaluate(node.func, self.frame) if isinstance(node, ast.Call) else None
            found = source.definition_of(callee.__code__) if type(callee) is FunctionType else None
            returned = source.only_return(*found) if found else None
            if made.focus in (node, returned and returned.value):
                return node
        return None

    def only_source(self) -> object:
        """The one named tensor that the site has computed the stray from, as in `mask == 0`."""
        inputs = tracing.cpu_inputs(self.read[0], self.frame) if self.read else []
        is_one = len({ast.dump(node) for node in inputs}) == 1
        return evaluate(inputs[0], self.frame) if is_one else None

    def is_put_on_cpu_at_site(self) -> bool:
        """A move that has changed nothing does not show in the tensor's origin."""
        if self.statement is None or self.read is None:
            return False
        file, evidence = self.statement.source, self.evidence
        call = file.parents.get(file.parents[self.read[0]])
        receiver, method = source.method_call(call) or (None, "") if call else (None, "")
        if not call or receiver is not self.read[0] or not is_tensor(self.stray):
            return False
        if not self.stray.is_cpu or not tracing.goes_to_cpu(call, method, self.frame):
            return False
        evidence.entries = [self._wrong_move(Statement(file, call), self.read[0])]
        evidence.before = evidence.operand = None
        return True

    def _wrong_move(self, call: Statement, receiver: ast.expr) -> Entry:
        name, device = ast.unparse(receiver), self.speller.at(call)
        pieces = [call.piece(receiver)], call.piece(call.focus)
        return Entry(EntryKind.WRONG_MOVE, call.excerpt, name, device, call.line, *pieces)

    def move_where_stored(self, made: Statement | None) -> None:
        """For a tensor that is kept in a container, where no variable leads back to it."""
        match made and made.node:
            case ast.Assign(targets=[ast.Subscript() as target], value=value):
                if made and made.focus is value and not getattr(self.stray, "requires_grad", True):
                    name, device = ast.unparse(target), self.speller.at(made)
                    pieces = [made.piece(value)]
                    entry = Entry(EntryKind.VALUES, made.excerpt, name, device, made.line, pieces)
                    self.evidence.entries.append(entry)

    def trace(self, made: Span | None, written: bool) -> bool:
        """Returns false if host code needs the tensor earlier, so that it cannot start on a GPU."""
        statement, evidence = self.statement, self.evidence
        if statement and not self.read and (function := self._script_function(statement)):
            evidence.entries = Carriers(self.frame, statement, self.speller).traced(function)
        if statement is None or not is_tensor(self.stray) or not self.stray.is_cpu:
            return True
        tracer = tracing.Tracer(self.frames, self.speller, made, written)
        if self.read:
            evidence.entries = tracer.trace(self.site, statement, *self.read)
        elif not self.is_direct:
            self.find_carrier()
            if not evidence.name:
                evidence.entries += self._trace_only_cpu_argument(statement, tracer)
        # Rebinding would take the variable away from host code, or a write away from its owner.
        is_variable = evidence.reference.isidentifier()
        is_unshared = (
            evidence.reference in tracer.unshared if is_variable else not is_view(self.stray)
        )
        is_shared = written and not is_unshared
        if is_shared or evidence.reference in tracer.needed_on_host:
            evidence.before = None
        return not tracer.needed_on_host

    def find_carrier(self) -> None:
        """For a stray inside a library: the user's object or call that has brought it there."""
        if self.statement and not self.is_direct:
            carriers = Carriers(self.frame, self.statement, self.speller)
            running = [frame.locals.get("self") for frame in self.frames[: self.site]]
            self.evidence.name = self.evidence.name or carriers.name_of(self.stray)
            self.evidence.entries = carriers.entries(self.stray, running)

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
            receiver, method = source.method_call(node) or (None, "")
            if receiver and receiver in around and tracing.goes_to_cpu(node, method, self.frame):
                call = Statement(placed.source, node)
                self.evidence.entries.insert(0, self._wrong_move(call, receiver))
                return False
        if uses.feeds_draw(placed.source, around[1]):
            return False
        items = self._items(self.read[1] if self.read else None)
        on_cpu = {id(item) for item in items if is_tensor(item) and item.is_cpu}
        return len(on_cpu) < 2 or any(isinstance(node, source.Comprehension) for node in around)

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

    def _script_function(self, statement: Statement) -> object:
        """If the site calls one. Its operators have operands that the site does not show."""
        call = statement.focus
        callee = evaluate(call.func, self.frame) if isinstance(call, ast.Call) else None
        return callee if type(callee) is torch.jit.ScriptFunction else None

    def _operand(self, statement: Statement, position: int | str) -> ast.expr | None:
        """The argument that is the stray, if the user's own line made the refused call."""
        operands, focus = statement.operands(), statement.focus
        is_starred = any(isinstance(node, ast.Starred) for node in operands)
        if not self.is_direct or is_starred or self._script_function(statement):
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
        evidence.description = describe(members(value)[keys[0]] if keys else value)
        if evidence.holder == Holder.VARIABLE:
            evidence.operand = statement.piece(node)
        if isinstance(node, ast.Attribute):
            assignable = not is_frozen(evaluate(node.value, self.frame))
        else:
            assignable = isinstance(node, ast.Name) and self.frame.can_assign(root)
        if assignable and statement.starts_line and root not in bound_inside(statement):
            evidence.before = statement.excerpt

    def call(self, statement: Statement | None) -> SourceCall | None:
        return statement.call(self.speller.at(statement, prefer_tensor=True)) if statement else None

    def read_forked_worker(self, anchor: object) -> None:
        self.evidence.is_forked = True
        node = _name_of(self.statement, self.frame, anchor) if self.statement else None
        if isinstance(node, ast.Attribute) and not is_module(
            holder := evaluate(node.value, self.frame)
        ):
            reader = OwnerReader(self.frames, self.site, self.speller, self.evidence)
            reader.find_attribute_assignment(holder, node.attr)

    def read_optimizer(self, optimizer: Optimizer, key: str) -> None:
        evidence, statement = self.evidence, self.statement
        node = _name_of(statement, self.frame, optimizer) if statement else None
        evidence.holder = Holder.OPTIMIZER_STATE
        evidence.reference = ast.unparse(node) if node else "optimizer"
        evidence.name = f"{key} in {evidence.reference}.state"
        evidence.before = (
            statement.excerpt if node and statement and statement.starts_line else None
        )


def _hide_keys(evidence: StrayEvidence, owner: Owner | None) -> None:
    paths = [evidence.name, evidence.reference]
    if owner:
        modules = [member.module for member in owner.member.lineage()]
        paths = [masked_attributes(path, modules) for path in paths]
    evidence.name, reference = masked(paths)
    if reference != evidence.reference:  # A hint would have to spell the key.
        evidence.reference, evidence.before = "", None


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
    placed, made = (_users(source.statement_at(span)) for span in (placed_at, made_at))
    collector.read_site(position, anchor, made)
    if _is_forked_from(device):
        collector.read_forked_worker(anchor)
        _hide_keys(collector.evidence, None)
        return collector.evidence

    owner = owner_for_hint(frames, stray)
    if owner is None and (computed_from := collector.only_source()) is not stray:
        owner = owner_for_hint(frames, computed_from)
    if owner:
        OwnerReader(frames, site, collector.speller, collector.evidence).read(owner, placed)
        if owner.holder == Holder.PLAIN_ATTRIBUTE and not collector.evidence.assignment:
            collector.find_carrier()
    elif held := find_optimizer(frames, stray):
        collector.read_optimizer(*held)
    elif (
        collector.is_put_on_cpu_at_site()
        or not collector.trace(made_at, written)
        or not collector.is_only_source(placed)
    ):
        placed = None
    elif not collector.evidence.entries:
        collector.move_where_stored(made)
    collector.evidence.placed = collector.call(placed)
    collector.evidence.discarded = collector.call(_users(source.statement_at(discarded_at)))
    _hide_keys(collector.evidence, owner)
    return collector.evidence
