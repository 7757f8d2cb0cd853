"""What the simulated GPU cannot run says so, instead of failing somewhere in a driver call."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from _devguard import import_watch


def _refuse(owner: Any, name: str, what: str, applies: Callable[..., object] | None = None) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if applies is None or applies(*args, **kwargs):
            raise NotImplementedError(f"devguard's simulated GPU cannot {what}.")
        return original(*args, **kwargs)

    setattr(owner, name, guarded)


def _any_on_gpu(wrapper: object, graph: object, inputs: list[object], **_: object) -> bool:
    return any(getattr(value, "is_cuda", False) for value in inputs)


def _names_nccl(*args: object, **kwargs: object) -> bool:
    return any(
        isinstance(value, str) and "nccl" in re.split("[:,]", value)
        for value in [*args, kwargs.get("backend")]
    )


def _has_cuda_source(name: str, sources: str | list[str], *args: object, **kwargs: object) -> bool:
    return any(
        str(file).endswith(".cu") for file in ([sources] if isinstance(sources, str) else sources)
    )


def _keep_meshes_on_gloo() -> None:
    """Older releases add NCCL to a device mesh by themselves, if the program has chosen gloo."""
    module: Any = sys.modules["torch.distributed.device_mesh"]
    new_group = module.new_group

    def on_gloo(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend") == "cpu:gloo,cuda:nccl":
            kwargs["backend"] = "gloo"
        return new_group(*args, **kwargs)

    module.new_group = on_gloo


def install() -> None:
    if hasattr(torch.accelerator, "Graph"):
        _refuse(torch.accelerator.Graph, "__new__", "run this class. Use torch.cuda.CUDAGraph")
    if hasattr(torch._C, "_cuda_memorySnapshot"):
        _refuse(torch._C, "_cuda_memorySnapshot", "take snapshots. Use devguard.memory()")
    _refuse(
        torch._TorchCompileInductorWrapper,
        "__call__",
        'run Inductor\'s Triton kernels. Compile with backend="aot_eager"',
        _any_on_gpu,
    )
    if torch.distributed.is_available():
        c10d = torch.distributed.distributed_c10d
        c10d.Backend.default_device_backend_map["cuda"] = "gloo"
        _refuse(c10d, "_new_process_group_helper", 'run NCCL. Use the backend "gloo"', _names_nccl)
        import_watch.after("torch.distributed.device_mesh", _keep_meshes_on_gloo)
    later = [
        (
            "torch._inductor.cudagraph_trees",
            "CUDAGraphTreeManager",
            "__init__",
            "run the CUDA graphs of torch.compile",
            None,
        ),
        ("triton.runtime.jit", "JITFunction", "run", "run Triton kernels", None),
        (
            "torch.utils.cpp_extension",
            "",
            "_jit_compile",
            "run custom CUDA kernels",
            _has_cuda_source,
        ),
    ]

    def patch(module: str, owner: str, *rest: Any) -> None:
        _refuse(getattr(sys.modules[module], owner) if owner else sys.modules[module], *rest)

    for entry in later:
        import_watch.after(entry[0], functools.partial(patch, *entry))
