"""JAX copies on threads of its own. This tells the ledger which line each copy is for."""

import functools
import importlib
import sys
from typing import Any

from _devguard import _native


def _watch_downloads(array_type: Any) -> None:
    fetch = array_type._value.fget

    def value(self: Any) -> Any:
        if self._npy_value is None:
            _native.expect_copy(False, self.nbytes)
        return fetch(self)

    array_type._value = property(value)
    start = array_type.copy_to_host_async

    def copy_to_host_async(self: Any) -> None:
        _native.expect_copy(False, self.nbytes)
        start(self)

    array_type.copy_to_host_async = copy_to_host_async


def _watch_uploads(client: Any) -> None:
    put = client.batched_device_put

    def batched_device_put(aval: Any, sharding: Any, shards: Any, *args: Any, **kwargs: Any) -> Any:
        for shard in shards:
            if hasattr(shard, "size") and hasattr(aval.dtype, "itemsize"):
                _native.expect_copy(True, shard.size * aval.dtype.itemsize)
        return put(aval, sharding, shards, *args, **kwargs)

    client.batched_device_put = batched_device_put


def _watch_backends(bridge: Any) -> None:
    start = bridge._init_backend

    @functools.wraps(start)
    def init_backend(platform: str) -> Any:
        backend = start(platform)
        if platform == "cuda":
            _native.cuda_has_started("JAX")
        return backend

    bridge._init_backend = init_backend
    if "cuda" in bridge._backends:
        _native.cuda_has_started("JAX")


def _step_aside_for_profiler(*modules: Any) -> None:
    start, stop = modules[0].start_trace, modules[0].stop_trace

    @functools.wraps(start)
    def start_trace(*args: Any, **kwargs: Any) -> Any:
        _native.yield_cupti("jax.profiler")
        return start(*args, **kwargs)

    @functools.wraps(stop)
    def stop_trace() -> Any:
        result = stop()
        _native.take_cupti_back()
        return result

    for module in modules:
        module.start_trace, module.stop_trace = start_trace, stop_trace


def watch() -> None:
    client = importlib.import_module("jax._src.lib").xla_client
    _watch_downloads(sys.modules["jax._src.array"].ArrayImpl)
    _watch_uploads(client)
    _native.expect_uploads_of(sys.modules["jax._src.lib"]._jax.PjitFunction)
    _watch_backends(sys.modules["jax._src.xla_bridge"])
    _step_aside_for_profiler(sys.modules["jax._src.profiler"], sys.modules["jax.profiler"])
