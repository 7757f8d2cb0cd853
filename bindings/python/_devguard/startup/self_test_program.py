"""The self-test: each kind of repair on the simulated GPU, against the CPU's result.

Its arguments are the libraries to test.
"""

import copy
import faulthandler
import sys
from pathlib import Path

import torch

from _devguard.config import compiler
from _devguard.reports import results
from _devguard.startup import arming


def train(model: torch.nn.Module, device: str) -> list[torch.Tensor]:
    optimizer = torch.optim.Adam(model.parameters())
    total = torch.zeros(2)
    view = total[:1]
    for _ in range(3):
        optimizer.zero_grad()
        loss = (model(torch.ones(4, 3, device=device)) - torch.arange(2.0)).square().mean(0)
        loss.sum().backward()
        optimizer.step()
        total += loss.detach()
    return [view, torch.tensor(loss.detach().tolist()), *model.parameters()]


def main() -> None:
    faulthandler.enable()
    arming.start()
    arming.install_parts(dict(zip(compiler.PARTS, map(Path, sys.argv[1:]), strict=True)), gpus=1)
    arming.configure(mode="migrate", summary="never")
    model = torch.nn.Linear(3, 2)
    expected = train(copy.deepcopy(model), "cpu")
    torch.testing.assert_close(train(model, "cuda"), expected, check_device=False)
    report = results.report()
    if not model.weight.is_cuda or not report.findings or not report.transfers:
        sys.exit(f"The repairs or the ledger did not work:\n{report}")
    if report.unavailable:
        sys.exit(f"A part has switched itself off:\n{report}")
    print("passed")


if __name__ == "__main__":
    main()
