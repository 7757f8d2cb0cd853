"""graph-capture: says what in a line waits for the GPU. There is no edit that fits every case."""

import ast

from _devguard.source import index
from _devguard.source.edits import Cure

_READS = "brings a value to the host. Keep it on the GPU, and read it after the replay."
_COUNTS = "has a result whose size depends on the values. torch.where() keeps the size fixed."
_WAITS = {
    **dict.fromkeys(("item", "tolist", "numpy", "float", "int", "bool", "print"), _READS),
    **dict.fromkeys(("nonzero", "masked_select", "unique", "argwhere", "bincount"), _COUNTS),
    **dict.fromkeys(
        ("cpu", "cuda", "to", "copy_"),
        "is a blocking copy. A graph takes pinned memory with non_blocking=True.",
    ),
    **dict.fromkeys(("tensor", "as_tensor"), "uploads its data. Make it before the capture."),
    "repeat_interleave": "has to learn the size of its result. Give it output_size=.",
}


def _why_it_waits(statement: index.Statement) -> str:
    match statement.focus:
        case ast.Call() as call if (name := index.function_name(call)) in _WAITS:
            return f"{name}() {_WAITS[name]}"
        case ast.Subscript():
            return "A mask or an index on the CPU needs that wait. torch.where() does not."
    return ""


def cure(span: index.Span | None, is_wait: bool) -> Cure:
    statement = index.statement_at(span)
    return Cure(statement, _why_it_waits(statement) if statement and is_wait else "")
