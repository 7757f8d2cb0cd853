"""Makes the calls that a patch has added give other numbers, to test what depends on them."""

import ast
import io
import tokenize
from collections import Counter

from _devguard import parsing


def _calls(node: ast.AST) -> list[ast.Call]:
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)]


def distorted(before: bytes, after: bytes, changed_lines: set[int]) -> bytes:
    """Every line keeps its number."""
    encoding = tokenize.detect_encoding(io.BytesIO(after).readline)[0]
    old, new = (_calls(parsing.parse(content.decode(encoding))) for content in (before, after))
    more_often = Counter(map(ast.dump, new)) - Counter(map(ast.dump, old))
    added = [
        call for call in new if call.end_lineno in changed_lines and more_often[ast.dump(call)]
    ]
    insertions = []
    for call in added:
        # A call around an added one has only changed with it.
        if not any(inner in added for inner in _calls(call)[1:]):
            insertions.append((call.lineno, call.col_offset, b"("))
            insertions.append((call.end_lineno or 0, call.end_col_offset or 0, b" * 2 + 1)"))
    lines = after.decode(encoding).encode().splitlines(keepends=True)  # Columns count UTF-8 bytes.
    for line, column, text in sorted(insertions, reverse=True):
        lines[line - 1] = lines[line - 1][:column] + text + lines[line - 1][column:]
    return b"".join(lines).decode().encode(encoding)
