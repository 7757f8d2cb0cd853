"""A Dask worker's side: sends its report to the scheduler's event log."""

import contextlib
import json
import os
import socket
import sys
import threading
import time
import warnings
from typing import Any

from _devguard import _native
from _devguard.errors import DeviceWarning
from _devguard.startup import arming
from _devguard.torch_hooks import gpus

TOPIC = "devguard"
PERIOD_MS = 1000
SEND_TIMEOUT = "5s"
MAX_TIME_SHARE = 0.01  # For whole reports, which grow with the run.


def identity() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def snapshot(dask_worker: Any) -> dict[str, Any]:
    """The whole report. `Client.run` fills in an argument of this name."""
    choice = _native.gpu_choice()
    report = _native.report(None).json()
    return {
        "process": identity(),
        "report": report,
        "choice": choice,
        "address": dask_worker.address,
    }


def _task_name() -> str:
    return str(getattr(sys.modules["distributed.worker"].thread_state, "key", ""))


class _Sender:
    """Sends each new finding at once and alone, and the whole report when a count has doubled."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._counts: list[int] = []
        self._choice: object = None
        self._next_report = 0.0

    def on_finding(self, report: _native.Report) -> None:
        worker, message = self._worker, {"process": identity(), "report": report.json()}
        if threading.get_ident() == worker.thread_id:
            worker.log_event(TOPIC, message)
            return
        # The task waits for the scheduler's answer, since its next line may kill the worker.
        with contextlib.suppress(OSError, RuntimeError):
            sys.modules["distributed.utils"].sync(
                worker.loop,
                worker.scheduler.log_event,
                topic=TOPIC,
                msg=message,
                callback_timeout=SEND_TIMEOUT,
            )

    def on_tick(self) -> None:
        if time.monotonic() < self._next_report and _native.gpu_choice() == self._choice:
            return
        start = time.thread_time()
        message = snapshot(self._worker)
        findings = json.loads(message["report"])["findings"]
        counts = sorted(finding["count"].bit_length() for finding in findings)
        if (counts, message["choice"]) != (self._counts, self._choice):
            self._counts, self._choice = counts, message["choice"]
            self._worker.log_event(TOPIC, message)
        self._next_report = time.monotonic() + (time.thread_time() - start) / MAX_TIME_SHARE


def guard(worker: Any, options: dict[str, object] | None = None) -> None:
    from tornado.ioloop import PeriodicCallback

    arming.start()
    if options:
        arming.configure(**options)
        warnings.simplefilter("ignore", DeviceWarning)  # The client shows them.
    if TOPIC in worker.periodic_callbacks:
        return
    sender = _Sender(worker)
    _native.become_worker(
        f"worker {worker.name}", gpus.current_uuid(), _task_name, sender.on_finding
    )
    _native.watch_gpu_choice()
    worker.periodic_callbacks[TOPIC] = PeriodicCallback(sender.on_tick, PERIOD_MS)
    worker.periodic_callbacks[TOPIC].start()


def dask_setup(worker: Any) -> None:
    """Dask calls this for `--preload devguard.dask`. A scheduler or nanny runs no tasks."""
    if type(worker).__name__ not in ("Scheduler", "Nanny"):
        guard(worker)
