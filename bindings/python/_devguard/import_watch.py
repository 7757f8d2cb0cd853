"""Runs functions around the import of a module, without importing it.

Every preloaded interpreter loads this file, so it imports nothing that start-up has not.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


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
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._wrap(spec)
                return spec
        return None

    def _wrap(self, spec: "ModuleSpec") -> None:
        loader = spec.loader
        if loader is None or isinstance(loader, type):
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
    if name in sys.modules:
        callback()
    else:
        _callbacks(name).before.append(callback)


def after(name: str, callback: "Callable[[], None]") -> None:
    """Call back once the module has been imported, which may be now."""
    module = sys.modules.get(name)
    if module is not None and not getattr(module.__spec__, "_initializing", False):
        callback()
    else:
        _callbacks(name).after.append(callback)


def on_failure(name: str, callback: "Callable[[Exception], None]") -> None:
    """Call back if the module's code raises."""
    _callbacks(name).failed.append(callback)
