"""Finds the user's statements and expressions, and quotes them."""

import ast
import bisect
import functools
import linecache
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from _devguard import _native, parsing
from _devguard.source.frames import Frame, cached_by_identity

MAX_SOURCE_CHARACTERS = 2_000_000
MAX_PARSED_FILES = 8

Span = tuple[str, int, int, int, int]  # File, line, end line, column, end column.
Function = ast.FunctionDef | ast.AsyncFunctionDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

_BLOCKS = {"body", "orelse", "finalbody", "handlers", "cases"}
_STRING_PARTS = ast.Constant | ast.JoinedStr | ast.FormattedValue
MOVES = ("to", "cuda")
PRIMARY = ast.Name | ast.Attribute | ast.Call | ast.Subscript


def start_of(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def end_of(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def function_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def keyword_of(call: ast.Call, name: str | None) -> ast.expr | None:
    """The value of a keyword argument. None stands for `**`."""
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def is_move(call: ast.Call) -> bool:
    """Whether it may choose a device."""
    return function_name(call) in MOVES or keyword_of(call, "device") is not None


def first_argument(node: ast.AST | None, *functions: str) -> ast.expr | None:
    """None unless the node calls a function or method of such a name."""
    if isinstance(node, ast.Call) and node.args and function_name(node) in functions:
        return node.args[0]
    return None


def moved(node: ast.AST | None) -> ast.expr | None:
    """The `x` of `x.to(...)` or `x.cuda()`."""
    call = method_call(node)
    return call[0] if call and call[1] in MOVES else None


def device_argument(call: ast.AST) -> ast.expr | None:
    """That of .to() may also be a dtype or a tensor, for all that the source shows."""
    if not isinstance(call, ast.Call):
        return None
    return keyword_of(call, "device") or (call.args[0] if moved(call) and call.args else None)


def calls_in(node: ast.AST) -> list[ast.Call]:
    return [call for call in ast.walk(node) if isinstance(call, ast.Call)]


def nearest(nodes: list[Any], line: int, count: int) -> list[Any]:
    """Of nodes in source order, up to `count` that are around the line, the nearest first."""
    middle = bisect.bisect(nodes, line, key=lambda node: node.lineno)
    around = nodes[max(middle - count, 0) : middle + count]
    return sorted(around, key=lambda node: abs(node.lineno - line))[:count]


def blocks_of(statement: ast.AST) -> list[list[ast.stmt]]:
    """Those that are not empty, in source order."""
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    blocks = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
    return sorted(filter(None, blocks + [c.body for c in clauses]), key=lambda b: start_of(b[0]))


def _labels(node: ast.AST) -> Iterator[tuple[str, str]]:
    """What a node can be looked up by: a kind and a name."""
    match node:
        case ast.Name(id=name, ctx=context):
            yield "name", name
            if isinstance(context, ast.Store):
                yield "binding", name
        case ast.arg(arg=name):
            yield "binding", name
        case ast.Attribute(ctx=ast.Store()):
            yield "target", ast.unparse(node)
        case ast.alias(name=name, asname=other):
            yield "import", other or name.partition(".")[0]
            yield "imports", ""
        case ast.ClassDef(name=name):
            yield "class", name
        case ast.Call():
            yield "call", function_name(node)
            if is_move(node):
                yield "moves", ""
        case ast.Constant(value=str(text)):
            yield "string", text
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            yield "function", name


class Source:
    """A parsed file. It is indexed, so that a finding costs the same however long the file is."""

    def __init__(self, file: str, lines: list[str]) -> None:
        self.file = file
        self.lines = [line.rstrip("\r\n").encode(errors="replace") for line in lines]
        self.text = "".join(lines)
        self.tree = parsing.parse(self.text)
        self.parents = {c: node for node in ast.walk(self.tree) for c in ast.iter_child_nodes(node)}
        self._on_line: dict[int, list[ast.expr | ast.stmt]] = defaultdict(list)
        for node in self.parents:
            if isinstance(node, ast.expr | ast.stmt):
                for line in range(node.lineno, end_of(node)[0] + 1):
                    self._on_line[line].append(node)

    @functools.cached_property
    def _index(self) -> dict[tuple[str, str, ast.AST | None], list[Any]]:
        index: dict[tuple[str, str, ast.AST | None], list[Any]] = defaultdict(list)
        labelled = [(node, label) for node in self.parents for label in _labels(node)]
        for node, label in sorted(labelled, key=lambda pair: start_of(pair[0])):
            index[(*label, self.scope(self.parents[node]))].append(node)
            index[(*label, None)].append(node)
        return index

    @functools.cached_property
    def rebound_from_outside(self) -> set[str]:
        """The names that a `global` or `nonlocal` statement has."""
        return {
            name
            for n in self.parents
            if isinstance(n, ast.Global | ast.Nonlocal)
            for name in n.names
        }

    @functools.cached_property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", self.text))

    def within(self, kind: str, name: str, scope: ast.AST) -> list[Any]:
        """Those on the lines of that scope, also in the functions inside it."""
        nodes = self.find(kind, name)
        if not isinstance(scope, Function):
            return nodes
        start = bisect.bisect_left(nodes, scope.lineno, key=lambda node: node.lineno)
        return nodes[start : bisect.bisect(nodes, end_of(scope)[0], key=lambda node: node.lineno)]

    def find(self, kind: str, name: str, scope: ast.AST | None = None) -> list[Any]:
        """In source order: those in that scope itself, or else in the whole file."""
        return self._index.get((kind, name, scope), [])

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        yield node
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope(self, node: ast.AST) -> ast.AST:
        return next(n for n in self.ancestors(node) if isinstance(n, Function | ast.Module))

    def class_around(self, node: ast.AST) -> ast.ClassDef | None:
        return next((n for n in self.ancestors(node) if isinstance(n, ast.ClassDef)), None)

    def contains(self, outer: ast.AST, node: ast.AST) -> bool:
        return outer in self.ancestors(node)

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(n for n in self.ancestors(node) if isinstance(n, ast.stmt))

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        blocks = blocks_of(self.parents[statement])
        return next(b for b in reversed(blocks) if start_of(b[0]) <= start_of(statement))

    def neighbour(self, statement: ast.stmt, step: int) -> ast.stmt | None:
        block = self.block(statement)
        place = bisect.bisect_left(block, start_of(statement), key=start_of) + step
        return block[place] if 0 <= place < len(block) else None

    def text_of(self, node: ast.AST) -> str:
        """As it is written."""
        (line, column), (last_line, end_column) = start_of(node), end_of(node)
        lines = self.lines[line - 1 : last_line]
        lines[-1] = lines[-1][:end_column]
        return b"\n".join(lines)[column:].decode()

    def receiver_text(self, node: ast.AST) -> str:
        """So that ".method()" can follow."""
        return self.text_of(node) if isinstance(node, PRIMARY) else f"({self.text_of(node)})"

    def node_at(self, span: Span) -> ast.AST | None:
        _, line, end_line, column, end_column = span
        if column < 0:
            return None
        around = [
            node
            for node in self._on_line.get(line, ())
            if start_of(node) <= (line, column)
            and (end_line, end_column) <= end_of(node)
            # Python 3.11 gives each part of an f-string the range of the whole.
            and not (isinstance(node, _STRING_PARTS) and end_of(node) != (end_line, end_column))
        ]
        # The walk was breadth first, so the last is the innermost. An expression that does not
        # end where the instruction does means that the file has changed.
        node = around[-1] if around else None
        return node if isinstance(node, ast.stmt) or (node and end_of(node) == span[2::2]) else None


_parsed: dict[str, tuple[list[str], Source | None]] = {}


def _parse(file: str, lines: list[str]) -> Source | None:
    try:
        return Source(file, lines) if sum(map(len, lines)) <= MAX_SOURCE_CHARACTERS else None
    except (SyntaxError, ValueError):
        return None


def load(file: str) -> Source | None:
    # linecache hands out the same list until the file has changed.
    lines, known = linecache.getlines(file), _parsed.pop(file, None)
    entry = _parsed[file] = known if known and known[0] is lines else (lines, _parse(file, lines))
    for oldest in list(_parsed)[:-MAX_PARSED_FILES]:
        _parsed.pop(oldest, None)
    return entry[1]


def is_editable(file: str) -> bool:
    return _native.is_users_file(os.fsencode(file))


def definition_of(code: CodeType) -> tuple[Source, Function] | None:
    """The `def` of a function of the user's."""
    source = load(code.co_filename) if is_editable(code.co_filename) else None
    for node in source.find("function", code.co_name) if source else ():
        if source and min(n.lineno for n in [node, *node.decorator_list]) == code.co_firstlineno:
            return source, node
    return None


def attribute_assignments(cls: type, name: str) -> list[tuple[Source, ast.Attribute]]:
    """Where the methods of a class of the user's give the attribute something but a constant."""
    found = []
    members = (each for base in cls.__mro__ for each in vars(base).values())
    for code in (each.__code__ for each in members if type(each) is FunctionType):
        if code.co_argcount and name in code.co_names and (definition := definition_of(code)):
            file, function = definition
            targets = file.find("target", f"{code.co_varnames[0]}.{name}", function)
            found += [
                (file, target)
                for target in targets
                if not isinstance(getattr(file.parents[target], "value", None), ast.Constant)
            ]
    return found


def returns_of(source: Source, function: Function) -> list[ast.Return]:
    """Empty for a generator."""
    exits = ast.Return | ast.Yield | ast.YieldFrom
    found = [n for n in ast.walk(function) if isinstance(n, exits) and source.scope(n) is function]
    returns = [node for node in found if isinstance(node, ast.Return)]
    return returns if returns == found else []


@cached_by_identity
def _expressions_of(statement: ast.stmt) -> list[ast.expr]:
    header = [value for name, value in ast.iter_fields(statement) if name not in _BLOCKS]
    items = (item for value in header for item in (value if type(value) is list else [value]))
    parts = [item for item in items if isinstance(item, ast.AST)]
    found = [n for part in parts for n in ast.walk(part) if isinstance(n, ast.expr)]
    return sorted(found, key=start_of)


class Statement:
    """The lines of a simple statement, or of a compound one's header, around one node."""

    def __init__(self, source: Source, node: ast.AST) -> None:
        self.source, self.focus = source, node
        self.frame: Frame | None = None  # If it is running.
        self.node = source.statement(node)
        self.line = min(n.lineno for n in [self.node, *getattr(self.node, "decorator_list", ())])
        last = end_of(self.node)[0]
        if hasattr(self.node, "body"):
            last = max((end_of(part)[0] for part in self.expressions()), default=self.line)
        lines = source.lines[self.line - 1 : last]
        self._margin = lines[0][: len(lines[0]) - len(lines[0].lstrip())]
        self._lines = [line.removeprefix(self._margin) for line in lines]
        self.last_line, self.text = last, b"\n".join(self._lines).decode()

    def expressions(self) -> list[ast.expr]:
        """In source order, each before those inside it."""
        return _expressions_of(self.node)

    def names(self) -> list[ast.Name]:
        return [node for node in self.expressions() if isinstance(node, ast.Name)]

    def calls(self) -> list[ast.Call]:
        return [node for node in self.expressions() if isinstance(node, ast.Call)]

    @property
    def call(self) -> ast.Call | None:
        """The focus, if that is a call."""
        return self.focus if isinstance(self.focus, ast.Call) else None

    @property
    def scope(self) -> ast.AST:
        return self.source.scope(self.node)

    @property
    def starts_line(self) -> bool:
        """Whether a line inserted above it runs just before it."""
        return self.node.col_offset == len(self._margin) and not self._lines[0].startswith(b"elif")

    @property
    def fills_lines(self) -> bool:
        line, column = end_of(self.node)
        return self.starts_line and self.source.lines[line - 1][column:].strip()[:1] in (b"", b"#")

    def argument(self, position: int | str) -> ast.expr | None:
        """The operand at a position or keyword of the running call. -1 is the receiver."""
        focus, operands = self.focus, self.operands()
        if isinstance(position, str):
            return keyword_of(focus, position) if isinstance(focus, ast.Call) else None
        count = len(focus.args) + 1 if isinstance(focus, ast.Call) else len(operands)
        is_spread = any(isinstance(node, ast.Starred) for node in operands)
        return operands[position + 1] if -1 <= position < count - 1 and not is_spread else None

    def operands(self) -> list[ast.expr]:
        """The expressions that the running instruction takes, with its receiver first."""
        match self.focus:
            case ast.BinOp(left=left, right=right) | ast.AugAssign(target=left, value=right):
                return [left, right]
            case ast.Compare(left=left, comparators=[right]):
                return [left, right]
            case ast.Subscript(value=value, slice=index, ctx=context):
                stored = isinstance(context, ast.Store) and isinstance(self.node, ast.Assign)
                return [value, index, *([self.node.value] if stored else [])]  # type: ignore[attr-defined]
            case ast.Attribute(value=value, ctx=ast.Store()) if isinstance(self.node, ast.Assign):
                return [value, self.node.value]
            case ast.Call(func=function, args=arguments, keywords=keywords):
                receiver = function.value if isinstance(function, ast.Attribute) else function
                return [receiver, *arguments, *(keyword.value for keyword in keywords)]
        return []


def statement_at(span: Span | None) -> Statement | None:
    source = load(span[0]) if span else None
    node = source.node_at(span) if source and span else None
    return Statement(source, node) if source and node else None


def span_of(file: Source, node: ast.AST) -> Span:
    (line, column), (end_line, end_column) = start_of(node), end_of(node)
    return file.file, line, end_line, column, end_column


def function_around(file: Source, node: ast.AST) -> str:
    """Its name, as a site has it."""
    return getattr(file.scope(node), "name", "<module>")


@cached_by_identity
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


def line_of(frame: Frame) -> int:
    return _positions(frame.code)[frame.offset // 2][0] or 0


def statement_of(frame: Frame) -> Statement | None:
    positions = _positions(frame.code)[frame.offset // 2]
    line, end_line, column, end_column = (-1 if value is None else value for value in positions)
    # Lets linecache ask the module's loader, as for a zip archive.
    linecache.lazycache(frame.code.co_filename, frame.globals)
    return statement_at((frame.code.co_filename, line, end_line, column, end_column))


def running(frames: Iterable[Frame]) -> list[tuple[Frame, Statement]]:
    """Those that are the user's and have source, each with its statement."""
    return [(frame, now) for frame in frames if frame.is_user and (now := statement_of(frame))]


def root_name(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def method_call(node: ast.AST | None) -> tuple[ast.expr, str] | None:
    """The receiver and the method's name."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.value, node.func.attr
    return None


def method_name(node: ast.AST | None) -> str:
    """Empty unless it calls a method."""
    return (method_call(node) or (None, ""))[1]


def is_path(node: ast.AST) -> bool:
    """A name with attributes and constant subscripts: it means the same on a nearby line."""
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and is_path(node.value)
    return is_path(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)
