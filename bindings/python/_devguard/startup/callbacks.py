"""All that C++ calls in Python. bindings/guard/callbacks.h has a row for each function.

Each imports its module when it is first called, because a correct program needs few of them.
"""

from __future__ import annotations

import importlib

from _devguard import errors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType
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


def make_frame(
    code: CodeType, offset: int, globals: dict[str, Any], locals: dict[str, Any], is_user: bool
) -> Frame:
    from _devguard.source.frames import Frame

    return Frame(code, offset, globals, locals, is_user)


def handler_step(frame: Frame, offset: int, error_type: Any) -> object:
    """Where an error of this type goes from that instruction."""
    from _devguard.objects import handlers

    return handlers.step(frame, offset, error_type)


def manager_kind(manager: object) -> tuple[int, bytes]:
    """What a context manager does with errors."""
    from _devguard.objects import handlers

    return handlers.manager_kind(manager)


def catcher(
    manager: object, error_type: Any, error: BaseException | None
) -> tuple[bool, bool, object]:
    """Whether and how suppress() or a test's assertion catches the error."""
    from _devguard.objects import handlers

    return handlers.catcher(manager, error_type, error)


def is_worker(thread: int) -> bool:
    """Whether another thread or process may ask how this one has fared."""
    from _devguard.objects import awaiters

    return awaiters.is_worker(thread)


def awaiter_may_handle(error_type: Any) -> bool:
    """Whether the user's code in another thread or task has a handler for the error."""
    from _devguard.objects import awaiters

    return awaiters.may_handle(error_type)


def doctest_expects(frame: Frame) -> bool:
    from _devguard.objects import handlers

    return handlers.doctest_expects(frame)


def allows_note(comparison: object, error: BaseException, note: str) -> bool:
    """Whether a test of the error's text would still pass with the note."""
    from _devguard.objects import handlers

    return handlers.allows_note(comparison, error, note)


def stray_evidence(
    frames: list[Frame],
    site: int,
    stray: object,
    position: int | str,
    anchor: object,
    device: str,
    placed: Span | None,
    discarded: Span | None,
    made: Span | None,
    written: bool,
) -> object:
    from _devguard.analysis import stray_evidence

    return stray_evidence.collect(
        frames, site, stray, position, anchor, device, placed, discarded, made, written
    )


def indexed_target(frame: Frame) -> object:
    from _devguard.analysis import write_evidence

    return write_evidence.indexed_target(frame)


def gpu_arguments(frame: Frame, positions: list[int | str]) -> object:
    from _devguard.analysis import write_evidence

    return write_evidence.gpu_arguments(frame, positions)


def call_evidence(frames: list[Frame], site: int, function: str, literal: str) -> object:
    from _devguard.analysis import call_evidence

    return call_evidence.collect(frames, site, function, literal)


def host_read_evidence(frames: list[Frame], site: int, tensor: Tensor) -> object:
    from _devguard.analysis import host_evidence

    return host_evidence.collect(frames, site, tensor)


def copy_evidence(expression: Span | None) -> object:
    from _devguard.analysis import copy_evidence

    return copy_evidence.collect(expression)


def array_use_before_wait(frames: list[Frame], begin: int, end: int, is_result: bool) -> int:
    """The line that may touch a copy's buffer through numpy before the next wait, or 0."""
    from _devguard.objects import array_aliases

    return array_aliases.use_before_wait(frames, begin, end, is_result)


def only_accumulates(expression: Span | None) -> bool:
    from _devguard.cures import memory_growth

    return memory_growth.only_accumulates(expression)


def memory_roots(frames: list[Frame], distance: int) -> object:
    from _devguard.objects import memory_roots

    return memory_roots.roots(frames, distance)


def allocator_usage(gpu: int) -> tuple[int, int, int]:
    from _devguard.torch_hooks import allocator

    return allocator.usage(gpu)


def gpu_capacity(gpu: int) -> tuple[int, int, int]:
    from _devguard.torch_hooks import allocator

    return allocator.capacity(gpu)


def other_processes(gpu: int) -> int | None:
    from _devguard.torch_hooks import allocator

    return allocator.other_processes(gpu)


def watch_peak() -> object:
    from _devguard.torch_hooks import peaks

    return peaks.PeakWatch()


def adapter_hint(frames: list[Frame], site: int, explain: Any) -> object:
    from _devguard.adapters import incidents

    return incidents.explain_at(frames, site, explain)


def excerpt_before(frames: list[Frame], site: int) -> object:
    """The running statement, if a line can be inserted before it."""
    from _devguard.analysis import copy_evidence

    return copy_evidence.excerpt_before(frames, site)


def statement_text(expression: Span | None) -> str:
    from _devguard.source import index

    statement = index.statement_at(expression)
    return statement.text if statement else ""


def editable_lines(file: str, line: int, last_line: int) -> list[bytes]:
    """Empty for a file that is not the user's."""
    from _devguard.source import index as source

    return source.editable_lines(file, line, last_line)


def explain_uncaught(error: object) -> None:
    """Adds a note to a device error that no hook has seen."""
    if isinstance(error, Exception):
        from _devguard.adapters import uncaught

        uncaught.annotate(error)


def survey_state(frames: list[Frame], strays: list[Tensor]) -> object:
    """Finds the parameters, buffers and optimizer state that belong with these tensors."""
    from _devguard.objects import module_state

    return module_state.Survey(frames, strays)


def optimizer_state_copies(frames: list[Frame], lists: list[list[Any]]) -> object:
    from _devguard.objects import optimizers

    return optimizers.StateCopies(frames, lists)


def is_derived(tensor: Tensor) -> bool:
    """Whether a hook computes it before each call of its module, as weight_norm does."""
    from _devguard.objects import derived

    return derived.is_derived(tensor)


def named_tensors(frame: Frame) -> list[Tensor]:
    """The tensors that the running statement reaches by a name, as `batch` in `batch[0] += x`."""
    from _devguard.objects import values as objects
    from _devguard.source import index as source

    statement = source.statement_of(frame)
    values = (
        [objects.evaluate(node, frame) for node in statement.expressions()] if statement else []
    )
    return list(filter(objects.is_tensor, values))


def may_recompute() -> bool:
    """Whether a checkpointed function may still be run again."""
    from _devguard.torch_hooks import recomputation

    return recomputation.is_pending()


def save_gpu_random_state() -> None:
    from _devguard.torch_hooks import recomputation

    recomputation.save_gpu_random_state()


def resolved_operators() -> list[tuple[str, object]]:
    """The functions of torch.ops that were looked up before the hooks were there."""
    from _devguard.torch_hooks import torch_ops

    return list(torch_ops.resolved_functions())


def is_one_of_several_ranks() -> bool:
    from _devguard.torch_hooks import loading

    return loading.is_one_of_several_ranks()


def mask_keys(paths: list[str]) -> list[str]:
    from _devguard.objects import keys

    return keys.masked(paths)


def visible_gpus() -> list[str]:
    from _devguard.torch_hooks import gpus

    return gpus.visible_uuids()


def explain_refused_leaves() -> None:
    """From now on, adds a hint when an optimizer refuses a moved leaf."""
    from _devguard.torch_hooks import moved_leaf

    moved_leaf.watch_optimizers()


def moves_in_graph(roots: Any) -> list[tuple[Any, Any]]:
    from _devguard.torch_hooks import moved_leaf

    return moved_leaf.moves_in_graph(roots)


def find_cure(name: str, facts: dict[str, Any]) -> tuple[bytes, dict[str, bytes]] | None:
    """The finding's fields as JSON, and the names for its message."""
    cure = importlib.import_module(f"_devguard.cures.{name}").cure(**facts)
    if cure is None:
        return None
    return cure.to_json(), {key: text.encode(errors="replace") for key, text in cure.names.items()}
