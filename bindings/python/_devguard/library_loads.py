"""Sees ctypes fail to load a CUDA library, or look up one of its functions.

Any preloaded program that imports ctypes loads this.
"""

import functools
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_PREFIXES = ("libcu", "libnv", "libnccl", "libnpp")
_NOT_CUDA = ("libcurl", "libcups", "libcurses", "libnvme")
_watching = False

# A program may look these up before it imports torch, and so before anything listens.
cuda_functions: set[str] = set()
lookup_listeners: "list[Callable[[str], None]]" = [cuda_functions.add]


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

    # A __del__ may look a function up at exit, when this module's globals are gone.
    look_up, is_finalizing = library.__getitem__, sys.is_finalizing

    @functools.wraps(look_up)
    def look_up_noting(self: object, name_or_ordinal: object) -> object:
        function = look_up(self, name_or_ordinal)
        if is_finalizing():
            return function
        name = name_or_ordinal
        name = name.decode("latin-1") if isinstance(name, bytes) else str(name)
        if name.startswith(("cu", "nv")):
            for listener in lookup_listeners:
                listener(name)
        return function

    library.__init__, library.__getitem__ = load, look_up_noting
