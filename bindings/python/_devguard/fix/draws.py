"""Keeps a patched program's random numbers those of the reference run, so that values compare.

Code such as `rand(n, device=x.device)` draws on the CPU while `x` is left there, and on the GPU
once an edit has moved it. The numbers are then other ones, and as random. For the comparison, such
a call is made on the CPU again.
"""

import sys
import threading
from typing import Any

from _devguard.fix.protocol import Place
from _devguard.objects.values import is_tensor


def _gpu_of(args: list[Any], kwargs: dict[str, Any]) -> Any:
    if (device := kwargs.get("device")) is not None:
        devices = [sys.modules["torch"].device(device)]
    else:
        devices = [value.device for value in (*args, *kwargs.values()) if is_tensor(value)]
    return next((device for device in devices if device.type == "cuda"), None)


def _moved(value: Any, device: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device) for item in value)
    return value.to(device) if is_tensor(value) else value


class Draws:
    def __init__(self, in_reference: bytes, edited: frozenset[Place]) -> None:
        self._in_reference, self._edited = in_reference, edited
        self.on_cpu = bytearray()
        self.held: set[Place] = set()

    def replace(
        self, name: str, is_method: bool, args: list[Any], kwargs: dict[str, Any], place: Place
    ) -> Any:
        """The call's result from the CPU, or None if it should run as it is."""
        if threading.current_thread() is not threading.main_thread():
            return None
        torch = sys.modules["torch"]
        owners = [torch.Tensor] if is_method else [torch._C._VariableFunctions, torch._C._nn]
        function = next((getattr(o, name) for o in owners if hasattr(o, name)), None)
        is_factory = not any(map(is_tensor, (*args, *kwargs.values())))
        if is_factory and kwargs.get("device") is None:  # The default type may be a GPU's.
            kwargs = kwargs | {"device": torch.empty(0).device}
        gpu, turn = _gpu_of(args, kwargs), len(self.on_cpu)
        # An edit that itself moves a draw has changed the program's numbers for no reason.
        holds = self._in_reference[turn : turn + 1] == b"\1" and place not in self._edited
        holds = (
            holds and function is not None and "out" not in kwargs and not kwargs.get("generator")
        )
        self.on_cpu.append(gpu is None or holds)
        if gpu is None or function is None or not holds:
            return None
        state = torch.get_rng_state()
        on_cpu = {key: "cpu" if key == "device" else _moved(v, "cpu") for key, v in kwargs.items()}
        result = function(*_moved(args, "cpu"), **on_cpu)
        if not state.equal(torch.get_rng_state()):
            self.held.add(place)
        return args[0].copy_(result) if name.endswith("_") else _moved(result, gpu)
