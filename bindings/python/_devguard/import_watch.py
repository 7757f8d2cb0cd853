"""Runs a function around the import of a module, without importing it.

Every preloaded interpreter loads this file, so it imports nothing that start-up has not.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _Watcher:
    def __init__(self, name: str) -> None:
        self.name = name
        self.before: list[Callable[[], None]] = []
        self.after: list[Callable[[], None]] = []

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._wrap(spec)
                return spec
        return None

    def _wrap(self, spec: "ModuleSpec") -> None:
        loader = spec.loader
        if loader is None:
            return
        execute = loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            if module.__name__ != self.name:
                return execute(module)
            del loader.exec_module
            while self.before:
                self.before.pop(0)()
            execute(module)
            sys.meta_path.remove(self)
            for callback in self.after:
                callback()

        loader.exec_module = exec_module  # type: ignore[method-assign]


def _watcher(name: str) -> _Watcher:
    for finder in sys.meta_path:
        if isinstance(finder, _Watcher) and finder.name == name:
            return finder
    watcher = _Watcher(name)
    sys.meta_path.insert(0, watcher)
    return watcher


def before(name: str, callback: "Callable[[], None]") -> None:
    """Call back just before the module's code runs."""
    if name in sys.modules:
        callback()
    else:
        _watcher(name).before.append(callback)


def after(name: str, callback: "Callable[[], None]") -> None:
    """Call back once the module has been imported, which may be now."""
    module = sys.modules.get(name)
    if module is not None and not getattr(module.__spec__, "_initializing", False):
        callback()
    else:
        _watcher(name).after.append(callback)
