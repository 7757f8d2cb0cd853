"""torch.cuda.CUDAGraph on the simulated GPU. guard/simulator captures and replays."""

import ctypes
import itertools
import os
import weakref
from typing import Any

import torch

from _devguard import _native

_MODES = ["global", "thread_local", "relaxed"]

_library: Any = None
_pools = itertools.count(1)


def _new_pool() -> tuple[int, int]:
    return 0, next(_pools)


def _check(failure: bytes | None) -> None:
    if failure:
        raise RuntimeError(os.fsdecode(failure))


class CUDAGraph:
    """Its work goes through `_native.simulated`, which devguard hooks as it hooks torch's class."""

    __module__ = "torch.cuda"

    def __new__(cls, *args: object, **kwargs: object) -> "CUDAGraph":
        graph = super().__new__(cls)
        graph._start_anew()
        return graph

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def _start_anew(self) -> None:
        self._handle = ctypes.c_void_p(_library.devguard_simulator_new_graph())
        self._drop = weakref.finalize(self, _library.devguard_simulator_drop_graph, self._handle)
        self._is_captured = False

    def capture_begin(
        self, pool: Any = None, capture_error_mode: str = "global", **_: object
    ) -> None:
        if self._is_captured:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. "
                "To capture a new graph, create a new instance."
            )
        if capture_error_mode not in _MODES:
            raise RuntimeError(f"Unknown capture error mode. Expected one of {_MODES}.")
        self._pool: tuple[int, int] = pool or _new_pool()
        arguments = self._handle, ctypes.c_uint64(self._pool[1]), _MODES.index(capture_error_mode)
        _native.simulated.capture_begin(
            self, lambda: _check(_library.devguard_simulator_begin_capture(*arguments))
        )

    def capture_end(self) -> None:
        def end() -> None:
            _check(_library.devguard_simulator_end_capture(self._handle))
            self._is_captured = True

        _native.simulated.capture_end(self, end)

    def replay(self) -> None:
        self._require_capture("replay")
        if _library.devguard_simulator_is_capturing():
            raise NotImplementedError("devguard's simulated GPU cannot capture a replay.")
        _native.simulated.replay(
            self, lambda: _check(_library.devguard_simulator_replay(self._handle))
        )

    def reset(self) -> None:
        _native.simulated.reset(self, self._drop)
        self._start_anew()

    def pool(self) -> tuple[int, int]:
        self._require_capture("pool")
        return self._pool

    def _require_capture(self, method: str) -> None:
        if not self._is_captured:
            raise RuntimeError(
                f"Called CUDAGraph::{method} without a preceding successful capture."
            )

    def instantiate(self) -> None:
        pass

    def register_generator_state(self, generator: object) -> None:
        pass

    def enable_debug_mode(self) -> None:
        pass

    def raw_cuda_graph(self, *args: object) -> None:
        raise NotImplementedError("devguard's simulated GPU cannot show CUDA's own graph.")

    debug_dump = raw_cuda_graph_exec = raw_cuda_graph


def install(library: ctypes.CDLL) -> None:
    global _library
    _library = library
    library.devguard_simulator_new_graph.restype = ctypes.c_void_p
    library.devguard_simulator_is_capturing.restype = ctypes.c_bool
    for name in "begin_capture", "end_capture", "replay":
        getattr(library, f"devguard_simulator_{name}").restype = ctypes.c_char_p
    native: Any = torch._C
    graphs: Any = torch.cuda.graphs
    cuda: Any = torch.cuda
    cuda.CUDAGraph = graphs.CUDAGraph = CUDAGraph
    native._graph_pool_handle = graphs._graph_pool_handle = _new_pool
    native._host_emptyCache = lambda: None
    native._cuda_emptyCache = lambda: _native.simulated.empty_cache(None, lambda: None)
    native._cuda_isCurrentStreamCapturing = lambda: library.devguard_simulator_is_capturing()
    graphs._cuda_isCurrentStreamCapturing = native._cuda_isCurrentStreamCapturing
