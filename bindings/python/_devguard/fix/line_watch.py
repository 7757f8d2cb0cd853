"""Notes which of a few lines the program runs, and costs nothing once all of them have."""

import functools
import os
import sys
import threading
from types import CodeType, FrameType
from typing import Any

from _devguard.fix.protocol import Place

_TOOL = 4  # Python has given this number of sys.monitoring to no kind of tool.

_real_path = functools.cache(os.path.realpath)


class LineWatch:
    def __init__(self, places: frozenset[Place], log: str) -> None:
        self.unseen, self._log = set(places), log
        self._files = {file for file, _ in places}

    def note(self, place: Place) -> None:
        if place in self.unseen:
            self.unseen.discard(place)
            # At once, because a worker may be killed.
            with open(self._log, "ab") as log:
                log.write(os.fsencode(f"{place[0]}:{place[1]}\0"))

    def start(self) -> None:
        if not self.unseen:
            return
        if sys.version_info >= (3, 12):
            sys.monitoring.use_tool_id(_TOOL, "devguard fix")
            sys.monitoring.register_callback(_TOOL, sys.monitoring.events.LINE, self._monitor)
            sys.monitoring.set_events(_TOOL, sys.monitoring.events.LINE)
        else:
            threading.settrace(self._trace_call)
            sys.settrace(self._trace_call)
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                frame.f_trace, frame = self._trace_call(frame, "call", None), frame.f_back

    if sys.version_info >= (3, 12):

        def _monitor(self, code: CodeType, line: int) -> object:
            self.note((_real_path(code.co_filename), line))
            return sys.monitoring.DISABLE

    def _trace_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        if not self.unseen:
            sys.settrace(None)
        return self._trace_line if _real_path(frame.f_code.co_filename) in self._files else None

    def _trace_line(self, frame: FrameType, event: str, _argument: object) -> Any:
        if event == "line":
            self.note((_real_path(frame.f_code.co_filename), frame.f_lineno))
        return self._trace_line if self.unseen else None
