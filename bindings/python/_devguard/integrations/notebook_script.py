"""The kernel's extension under `devguard fix`: each cell runs as its lines of one script.

A stray is then traced from cell to cell. See _devguard/fix/notebook.py.
"""

import ast
import linecache
import os
import warnings
from pathlib import Path
from typing import Any

from _devguard.fix.notebook import Notebook


def load_ipython_extension(shell: Any) -> None:
    file = os.environ.pop("_DEVGUARD_NOTEBOOK")
    notebook = Notebook(Path(file).read_bytes())
    lines = [line.decode() for line in notebook.script.splitlines(keepends=True)]
    # With no time, linecache never checks the entry against the file.
    linecache.cache[file] = len(notebook.script), None, lines, file
    # Findings stay warnings. As displayed values they would count as results.
    with warnings.catch_warnings():
        shell.extension_manager.load_extension("devguard")
    compiler, waiting, offset = shell.compile, list(notebook.cells), 0
    cache, parse = compiler.cache, compiler.ast_parse

    def cache_unless_cell(code: str, number: int = 0, raw_code: str | None = None) -> Any:
        nonlocal offset
        # A magic may run code of its own, and the client skips cells that are empty or so tagged.
        cell = next((cell for cell in waiting if cell.python == raw_code), None)
        if cell is None:
            return cache(code, number, raw_code)
        del waiting[: waiting.index(cell) + 1]
        offset = cell.first_line - 1
        return file

    def parse_in_place(source: str, filename: str = "<unknown>", symbol: str = "exec") -> Any:
        tree = parse(source, filename, symbol)
        return ast.increment_lineno(tree, offset) if filename == file else tree

    compiler.cache, compiler.ast_parse = cache_unless_cell, parse_in_place
