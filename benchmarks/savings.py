"""Applies devguard's hint to each slow example, and sets the predicted saving beside the real one.

The prediction comes from a run with the timeline. Both versions are then timed on stock torch.
"""

import multiprocessing
import runpy
import statistics
import tempfile
import textwrap
from pathlib import Path

EXAMPLES = sorted((Path(__file__).parents[1] / "examples/slow").glob("*.py"))
RUNS = 3


def predict(folder):
    import devguard

    devguard.configure(timeline=folder / "trace.json", summary="never")
    predictions = {}
    for example in EXAMPLES:
        found = []
        for _ in range(1 + RUNS):
            with devguard.record() as report:
                runpy.run_path(str(example))
            found.append(report.findings[0])
        finding, lines = found[-1], example.read_text().splitlines()
        edit, first = finding.edit, lines[finding.edit.line - 1]
        hint = textwrap.indent(finding.hint, first[: len(first) - len(first.lstrip())])
        lines[edit.line - 1 : edit.line - 1 if edit.insert else edit.last_line] = [hint]
        (folder / example.name).write_text("\n".join(lines))
        predictions[example] = finding.rule, statistics.median(f.saving_seconds for f in found[1:])
    return predictions


def main():
    with (
        tempfile.TemporaryDirectory() as name,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        folder = Path(name)
        predictions = pool.apply(predict, [folder])
        print(f"{'example':20}{'rule':18}{'as written':>12}{'predicted':>12}{'measured':>12}")
        for example, (rule, predicted) in predictions.items():
            versions = example, folder / example.name
            times = [
                [runpy.run_path(str(path))["seconds"] for path in versions] for _ in range(1 + RUNS)
            ]
            slow, fixed = map(statistics.median, zip(*times[1:], strict=True))
            figures = "".join(
                f"{value * 1000:9.0f} ms" for value in (slow, predicted, slow - fixed)
            )
            print(
                f"{example.stem:20}{rule:18}{figures}  {predicted / (slow - fixed) - 1:+.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
