"""A build of DGL without its CUDA API meets the GPU.

Three cheap hooks notice when that happens. Only then does dgl_bridge take over DGL's native calls.
"""

import functools
import sys
from types import SimpleNamespace
from typing import Any

from _devguard.adapters import dgl_bridge, incidents


def _watch_tensors(backend: Any) -> None:
    dlpack = backend.dlpack

    def to_dlpack(tensor: Any) -> Any:
        if tensor.is_cuda:
            dgl_bridge.engage()
        return dlpack.to_dlpack(tensor)

    backend.dlpack = SimpleNamespace(to_dlpack=to_dlpack, from_dlpack=dlpack.from_dlpack)


def _watch_moves(index_type: Any) -> None:
    copy_to = index_type.copy_to

    @functools.wraps(copy_to)
    def guarded(self: Any, ctx: Any) -> Any:
        if ctx.device_type == dgl_bridge.CUDA:
            dgl_bridge.engage()
        return copy_to(self, ctx)

    index_type.copy_to = guarded


def _rescue_features(error: Exception, graph: Any, data: Any, assign: Any) -> Any:
    features = dict(data)
    on_gpu = [value for value in features.values() if getattr(value, "is_cuda", False)]
    if "Cannot assign" not in str(error) or not (on_gpu or dgl_bridge.device_of(graph._graph)):
        raise error

    def attempt() -> Any:
        if on_gpu:
            graph._graph = dgl_bridge.hosted(graph._graph, on_gpu[0].device)
        return assign({name: value.to(graph.device) for name, value in features.items()})

    if on_gpu:
        return incidents.repair(
            "missing-backend", error, dgl_bridge.explain, attempt, dgl_bridge.OUTCOME
        )
    stray = next(iter(features.values()))
    explain = incidents.converted(
        f"The graph is on {graph.device}, but this feature is on cpu.", stray, '{}.to("cuda")'
    )
    return incidents.repair(
        "mixed-devices", error, explain, attempt, f"Migrated to {graph.device}."
    )


def _watch_features(graph_type: Any, name: str, error_type: type[Exception]) -> None:
    assign = getattr(graph_type, name)

    def guarded(self: Any, kind: Any, ids: Any, data: Any) -> Any:
        try:
            return assign(self, kind, ids, data)
        except error_type as refusal:
            error = refusal
        return _rescue_features(error, self, data, functools.partial(assign, self, kind, ids))

    setattr(graph_type, name, guarded)


def watch() -> None:
    dgl = sys.modules["dgl"]
    backend = sys.modules.get("dgl.backend.pytorch.tensor")
    if backend is None or dgl.get_global_func("device_api.cuda", allow_missing=True) is not None:
        return
    _watch_tensors(backend)
    _watch_moves(dgl.heterograph_index.HeteroGraphIndex)
    for name in ("_set_n_repr", "_set_e_repr"):
        _watch_features(dgl.DGLGraph, name, dgl.DGLError)
