"""The copies between GPUs behind DataParallel. torch makes them with CUDA's own stream guards."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format


def _on(stream: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


def _streams_for(count: int, streams: Sequence[Any] | None) -> list[Any]:
    return [*(streams or ()), *[None] * count][:count]


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(torch.device("cuda", gpu), non_blocking=True) for gpu in devices]


def _broadcast_out(tensor: Tensor, out: Sequence[Tensor]) -> list[Tensor]:
    return [target.copy_(tensor, non_blocking=True) for target in out]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    copies = [[_broadcast(t.detach(), [gpu])[0] for t in tensors] for gpu in devices[1:]]
    return [list(tensors), *copies]


def _scatter(
    tensor: Tensor,
    devices: Sequence[int],
    sizes: Sequence[int] | None,
    dim: int,
    streams: Sequence[Any] | None,
) -> list[Tensor]:
    if sizes is not None and len(sizes) != len(devices):
        raise RuntimeError("Expected devices and chunk_sizes to be of same length")
    parts = (
        tensor.chunk(len(devices), dim) if sizes is None else tensor.split_with_sizes(sizes, dim)
    )
    scattered = []
    # A small batch has fewer parts than there are GPUs.
    for part, gpu, stream in zip(parts, devices, _streams_for(len(parts), streams), strict=False):
        with _on(stream):
            scattered += _broadcast(part, [gpu])
    return scattered


def _scatter_out(
    tensor: Tensor, out: Sequence[Tensor], dim: int, streams: Sequence[Any] | None
) -> list[Tensor]:
    parts = tensor.split_with_sizes([target.size(dim) for target in out], dim)
    for part, target, stream in zip(parts, out, _streams_for(len(out), streams), strict=True):
        with _on(stream):
            target.copy_(part, non_blocking=True)
    return list(out)


def _gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    for index, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(
                "Expected all input tensors to be CUDA tensors, but "
                f"tensor at index {index} has device '{tensor.device}'"
            )
    parts = out.split_with_sizes([tensor.size(dim) for tensor in tensors], dim)
    for index, (part, tensor) in enumerate(zip(parts, tensors, strict=True)):
        if part.shape != tensor.shape:
            raise RuntimeError(
                f"Input tensor at index {index} has invalid shape {list(tensor.shape)}, "
                f"but expected {list(part.shape)}"
            )
        part.copy_(tensor, non_blocking=out.is_cuda)
    return out


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    shape = list(tensors[0].shape)
    shape[dim] = sum(tensor.size(dim) for tensor in tensors)
    device = "cpu" if destination == -1 else "cuda" if destination is None else destination
    layout = suggest_memory_format(tensors[0])
    out = torch.empty(shape, dtype=tensors[0].dtype, device=device, memory_format=layout)
    return _gather_out(tensors, out, dim)


def install() -> None:
    broadcasts = (_broadcast, _broadcast_out, _broadcast_coalesced)
    for function in (*broadcasts, _scatter, _scatter_out, _gather, _gather_out):
        setattr(torch._C, function.__name__, function)
    # Without NCCL, torch adds gradients up with plain copies.
    torch.cuda.nccl.is_available = lambda tensors: False
