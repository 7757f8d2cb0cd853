"""round-trip: equal sizes only raise a suspicion, so the source has to show the data's way back."""

import ast

from _devguard.cures import uploads
from _devguard.source import edits, fates, flow
from _devguard.source.index import Source, Span, function_name, statement_at

_NUMERIC = (
    *("torch.", "numpy.", "math."),
    *(f"builtins.{name}" for name in ("abs", "float", "int", "max", "min", "round", "sum")),
)


def _numeric_step(file: Source, node: ast.AST) -> list[ast.AST] | None:
    """Other code may make new data, and an index only picks from other data."""
    match parent := file.parents[node]:
        case ast.Call(func) if node is not func:
            return [parent] if flow.qualified(file, func).startswith(_NUMERIC) else None
        case ast.Subscript(slice=index) if node is index:
            return None
    return None if isinstance(parent, ast.stmt) else [parent]


def cure(site: Span | None, cause: Span | None, **_: object) -> edits.Cure | None:
    upload, download = statement_at(site), statement_at(cause)
    if upload is None or download is None:
        return None
    file, fetch = download.source, download.focus
    if upload.focus not in fates.follow(file, [fetch], _numeric_step).passed:
        return None
    found = edits.Cure(
        upload,
        f"The data is fetched at {edits.place_of(file.file, cause[1] if cause else 0)} and comes "
        "straight back. Do the work in between on the GPU.",
    )
    way = uploads.way_up(download, upload)
    called = {function_name(step) for step in way if isinstance(step, ast.Call)}
    is_plain = ast.unparse(fetch).endswith((".cpu()", ".to('cpu')"))
    # view() may need the gapless layout that the download has given the data.
    if way and is_plain and isinstance(fetch, ast.Call) and "view" not in called:
        is_new = called & uploads.COMPUTING or any(isinstance(step, ast.BinOp) for step in way)
        # Without the two copies a view is an alias. A call might write to it, or hand it on.
        takers = [file.parents[end] for _, end in fates.follow(file, [upload.focus]).ends]
        is_only_read = all(isinstance(taker, ast.BinOp | ast.Compare) for taker in takers)
        found.patches = [
            edits.drop_method(file, fetch, "" if is_new or is_only_read else ".clone()")
        ]
    return found
