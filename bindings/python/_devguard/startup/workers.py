"""Has a worker's transfers reach the report, although its parent may kill it without warning."""

import atexit
import functools
import os
import sys
import weakref
from typing import Any

from _devguard import _native, import_watch
from _devguard.errors import print_line

_persistent_loaders: weakref.WeakSet[Any] = weakref.WeakSet()


def _report_before_put(queue_type: Any) -> None:
    put = queue_type.put

    @functools.wraps(put)
    def put_after_report(*args: Any, **kwargs: Any) -> Any:
        _native.hand_over_news()
        return put(*args, **kwargs)

    queue_type.put = put_after_report


@functools.cache
def _report_with_each_result() -> None:
    """Whoever has got a worker's result then also has what it has cost."""

    def wrap() -> None:
        queues = sys.modules["multiprocessing.queues"]
        _report_before_put(queues.Queue)
        _report_before_put(queues.SimpleQueue)

    import_watch.after("multiprocessing.queues", wrap)


def _end_persistent_workers() -> None:
    """As deleting their loader would. Killed, they would lose their advice."""
    if _native.has_heard_from_workers():
        for iterator in list(_persistent_loaders):
            iterator._shutdown_workers()


def _watch_loaders() -> None:
    loaders = sys.modules["torch.utils.data.dataloader"]
    iterator_type: Any = getattr(loaders, "_MultiProcessingDataLoaderIter", None)
    if not all(hasattr(iterator_type, name) for name in ("_reset", "_shutdown_workers")):
        return  # An unknown torch must still import. Its workers' transfers arrive all the same.
    reset = iterator_type._reset

    @functools.wraps(reset)
    def note_and_reset(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "_persistent_workers", False) and self not in _persistent_loaders:
            _persistent_loaders.add(self)
            # The latest exit handler runs first, and so before those that kill the workers.
            atexit.unregister(_end_persistent_workers)
            atexit.register(_end_persistent_workers)
        return reset(self, *args, **kwargs)

    iterator_type._reset = note_and_reset


@functools.cache
def _explain_received_tensors() -> None:
    """A fork fails on a GPU tensor while it unpickles its task, where no hook or handler is."""

    def wrap() -> None:
        reductions: Any = sys.modules["torch.multiprocessing.reductions"]
        rebuild = reductions.rebuild_cuda_tensor

        @functools.wraps(rebuild)
        def rebuild_or_explain(*args: Any, **kwargs: Any) -> Any:
            try:
                return rebuild(*args, **kwargs)
            except RuntimeError as error:
                if "in forked subprocess" in str(error):
                    from _devguard.adapters import uncaught

                    uncaught.annotate_received_tensor(error)
                raise

        reductions.rebuild_cuda_tensor = rebuild_or_explain

    import_watch.after("torch.multiprocessing.reductions", wrap)


def _watch_ray(settings: dict[str, object]) -> None:
    from _devguard.startup import ray_jobs

    try:
        ray_jobs.watch(settings)
    except (AttributeError, KeyError) as error:
        print_line(
            f"devguard: this release of Ray is unknown, so each worker reports alone: {error}"
        )


def watch(settings: dict[str, object]) -> None:
    if _native.is_worker():
        _report_with_each_result()
    os.register_at_fork(after_in_child=_report_with_each_result)
    os.register_at_fork(after_in_child=_explain_received_tensors)
    import_watch.after("torch.utils.data.dataloader", _watch_loaders)
    import_watch.after("ray", functools.partial(_watch_ray, settings))
