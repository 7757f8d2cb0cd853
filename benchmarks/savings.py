"""Applies devguard's hint to each slow example, and sets the predicted saving beside the real one.

The prediction comes from runs with the timeline. Both versions are then timed without it, in the
same process, because what large CPU tensors cost depends on the state of its heap.
"""

import runpy
import statistics
import tempfile
import textwrap
from pathlib import Path

import devguard

EXAMPLES = sorted((Path(__file__).parents[1] / "examples/slow").glob("*.py"))
RUNS = 3


def top_finding(example):
    with devguard.record() as report:
        runpy.run_path(str(example))
    return report.findings[0]


def apply_hint(example, finding, target):
    lines, edit = example.read_text().splitlines(), finding.edit
    first = lines[edit.line - 1]
    hint = textwrap.indent(finding.hint, first[: len(first) - len(first.lstrip())])
    lines[edit.line - 1 : edit.line - 1 if edit.insert else edit.last_line] = [hint]
    target.write_text("\n".join(lines))


def compare(example, folder):
    devguard.configure(timeline=folder / f"{example.stem}.json", summary="never")
    found = [top_finding(example) for _ in range(RUNS)]
    predicted = statistics.median(finding.saving_seconds for finding in found)
    devguard.configure(timeline=None)
    versions = example, folder / example.name
    apply_hint(example, found[-1], versions[1])
    times = [[runpy.run_path(str(path))["seconds"] for path in versions] for _ in range(RUNS)]
    slow, fixed = map(statistics.median, zip(*times, strict=True))
    figures = "".join(f"{value * 1000:9.0f} ms" for value in (slow, predicted, slow - fixed))
    error = predicted / (slow - fixed) - 1
    print(f"{example.stem:20}{found[-1].rule:18}{figures}  {error:+.0%}", flush=True)


if __name__ == "__main__":
    print(f"{'example':20}{'rule':18}{'as written':>12}{'predicted':>12}{'measured':>12}")
    with tempfile.TemporaryDirectory() as name:
        for example in EXAMPLES:
            compare(example, Path(name))
