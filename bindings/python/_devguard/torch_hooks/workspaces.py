"""Finds the workspaces of cuBLAS that one call frees. Only the allocator knows of them."""

from typing import Any

import torch

_cuda: Any = torch.cuda

Block = tuple[int, int, int, int, tuple[int, int]]  # Address, size, GPU, stream and pool.


def _blocks() -> set[Block]:
    if _cuda.get_allocator_backend() != "native":
        return set()
    return {
        (b["address"], b["size"], s["device"], s["stream"], s["segment_pool_id"])
        for s in _cuda.memory_snapshot()
        for b in s["blocks"]
        if b["state"] == "active_allocated"
    }


def _take_back(address: int, size: int, gpu: int, stream: int) -> torch.Tensor | None:
    """The allocator hands out the smallest free block that fits, which is likely to be this one."""
    with _cuda.stream(_cuda.ExternalStream(stream, gpu)):
        tensor = torch.empty(size, dtype=torch.uint8, device=gpu)
    return tensor if tensor.data_ptr() == address else None


class Workspaces:
    def __init__(self, streams: set[int]) -> None:
        self._before = {block for block in _blocks() if block[3] in streams}

    def freed(self, takes_back: bool) -> list[tuple[int, tuple[int, int], torch.Tensor | None]]:
        """The stream and the pool of each, and perhaps a tensor that has its memory now."""
        return [
            (
                stream,
                pool,
                _take_back(address, size, gpu, stream) if takes_back and not any(pool) else None,
            )
            for address, size, gpu, stream, pool in sorted(self._before - _blocks())
        ]
