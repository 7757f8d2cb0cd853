"""The user's lines around each cost and cause. The rest of a file stays off the page."""

import contextlib
import io
import keyword
import tokenize
from collections import defaultdict
from dataclasses import dataclass, field

from _devguard.reports.cards import Card
from _devguard.reports.costs import Line
from _devguard.reports.source_files import SourceFile, SourceFiles

CONTEXT_LINES = 4
MAX_LINE_CHARACTERS = 400

Piece = tuple[str, str]  # A style, which may be empty, and the text.


@dataclass
class Row:
    cost: Line | None = None
    causes: dict[int, Card] = field(default_factory=dict)
    fixes: dict[int, Card] = field(default_factory=dict)  # Those of causes that show elsewhere.
    pieces: list[Piece] = field(default_factory=list)
    skipped: int = 0  # The lines left out above this one.


@dataclass(frozen=True)
class Listing:
    number: int
    file: str
    rows: dict[int, Row]
    skipped: int  # The lines left out at the end.


def _style(token: tokenize.TokenInfo) -> str:
    if token.type == tokenize.NAME:
        return "keyword" if keyword.iskeyword(token.string) else ""
    name = tokenize.tok_name[token.type]
    # Python 3.12 splits f-strings into FSTRING_START and so on.
    return "string" if "STRING" in name else "comment" if name == "COMMENT" else ""


def _highlight(source: SourceFile, rows: dict[int, Row]) -> None:
    spans = defaultdict(list)
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(source.text).readline):
            (first, begin), (last, end) = token.start, token.end
            for number in range(first, last + 1) if (style := _style(token)) else ():
                stop = end if number == last else MAX_LINE_CHARACTERS
                spans[number].append((begin if number == first else 0, stop, style))
    for number, row in rows.items():
        whole = source.lines[number - 1]
        text, done = whole[:MAX_LINE_CHARACTERS], 0
        for begin, end, style in spans[number]:
            row.pieces += [("", text[done:begin]), (style, text[begin:end])]
            done = end
        row.pieces += [("", text[done:]), ("comment", " \u2026" * (text != whole))]
        row.pieces = [piece for piece in row.pieces if piece[1]]


def _listing(number: int, file: str, source: SourceFile, marked: dict[int, Row]) -> Listing:
    length, reach = len(source.lines), CONTEXT_LINES
    shown = {n for at in marked for n in range(max(at - reach, 1), min(at + reach, length) + 1)}
    rows, previous = {}, 0
    for line in sorted(shown):
        rows[line] = marked.get(line) or Row()
        rows[line].skipped, previous = line - previous - 1, line
    _highlight(source, rows)
    return Listing(number, file, rows, length - previous)


def listings(sources: SourceFiles, cards: list[Card], lines: list[Line]) -> dict[str, Listing]:
    marked: dict[str, dict[int, Row]] = defaultdict(lambda: defaultdict(Row))
    for card in cards:
        for finding in card.findings:
            marked[finding.site.file][finding.site.line].causes[card.number] = card
        for hunk in card.hunks:
            if card.number not in (row := marked[hunk.file][hunk.line]).causes:
                row.fixes[card.number] = card
    for line in lines:
        marked[line.file][line.line].cost = line
    files = [file for file in marked if file in sources.usable]
    return {
        file: _listing(number, file, sources.usable[file], marked[file])
        for number, file in enumerate(files, 1)
    }
