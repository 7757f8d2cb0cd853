"""Lines up what two runs have printed and written, as pairs of series that should agree."""

import contextlib
import filecmp
import functools
import gzip
import io
import os
import pickle
import pickletools
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from _devguard.fix import samples
from _devguard.fix.samples import Sample
from _devguard.fix.sandbox import Execution

# Past these sizes, only equal bytes agree.
MAX_TEXT_BYTES = 16 << 20
MAX_ARRAY_BYTES = 256 << 20

PRINTED = "the printed output"
WRITTEN = "the list of written files"

_WORD_WITH_DIGIT = re.compile(
    r"""(?<![^\s,;=|/()\[\]{}"'])[^\s,;=|/()\[\]{}"'\d]*\d[^\s,;=|/()\[\]{}"']*"""
)
_NUMBER = re.compile(r"(-?\d{1,18})(?:\.(\d*))?(?:[eE]([-+]?\d{1,2}))?")
# A cure is meant to change where a tensor is, and it moves the lines below it.
_CHANGED_BY_ANY_CURE = re.compile(
    r",\s*(?:device='[\w:]+'|grad_fn=<\w+>)|\b(?:cuda(?::\d+|\.)?|cpu)(?![a-z])|(?<=\.py):\d+"
    r"|(?<=\.py\", line )\d+"
)


@dataclass(frozen=True)
class Pair:
    subject: str  # As a message names it.
    part: object  # Tells the series of one subject apart.
    expected: list[Sample]
    found: list[Sample]
    # Of a column of text. One reading of a clock can be the same in two runs by chance, so if any
    # row differs between two runs of the same code, all of them are in doubt.
    rows: list[int] | None = None


# tqdm's times and rate, as in "[00:04<00:00, 12.5it/s", and a time such as "0:00:04". Whole seconds
# often agree between two runs by chance, so a repeat does not show them to be noise.
_TIMES = re.compile(r"\[[\d:]+(<[\d:?]+)?, +[\d.?]+\w*/\w+|\b\d\d?(: ?[0-5]\d){2}\b(?![.:,]\d)")


def _bytes(subject: str, a: bytes, b: bytes) -> Pair:
    return Pair(subject, "", [samples.of_bytes(a)], [samples.of_bytes(b)])


def _numbers(word: str) -> list[Sample]:
    found = []
    for match in _NUMBER.finditer(word):
        _, decimals, exponent = match.groups()
        if decimals or exponent:
            last_digit = 10.0 ** (int(exponent or 0) - len(decimals or ""))
            found.append(samples.of_number(float(match[0]), last_digit=last_digit))
        else:
            found.append(samples.of_number(int(match[1])))
    return [*found, samples.of_bytes(_NUMBER.sub("", word).encode())]


def _rows(content: bytes) -> Iterator[tuple[int, str, list[str]]]:
    """Each line's number, its form without the words that have digits, and those words."""
    text = _CHANGED_BY_ANY_CURE.sub("", content.decode(errors="replace"))
    for number, line in enumerate(re.sub(r",\s+(?=dtype=)", ", ", text).split("\n"), 1):
        shown = line.rstrip().rpartition("\r")[2]  # What is left of a progress bar.
        shown = _TIMES.sub("", shown)
        form = "".join(_WORD_WITH_DIGIT.sub("#", shown).split())
        yield number, form, _WORD_WITH_DIGIT.findall(shown)


def _texts(subject: str, a: bytes, b: bytes, same_lines: bool = True) -> Iterator[Pair]:
    """Lines of one form are compared column by column, so that a timing spoils only its own."""
    if a == b:
        return
    rows = list(_rows(a)), list(_rows(b))
    if same_lines:
        forms = [[samples.of_bytes(form.encode()) for _, form, _ in side] for side in rows]
        yield Pair(subject, "lines", forms[0], forms[1])
    columns: list[dict[tuple[str, int], list[tuple[int, str]]]] = []
    for side in rows:
        columns.append(defaultdict(list))
        for number, form, words in side:
            for column, word in enumerate(words):
                columns[-1][form, column].append((number, word))
    for part, expected in columns[0].items():
        found = columns[1][part]
        if [word for _, word in expected] == [word for _, word in found]:
            continue
        if len(expected) == len(found) or same_lines:
            numbered = [(row, sample) for row, word in expected for sample in _numbers(word)]
            other = [sample for _, word in found for sample in _numbers(word)]
            yield Pair(subject, part, [s for _, s in numbered], other, [row for row, _ in numbered])


def _whole_array(content: bytes) -> Sample:
    import numpy

    array = numpy.load(io.BytesIO(content))
    return samples.of_array(array, 2 * array.size)


def _pickled(content: bytes) -> list[Sample]:
    """Each instruction by itself. Loading it could run any code."""
    return [
        samples.of_number(value)
        if isinstance(value, float)
        else samples.of_bytes(f"{opcode.name} {value!r}".encode())
        for opcode, value, _ in pickletools.genops(content)
        if opcode.name != "FRAME"  # It only gives a length.
    ]


def _unpacked(subject: str, a: bytes, b: bytes) -> list[Pair] | None:
    """For the formats in which one timing or date would hide all else."""
    if a[:6] == b[:6] == b"\x93NUMPY":
        return [Pair(subject, "", [_whole_array(a)], [_whole_array(b)])]
    if a[:2] == b[:2] == b"\x1f\x8b":
        one, other = (
            gzip.GzipFile(fileobj=io.BytesIO(c)).read(MAX_ARRAY_BYTES + 1) for c in (a, b)
        )
        return list(_contents(subject, one, other)) if len(one) <= MAX_ARRAY_BYTES else None
    if a[:1] == b[:1] == pickle.PROTO and len(a) <= MAX_TEXT_BYTES:
        steps = _pickled(a), _pickled(b)
        if len(steps[0]) == len(steps[1]):
            both = enumerate(zip(*steps, strict=True))
            return [Pair(subject, step, [x], [y]) for step, (x, y) in both if x != y]
    return None


def _contents(subject: str, a: bytes, b: bytes) -> Iterator[Pair]:
    if a == b:
        return
    # A run that was stopped may have left half a file.
    with contextlib.suppress(ImportError, ValueError, EOFError, OSError, zlib.error):
        if (unpacked := _unpacked(subject, a, b)) is not None:
            yield from unpacked
            return
    if max(len(a), len(b)) <= MAX_TEXT_BYTES and b"\0" not in a + b:
        yield from _texts(subject, a, b)
    else:
        yield _bytes(subject, a, b)


def _is_checkpoint(archive: zipfile.ZipFile) -> bool:
    names = {name.partition("/")[2] for name in archive.namelist()}
    return "data.pkl" in names and "constants.pkl" not in names  # The latter is TorchScript's.


def _files(subject: str, a: Path, b: Path, has_saved: bool) -> Iterator[Pair]:
    if filecmp.cmp(a, b, shallow=False):
        return
    is_large = max(a.stat().st_size, b.stat().st_size) > MAX_ARRAY_BYTES
    if zipfile.is_zipfile(a) and zipfile.is_zipfile(b):
        with zipfile.ZipFile(a) as one, zipfile.ZipFile(b) as other:
            # Its bytes name the device. Its values were logged when it was saved.
            if has_saved and _is_checkpoint(one) and _is_checkpoint(other):
                return
            if not is_large and one.namelist() == other.namelist():
                for number, name in enumerate(one.namelist(), 1):
                    member = f"member {number} of {subject}"
                    yield from _contents(member, one.read(name), other.read(name))
                return
    if is_large:
        yield _bytes(subject, b"one", b"other")
    else:
        yield from _contents(subject, a.read_bytes(), b.read_bytes())


def _by_form(written: dict[Path, Path | None], shared: set[Path]) -> dict[str, list[Path]]:
    """A name that only one run has, such as one with the time in it, is known by its form."""
    forms = defaultdict(list)
    for path in sorted(written):
        name = str(path) if path in shared else _WORD_WITH_DIGIT.sub("#", str(path))
        forms[name + " deleted" * (written[path] is None)].append(path)
    return forms


def _printed(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_TEXT_BYTES)


def is_too_long(execution: Execution) -> bool:
    return any(p.stat().st_size > MAX_TEXT_BYTES for p in (execution.stdout, execution.stderr))


@functools.cache
def _name(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def pairs(a: Execution, b: Execution, has_saved: bool) -> Iterator[Pair]:
    yield from _texts(PRINTED, _printed(a.stdout), _printed(b.stdout))
    # Warnings come and go with a cure.
    yield from _texts("the error output", _printed(a.stderr), _printed(b.stderr), same_lines=False)
    shared = a.written.keys() & b.written.keys()
    forms = _by_form(a.written, shared), _by_form(b.written, shared)
    lists = [repr(sorted((form, len(paths)) for form, paths in side.items())) for side in forms]
    yield _bytes(WRITTEN, lists[0].encode(), lists[1].encode())
    for form, paths in forms[0].items():
        for one, other in zip(paths, forms[1].get(form, ()), strict=False):
            if (expected := a.written[one]) and (found := b.written[other]):
                yield from _files(_name(one), expected, found, has_saved)


def count_lines(execution: Execution) -> int:
    return len(_printed(execution.stdout).splitlines())
