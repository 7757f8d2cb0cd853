"""async-race: waits before the access, or makes the copy block."""

import ast

from _devguard.source import edits, index
from _devguard.source.edits import Cure
from _devguard.source.frames import Frame

_WAIT = "torch.cuda.synchronize()"


def cure(frames: list[Frame], site: int, copy: index.Span | None, from_stream: bool) -> Cure:
    access, statement = index.statement_of(frames[site]), index.statement_at(copy)
    is_beside = access is not None and statement is not None and access.node is statement.node
    patch = (
        edits.insert_before(access.source, access.node, _WAIT) if access and not is_beside else []
    )
    call = statement.focus if statement else None
    if (
        not patch
        and statement
        and isinstance(call, ast.Call)
        and index.keyword_of(call, "non_blocking")
    ):
        patch = edits.set_keyword(statement.source, call, "non_blocking", "False")
        # A blocking copy gives the same data, and only adds a wait. A graph cannot capture one, but
        # neither can it capture the host's access in the same statement.
        patch = edits.marked_safe(patch) if is_beside and not from_stream else patch
    return Cure(statement, patches=[patch], command=_WAIT)
