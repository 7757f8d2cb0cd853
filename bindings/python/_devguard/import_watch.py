"""Runs functions around the import of a module, without importing it.

Every preloaded interpreter loads this file, so it imports nothing that start-up has not, and it
runs on Python 3.6. Stubs and mocks do not count as the module, and callbacks wait for the real one.
"""

import sys
from _frozen_importlib import ModuleSpec

from _devguard.libraries import ADAPTERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import ModuleType
    from typing import Any


def genuine(name: str) -> "ModuleType | None":
    """The module, if it was loaded from a file under this name."""
    module = sys.modules.get(name)
    # Not isinstance or getattr, which a mock answers as it likes.
    spec: Any = vars(module).get("__spec__") if issubclass(type(module), type(sys)) else None
    from_file = issubclass(type(spec), ModuleSpec) and spec.has_location
    return module if from_file and spec.name == name else None


def _is_stub_file(name: str) -> bool:
    # Every GPU library imports submodules of its own.
    parts = (part for part in list(sys.modules) if part.startswith(name + "."))
    return any(name == row[0] for row in ADAPTERS) and not any(map(genuine, parts))


class _Callbacks:
    def __init__(self) -> None:
        self.before: list[Callable[[], None]] = []
        self.after: list[Callable[[], None]] = []
        self.failed: list[Callable[[Exception], None]] = []


class _Watcher:
    def __init__(self) -> None:
        self.waiting: dict[str, _Callbacks] = {}

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in self.waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):
                # Python asks such old finders up to 3.11, and mock finders are often that old.
                if sys.version_info < (3, 12) and finder.find_module(name, path):  # type: ignore[attr-defined]
                    return None
                continue
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                self._wrap(spec)
                return spec
        return None

    def _wrap(self, spec: "ModuleSpec") -> None:
        loader = spec.loader
        if not spec.has_location or loader is None or isinstance(loader, type):
            return
        execute = loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            callbacks = self.waiting.get(spec.name)
            if module.__name__ != spec.name or callbacks is None:
                return execute(module)
            vars(loader).pop("exec_module", None)
            while callbacks.before:
                callbacks.before.pop(0)()
            try:
                execute(module)
            except Exception as error:
                for explain in callbacks.failed:
                    explain(error)
                raise
            if _is_stub_file(spec.name):
                return
            del self.waiting[spec.name]
            for callback in callbacks.after:
                callback()

        loader.exec_module = exec_module  # type: ignore[method-assign]


_watcher = _Watcher()


def _callbacks(name: str) -> _Callbacks:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    return _watcher.waiting.setdefault(name, _Callbacks())


def before(name: str, callback: "Callable[[], None]") -> None:
    """Call back just before the module's code runs."""
    if genuine(name) is not None:
        callback()
    else:
        _callbacks(name).before.append(callback)


def after(name: str, callback: "Callable[[], None]") -> None:
    """Call back once the module has been imported, which may be now."""
    module = genuine(name)
    loaded = module is not None and not getattr(module.__spec__, "_initializing", False)
    if loaded and not _is_stub_file(name):
        callback()
    else:
        _callbacks(name).after.append(callback)


def on_failure(name: str, callback: "Callable[[Exception], None]") -> None:
    """Call back if the module's code raises."""
    _callbacks(name).failed.append(callback)
