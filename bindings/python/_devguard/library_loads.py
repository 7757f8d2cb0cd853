"""Sees ctypes fail to load a CUDA library. Any preloaded program that imports ctypes loads this."""

import functools
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_PREFIXES = ("libcu", "libnv", "libnccl", "libnpp")
_NOT_CUDA = ("libcurl", "libcups", "libcurses", "libnvme")
_watching = False


def watch(on_failure: "Callable[[OSError], None]") -> None:
    global _watching
    if _watching:
        return
    _watching = True
    library = sys.modules["ctypes"].CDLL
    original = library.__init__

    @functools.wraps(original)
    def load(self: object, name: object, *args: object, **kwargs: object) -> None:
        try:
            original(self, name, *args, **kwargs)
        except OSError as error:
            file = str(name).rpartition("/")[2]
            if file.startswith(_PREFIXES) and not file.startswith(_NOT_CUDA):
                on_failure(error)
            raise

    library.__init__ = load
