"""Reads the files that a report names, and checks that they still are what the run saw."""

import ast
import os
import stat
import tokenize
from collections import defaultdict
from collections.abc import Iterable

from _devguard import _native, parsing
from _devguard.reports.content import Finding, Site

MAX_FILE_BYTES = 1_000_000
MAX_FILES = 50


class Unusable(Exception):
    """Its text is the reason, for the page."""


def _read(file: str) -> tuple[str, ast.Module]:
    # A report is foreign input, and must not get just any file copied into the page.
    try:
        if not (file.endswith(".py") and os.path.realpath(file).endswith(".py")):
            raise Unusable("it is not a .py file")
        status = os.stat(file)
        if not stat.S_ISREG(status.st_mode):
            raise Unusable("it is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise Unusable(f"it is over the limit of {_native.format_bytes(MAX_FILE_BYTES)}")
        with tokenize.open(file) as opened:
            text = opened.read(MAX_FILE_BYTES)
            return text, parsing.parse(text)
    except FileNotFoundError:
        raise Unusable("it is not on this machine") from None
    except OSError as error:
        raise Unusable(f"it cannot be read ({error.strerror})") from None
    except (SyntaxError, ValueError, LookupError, RecursionError, MemoryError):
        raise Unusable("it cannot be read as Python") from None


class SourceFile:
    def __init__(self, file: str) -> None:
        self.text, tree = _read(file)
        # Not splitlines(), which also splits at characters that end no line in Python.
        self.lines = self.text.removesuffix("\n").split("\n")
        self._functions = defaultdict(list)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                first = min(part.lineno for part in [node, *node.decorator_list])
                self._functions[node.name].append(range(first, (node.end_lineno or first) + 1))

    def line(self, number: int) -> str | None:
        return self.lines[number - 1] if 1 <= number <= len(self.lines) else None

    def could_run(self, site: Site) -> bool:
        """Whether the line holds code, within the function that the report names."""
        spans = self._functions.get(site.function.rpartition(".")[2])
        is_code = (self.line(site.line) or "").strip()[:1] not in ("", "#")
        return is_code and (not spans or any(site.line in span for span in spans))

    def has_statement(self, statement: str, number: int) -> bool:
        """`number` may be any of the statement's lines."""
        quoted = [line.strip() for line in statement.split("\n")]
        return any(
            all((self.line(first + i) or "").strip() == text for i, text in enumerate(quoted))
            for first in range(max(number - len(quoted) + 1, 1), number + 1)
        )


class SourceFiles:
    """Each file is in `usable` or in `reasons`. The limit goes to those that come first."""

    def __init__(self, findings: list[Finding], sites: Iterable[Site]) -> None:
        self.usable: dict[str, SourceFile] = {}
        self.reasons: dict[str, str] = {}
        for finding in findings:
            self._check_finding(finding)
        for site in sites:
            self._check_site(site)

    def _load(self, file: str) -> SourceFile | None:
        if file not in self.usable and file not in self.reasons:
            try:
                if len(self.usable) >= MAX_FILES:
                    raise Unusable(f"a page shows at most {MAX_FILES} files")
                self.usable[file] = SourceFile(file)
            except Unusable as reason:
                self.reasons[file] = str(reason)
        return self.usable.get(file)

    def _reject(self, file: str, line: int) -> None:
        del self.usable[file]
        self.reasons[file] = f"it has changed since the run (line {line} is no longer what ran)"

    def _check_site(self, site: Site) -> None:
        if site.line > 0 and (source := self._load(site.file)) and not source.could_run(site):
            self._reject(site.file, site.line)

    def _check_finding(self, finding: Finding) -> None:
        site = finding.site
        self._check_site(site)
        source = self.usable.get(site.file) if finding.source and site.line > 0 else None
        if source and not source.has_statement(finding.source, site.line):
            self._reject(site.file, site.line)
        for edit in finding.edits:
            if (source := self._load(edit.file)) and source.line(edit.line) != edit.source:
                self._reject(edit.file, edit.line)
