"""The body of the `sitecustomize` module that libdevguard.so adds to a starting interpreter.

It runs in every Python process, so it loads nothing more until a GPU library is imported.
It also runs in Pythons that cannot be guarded, to say so, and must stay valid Python 3.6.
"""

import os
import sys
from _frozen_importlib import module_from_spec
from _frozen_importlib_external import EXTENSION_SUFFIXES, PathFinder

_PACKAGE = os.path.dirname(__file__)
_started = False


def _load(name: str, path: "list[str] | None") -> bool:
    spec = PathFinder.find_spec(name, path)
    if spec is None or spec.loader is None:
        return False
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return True


def _explain_library_load(error: OSError) -> None:
    try:
        from _devguard.startup import arming
    except ImportError:
        return  # devguard was installed for another Python.
    arming.explain_failure("", error)


def _watch_library_loads() -> None:
    from _devguard import library_loads

    library_loads.watch(_explain_library_load)


def _why_unsupported() -> str:
    version = "{}.{}".format(*sys.version_info)
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"Python {version} is too old. Use Python 3.11 or newer."
    if "t" in sys.abiflags:
        return f"Python {version}t is a free-threaded build. Use a build with the GIL."
    return ""


def _give_up(reason: str) -> None:
    mode = os.environ.get("DEVGUARD_MODE", "").strip().lower()
    if mode == "strict":
        raise SystemExit(f"devguard: strict mode cannot run unguarded: {reason}")
    if mode != "off" and sys.stderr is not None:
        print(f"devguard: not guarding this program, because {reason}", file=sys.stderr)


def _start() -> None:
    global _started
    if _started:
        return
    _started = True
    if _why_unsupported():
        return _give_up(_why_unsupported())
    try:
        from _devguard.startup import arming
    except ImportError as error:
        version = "{}.{}".format(*sys.version_info)
        return _give_up(f"{error}. Run `python{version} -m pip install .` in devguard's checkout.")
    arming.start_preloaded()


def _watch() -> None:
    # The interpreter's own installation wins, so that `import devguard` matches it.
    if not _load("_devguard", None):
        _load("_devguard", [os.path.dirname(_PACKAGE)])
    from _devguard import import_watch, libraries

    for library in {entry[0] for entry in libraries.ADAPTERS}:
        import_watch.before(library, _start)
    if _why_unsupported():
        return
    import_watch.after("ctypes", _watch_library_loads)
    # A launcher that never imports torch still owns the report's name, or its children would
    # overwrite each other.
    native = os.path.join(sys.modules["_devguard"].__path__[0], "_native" + EXTENSION_SUFFIXES[0])
    writes_files = os.environ.get("DEVGUARD_REPORT") or os.environ.get("DEVGUARD_TIMELINE")
    if writes_files and os.path.exists(native):
        from _devguard.config import output_owner

        try:  # noqa: SIM105 (contextlib is slow to import)
            output_owner.claim_from_environment()
        except (ValueError, RuntimeError):
            pass  # Bad settings are reported when a GPU library is imported.


try:
    _watch()
finally:
    _load("sitecustomize", None)
