"""The def-use graph, held against what random programs really do."""

import ast
import random

import pytest

from _devguard.source import flow
from _devguard.source.index import Source


def block(draw, depth):
    """Each assignment stores its own line, and each read notes its line with that value."""
    lines = []
    for _ in range(draw.randint(1, 3)):
        kind = draw.choice(["set", "read", "read", *["if", "else", "for", "while"] * (depth < 3)])
        if kind in ("set", "read"):
            lines.append({"set": "x = LINE", "read": "seen.add((LINE, x))"}[kind])
            continue
        head = {"for": "for _ in range(2 * coin()):", "while": "while coin():"}.get(kind)
        lines += [head or "if coin():", *(" " + line for line in block(draw, depth + 1))]
        if kind == "else":
            lines += ["else:", *(" " + line for line in block(draw, depth + 1))]
    return lines


@pytest.mark.parametrize("seed", range(40))
def test_the_definitions_of_a_read_are_those_that_reach_it(seed):
    draw = random.Random(seed)
    lines = ["x = LINE", *block(draw, 0), "seen.add((LINE, x))"]
    lines = [line.replace("LINE", str(number)) + "\n" for number, line in enumerate(lines, 1)]
    file, seen = Source("random.py", lines), set()
    code = compile("".join(lines), "random.py", "exec")
    for _ in range(3000):
        exec(code, {"seen": seen, "coin": lambda: draw.random() < 0.5})
    reads = [n for n in file.find("name", "x") if isinstance(n.ctx, ast.Load)]
    found = {(n.lineno, binding.lineno) for n in reads for binding in flow.definitions(file, n)}
    assert found == seen
