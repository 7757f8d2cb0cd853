"""Sees ctypes fail to load a CUDA library. Any preloaded program that imports ctypes loads this."""

import functools
import sys

_PREFIXES = ("libcu", "libnv", "libnccl", "libnpp")
_NOT_CUDA = ("libcurl", "libcups", "libcurses", "libnvme")


def _explain(error: OSError) -> None:
    try:
        from _devguard import arming
    except ImportError:
        return  # devguard was installed for another Python.
    arming.explain_failure("", error)


@functools.cache
def watch() -> None:
    library = sys.modules["ctypes"].CDLL
    original = library.__init__

    @functools.wraps(original)
    def load(self: object, name: object, *args: object, **kwargs: object) -> None:
        try:
            original(self, name, *args, **kwargs)
        except OSError as error:
            file = str(name).rpartition("/")[2]
            if file.startswith(_PREFIXES) and not file.startswith(_NOT_CUDA):
                _explain(error)
            raise

    library.__init__ = load
