"""Builds folders of CUDA libraries for the doctor and the CUDA stack to look at."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from _devguard.doctor import machine

TORCH_SITE = Path(torch.__file__).parents[1]
JIT_LINKER = "nvidia/nvjitlink/lib"
without_driver = pytest.mark.skipif(
    bool(machine.read().driver), reason="needs a machine with no driver"
)


def merge(target, *folders):
    """A site of links to real packages, in which a test may replace a file."""
    for folder in folders:
        ignore = shutil.ignore_patterns("include", ".fetched")
        shutil.copytree(folder, target, copy_function=os.symlink, ignore=ignore, dirs_exist_ok=True)
    return target
