"""The simulated GPU and other processes: gloo carries its tensors, and nothing can share them."""

import contextlib
import functools
import io
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch

from _devguard import import_watch


class _GpuTensorError(Exception):
    pass


def _refuse(*_: object) -> NoReturn:
    # A copy would not do, since on a GPU each process sees the other's writes.
    raise NotImplementedError(
        "devguard's simulated GPU cannot share a tensor with another process. Send tensor.cpu()."
    )


class _Refusal:
    """Raises in the process that receives it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _refuse, ()


class _Search(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            raise _GpuTensorError
        # These would copy their data, or hand out a file descriptor.
        is_special = type(value) in ForkingPickler._extra_reducers  # type: ignore[attr-defined]
        return (int, ()) if is_special or isinstance(value, torch.Tensor) else NotImplemented


def _holds_gpu_tensor(value: object) -> bool:
    # Any other failure is the queue's to report.
    with contextlib.suppress(Exception):
        try:
            _Search(io.BytesIO(), 5, buffer_callback=lambda _: None).dump(value)
        except _GpuTensorError:
            return True
    return False


def _refuse_in_put() -> None:
    """A queue pickles in a thread of its own, which would print the refusal and drop the item."""
    queue_type = sys.modules["multiprocessing.queues"].Queue
    put, drops = queue_type.put, queue_type._on_queue_feeder_error

    @functools.wraps(put)
    def put_or_refuse(self: Any, obj: object, *args: Any, **kwargs: Any) -> None:
        # An executor's queue passes the error on to the future.
        may_drop = self._on_queue_feeder_error is drops
        if may_drop and torch.cuda.is_initialized() and _holds_gpu_tensor(obj):  # type: ignore[no-untyped-call]
            put(self, _Refusal(), *args, **kwargs)  # Or the receiver would wait forever.
            _refuse()
        put(self, obj, *args, **kwargs)

    queue_type.put = put_or_refuse


def _serve_host_from_gloo(c10d: Any) -> None:
    """Collectives run on the host, for which a "cuda:gloo" group has no backend."""
    create = c10d._new_process_group_helper
    cpu, cuda = torch.device("cpu"), torch.device("cuda")

    @functools.wraps(create)
    def create_for_both(*args: Any, **kwargs: Any) -> Any:
        group, store = create(*args, **kwargs)
        if getattr(group, "_device_types", None) == [cuda]:
            backend = group._get_backend(cuda)
            if backend.name() == "gloo":
                group._register_backend(cpu, c10d.ProcessGroup.BackendType.GLOO, backend)
        return group, store

    c10d._new_process_group_helper = create_for_both


def install() -> None:
    torch.UntypedStorage._share_cuda_ = _refuse  # type: ignore[method-assign]
    import_watch.after("multiprocessing.queues", _refuse_in_put)
    if torch.distributed.is_available():
        _serve_host_from_gloo(torch.distributed.distributed_c10d)
