"""The driver and workers of one Ray job on one node. They meet in Ray's session folder.

Ray's own daemon starts the workers, so they share no memory with the driver.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import sys
import time
from pathlib import Path
from typing import Any

from _devguard import _native, errors

# A worker saves its report after each task, until that has taken so many seconds. From then on,
# saving gets this share of its time.
SAVING_ALLOWANCE = 0.5
MAX_TIME_SHARE = 0.01

_DRIVER = "driver"  # With this file in the folder, someone will sum the workers' reports up.

_driven: list[Path] = []


def _ray() -> Any:
    return sys.modules["ray._private.worker"]


def _job_folder() -> Path:
    worker = _ray().global_worker
    folder = Path(worker.node.get_session_dir_path(), f"devguard-{worker.current_job_id.hex()}")
    folder.mkdir(0o700, exist_ok=True)
    return folder


class _Worker:
    def __init__(self) -> None:
        self.name = f"Ray worker {os.getpid()}"
        self._known_folder: Path | None = None
        self._is_quiet = False

    def _folder(self) -> Path:
        # A worker may start before it has a job, and has left Ray by the time that it exits.
        self._known_folder = self._known_folder or _job_folder()
        return self._known_folder

    def announce(self, text: str) -> str:
        heading = text.partition("\n")[0].encode(errors="replace")
        try:
            (self._folder() / f"said-{hashlib.sha256(heading).hexdigest()}").touch(exist_ok=False)
        except FileExistsError:
            return ""
        except (OSError, AttributeError):
            pass  # Printing it twice is better than never.
        return text if "First seen on" in text else f"{text}\n  First seen on {self.name}."

    def save(self, _: object = None) -> None:
        with contextlib.suppress(OSError, AttributeError):
            draft = self._folder() / f"{os.getpid()}.draft"
            draft.write_text(_native.report(None).json(), encoding="utf-8")
            draft.replace(draft.with_suffix(".json"))

    def hand_over(self) -> None:
        """Saves the report, and leaves the summary to the driver if that is on this node."""
        self.save()
        folder = self._known_folder
        if not self._is_quiet and folder and (folder / _DRIVER).exists():
            self._is_quiet = True
            options = _native.Options()
            options.set("summary", b"never")
            options.apply()


def _save_after_tasks(worker: _Worker) -> None:
    """Ray kills its workers. It calls this method after each task, before it sends the result."""
    worker_type = _ray().Worker
    note_end = worker_type.record_task_log_end
    allowance, last = SAVING_ALLOWANCE, time.monotonic()

    @functools.wraps(note_end)
    def save_and_note_end(*args: Any, **kwargs: Any) -> Any:
        nonlocal allowance, last
        start = time.monotonic()
        allowance = min(allowance + (start - last) * MAX_TIME_SHARE, SAVING_ALLOWANCE)
        if allowance > 0:
            worker.hand_over()
        last = time.monotonic()
        allowance -= last - start
        return note_end(*args, **kwargs)

    worker_type.record_task_log_end = save_and_note_end


def _workers_reports() -> list[_native.Report]:
    reports = []
    for file in (file for folder in _driven for file in sorted(folder.glob("*.json"))):
        with contextlib.suppress(OSError, ValueError):
            reports.append(_native.read_report(file.read_text(encoding="utf-8")))
    return reports


def _sum_up(settings: dict[str, object]) -> None:
    if settings.get("summary") != "never" and (reports := _workers_reports()):
        merged = _native.merge_reports(reports)
        if _native.is_worth_printing(merged):
            shown = "\n".join(merged.finding_texts()).encode(errors="replace")
            errors.print_line(_native.summarize(merged, shown))


def _drive() -> None:
    from _devguard.reports import results

    with contextlib.suppress(OSError, AttributeError):
        folder = _job_folder()
        (folder / _DRIVER).touch()
        if not _driven:
            results.other_processes.append(_workers_reports)
        _driven.append(folder)


def watch(settings: dict[str, object]) -> None:
    ray = _ray()
    # Only Ray's workers run this script, and they may import torch before they have connected.
    if sys.argv[0].endswith(os.path.join("workers", "default_worker.py")):
        worker = _Worker()
        _native.become_worker(worker.name, "", str, worker.save)
        errors.announcers.append(worker.announce)
        atexit.register(worker.hand_over)
        _save_after_tasks(worker)
        return
    atexit.register(_sum_up, settings)
    ray._post_init_hooks.append(_drive)
    if ray.global_worker.connected:
        _drive()
