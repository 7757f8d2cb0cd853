"""What is kept of a value to compare it with another run's. See guard/fix/agreement.h."""

import ctypes
import functools
import struct
import sys
import zlib
from typing import Any, NamedTuple

from _devguard import _native

# A CPU and a GPU round differently, and the difference grows from layer to layer.
PRECISION = 1e-3
_SERIAL_ELEMENTS = 2048  # torch indexes more with all its threads, which then spin.
_ROUNDING_STEPS = 2  # Allowed in a type that is coarser than that.


class Sample(NamedTuple):
    size: int
    precision: float
    last_digit: float
    checksum: int | None
    elements: bytes


def of_number(number: complex, precision: float = PRECISION, last_digit: float = 0) -> Sample:
    if isinstance(number, int):
        return Sample(1, 0, 0, None, (number % 2**64).to_bytes(8, sys.byteorder))
    parts = (number.real, number.imag) if isinstance(number, complex) else (number,)
    return Sample(len(parts), precision, last_digit, None, struct.pack(f"{len(parts)}d", *parts))


def of_bytes(content: bytes) -> Sample:
    """Only tells whether two are equal. A mismatch shows neither, since they may be private."""
    return Sample(1, 0, 0, zlib.crc32(content), b"")


def of_array(array: Any, count: int) -> Sample:
    """Of a numpy array."""
    import numpy

    flat = numpy.ravel(array)
    if flat.dtype.kind == "c":
        flat = flat.view(flat.real.dtype)
    if flat.dtype.kind not in "biuf":
        return of_bytes(repr(flat.tolist()).encode())
    is_float = flat.dtype.kind == "f"
    precision = _precision(float(numpy.finfo(flat.dtype).eps)) if is_float else 0
    picked = flat if flat.size <= count else flat[_native.sample_positions(flat.size, count)]
    elements = picked.astype(float if is_float else numpy.int64).tobytes()
    return Sample(flat.size, precision, 0, zlib.crc32(flat.data), elements)


def _precision(epsilon: float) -> float:
    return max(PRECISION, _ROUNDING_STEPS * epsilon)


@functools.cache
def precision_of(dtype: Any) -> float:
    return _precision(sys.modules["torch"].finfo(dtype).eps) if dtype.is_floating_point else 0


@functools.lru_cache(maxsize=256)
def _indices(shape: tuple[int, ...], count: int, device: Any) -> Any:
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        positions = _native.sample_positions(torch.Size(shape).numel(), count)
        rest, indices = torch.tensor(positions, device="cpu"), []
        for extent in reversed(shape):
            indices.append((rest % extent).to(device).split(_SERIAL_ELEMENTS))
            rest = rest // extent
    return tuple(zip(*reversed(indices), strict=True))


def _memory(tensor: Any) -> Any:
    if tensor.nbytes and not tensor.data_ptr():
        raise TypeError("the tensor has no memory")
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


class PickedElements:
    """Up to `count` elements of a tensor. They stay on its device until `sample()` is called."""

    def __init__(self, tensor: Any, count: int, with_checksum: bool = False) -> None:
        """Raises RuntimeError or TypeError for a tensor that has no plain numbers."""
        torch = sys.modules["torch"]
        # Its operators could do anything, such as wait for other ranks.
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError("a subclass keeps its data")
        tensor = tensor.detach()
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        if tensor.layout != torch.strided:
            tensor = tensor.to_sparse_coo().coalesce().values()
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        self._size, self._precision = tensor.numel(), precision_of(tensor.dtype)
        self._checksum = None
        if self._size > count:
            if with_checksum:
                tensor = tensor.cpu().contiguous()
                self._checksum = zlib.crc32(_memory(tensor))
            parts = _indices(tuple(tensor.shape), count, tensor.device)
            tensor = torch.cat([tensor[part] for part in parts])
        self._picked = tensor.clone()

    def sample(self) -> Sample:
        torch = sys.modules["torch"]
        wide = self._picked.cpu().to(torch.float64 if self._precision else torch.int64).contiguous()
        return Sample(self._size, self._precision, 0, self._checksum, bytes(_memory(wide)))
