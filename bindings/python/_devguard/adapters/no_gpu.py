"""On a machine with no GPU: turns torch's calls for one into calls for the CPU.

bindings/rules/no_gpu.cc decides whether they are made, and copies where a move would have.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from _devguard import _native

_torch: Any = sys.modules.get("torch")


def is_hidden_on_purpose() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def has_no_gpu() -> bool:
    """False beside a GPU that torch cannot use, so that no job crawls along there on the CPU."""
    if _native.Options().simulate or _torch.cuda.is_available():
        return False
    if is_hidden_on_purpose():
        return True
    from _devguard.doctor import failures

    machine = failures.this_machine()
    return not (machine.gpus or machine.cards or machine.denied or machine.failure)


class Call(NamedTuple):
    function: Callable[..., Any] | None  # None stands for the one that was called.
    arguments: tuple[object, ...]
    keywords: dict[str, object]
    only_pins: bool = False


def _cpu_twin(kind: object) -> Any:
    """Of torch.cuda.FloatTensor and its kin, as a type or by name. None for anything else."""
    name = (
        kind
        if type(kind) is str
        else f"{getattr(kind, '__module__', '')}.{getattr(kind, '__name__', '')}"
    )
    if not (isinstance(kind, str | type) and name.startswith("torch.cuda.")):
        return None
    return functools.reduce(getattr, name.split(".")[2:], _torch)


def _is_gpu(device: object) -> bool:
    if isinstance(device, str | _torch.device):
        return str(device).partition(":")[0] == "cuda"
    return type(device) is int


def call_on_cpu(
    function: str, self: Any, arguments: list[object], keywords: dict[str, object]
) -> Call | None:
    """None unless the failed call has asked for a GPU, and there is none."""
    call = None
    if function == "cuda":
        kept = {key: value for key, value in keywords.items() if key == "memory_format"}
        call = Call(self.to, ("cpu",), kept)
    elif function == "pin_memory":
        call = Call(self.clone, (), {}, only_pins=True)
    elif function == "legacy constructor" and (twin := _cpu_twin(self)):
        call = Call(twin, tuple(arguments), {k: v for k, v in keywords.items() if k != "device"})
    else:
        given, named = list(arguments), dict(keywords)
        if function in ("to", "Generator") and given and _is_gpu(given[0]):
            given[0] = "cpu"
        if function == "type" and given and (twin := _cpu_twin(given[0])):
            given[0] = twin
        # Only these take a device by its position, and there a number is none.
        if function == "torch.ops":
            given = [
                "cpu" if type(each) is _torch.device and _is_gpu(each) else each for each in given
            ]
        if _is_gpu(named.get("device")):
            named["device"] = "cpu"
        moves = any(
            a is not b
            for a, b in zip(
                [*given, *named.values()], [*arguments, *keywords.values()], strict=True
            )
        )
        if moves or named.pop("pin_memory", False) is True:
            call = Call(None, tuple(given), named, only_pins=not moves)
    return call if call and has_no_gpu() else None


def _or_else(owner: Any, name: str, instead: Callable[..., object]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        # The handler below would stop the repairs of a simulated GPU.
        if _native.Options().simulate:
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        # A build for the CPU lacks the functions underneath, and its current GPU is None.
        except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
            if not has_no_gpu():
                raise
            failure = error

        def refuse() -> None:
            raise failure

        return _native.respond_without_gpu(type(failure), refuse, lambda: instead(*args, **kwargs))

    setattr(owner, name, guarded)


def _stand_in(storage: Any) -> Any:
    """The program takes this memory for a GPU's."""
    _native.note_meant_device(storage, _native.Meant.GPU)
    return storage


def _watch_default_type() -> None:
    """A build for CUDA accepts such a default, and fails at the next tensor."""
    original = _torch.set_default_tensor_type

    @functools.wraps(original)
    def guarded(t: object, /) -> Any:
        def choose(kind: object) -> None:
            original(kind)
            _native.note_default_device(_native.Meant.CPU if kind is t else _native.Meant.GPU)

        if not ((twin := _cpu_twin(t)) and has_no_gpu()):
            return choose(t)
        return _native.respond_without_gpu(RuntimeError, lambda: choose(t), lambda: choose(twin))

    _torch.set_default_tensor_type = guarded


def watch() -> None:
    """Beside a driver, torch's functions stay as they are."""
    from _devguard.torch_hooks import loading

    if any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))) and not is_hidden_on_purpose():
        return
    for name in "set_device", "synchronize", "reset_peak_memory_stats":
        _or_else(_torch.cuda, name, lambda *args, **kwargs: None)
    _or_else(_torch.cuda, "current_device", lambda: 0)
    _or_else(_torch.cuda.device, "__enter__", lambda self: None)
    _or_else(_torch.UntypedStorage, "cuda", lambda self, *args, **kwargs: _stand_in(self.clone()))
    _watch_default_type()
    loading.adopt = lambda storage: _stand_in(storage) if has_no_gpu() else storage
