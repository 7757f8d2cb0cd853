"""A notebook as one Python script, which is what the runs trace and the edits change."""

import bisect
import difflib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from _devguard import parsing

SUFFIX = ".ipynb"
MAX_BYTES = 256 << 20

# Stands above each cell of the script. A cell's own first line is then no encoding declaration.
_SEPARATOR = "# The next cell. coding: utf-8\n"
# These only report on their code, and would hide its lines from the runs.
_WRAPPING_MAGIC = re.compile(r"\A\s*%%(time|devguard)\b.*")
_TIMED_LINE = re.compile(r"^([ \t]*)(%time +)(?=\w)", re.MULTILINE)
_SOURCE_KEY = re.compile(r'"source"\s*:\s*')


@dataclass(frozen=True)
class Cell:
    index: int  # Among all cells.
    source: str
    python: str  # With IPython's own syntax turned into calls.
    code: str  # What the kernel is given.
    first_line: int  # In the script.


def _lines(text: str) -> list[str]:
    """Without their ends. Unlike str.splitlines(), it breaks only where Python does."""
    return re.split(r"\r?\n", text.removesuffix("\n").removesuffix("\r"))


def _untimed(text: str) -> str:
    return _TIMED_LINE.sub(r"\1", text)


def _translate(source: str) -> tuple[str, str]:
    """The `python` and `code` of a cell."""
    from IPython.core.inputtransformer2 import TransformerManager

    transformer: Any = TransformerManager
    try:
        python = transformer().transform_cell(_untimed(_WRAPPING_MAGIC.sub("", source)))
        python = "".join(f"{line}\n" for line in _lines(python))
        parsing.parse(python)
    except (SyntaxError, ValueError):
        return "pass\n", source  # The kernel may know better, as with `pip list`.
    return python, python


def _carry_over(cell: Cell, python: str) -> str:
    """The cell's source, with the changes that lead from its Python to `python`."""
    own, before, after = _lines(cell.source), _lines(cell.python), _lines(python)
    matches = difflib.SequenceMatcher(
        None, before, [*map(_untimed, own)], autojunk=False
    ).get_matching_blocks()
    places = {a + i: b + i for a, b, size in matches for i in range(size)}
    changes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    for kind, start, end, new_start, new_end in reversed(changes):
        if kind != "equal":
            if any(line not in places for line in range(start, end)):
                raise ValueError("the edit falls on a line in IPython's own syntax")
            at = places.get(start, places.get(start - 1, -1) + 1)
            new = after[new_start:new_end]
            for old in own[at : at + end - start]:
                if (timed := _TIMED_LINE.match(old)) and new:
                    [edited] = difflib.get_close_matches(_untimed(old), new, n=1, cutoff=0)
                    new[new.index(edited)] = timed[0] + edited.lstrip()
            own[at : at + end - start] = new
    newline = "\r\n" if "\r\n" in cell.source else "\n"
    return newline.join(own) + newline * cell.source.endswith("\n")


def _spell(source: str, old: str, is_ascii: bool) -> str:
    """As JSON, laid out like the `old` value."""
    if not old.startswith("["):
        return json.dumps(source, ensure_ascii=is_ascii)
    inside = old[1:-1]
    first, last = inside[: -len(inside.lstrip())], inside[len(inside.rstrip()) :]
    lines = (json.dumps(line, ensure_ascii=is_ascii) for line in source.splitlines(True))
    return f"[{first}{(',' + (first or ' ')).join(lines)}{last}]"


class Notebook:
    def __init__(self, content: bytes) -> None:
        """Raises ValueError, with the reason, for anything but a Python notebook."""
        from nbformat import v4

        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
        self._text = content.decode()
        self._json = json.loads(content)
        if not isinstance(self._json, dict) or self._json.get("nbformat") != 4:
            raise ValueError("it is no notebook of format 4")
        self.cells: list[Cell] = []
        try:
            self.node = v4.to_notebook_json(self._json)  # type: ignore[no-untyped-call]
            language = self.node.metadata.get("kernelspec", {}).get("language", "python")
            if not language.lower().startswith("python"):
                raise ValueError(f"its language is {language}, and not Python")
            line = 2
            for index, cell in enumerate(self.node.cells):
                if cell.cell_type == "code":
                    self.cells.append(Cell(index, cell.source, *_translate(cell.source), line))
                    line += self.cells[-1].python.count("\n") + 1
        except (AttributeError, TypeError) as error:
            raise ValueError(f"it is no valid notebook ({error})") from None
        self.script = "".join(_SEPARATOR + cell.python for cell in self.cells).encode()

    def name_of(self, line: int) -> str:
        """A line of the script. Cells are counted from the top, with those of text."""
        cell = self.cells[max(bisect.bisect(self.cells, line, key=lambda c: c.first_line) - 1, 0)]
        # Leading blank lines and a wrapping magic are not in the script.
        own = _lines(_WRAPPING_MAGIC.sub(lambda match: "\n" * match[0].count("\n"), cell.source))
        dropped = len([*itertools.takewhile(lambda text: not text.strip(), own)])
        return f"cell {cell.index + 1}, line {line - cell.first_line + 1 + dropped}"

    def _source_spans(self) -> Iterator[tuple[int, int]]:
        """Where each cell's source stands in the file. Metadata may have such a key too."""
        keys, decoder = _SOURCE_KEY.finditer(self._text), json.JSONDecoder()
        for cell in self._json["cells"]:
            for key in keys:
                value, end = decoder.raw_decode(self._text, key.end())
                if value == cell["source"]:
                    yield key.end(), end
                    break

    def with_script(self, script: bytes) -> bytes:
        """The file with the changed cells, and every other byte as it was."""
        pythons = script.decode().split(_SEPARATOR)[1:]
        text, spans = self._text, list(self._source_spans())
        is_ascii = text.removeprefix("\ufeff").isascii()
        for cell, python in reversed([*zip(self.cells, pythons, strict=True)]):
            if python != cell.python:
                start, end = spans[cell.index]
                value = _spell(_carry_over(cell, python), text[start:end], is_ascii)
                text = text[:start] + value + text[end:]
        if Notebook(text.encode()).script != script:
            raise ValueError("the edit does not fit its cell")
        return text.encode()
