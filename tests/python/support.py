"""Runs small programs, in this process or in a new one."""

import json
import linecache
import os
import subprocess
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path

import pytest
import torch

import devguard
from _devguard import _native
from _devguard.commands.main import LIBRARY
from _devguard.config import prebuilt
from _devguard.simulator.runtime import real_gpu_present

REAL_GPU = real_gpu_present() and not os.environ.get("DEVGUARD_SIMULATE")
IS_PREBUILT = prebuilt.path_of(
    "torch", torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi()
).exists()
ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "_devguard"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "DEVGUARD_SIMULATE": "0"}
PRELUDE = "import numpy as np, torch; from torch import nn; import torch.nn.functional as F\n"
# Leaves trace.json, and totals.json with the count and bytes of each kind of copy.
PROFILE = """
import json, runpy, sys
with torch.profiler.profile() as profiler:
    {work}
profiler.export_chrome_trace("trace.json")
events = json.load(open("trace.json"))["traceEvents"]
totals = dict()
for event in events:
    if event.get("cat") == "gpu_memcpy":
        kind = dict(HtoD="h2d", DtoH="d2h", DtoD="d2d")[event["name"].split()[1]]
        count, size = totals.get(kind, (0, 0))
        totals[kind] = (count + 1, size + event["args"]["bytes"])
syncs = sum(event["name"] == "cudaStreamSynchronize" for event in events)
json.dump(dict(totals, sync=(syncs, 0)), open("totals.json", "w"))
"""


def launch(command, cwd, preload=False, **variables):
    environment = {**os.environ, "DEVGUARD_SIMULATE": str(int(not REAL_GPU))}
    if preload:
        environment["LD_PRELOAD"] = f"{os.environ.get('LD_PRELOAD', '')} {LIBRARY}".lstrip()
    environment = {
        k: str(value) for k, value in (environment | variables).items() if value is not None
    }
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )


def fix(folder, *words):
    return launch([*COMMAND, "fix", *words], folder)


def stack(name, importable=False):
    """A set of real packages from .ci/fetch_stacks."""
    folder = ROOT / "build/stacks" / name / "site-packages"
    if not (folder / ".fetched").exists():
        pytest.skip("needs .ci/fetch_stacks")
    if importable and not (folder / ".fetched").read_text().startswith(
        sys.implementation.cache_tag
    ):
        pytest.skip("needs .ci/fetch_stacks for this Python")
    return folder


class Program:
    def __init__(self, path, source, prelude=PRELUDE):
        self.path = path
        self.source = prelude + textwrap.dedent(source).lstrip("\n")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.source)
        self.warnings = []

    def run(self, **names):
        """Runs it in this process, and returns its globals."""
        linecache.checkcache(str(self.path))
        torch.manual_seed(0)
        names |= {"__name__": "__main__", "devguard": devguard}
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                exec(compile(self.source, str(self.path), "exec"), names)
            finally:
                ours = [w for w in caught if w.category is devguard.DeviceWarning]
                self.warnings += [str(warning.message) for warning in ours]
        return names

    def launch(self, preload=True, **variables):
        return launch([sys.executable, self.path.name], self.path.parent, preload, **variables)

    def line(self, mark):
        lines = self.source.splitlines()
        return next(number for number, text in enumerate(lines, 1) if mark in text)

    @property
    def findings(self):
        return [f for f in devguard.report().findings if f.site.file == str(self.path)]

    @property
    def finding(self):
        assert len(self.findings) == 1, self.findings
        return self.findings[0]

    def transfers(self, mark):
        """The count and bytes of each kind of transfer on the marked line."""
        place = (str(self.path), self.line(mark))
        rows = [t for t in devguard.report().transfers if (t.site.file, t.site.line) == place]
        return {row.kind: (row.count, row.bytes) for row in rows}

    def with_hint(self, finding):
        """A copy of the program, edited as the finding says."""
        lines, edit = self.source.splitlines(), finding.edit
        first = lines[edit.line - 1]
        hint = textwrap.indent(finding.hint, first[: len(first) - len(first.lstrip())])
        lines[edit.line - 1 : edit.line - 1 if edit.insert else edit.last_line] = [hint]
        return Program(self.path.with_stem(self.path.stem + "_fixed"), "\n".join(lines), "")

    def with_edits(self, findings):
        """A copy of the program, with the exact edits of all these findings."""
        text = _native.apply_edits(self.source, [edit for f in findings for edit in f.edits])
        return Program(self.path.with_stem(self.path.stem + "_fixed"), text, "")


def read_report(path):
    return json.loads(path.read_text())


def fill(program, source, megabytes=300):
    """Runs it in a process of its own with that much memory. Returns the finding and the run."""
    limit = (
        f"torch.cuda.set_per_process_memory_fraction({megabytes}e6 / torch.cuda.mem_get_info()[1])"
    )
    script = program(f"{limit}\n{source}")
    run = script.launch(DEVGUARD_REPORT="report.json", DEVGUARD_SUPPRESS="memory-growth")
    findings = read_report(script.path.with_name("report.json"))["findings"]
    return script, [f for f in findings if f["rule"] == "out-of-memory"], run


def notes(error):
    return "\n".join(getattr(error, "__notes__", []))


def short_temp_folder(folder):
    """For TMPDIR, where a socket's path may only have 107 bytes. `folder`/tmp links to it."""
    link = folder / "tmp"
    if not link.exists():
        link.symlink_to(tempfile.mkdtemp(prefix="", dir=folder.parent))
    return link.resolve()
