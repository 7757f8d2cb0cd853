"""Lets a CPU build of DGL act as a CUDA build, at the boundary of its native library.

A graph "on the GPU" is a CPU graph with a mark. Native calls get host copies of GPU arrays, and
what they return for a marked graph goes to the GPU or is marked too. DGL's Python half, with its
gradient formulas, therefore sees nothing but GPU tensors.
"""

import functools
import sys
from typing import Any

from _devguard import _native
from _devguard.adapters import incidents
from _devguard.doctor import dgl_install

CPU, CUDA = 1, 2  # As in DLPack.
OUTCOME = "The structure stays on the CPU, and message passing copies features there and back."
_MARK = "_devguard_device"
_MARKED_TYPES = (
    "HeteroGraphIndex",
    "HeteroSubgraphIndex",
    "FlattenedHeteroGraph",
    "HeteroPickleStates",
    "NegSubgraph",
)
_accepted = False


def explain(statement: object) -> Any:
    message, command = dgl_install.advice(sys.modules["dgl"].__version__, sys.modules["torch"])
    return incidents.words(message, command)


def device_of(value: Any) -> Any:
    dgl = sys.modules["dgl"]
    if isinstance(value, dgl.ndarray.NDArrayBase):
        context = value.ctx
        return dgl.backend.to_backend_ctx(context) if context.device_type == CUDA else None
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(device_of, items)), None)
    return getattr(value, "__dict__", {}).get(_MARK)


def _tensor(array: Any) -> Any:
    return sys.modules["dgl"].backend.zerocopy_from_dgl_ndarray(array)


def _array(tensor: Any) -> Any:
    return sys.modules["dgl"].backend.zerocopy_to_dgl_ndarray(tensor)


def _to_host(value: Any, copies: list[tuple[Any, Any]]) -> Any:
    if isinstance(value, list | tuple):
        return [_to_host(item, copies) for item in value]
    if isinstance(value, dict):
        return {key: _to_host(item, copies) for key, item in value.items()}
    if not isinstance(value, sys.modules["dgl"].ndarray.NDArrayBase) or not device_of(value):
        return value
    original = _tensor(value)
    copies.append((original, original.cpu()))
    return _array(copies[-1][1])


def _to_device(value: Any, device: Any) -> Any:
    dgl = sys.modules["dgl"]
    kind = type(value).__name__
    if isinstance(value, dgl.ndarray.NDArrayBase):
        return _array(_tensor(value).to(device))
    # Their contents come out through further native calls, which find the mark.
    if kind in _MARKED_TYPES or kind in ("List", "Map", "StrMap", "Value", "Function"):
        vars(value)[_MARK] = device
    return value


def hosted(index: Any, device: Any) -> Any:
    """Another handle on the same structure, marked as on `device`."""
    global _accepted
    engage()
    _accepted = True
    return _to_device(index.copy_to(sys.modules["dgl"].ndarray.cpu()), device)


def _cross(call: Any, function: Any, args: tuple[Any, ...], device: Any) -> Any:
    global _accepted
    _accepted = True
    name = getattr(function, "__name__", "")
    if name == "_CAPI_DGLHeteroContext":
        return sys.modules["dgl"].ndarray.gpu(device.index)
    if name == "_CAPI_DGLHeteroRecordStream":
        return None
    copies: list[tuple[Any, Any]] = []
    host_args = _to_host(args, copies)
    # A kernel's outputs are among its arguments, and nothing says which.
    before = [copy.clone() for _, copy in copies] if "Kernel" in name else []
    result = call(function, *host_args)
    as_bytes = sys.modules["torch"].uint8
    for (original, copy), old in zip(copies, before, strict=False):
        if not copy.view(-1).view(as_bytes).equal(old.view(-1).view(as_bytes)):
            original.copy_(copy)
    return _to_device(result, device)


def _respond(refuse: Any, attempt: Any) -> Any:
    error_type = sys.modules["dgl"].DGLError
    return _native.respond("missing-backend", error_type, refuse, explain, attempt, OUTCOME, 0, "")


def _move(call: Any, function: Any, index: Any, kind: int, ordinal: int) -> Any:
    if kind != CUDA:
        return call(function, index, kind, ordinal)
    device = sys.modules["torch"].device("cuda", ordinal)
    if device_of(index):
        return hosted(index, device)
    return _respond(lambda: call(function, index, kind, ordinal), lambda: hosted(index, device))


def _dispatch(call: Any, function: Any, args: tuple[Any, ...]) -> Any:
    name = getattr(function, "__name__", "")
    if name == "_CAPI_DGLHeteroCopyTo":
        return _move(call, function, *args)
    device = device_of([function, *args])
    if device is None:
        return call(function, *args)
    cross = functools.partial(_cross, call, function, args, device)
    graphs = [value for value in args if type(value).__name__ == "HeteroGraphIndex"]
    if any(map(device_of, graphs)) or (_accepted and not graphs and "Create" not in name):
        return cross()

    def refuse() -> Any:
        result = call(function, *args)
        # DGL would take the GPU's ids now, and fail at their first use.
        if "Create" in name and _native.current_mode() == "strict":
            raise sys.modules["dgl"].DGLError("Device API cuda is not enabled.")
        return result

    return _respond(refuse, cross)


# These two have no CPU kernel. torch can do them where the tensors are.
def _segment_mm(rows: Any, matrices: Any, lengths: Any) -> Any:
    segments = zip(rows.split(lengths.tolist()), matrices, strict=True)
    return sys.modules["torch"].cat([segment @ matrix for segment, matrix in segments])


def _gather_mm(rows: Any, matrices: Any, row_ids: Any, matrix_ids: Any) -> Any:
    rows = rows if row_ids is None else rows[row_ids]
    matrices = matrices if matrix_ids is None else matrices[matrix_ids]
    return (rows[:, None] @ matrices)[:, 0]


@functools.cache
def engage() -> None:
    sparse = sys.modules["dgl.backend.pytorch.sparse"]
    sparse.SEGMENTMM.apply, sparse.GATHERMM.apply = _segment_mm, _gather_mm

    function_type = sys.modules["dgl._ffi.function"].Function
    call = function_type.__call__
    function_type.__call__ = lambda self, *args: _dispatch(call, self, args)

    object_type = sys.modules["dgl._ffi.object"].ObjectBase
    get_attribute = object_type.__getattr__

    def attribute(self: Any, name: str) -> Any:
        if name == "__dict__":
            raise AttributeError(name)
        value, device = get_attribute(self, name), device_of(self)
        return _to_device(value, device) if device else value

    object_type.__getattr__ = attribute

    array_type = sys.modules["dgl"].ndarray.NDArrayBase
    as_numpy = array_type.asnumpy
    array_type.asnumpy = lambda self: as_numpy(_to_host(self, []))
