"""Runs inside the program that `devguard fix` starts: seeds it, and logs its values or time."""

import atexit
import contextlib
import functools
import json
import os
import random
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from typing import Any

from _devguard import _native, import_watch
from _devguard.analysis.objects import is_tensor, members

MAX_VALUES = 100_000  # Of each kind, in one process.
_WEIGHT_PERIOD = 7
_MAX_CHECKPOINT_DEPTH = 5


def _tensors_in(value: object, depth: int = _MAX_CHECKPOINT_DEPTH) -> list[Any]:
    if is_tensor(value):
        return [value]
    items = members(value).values() if depth else ()
    return [tensor for item in items for tensor in _tensors_in(item, depth - 1)]


class _Log:
    def __init__(self, folder: str) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._losses: list[Any] = []
        self._reads: list[list[float]] = []
        self._places: list[tuple[str, int]] = []  # The line of each of those.
        self._thread_reads: list[list[float]] = []  # Their order is chance, so they get sorted.
        self._latest_array: Callable[[], object] = lambda: None

    def add_losses(self, roots: Any) -> None:
        # They stay on the GPU until the end, since a sync here could hide a race.
        for root in roots:
            with contextlib.suppress(RuntimeError, AttributeError):
                torch = sys.modules["torch"]
                if len(self._losses) < MAX_VALUES and not (
                    root.is_cuda and torch.cuda.is_current_stream_capturing()
                ):
                    value = root.detach().double()
                    self._losses.append((value.numel(), value.sum(), value.abs().sum()))

    def add_read(self, value: object) -> None:
        # torch's own reads, such as an optimizer's, depend on the device of the tensors.
        frame = sys._getframe(1)
        caller = str(frame.f_globals.get("__name__"))
        if caller.startswith("torch.") and not caller.startswith("torch._tensor"):
            return
        if caller == __name__:
            return
        if type(value) is bool and caller.startswith("torch."):
            return
        # A repaired .numpy() passes the same array through two hooks.
        if type(value).__name__ == "ndarray":
            if self._latest_array() is value:
                return
            self._latest_array = weakref.ref(value)
        is_main = threading.current_thread() is threading.main_thread()
        reads = self._reads if is_main else self._thread_reads
        if len(reads) < MAX_VALUES and (numpy := sys.modules.get("numpy")):
            with numpy.errstate(all="ignore"):
                flat = numpy.real(numpy.ravel(value)).astype(float)
                weights = numpy.arange(flat.size) % _WEIGHT_PERIOD / _WEIGHT_PERIOD
                reads.append([flat.size, flat.sum(), abs(flat).sum(), (flat * weights).sum()])
            self._places += [(frame.f_code.co_filename, frame.f_lineno)] * is_main

    def add_checkpoint(self, saved: object) -> None:
        """As one value, because rounding alone can change a small tensor beyond the tolerance."""
        digest = [0.0] * 4
        for tensor in _tensors_in(saved):
            with contextlib.suppress(RuntimeError, TypeError):  # It has no plain numbers.
                value = tensor.detach().cpu().double()
                parts = value.numel(), float(value.sum()), float(value.abs().sum()), 0
                digest = [total + part for total, part in zip(digest, parts, strict=True)]
        if digest[0] and len(self._reads) < MAX_VALUES:
            self._reads.append(digest)
            self._places.append(("", 0))

    def save(self) -> None:
        if os.getpid() != self._pid:
            return  # A forked worker.
        losses, draws = [], []
        if torch := sys.modules.get("torch"):
            draws = [[zlib.crc32(bytes(torch.get_rng_state().tolist())), 0, 0, 0]]
        for size, total, magnitude in self._losses:
            # A loss from inside vmap has no value of its own.
            with contextlib.suppress(RuntimeError):
                losses.append([size, float(total), float(magnitude), 0])
        name = f"values-{int(os.environ.get('RANK', '0')):05}-{self._pid:010}.json"
        with open(os.path.join(self._folder, name), "w") as file:
            reads = self._reads + sorted(self._thread_reads)
            places = self._places + [("", 0)] * len(self._thread_reads)
            json.dump({"losses": losses, "reads": reads, "places": places, "draws": draws}, file)
        self._pid = 0


class _Stopwatch:
    """Starts at the first optimizer step, which leaves out imports and the loading of kernels."""

    def __init__(self, folder: str) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._start: float | None = None
        self._has_stepped = False

    def _now(self) -> float:
        if (cuda := sys.modules["torch"].cuda).is_initialized():
            cuda.synchronize()
        return time.perf_counter()

    def watch_torch(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def restart(*_: object) -> None:
            if not self._has_stepped:
                self._has_stepped, self._start = True, self._now()

        self._start = time.perf_counter()
        register_optimizer_step_post_hook(restart)

    def save(self) -> None:
        if os.getpid() == self._pid and self._start is not None:
            with open(os.path.join(self._folder, f"time-{self._pid}.json"), "w") as file:
                json.dump([self._has_stepped, self._now() - self._start], file)


def _stop_after(steps: int, log: _Log | _Stopwatch) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def count(*_: object) -> None:
        nonlocal steps
        if (steps := steps - 1) == 0:
            log.save()
            sys.stdout.flush()
            # No `finally` may run, or a half-trained model could be saved over a good one.
            os._exit(0)

    register_optimizer_step_post_hook(count)


def _log_checkpoints(log: _Log) -> None:
    torch: Any = sys.modules["torch"]
    original = torch.save

    @functools.wraps(original)
    def save(obj: object, *args: Any, **kwargs: Any) -> None:
        original(obj, *args, **kwargs)
        log.add_checkpoint(obj)

    torch.save = save


def start() -> None:
    settings = json.loads(os.environ["_DEVGUARD_PROBE"])
    log: _Log | _Stopwatch
    if settings["timed"]:
        log = _Stopwatch(settings["folder"])
        import_watch.after("torch", log.watch_torch)
    else:
        log = _Log(settings["folder"])
        _native.log_values(log.add_losses, log.add_read)
        import_watch.after("torch", functools.partial(_log_checkpoints, log))
    atexit.register(log.save)
    if steps := settings["steps"]:
        import_watch.after("torch", lambda: _stop_after(steps, log))
    # A program's own seeds usually come later, and win.
    random.seed(0)
    import_watch.after("numpy.random", lambda: sys.modules["numpy.random"].seed(0))
    import_watch.after("torch", lambda: sys.modules["torch"].manual_seed(0))
