"""Runs inside the program that `devguard fix` starts: seeds it, watches it, and ends it early."""

import atexit
import functools
import json
import os
import pickle
import random
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from _devguard import _native, import_watch
from _devguard.fix.line_watch import LineWatch
from _devguard.fix.protocol import Setup
from _devguard.fix.value_log import ValueLog

# A run without a GPU ends this many steps after it has reached every watched line.
STEPS_WITHOUT_GPU = 3
SECONDS_WITHOUT_GPU = 30
_SKEW = 3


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


def _stop(save: Callable[[], None]) -> None:
    save()
    sys.stdout.flush()
    # An exception could be caught, and the program would go on.
    os._exit(0)


def _stop_after(steps: int, counts: Callable[[], bool], save: Callable[[], None]) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def count(*_: object) -> None:
        nonlocal steps
        if counts() and (steps := steps - 1) == 0:
            _stop(save)

    register_optimizer_step_post_hook(count)


class _Skewed:
    """A class, because a function would become a method wherever a class keeps the clock."""

    def __init__(self, owner: Any, name: str, offset: int) -> None:
        self._read = getattr(owner, name)
        self._origin = -offset if offset else self._read()
        setattr(owner, name, functools.update_wrapper(self, self._read))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._origin + _SKEW * (self._read(*args, **kwargs) - self._origin)


def _skew_memory_counters() -> None:
    for name in "memory_allocated", "memory_reserved":
        for prefix in "", "max_":
            _Skewed(sys.modules["torch"].cuda, prefix + name, 2**30)


def _skew_meters() -> None:
    # Not monotonic(), on which timeouts rest.
    for name in "time", "perf_counter", "process_time":
        for suffix in "", "_ns":
            _Skewed(time, name + suffix, 0)
    import_watch.after("torch", _skew_memory_counters)


def _seed_numpy() -> None:
    module = sys.modules["numpy.random"]
    module.seed(0)
    # Where default_rng() takes its seed from, if it is given none.
    module.bit_generator.randbits = random.Random(0).getrandbits


def start() -> None:
    with open(os.environ["_DEVGUARD_PROBE"], "rb") as file:
        setup: Setup = pickle.load(file)
    lines = LineWatch(setup.watched, os.path.join(setup.folder, "lines"))
    save: Callable[[], None]
    if setup.is_timed:
        stopwatch = _Stopwatch(setup.folder)
        import_watch.after("torch", stopwatch.watch_torch)
        save = stopwatch.save
    elif setup.without_gpu:
        save = sys.stderr.flush
        has_reached_all = lambda: bool(setup.watched) and not lines.unseen  # noqa: E731
        import_watch.after("torch", lambda: _stop_after(STEPS_WITHOUT_GPU, has_reached_all, save))
        cut_short = functools.partial(os.makedirs, os.path.join(setup.folder, "cut"), exist_ok=True)
        timer = threading.Timer(SECONDS_WITHOUT_GPU, _stop, [cut_short])
        timer.daemon = True
        timer.start()
    else:
        log = ValueLog(setup, lines)
        _native.log_values(log)
        if setup.surveys:
            _native.watch_steps(log.observe_step)
        import_watch.after("torch", log.watch_checkpoints)
        save = log.save
    atexit.register(save)
    if setup.steps:
        import_watch.after("torch", lambda: _stop_after(setup.steps, lambda: True, save))
    if setup.skews_meters:
        _skew_meters()
    # A program's own seeds usually come later, and win.
    random.seed(0)
    import_watch.after("numpy.random", _seed_numpy)
    import_watch.after("torch", lambda: sys.modules["torch"].manual_seed(0))
    lines.start()
