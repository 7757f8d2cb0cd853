"""How adapters hand a fault to the policy, which decides what becomes of it."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from _devguard import _native

if TYPE_CHECKING:
    from _devguard.source.edits import Cure
    from _devguard.source.index import Statement

# It runs only at a fault, and so may import the modules that read source.
Explain = Callable[["Statement | None"], "Cure"]


def words(message: str, command: str = "") -> "Cure":
    from _devguard.source.edits import Cure

    return Cure(message=message, command=command)


def converted(message: str, value: object, pattern: str) -> Explain:
    """Wraps the expression whose value is `value` in `pattern`, in which {} stands for it."""

    def explain(statement: "Statement | None") -> "Cure":
        from _devguard.cures import adapter

        return adapter.convert(statement, message, value, pattern)

    return explain


def raiser(error: BaseException) -> Callable[[], Any]:
    def refuse() -> None:
        raise error

    return refuse


def repair(
    rule: str,
    error: BaseException,
    explain: Explain,
    attempt: Callable[[], Any],
    outcome: str,
    size: int = 0,
) -> Any:
    """Return what `attempt` does in migrate mode. Otherwise raise `error`, with the hint."""
    return _native.respond(rule, type(error), raiser(error), explain, attempt, outcome, size, "")


def annotate(rule: str, error: BaseException, explain: Explain, obstacle: str = "") -> None:
    """Add the hint to an error for which there is no repair. The caller raises it."""
    noted = _Noted(error)
    with contextlib.suppress(_Noted):
        _native.respond(rule, type(error), raiser(noted), explain, None, "", 0, obstacle)
    for note in getattr(noted, "__notes__", []):
        error.add_note(note)


class _Noted(Exception):
    """Stands in for the error, so that the program's handlers for that error are not consulted."""


def flag(rule: str, explain: Explain) -> None:
    """For a fault with no error: warn once per line, or raise DeviceError in strict mode."""
    _native.flag(rule, explain)
