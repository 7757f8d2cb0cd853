"""Finds the code that may be waiting for a future or a task, and would get its error."""

import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from _devguard import _native
from _devguard.analysis import handlers


def is_worker() -> bool:
    """Whether another thread or process has started this one, and may ask how it has fared."""
    processes = sys.modules.get("multiprocessing.process")
    is_child = processes is not None and processes.parent_process() is not None
    return is_child or threading.get_ident() != threading.main_thread().ident


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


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


def may_handle(raised: type) -> bool:
    """Whether a function of the user's that runs in another thread or task has a handler for it.

    Any handler in that function counts, since it may not have reached its `try` yet.
    """
    threads = sys._current_frames()
    # The handlers on this stack have been asked already, and only those around the call matter.
    own = {id(frame.f_code) for frame in _callers(threads.pop(threading.get_ident()))}
    running = [frame for top in threads.values() for frame in _callers(top)]
    others = {id(frame.f_code): frame for frame in [*running, *_frames_of_tasks(running)]}
    return any(
        _native.is_users_file(os.fsencode(frame.f_code.co_filename))
        and handlers.carries_on_anywhere(frame.f_code, frame.f_globals, raised)
        for key, frame in others.items()
        if key not in own
    )
