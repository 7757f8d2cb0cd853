"""Exact changes to the user's source, and the hints that show them."""

import ast
import json
import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

from _devguard import _native
from _devguard.source.index import PRIMARY, Source, Statement, end_of, function_name, start_of

Position = tuple[int, int]  # A line, and a column in UTF-8 bytes.

KEEPS_MEMORY = "keeps memory"  # The kind of a cure that only adds a reference.


@dataclass(frozen=True, order=True)
class Change:
    """Holds no syntax tree, so that a run of `devguard fix` can hand it over."""

    file: str
    start: Position
    end: Position
    text: str
    # The lines from `first_line` to the end of the statement that it changes or stands before.
    first_line: int
    lines: tuple[bytes, ...]
    is_insertion: bool = False  # Of whole lines.
    safe: bool = False

    @property
    def key(self) -> tuple[str, Position, str]:
        """The same for changes that differ only in how they spell the device."""
        return self.file, self.start, without_device(self.text)

    def as_edit(self) -> dict[str, Any]:
        """As a report has it."""
        (line, column), (end_line, end_column) = self.start, self.end
        return {
            "file": self.file,
            "line": line,
            "column": column,
            "end_line": end_line,
            "end_column": end_column,
            "text": self.text,
            "source": self.lines[line - self.first_line].decode(),
            "safe": self.safe,
            "proved": self.safe,
        }


Patch = list[Change]  # They go together.


def without_device(text: str) -> str:
    last_line = text.strip().rpartition("\n")[2].strip()
    return re.sub(r"(\.to\(|\.cuda\(|device=).*", "", last_line)


def _margin(line: bytes) -> bytes:
    return line[: len(line) - len(line.lstrip())]


def replace_range(file: Source, near: ast.AST, start: Position, end: Position, text: str) -> Patch:
    statement = Statement(file, near)
    lines = tuple(file.lines[statement.line - 1 : statement.last_line])
    return [Change(file.file, start, end, text, statement.line, lines)]


def replace_node(file: Source, node: ast.AST, text: str) -> Patch:
    return replace_range(file, node, start_of(node), end_of(node), text)


def wrap(file: Source, node: ast.AST, before: str, after: str) -> Patch:
    """Leaves the node's own text alone, so that edits inside it still fit."""
    ends = (start_of(node), before), (end_of(node), after)
    return [c for at, text in ends if text for c in replace_range(file, node, at, at, text)]


def append(file: Source, node: ast.AST, suffix: str) -> Patch:
    """Such as ".cpu()", with parentheses where the expression needs them."""
    if isinstance(node, PRIMARY):
        return wrap(file, node, "", suffix)
    return wrap(file, node, "(", ")" + suffix)


def drop_method(file: Source, call: ast.Call, suffix: str = "") -> Patch:
    """`x.method(...)` becomes `x`, followed by the suffix."""
    receiver: Any = getattr(call.func, "value", None)
    return replace_range(
        file, call, _past_parentheses(file, receiver, call.func), end_of(call), suffix
    )


def rename(file: Source, call: ast.Call, name: str) -> Patch:
    """Replaces the last part of the callee's name."""
    line, column = end_of(call.func)
    start = line, column - len(function_name(call).encode())
    return replace_range(file, call, start, (line, column), name)


def _past_parentheses(file: Source, node: ast.AST, outer: ast.AST) -> Position:
    """The end of the node, with any parentheses that close around it inside `outer`."""
    end = line, column = end_of(node)
    last = end_of(outer)[0], end_of(outer)[1] - 1
    while (line, column) < last:
        character = file.lines[line - 1][column : column + 1]
        if character not in b") \t#":
            break
        line, column = (line + 1, 0) if character in (b"", b"#") else (line, column + 1)
        end = (line, column) if character == b")" else end
    return end


def set_keyword(file: Source, call: ast.Call, name: str, value: str, position: int = -1) -> Patch:
    """An empty value removes the keyword. The call may have given it at `position` instead."""
    given: list[ast.expr | ast.keyword] = sorted([*call.args, *call.keywords], key=start_of)
    ends = [_past_parentheses(file, node, call) for node in given]
    closing = end_of(call)[0], end_of(call)[1] - 1
    for place, node in enumerate(given):
        if isinstance(node, ast.keyword) and node.arg == name:
            if value:
                return replace_node(file, node.value, value)
            if place > 0:
                return replace_range(file, call, ends[place - 1], ends[place], "")
            return replace_range(
                file, call, start_of(node), [*map(start_of, given), closing][1], ""
            )
    if not value:
        return []
    if 0 <= position < len(call.args):
        is_last = position == len(call.args) - 1
        return replace_node(file, call.args[position], f"{name}={value}" if is_last else value)
    if not given:
        return replace_range(file, call, closing, closing, f"{name}={value}")
    if ends[-1] > closing:  # A lone generator expression shares the call's parentheses.
        return wrap(file, given[-1], "(", f", {name}={value})")
    return replace_range(file, call, ends[-1], ends[-1], f", {name}={value}")


def _insert(statement: Statement, line: int, text: str) -> Patch:
    if not statement.starts_line:
        return []
    lines = tuple(statement.source.lines[line - 1 : statement.line])
    margin = _margin(lines[-1]).decode()
    text = "".join(f"{margin}{each}\n" for each in text.split("\n"))
    return [Change(statement.source.file, (line, 0), (line, 0), text, line, lines, True)]


def insert_before(file: Source, node: ast.AST, text: str) -> Patch:
    """Above the node's statement and its comments. Empty if that does not start its line."""
    statement = Statement(file, node)
    line, earlier = statement.line, file.neighbour(statement.node, -1)
    top = (
        end_of(earlier)[0] + 1 if earlier else getattr(file.parents[statement.node], "lineno", line)
    )
    comment = _margin(file.lines[line - 1]) + b"#"
    while (
        line > top
        and file.lines[line - 2].startswith(comment)
        and b"%%" not in file.lines[line - 2]
    ):
        line -= 1
    return _insert(statement, line, text)


def insert_after(file: Source, node: ast.AST, text: str) -> Patch:
    """Right below the node's statement. Empty if nothing follows that in its block."""
    statement = file.statement(node)
    later = file.neighbour(statement, 1)
    return _insert(Statement(file, later), end_of(statement)[0] + 1, text) if later else []


def append_line(statement: Statement, text: str) -> Patch:
    """Right below a simple statement, also if it is the last of its block."""
    if patch := insert_after(statement.source, statement.node, text):
        return patch
    if not statement.fills_lines or isinstance(statement.node, ast.Return | ast.Raise):
        return []
    lines = statement.source.lines
    end = statement.last_line, len(lines[statement.last_line - 1])
    margin = _margin(lines[statement.line - 1]).decode()
    return replace_range(statement.source, statement.node, end, end, f"\n{margin}{text}")


def marked_safe(patch: Patch) -> Patch:
    """Only with a proof, in a comment, that the patch keeps the program's results: for every
    caller of the line, on later steps, and on a machine without a GPU."""
    return [replace(change, safe=True) for change in patch]


def _changed_text(changes: list[Change]) -> str:
    """The statement with its changes, without the first line's indentation."""
    first = changes[0]
    text, margin = b"\n".join(first.lines), _margin(first.lines[-first.is_insertion])
    if first.is_insertion:
        text = "".join(change.text for change in changes).removesuffix("\n").encode()
    for change in sorted(changes, reverse=True) if not first.is_insertion else ():
        begin, end = (
            sum(len(each) + 1 for each in first.lines[: line - first.first_line]) + column
            for line, column in (change.start, change.end)
        )
        text = text[:begin] + change.text.encode() + text[end:]
    return b"\n".join(line.removeprefix(margin) for line in text.split(b"\n")).decode()


def hints(patch: Patch) -> list[dict[str, Any]]:
    """For each statement that the patch concerns: the code to paste, and where."""
    groups: dict[tuple[str, int, int, bool], list[Change]] = {}
    for c in dict.fromkeys(patch):
        last_line = c.first_line + len(c.lines) - 1
        line = last_line if c.is_insertion else c.first_line
        groups.setdefault((c.file, line, last_line, c.is_insertion), []).append(c)
    names = "file", "line", "last_line", "insert"
    return [
        {"hint": _changed_text(changes), "edit": dict(zip(names, place, strict=True))}
        for place, changes in groups.items()
    ]


def place_of(file: str, line: int) -> str:
    """As messages name a line."""
    return f"{_native.Report.short_path(os.fsencode(file))}:{line}"


@dataclass
class Cure:
    """The answer of a module in _devguard/cures."""

    statement: Statement | None = None  # The one at the finding's site.
    message: str = ""  # It goes below what the rule itself says.
    patches: list[Patch] = field(default_factory=list)  # The best first. Empty ones do not count.
    command: str = ""  # A hint that has no place in a file.
    names: dict[str, str] = field(default_factory=dict)  # Words for the rule's own message.
    kind: str = ""  # For `devguard fix`, which finds it before a colon in the finding's cause.

    def to_json(self) -> bytes:
        """With the fields of a finding in a report."""
        patches = [list(dict.fromkeys(p)) for p in self.patches if p]
        edits = [[change.as_edit() for change in patch] for patch in patches]
        found: dict[str, Any] = {"message": self.message, "hint": self.command}
        found["source"] = self.statement.text if self.statement else ""
        if patches:
            first, *further = hints(patches[0])
            found |= first | {
                "further_fixes": further,
                "cause": f"{self.kind}: " * bool(self.kind) + " ".join(map(str, patches[0][0].key)),
            }
            found |= {"edits": edits[0], "alternatives": edits[1:]}
        return json.dumps(found, ensure_ascii=False).encode(errors="replace")
