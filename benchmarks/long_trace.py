"""Resident memory while the timeline takes ten million records. Needs 3 GB of disk."""

import json
import tempfile
from pathlib import Path

import torch

import devguard

KERNELS = 1000


def main():
    with tempfile.TemporaryDirectory() as folder:
        devguard.configure(timeline=Path(folder, "trace.json"), summary="never")
        x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(KERNELS):
                x.add_(1)
        for replay in range(1, 10_001):
            graph.replay()
            torch.cuda.synchronize()
            if replay in (1000, 5000, 10_000):
                timeline = json.loads(devguard.report().to_json())["timeline"]
                resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6
                print(
                    f"{timeline['records']:>12,} records, {timeline['lost_records']} lost,",
                    f"{resident:.0f} MB",
                )


if __name__ == "__main__":
    main()
