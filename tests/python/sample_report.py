"""A script and a report on it. The figures are made up, and fill every field that the page shows."""

import json

from _devguard import _native
from _devguard.reports.results import Report

SCRIPT = '''\
"""Trains a classifier."""
import torch

model = Net().to("cuda")  # café
def train(loader):
    total = 0
    for x, labels in loader:
        mask = torch.ones(64, 64).to("cuda")
        loss = model(x.to("cuda"), mask, labels)
        extra = loss + labels
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(total)
'''
LINES = SCRIPT.split("\n")


def sample(folder):
    """Writes train.py, and returns the report's JSON as a dictionary."""
    file = str(folder / "train.py")
    (folder / "train.py").write_text(SCRIPT, "utf-8")

    def site(line):
        return {"file": file, "line": line, "function": "train" if line > 5 else "<module>"}

    def edit(line, old, new, safe):
        column = LINES[line - 1].index(old)
        where = {"line": line, "column": column, "end_line": line, "end_column": column + len(old)}
        marks = {"safe": safe, "proved": safe}
        return {"file": file, "text": new, "source": LINES[line - 1]} | where | marks

    def finding(rule, line, message, edits=(), **more):
        fields = {"rule": rule, "action": "observed", "site": site(line), "count": 100}
        text = {"source": LINES[line - 1].strip(), "message": message, "cause": rule}
        return fields | text | {"edits": list(edits)} | more

    def transfer(line, kind, count, size, blocked, lost, in_loop=True, **more):
        fields = {"site": site(line), "kind": kind, "count": count, "bytes": size}
        return (
            fields | {"blocked_seconds": blocked, "lost_seconds": lost, "in_loop": in_loop} | more
        )

    def library(line, count, lost):
        adam = {"file": "/env/site-packages/torch/optim/adam.py", "line": line, "function": "step"}
        return {"site": adam, "count": count, "blocked_seconds": lost, "lost_seconds": lost}

    move = [edit(9, "", '        labels = labels.to("cuda")\n', True)]
    stray = "loss is on cuda:0, but labels (int64[512]) is on cpu."
    total = [edit(13, "item", "detach", False), edit(14, "total", "float(total)", False)]
    factory = [edit(8, ').to("cuda"', ', device="cuda"', True)]
    return {
        "schema": 1,
        "mode": "migrate",
        "run_seconds": 10,
        "steps": 100,
        "findings": [
            finding("mixed-devices", 9, stray, move, action="migrated"),
            finding("mixed-devices", 10, stray, move, action="migrated"),
            finding("sync-in-loop", 13, "The host waits on every step.", total, lost_seconds=1.2),
            finding("pageable-copy", 9, "The batch is not pinned.", lost_seconds=0.9),
            finding("built-on-host", 8, "mask is built on the host.", factory, lost_seconds=0.01),
        ],
        "transfers": [
            transfer(4, "h2d", 60, 90_000_000, 0.3, 0.3, in_loop=False),
            transfer(8, "h2d", 100, 1_600_000, 4.0, 0.01),
            transfer(9, "h2d", 200, 2_000_000_000, 1.0, 0.9),
            transfer(
                12, "sync", 300, 0, 0.3, 0.3, inside=[library(7, 200, 0.2), library(9, 100, 0.1)]
            ),
            transfer(13, "d2h", 100, 400, 0.5, 0.2),
            transfer(13, "sync", 100, 0, 2.0, 1.0),
        ],
    }


def loaded(content):
    return Report(_native.read_report(json.dumps(content)))
