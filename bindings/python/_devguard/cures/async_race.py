"""async-race: waits between the copy and the access, or makes the copy block."""

from typing import Any

from _devguard.cures.race_editor import RaceEditor
from _devguard.source import edits, index
from _devguard.source.edits import Cure
from _devguard.source.frames import Frame


def cure(
    frames: list[Frame],
    earlier: dict[str, Any],
    later: dict[str, Any],
    from_stream: bool,
    in_library: bool,
) -> Cure:
    editor = RaceEditor(frames, earlier, later)
    statement, is_beside = editor.first, editor.is_one_statement
    patch = editor.wait_before(on_host=not from_stream)
    call = statement.call if statement else None
    if not patch and statement and call and index.keyword_of(call, "non_blocking"):
        patch = edits.set_keyword(statement.source, call, "non_blocking", "False")
        # A blocking copy gives the same data, and only adds a wait. A graph cannot capture one, but
        # neither can it capture the host's access in the same statement.
        patch = edits.marked_safe(patch) if is_beside and not from_stream else patch
    # Nothing can be put between two accesses in one call of a library.
    command = "" if is_beside and in_library else f"torch.cuda.synchronize({editor.earlier.device})"
    return Cure(
        statement, patches=[patch or editor.wait_after(on_host=not from_stream)], command=command
    )
