"""Collects what the source and the objects show about a tensor on the wrong device."""

import ast
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from _devguard.analysis import source
from _devguard.analysis.device_expression import DeviceSpeller
from _devguard.analysis.evidence import Holder, SourceAssignment, SourceCall, StrayEvidence
from _devguard.analysis.objects import Frame, evaluate, is_tensor, members, same_memory
from _devguard.analysis.optimizers import find_optimizer
from _devguard.analysis.ownership import Member, Owner, find_owner
from _devguard.analysis.source import Span, Statement, bound_inside, is_path, root_name


def _reads(statement: Statement, frame: Frame) -> Iterator[tuple[ast.expr, Any]]:
    """The paths that the statement reads, those in the running expression first."""
    inside = set(ast.walk(statement.focus))
    for node in sorted(statement.expressions(), key=lambda node: node not in inside):
        stored = isinstance(getattr(node, "ctx", None), ast.Store)
        if is_path(node) and (not stored or isinstance(statement.node, ast.AugAssign)):
            yield node, evaluate(node, frame)


def _name_of(statement: Statement, frame: Frame, value: object) -> ast.expr | None:
    return next((n for n, found in _reads(statement, frame) if same_memory(found, value)), None)


def _is_like(value: object, stray: object) -> bool:
    return is_tensor(value) and is_tensor(stray) and value.device == stray.device


def _container_kind(container: object) -> Holder:
    items = members(container).values()
    if not items or not all(map(is_tensor, items)):
        return Holder.UNKNOWN
    if issubclass(type(container), list):
        return Holder.TENSOR_LIST
    if issubclass(type(container), tuple):
        return Holder.TENSOR_TUPLE if type(container) is tuple else Holder.UNKNOWN
    return Holder.TENSOR_DICT


def _assigns(node: ast.AST, target: str) -> bool:
    match node:
        case ast.Assign(targets=[assigned]) | ast.AnnAssign(target=assigned, value=ast.expr()):
            return ast.unparse(assigned) == target
    return False


class _Collector:
    def __init__(self, frames: list[Frame], site: int, stray: object, device: str) -> None:
        self.frames, self.frame, self.stray = frames, frames[site], stray
        self.is_direct = site == 0
        self.speller = DeviceSpeller(frames, device)
        self.statement = source.statement_of(self.frame)
        self.evidence = StrayEvidence()

    def read_site(self, position: int | str, anchor: object) -> None:
        statement, evidence = self.statement, self.evidence
        if statement is None:
            return
        evidence.statement, evidence.device = statement.excerpt, self.speller.at(statement)
        if node := _name_of(statement, self.frame, anchor):
            evidence.anchor = ast.unparse(node)
        operand = self._operand(statement, position)
        if not self._find_variable(statement, operand) and operand:
            evidence.name = ast.unparse(operand)
        if operand and not isinstance(operand, ast.List | ast.Tuple | ast.ListComp):
            evidence.operand = statement.piece(operand)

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

    def _find_variable(self, statement: Statement, operand: ast.expr | None) -> bool:
        reads = list(_reads(statement, self.frame))
        exact = [(node, value) for node, value in reads if self._holds(value, same_memory)]
        # Below the user's line, a library may have derived the stray from what it was given.
        derived = [] if operand else [(n, v) for n, v in reads if self._holds(v, _is_like)]
        for node, value in exact or derived[:1]:
            self._describe(statement, node, value)
            return True
        return False

    def _holds(self, value: object, matches: Any) -> bool:
        return any(matches(item, self.stray) for item in [value, *members(value).values()])

    def _describe(self, statement: Statement, node: ast.expr, value: object) -> None:
        evidence, root = self.evidence, root_name(node)
        evidence.name = evidence.reference = ast.unparse(node)
        if items := members(value):
            evidence.holder = _container_kind(value)
            keys = [key for key, item in items.items() if same_memory(item, self.stray)]
            evidence.name += f"[{keys[0]!r}]" if keys else ""
        else:
            is_parameter = isinstance(value, nn.Parameter)
            evidence.holder = Holder.LOOSE_PARAMETER if is_parameter else Holder.VARIABLE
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
        else:
            evidence.reference, evidence.before = "", None
            self._find_module(owner.left_behind(), placed)

    def _references(self, member: Member) -> Iterator[tuple[Frame, str]]:
        """Each way in which a user's frame can name the module, from the outermost frame in."""
        for frame in reversed(self.frames):
            for ancestor in reversed(member.lineage()) if frame.is_user else ():
                for name, value in frame.variables().items():
                    if value is ancestor.module:
                        yield frame, name + member.path_from(ancestor)

    def _find_module(self, member: Member, placed: Statement | None) -> None:
        evidence = self.evidence
        for frame, reference in self._references(member):
            running = source.statement_of(frame)
            if running is None:
                continue
            if evidence.before is None and running.starts_line:
                evidence.reference, evidence.before = reference, running.excerpt
                evidence.device = self.speller.at(running)
            file = running.source
            node = file.latest("assignment", reference, file.scope(running.node), running.line - 1)
            candidates = [Statement(file, node)] if node else []
            if placed and _assigns(placed.node, reference):
                candidates = [placed]
            if candidates and isinstance(getattr(candidates[0].node, "value", None), ast.Call):
                evidence.assignment = self._assignment(candidates[0], reference)
                return

    def _find_attribute_assignment(self, module: nn.Module, name: str) -> None:
        for cls in type(module).__mro__:
            code = getattr(vars(cls).get("__init__"), "__code__", None)
            file = source.load(code.co_filename) if code else None
            if code is None or file is None:
                continue
            for function in file.find("function", code.co_name):
                if function.lineno != code.co_firstlineno:
                    continue
                target = f"{code.co_varnames[0]}.{name}"
                for node in file.find("assignment", target, function)[-1:]:
                    statement = Statement(file, node)
                    # `None` is only a placeholder for a value that is computed later.
                    if statement.fills_lines and not isinstance(node.value, ast.Constant):
                        self.evidence.assignment = self._assignment(statement, target)
                        names = vars(cls)["__init__"].__globals__
                        self.evidence.nn = "nn" if names.get("nn") is nn else "torch.nn"
                    return

    def _assignment(self, statement: Statement, target: str) -> SourceAssignment:
        scope = statement.source.scope(statement.node)
        return SourceAssignment(
            statement.excerpt,
            target,
            statement.piece(statement.node.value),  # type: ignore[attr-defined]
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
) -> StrayEvidence:
    collector = _Collector(frames, site, stray, device)
    collector.read_site(position, anchor)
    placed = source.statement_at(placed_at)
    if owner := find_owner(frames, stray):
        collector.read_owner(owner, placed)
    elif held := find_optimizer(frames, stray):
        collector.read_optimizer(*held)
    collector.evidence.placed = collector.call(placed)
    collector.evidence.discarded = collector.call(source.statement_at(discarded_at))
    return collector.evidence
