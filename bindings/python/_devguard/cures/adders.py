"""Finds the statement that adds to a holder of GPU memory."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass

from _devguard.cures import gradients
from _devguard.cures.gradients import ADDERS, SPREADERS, Need, base_of
from _devguard.objects.values import file_of, is_tensor, members
from _devguard.source import edits, fates, flow, index
from _devguard.source.frames import Frame
from _devguard.source.index import Source

_CONCATENATORS = ("cat", "concat", "concatenate", "vstack", "hstack")


def name_of(node: ast.AST) -> str:
    return getattr(base_of(node), "attr", None) or getattr(base_of(node), "id", "")


@dataclass
class Adder:
    """A statement that adds `value` to `target`."""

    file: Source
    node: ast.stmt | ast.Lambda
    target: ast.expr
    value: ast.expr | None  # None unless it is known to be the one thing that is added.
    is_single: bool = True
    adds_rows: bool = False

    def uses(self) -> list[ast.expr]:
        """Each other mention of the holder, with its subscripts."""
        uses: list[ast.expr] = []
        use: ast.expr
        for use in fates.mentions(self.file, base_of(self.target)):
            while isinstance(outer := self.file.parents[use], ast.Subscript) and outer.value is use:
                use = outer
            uses += [use] * (not self.file.contains(self.node, use))
        return uses

    def need(self, frames: list[Frame]) -> Need:
        reads = fates.loads(self.file, base_of(self.target))
        need = gradients.need_of(self.file, reads, frames)
        # With retain_graph, even a sum that is differentiated on every step keeps growing.
        return min(need, Need.UNKNOWN) if "retain_graph" in self.file.words else need

    def detach(self, holder: object) -> edits.Patch:
        """Empty unless it adds one plain tensor."""
        items = [holder] if is_tensor(holder) else list(members(holder).values())
        extends = isinstance(self.node, ast.AugAssign) and self.value is self.node.value
        is_plain = items and all(map(is_tensor, items)) and (is_tensor(holder) or not extends)
        return edits.append(self.file, self.value, ".detach()") if self.value and is_plain else []


def concatenation(file: Source, node: ast.Assign) -> Adder | None:
    """x = torch.cat([x, more]), also as a branch of a conditional expression."""
    target, value = node.targets[0], node.value
    for call in [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]:
        match call:
            case ast.Call(args=[ast.List([first, *more]) | ast.Tuple([first, *more]), *rest]):
                function = fates.api_name(file, call)
                if function not in _CONCATENATORS or ast.unparse(first) != ast.unparse(target):
                    continue
                dims = [*rest, *(keyword.value for keyword in call.keywords)]
                adds_rows = function != "hstack" and all(ast.unparse(d) == "0" for d in dims)
                is_plain = len(more) == 1 and not isinstance(more[0], ast.Starred)
                return Adder(file, node, target, more[0] if is_plain else None, adds_rows=adds_rows)
    return None


def _has(value: ast.expr, target: ast.expr) -> bool:
    return name_of(target) in map(name_of, ast.walk(value))


def _adder(file: Source, node: ast.AST) -> Adder | None:
    match node:
        case ast.Assign() if found := concatenation(file, node):
            return found
        case ast.AugAssign(target, value=ast.List([value])) | ast.AugAssign(target, value=value):
            return Adder(file, node, target, value)
        case (
            ast.Expr(ast.Call(ast.Attribute(target, method), [*_, value]))
            | ast.Lambda(body=ast.Call(ast.Attribute(target, method), [*_, value]))
        ) if method in ADDERS + SPREADERS:
            return Adder(file, node, target, value if method in ADDERS else None, method in ADDERS)
        case ast.Assign([target], ast.BinOp(a, _, b)) if _has(a, target) or _has(b, target):
            added = (side for side in (a, b) if not _has(side, target))
            return Adder(file, node, target, next(added, None))
        case ast.Assign([ast.Subscript(slice=key) as target], value):
            if not isinstance(key, ast.Constant | ast.Slice):
                return Adder(file, node, target, value)
    return None


def find(frames: list[Frame], files: Sequence[str], path: str, owner: object) -> Adder | None:
    """`path` leads to the holder, `owner` has it as an attribute, and `files` made its tensors."""
    name, keys = re.sub(r"\[.*?\]", "", path).rpartition(".")[2], re.findall(r"\['(.*?)'\]", path)
    running = [statement for _, statement in index.running(frames)]

    def fits(adder: Adder) -> bool:
        key = getattr(getattr(adder.target, "slice", None), "value", None)
        return name_of(adder.target) == name and (not keys or type(key) is not str or key in keys)

    def nearness(adder: Adder) -> int:
        """2 in a loop that is running, and 1 in a function that is."""
        file, loop = adder.file, flow.loop_around(adder.file, adder.node)
        nodes = [statement.node for statement in running if statement.source is file]
        in_loop = loop is not None and any(file.contains(loop, node) for node in nodes)
        return in_loop + (file.scope(adder.node) in map(file.scope, nodes))

    defined_in = file_of(type(owner))
    searched = {defined_in, *files, *(statement.source.file for statement in running)}
    sources = [index.load(file) for file in searched if name and file and index.is_editable(file)]
    adders = (_adder(file, node) for file in sources if file for node in file.parents)
    found = [adder for adder in adders if adder and fits(adder)]
    found.sort(key=lambda adder: (-nearness(adder), adder.file.file, adder.node.lineno))
    if len(found) > 1 and nearness(found[0]) == nearness(found[1]):
        found[0].value = None  # An edit of one of them would not be enough.
    return found[0] if found else None
