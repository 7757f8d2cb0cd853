"""Runs the program on a patched version of its files, and collects what the run has shown."""

import contextlib
import dataclasses
import json
import os
import pickle
import shutil
import weakref
from dataclasses import dataclass
from pathlib import Path

from _devguard import _native, paths
from _devguard.config import preload
from _devguard.fix.protocol import Log, Place, Setup
from _devguard.fix.samples import Sample
from _devguard.fix.sandbox import Execution, Sandbox
from _devguard.fix.sources import Version
from _devguard.reports.results import Finding, Report

OUTPUT_KEPT_BYTES = 4000


def _end_of(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - OUTPUT_KEPT_BYTES, 0))
        return file.read().decode(errors="replace").strip()


@dataclass(frozen=True, eq=False)
class Run:
    version: Version
    setup: Setup
    execution: Execution
    faults: list[Finding]
    advice: list[Finding]
    hint_failure: str  # Why devguard stopped giving hints, if it did.
    logs: list[Log]
    copied_bytes: int  # Between the host and a GPU.
    bytes_per_step: int | None  # None without enough backward passes.
    lines_run: set[Place]  # Among the watched ones.
    guarded: bool  # False if no process has loaded a GPU library under the guard.
    simulated: bool
    wrote_real_files: bool  # Below a writable path.
    was_cut_short: bool  # By the time limit of a run without a GPU.
    seconds: float | None  # Of a timed run.
    timed_from_step: bool  # Otherwise from `import torch`.

    @property
    def status(self) -> int | None:
        return self.execution.status

    @property
    def completed(self) -> bool:
        return self.status == 0

    @property
    def output(self) -> str:
        """The end of it."""
        return "\n".join(map(_end_of, (self.execution.stdout, self.execution.stderr))).strip()

    @property
    def last_line(self) -> str:
        return (self.output.splitlines() or [f"status {self.status}"])[-1]

    @property
    def stopped_at_fault(self) -> bool:
        return bool(self.status) and any(fault.action == "raised" for fault in self.faults)

    @property
    def random_states(self) -> list[Sample]:
        return sorted(log.random_state for log in self.logs if log.random_state)

    @property
    def draws(self) -> dict[int, bytes]:
        """For each rank, those of the process that has drawn most."""
        return {log.rank: log.draws for log in sorted(self.logs, key=lambda log: len(log.draws))}

    @property
    def has_drawn_on_gpu(self) -> bool:
        return any(0 in log.draws for log in self.logs)


@dataclass
class Program:
    sandbox: Sandbox
    steps: int
    timeout: float
    writable: list[Path]
    is_eager: bool = False  # torch.compile does nothing, except in strict and timed runs.

    def run(self, version: Version, files: dict[Path, bytes], setup: Setup) -> Run:
        folder = self.sandbox.new_folder()
        setup = dataclasses.replace(setup, steps=self.steps, folder=str(folder))
        (folder / "setup").write_bytes(pickle.dumps(setup))
        environment = {
            "PYTHONHASHSEED": "0",
            **os.environ,
            "DEVGUARD_MODE": setup.mode,
            "DEVGUARD_REPORT": str(folder / "report-%p.json"),
            "DEVGUARD_SUMMARY": "never",
            "_DEVGUARD_PROBE": str(folder / "setup"),
        }
        if setup.without_gpu:
            environment |= {"CUDA_VISIBLE_DEVICES": "", "DEVGUARD_SIMULATE": "0"}
        if setup.simulates:
            environment["DEVGUARD_SIMULATE"] = "1"
        if self.is_eager and setup.mode != "strict" and not setup.is_timed:
            environment["TORCHDYNAMO_DISABLE"] = "1"
        preload.add(paths.PRELOAD_LIBRARY, environment)
        before = self._writable_files()
        execution = self.sandbox.run(files, environment)
        run = _collect(version, setup, execution, self._writable_files() != before)
        shutil.rmtree(folder)
        # Its checkpoints may be large.
        weakref.finalize(run, run.execution.discard).atexit = False
        return run

    def _writable_files(self) -> set[tuple[Path, int]]:
        files = (file for path in self.writable for file in (path, *path.rglob("*")))
        return {(file, file.stat().st_ctime_ns) for file in files if file.is_file()}


def _collect(version: Version, setup: Setup, execution: Execution, wrote_real_files: bool) -> Run:
    folder = Path(setup.folder)
    reports, logs, times = [], [], []
    # A process that was killed may have left half a file.
    for path in sorted(folder.iterdir()):
        with contextlib.suppress(ValueError, EOFError, pickle.UnpicklingError):
            if path.match("report-*.json"):
                reports.append(_native.read_report(path.read_text()))
            elif path.match("values-*"):
                logs.append(pickle.loads(path.read_bytes()))
            elif path.match("time-*.json"):
                times.append(json.loads(path.read_text()))
    (folder / "lines").touch()
    lines = [
        text.rpartition(":") for text in os.fsdecode((folder / "lines").read_bytes()).split("\0")
    ]
    report = Report(_native.merge_reports(reports))
    copies = [row for row in report.transfers if row.kind in ("h2d", "d2h")]
    # The slowest process that has trained, and not the launcher that has waited for it.
    has_stepped, seconds = max(times, default=(False, None))
    return Run(
        version,
        setup,
        execution,
        faults=[f for f in report.findings if f.severity != "advice" and not f.known],
        advice=[f for f in report.findings if f.severity == "advice"],
        hint_failure=next((g["reason"] for g in report.unavailable if g["part"] == "hints"), ""),
        logs=logs,
        copied_bytes=sum(copy.bytes for copy in copies),
        bytes_per_step=sum(copy.bytes for copy in copies if copy.in_training) // report.steps
        if any(copy.in_training is not None for copy in copies)
        else None,
        lines_run={(file, int(line)) for file, _, line in lines[:-1]},
        guarded=bool(reports or logs),
        simulated=json.loads(report.to_json())["simulated"],
        wrote_real_files=wrote_real_files,
        was_cut_short=(folder / "cut").exists(),
        seconds=seconds,
        timed_from_step=has_stepped,
    )
