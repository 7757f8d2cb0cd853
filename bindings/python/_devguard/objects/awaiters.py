"""Finds the code that may be waiting for a future or a task, and would get its error."""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from _devguard import _native
from _devguard.objects import handlers

# The standard library's ways to take a job's error without an `except` clause.
_TAKING_NAMES = {"exception", "successful", "suppress"}
_TAKING_KEYWORDS = {"return_exceptions", "error_callback"}


def _is_child_process() -> bool:
    processes = sys.modules.get("multiprocessing.process")
    return processes is not None and processes.parent_process() is not None


def is_worker(thread: int) -> bool:
    """Whether another thread or process has started this one, and may ask how it has fared."""
    return _is_child_process() or thread != threading.main_thread().ident


def _frames_of_tasks(running: list[FrameType]) -> Iterator[FrameType]:
    if (asyncio := sys.modules.get("asyncio")) is None:
        return
    run_loop = asyncio.BaseEventLoop.run_forever.__code__
    loops = {frame.f_locals["self"] for frame in running if frame.f_code is run_loop}
    for loop in (loops | {asyncio._get_running_loop()}) - {None}:
        for task in asyncio.all_tasks(loop):
            awaited = task.get_coro()
            while (frame := getattr(awaited, "cr_frame", None)) is not None:
                yield frame
                awaited = awaited.cr_await


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _may_take(code: CodeType, names: dict[str, Any], raised: type) -> bool:
    keywords = (word for item in code.co_consts if type(item) is tuple for word in item)
    return (
        not _TAKING_NAMES.isdisjoint(code.co_names)
        or any(type(word) is str and word in _TAKING_KEYWORDS for word in keywords)
        or handlers.carries_on_anywhere(code, names, raised)
    )


@functools.cache
def _parent_may_take(raised: type) -> bool:
    """Another process's stack cannot be seen, so all of the script that has started it counts."""
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", "")
    if not path or not _native.is_users_file(os.fsencode(path)):
        return False
    script = compile(Path(path).read_bytes(), path, "exec")
    return any(_may_take(code, vars(main), raised) for code in _codes_in(script))


def may_handle(raised: type) -> bool:
    """Whether a function of the user's in another thread, task or process may take the error.

    Any handler in that function counts, since it may not have reached its `try` yet.
    """
    threads = sys._current_frames()
    del threads[threading.get_ident()]
    running = [frame for top in threads.values() for frame, _ in traceback.walk_stack(top)]
    others = {id(frame.f_code): frame for frame in [*running, *_frames_of_tasks(running)]}
    # The handlers on this stack have been asked already, and only those around the call matter.
    own = {id(frame.f_code) for frame, _ in traceback.walk_stack(sys._getframe())} if others else ()
    return any(
        _native.is_users_file(os.fsencode(frame.f_code.co_filename))
        and _may_take(frame.f_code, frame.f_globals, raised)
        for key, frame in others.items()
        if key not in own
    ) or (_is_child_process() and _parent_may_take(raised))
