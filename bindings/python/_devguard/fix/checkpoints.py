"""Takes apart whatever a program gives to torch.save."""

import os
import pickle
import sys
from typing import Any

from _devguard.objects.values import is_tensor


class _Walker(pickle.Pickler):
    """Pickle shows persistent_id() each object, and goes into those for which it returns None."""

    parts: list[Any]
    texts: list[str | bytes]

    def persistent_id(self, value: Any) -> int | None:
        torch, kind = sys.modules["torch"], type(value)
        is_numpy = kind.__module__ == "numpy" and hasattr(value, "__array__")
        if is_tensor(value) or is_numpy or isinstance(value, int | float):
            self.parts.append(value)
        elif isinstance(value, str | bytes):
            self.texts.append(value)
        elif isinstance(value, torch.nn.Module):
            # An edit may turn an attribute into a buffer, which changes none of the weights.
            self.parts += parts_of(value.state_dict())
        elif torch.is_storage(value):  # That is how a tensor pickles itself.
            memory = getattr(value, "_untyped_storage", value)
            dtype = getattr(value, "dtype", torch.uint8)
            self.parts.append(torch.empty(0, dtype=dtype, device=memory.device).set_(memory))
        elif kind is not torch.device:
            return None
        return 0


def parts_of(saved: object) -> list[Any]:
    """Its tensors, arrays and numbers, and then all of its text as bytes."""
    with open(os.devnull, "wb") as nowhere:
        walker = _Walker(nowhere)
        walker.parts, walker.texts = [], []
        walker.dump(saved)
    return [*walker.parts, repr(walker.texts).encode()]
