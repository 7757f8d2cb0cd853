"""pageable-copy: pins the data, in the loader if there is one."""

import ast

from _devguard.source import edits, fates, flow, index, loops
from _devguard.source.index import Source, Span, function_name, keyword_of, root_name, statement_at

_SLOW = "Large uploads from pageable memory are slow, and make the host wait."


def _loader(file: Source, batch: ast.expr) -> ast.Call | None:
    loop = flow.loop_around(file, batch)
    if not isinstance(loop, ast.For) or not loops.binds(file, loop.target, root_name(batch)):
        return None
    for node in ast.walk(loop.iter):
        made = flow.only_value(file, node) or node
        if isinstance(made, ast.Call) and fates.api_name(file, made) == "DataLoader":
            return None if keyword_of(made, "pin_memory") or keyword_of(made, None) else made
    return None


def cure(site: Span | None, downloads: bool, **_: object) -> edits.Cure:
    copy = statement_at(site)
    if downloads:
        # Pinned memory is scarce, and only the program knows how long it keeps the result.
        return edits.Cure(
            copy,
            "Large downloads into pageable memory are several times slower than into pinned memory."
            "\nIf the data need not last, copy_() it into one buffer made with pin_memory=True.",
        )
    if not (copy and (move := copy.call) and (batch := index.moved(move))):
        return edits.Cure(copy, _SLOW)
    file = copy.source
    if loader := _loader(file, batch):
        patch = edits.set_keyword(file, loader, "pin_memory", "True")
        return edits.Cure(copy, f"{_SLOW}\nHave the loader pin them.", [patch])
    patch = edits.rename(file, move, f"pin_memory().{function_name(move)}")
    patch += edits.set_keyword(file, move, "non_blocking", "True")
    message = f"{_SLOW}\nPinning is a copy too, so it gains most where the data is made."
    return edits.Cure(copy, message, [patch])
