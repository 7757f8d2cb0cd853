"""The functions in bindings/guard/callbacks.h that belong to no other module.

Each imports its module when it is first called, because a correct program needs few of them.
"""

from __future__ import annotations

import importlib

from _devguard import errors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from torch import Tensor

    from _devguard.source.frames import Frame
    from _devguard.source.index import Span

warn = errors.warn
print_line = errors.print_line
is_interruption = errors.is_interruption


def device_error() -> type[Exception]:
    return errors.DeviceError


def watch_torch(torch: ModuleType) -> None:
    """Hooks what torch does in Python."""
    from _devguard.objects import derived, lazy_modules, optimizers
    from _devguard.objects import values as objects
    from _devguard.torch_hooks import allocator, dynamo, loading, recomputation

    objects.use_torch(torch)
    allocator.use_torch(torch)
    for module in loading, derived, dynamo, recomputation, optimizers, lazy_modules:
        module.watch()


def statement_text(expression: Span | None) -> str:
    from _devguard.source import index

    statement = index.statement_at(expression)
    return statement.text if statement else ""


def explain_uncaught(error: object) -> None:
    """Adds a note to a device error that no hook has seen."""
    if isinstance(error, Exception):
        from _devguard.adapters import uncaught

        uncaught.annotate(error)


def named_tensors(frame: Frame) -> list[Tensor]:
    """The tensors that the running statement reaches by a name, as `batch` in `batch[0] += x`."""
    from _devguard.objects import values as objects
    from _devguard.source import index as source

    statement = source.statement_of(frame)
    values = (
        [objects.evaluate(node, frame) for node in statement.expressions()] if statement else []
    )
    return list(filter(objects.is_tensor, values))


def find_cure(name: str, facts: dict[str, Any]) -> tuple[bytes, dict[str, bytes]] | None:
    """The finding's fields as JSON, and the names for its message."""
    cure = importlib.import_module(f"_devguard.cures.{name}").cure(**facts)
    if cure is None:
        return None
    from _devguard.source.index import is_editable

    cure.patches = [patch for patch in cure.patches if patch and is_editable(patch[0].file)]
    return cure.to_json(), {key: text.encode(errors="replace") for key, text in cure.names.items()}
