"""Runs inside the program that `devguard fix` starts, and logs the values that it computes.

bindings/rules/value_log.cc calls it, with the line of each call and the marks of the edits that the
value depends on.
"""

import contextlib
import functools
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from _devguard import _native
from _devguard.fix import checkpoints, samples
from _devguard.fix.draws import Draws
from _devguard.fix.line_watch import LineWatch
from _devguard.fix.protocol import Log, Place, Record, Setup
from _devguard.objects.values import fields, is_tensor

# All of these hold for one process.
MAX_VALUES = 500_000
MAX_SAMPLED_ELEMENTS = 8_000_000  # After that, samples are small.
MAX_KEPT_ARRAY_BYTES = 256 << 20
ELEMENTS = 4096
FEW_ELEMENTS = 64

_UNREADABLE = (RuntimeError, TypeError, NotImplementedError)


def _is_read_by_torch_itself() -> bool:
    """Those reads, such as an optimizer's, depend on the device of the tensors."""
    frame = sys._getframe(2)
    module = str(frame.f_globals.get("__name__"))
    if module == "torch._tensor_str":
        return frame.f_code.co_name not in ("_vector_str", "_scalar_str")
    return module.startswith("torch.") and module != "torch._tensor"


class ValueLog:
    def __init__(self, setup: Setup, lines: LineWatch) -> None:
        self._setup, self._lines, self._pid = setup, lines, os.getpid()
        self._rank = int(os.environ.get("RANK", "0"))
        self._draws = Draws(setup.draws.get(self._rank, b""), setup.edited)
        self.replace_draw = self._draws.replace
        self._log = Log(self._rank)
        self._losses: list[tuple[Place, int, samples.PickedElements]] = []
        self._from_threads: list[Record] = []  # Their order is chance, so they get sorted.
        self._arrays: dict[Place, Any] = {}
        self._count = self._elements = self._expected_in = 0
        self._latest_array: Callable[[], object] = lambda: None

    def observe_step(self, *arguments: Any) -> None:
        if os.getpid() == self._pid:
            self._steps.observe(*arguments)

    @functools.cached_property
    def _steps(self) -> Any:
        from _devguard.fix.step_log import StepLog  # It imports torch.

        return StepLog()

    def meet_line(self, file: bytes, line: int) -> tuple[Place, int]:
        place = os.path.realpath(os.fsdecode(file)), line
        self._lines.note(place)
        return place, self._setup.marks.get(place, 0)

    def _write(self, log: Log) -> None:
        name = f"values-{self._rank:05}-{os.getpid():010}"
        with open(os.path.join(self._setup.folder, name), "wb") as file:
            pickle.dump(log, file)

    def _expect_save(self) -> None:
        """A forked process runs no exit handlers, and nor does one that is killed."""
        if self._expected_in != os.getpid():
            self._expected_in = os.getpid()
            self._write(
                Log(self._rank, gaps={"the values of a process that was forked or ended abruptly"})
            )

    def _has_room(self) -> bool:
        self._count += 1
        if self._count > MAX_VALUES:
            self._log.gaps.add(f"the values after the first {MAX_VALUES:,}")
        return self._count <= MAX_VALUES and os.getpid() == self._pid

    def _sample_size(self, size: int) -> int:
        count = ELEMENTS if self._elements < MAX_SAMPLED_ELEMENTS else FEW_ELEMENTS
        self._elements += min(size, count)
        return count

    def _add(self, kind: str, place: Place, marks: int, sample: samples.Sample) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        (self._log.records if is_main else self._from_threads).append((kind, place, marks, sample))

    def _add_tensor(self, kind: str, place: Place, marks: int, tensor: Any, is_paid: bool) -> None:
        """A checksum costs a pass over the tensor, so the program must have paid for one too."""
        try:
            count = self._sample_size(tensor.numel())
            self._add(kind, place, marks, samples.PickedElements(tensor, count, is_paid).sample())
        except _UNREADABLE:
            self._log.gaps.add(f"a {type(tensor).__name__} without plain numbers")

    def add_loss(self, root: Any, place: Place, marks: int) -> None:
        self._expect_save()
        if root.is_cpu:
            self._log.losses_on_cpu.add(place)
        # It stays on the GPU until the end, since a sync here could hide a race.
        is_captured = root.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing()
        if not is_captured and self._has_room():
            with contextlib.suppress(*_UNREADABLE):
                picked = samples.PickedElements(root, self._sample_size(root.numel()))
                self._losses.append((place, marks, picked))

    def add_read(
        self, tensor: Any, result: Any, place: Place, marks: int, was_downloaded: bool
    ) -> None:
        if _is_read_by_torch_itself():
            return
        # What a loader's workers read on the CPU only goes into the batches.
        if was_downloaded or os.getpid() == self._pid:
            self._expect_save()
        is_array = type(result).__name__ == "ndarray"
        # A repaired .numpy() passes the same array through two hooks.
        if is_array and self._latest_array() is result:
            return
        if is_array:
            self._latest_array = weakref.ref(result)
        if not self._has_room():
            return
        if isinstance(result, int | float | complex):
            precision = samples.precision_of(tensor.dtype) or samples.PRECISION
            self._add("read", place, marks, samples.of_number(result, precision))
        else:
            self._add_tensor("read", place, marks, tensor, was_downloaded or not is_array)

    def keep_array(self, array: Any, place: Place) -> None:
        """A tensor shares its memory. If an edit makes a copy of it, writes no longer arrive."""
        if 0 < getattr(array, "nbytes", 0) <= MAX_KEPT_ARRAY_BYTES:
            self._arrays[place] = array

    def _add_saved(self, saved: object) -> None:
        """Each tensor and number of a checkpoint by itself, and all of its text as one value."""
        self._expect_save()
        place, marks = _native.logged_line()
        try:
            parts = checkpoints.parts_of(saved)
        except Exception:  # The program may have saved it with a pickler that can do more.
            self._log.gaps.add("a checkpoint that plain pickle cannot walk")
            return
        for part in parts:
            if not self._has_room():
                return
            if is_tensor(part):
                self._add_tensor("saved", place, marks | _native.edit_marks(part), part, True)
            elif isinstance(part, int | float):
                self._add("saved", place, 0, samples.of_number(part))
            elif isinstance(part, bytes):
                self._add("saved", place, 0, samples.of_bytes(part))
            else:
                self._add("saved", place, 0, samples.of_array(part, ELEMENTS))

    def watch_checkpoints(self) -> None:
        torch: Any = sys.modules["torch"]
        original = torch.save

        @functools.wraps(original)
        def save(obj: object, *args: Any, **kwargs: Any) -> None:
            original(obj, *args, **kwargs)
            _native.run_unlogged(lambda: self._add_saved(obj))

        # Pickle finds a function under the name that it was defined with.
        torch.save = torch.serialization.save = save

    def save(self) -> None:
        if os.getpid() != self._pid:
            return  # A forked worker.
        self._expected_in = self._pid
        _native.run_unlogged(self._finish)
        self._write(self._log)
        self._pid = 0

    def _finish(self) -> None:
        log = self._log
        log.records += sorted(self._from_threads, key=lambda record: record[3].elements[::-1])
        for place, marks, picked in self._losses:
            # A loss from inside vmap has no value of its own.
            with contextlib.suppress(*_UNREADABLE):
                log.records.append(("loss", place, marks, picked.sample()))
        log.arrays = {p: samples.of_array(array, ELEMENTS) for p, array in self._arrays.items()}
        if "_steps" in vars(self):
            log.network, log.model_on_cpu = self._steps.network(), self._steps.model_on_cpu
        log.draws, log.held_draws = bytes(self._draws.on_cpu), self._draws.held
        if torch := sys.modules.get("torch"):
            log.random_state = samples.of_bytes(bytes(torch.get_rng_state().tolist()))
        files = (fields(module).get("__file__") for module in list(sys.modules.values()))
        log.files = {f for f in files if type(f) is str and _native.is_users_file(os.fsencode(f))}
        log.has_compiled = any(
            getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).values()
        )
