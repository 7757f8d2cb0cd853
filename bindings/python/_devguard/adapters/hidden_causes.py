"""CUDA errors whose text does not name their cause. Each cure is empty unless the cause is seen."""

import sys
from typing import Any

from _devguard.source.edits import Cure
from _devguard.torch_hooks import allocator

# A handle and the kernels that it loads take up to a few hundred megabytes.
NEARLY_FULL_BYTES = 512 << 20
NEARLY_FULL_SHARE = 0.05

NO_KERNEL_IMAGE = r"no kernel image is available"
FAILED_HANDLE = (
    r"CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_(ALLOC_FAILED|NOT_INITIALIZED|INTERNAL_ERROR)"
    r"|CUDA error: out of memory"
)


def _started_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _gpus_in_use(cuda: Any) -> list[int]:
    """The current one first. The error does not say which has failed."""
    others = (gpu for gpu in range(cuda.device_count()) if allocator.usage(gpu)[1])
    return list(dict.fromkeys([cuda.current_device(), *others]))


def missing_kernel_image(_: object) -> Cure:
    from _devguard.doctor import failures, machine

    if cuda := _started_cuda():
        found = map(cuda.get_device_properties, _gpus_in_use(cuda))
        gpus = [machine.Gpu(each.name, (each.major, each.minor)) for each in found]
    else:
        gpus = list(failures.this_machine().gpus)
    check = failures.explain_kernel_image(gpus)
    return Cure(message=check.message, command=check.hint) if check else Cure()


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _describe_full(gpu: int, free: int, total: int) -> str:
    allocated, reserved, _ = allocator.usage(gpu)
    cached, others = reserved - allocated, allocator.other_processes(gpu) or 0
    lines = [
        f"cuda:{gpu} is full: {_size(free)} of {_size(total)} are free.",
        "CUDA's libraries need memory outside torch's cache, for their handles and kernels.",
        f"Tensors hold {_size(allocated)}, and torch has cached another {_size(cached)}.",
    ]
    if others:
        lines.append(f"Other processes hold {_size(others)}.")
    if cached > NEARLY_FULL_BYTES:
        lines.append("Call torch.cuda.empty_cache() before this line, to hand the cache back.")
    elif others > allocated:
        lines.append("Use another GPU, or end those processes. nvidia-smi lists them.")
    elif allocated > total / 2:
        lines.append("Keep less on the GPU. devguard.memory() says what holds the tensors.")
    return "\n".join(lines)


def full_gpu(_: object) -> Cure:
    cuda = _started_cuda()
    try:
        for gpu in _gpus_in_use(cuda) if cuda else ():
            free, total = cuda.mem_get_info(gpu)
            if free < min(NEARLY_FULL_BYTES, total * NEARLY_FULL_SHARE):
                return Cure(message=_describe_full(gpu, free, total))
    except RuntimeError:
        pass  # After an error that ends the context, CUDA answers no question.
    return Cure()


def sent_to_fork(_: object) -> Cure:
    return Cure(
        message="A GPU tensor was sent to a worker that was forked after CUDA had started.\n"
        "Such a worker cannot use CUDA, and a Pool waits forever for the task that it has lost.\n"
        'Start the workers from multiprocessing.get_context("spawn"), or send tensor.cpu().'
    )
