"""Brings the guard up: options at once, and hooks when torch has been imported."""

import atexit
import contextlib
import functools
import importlib
import os
import site
import sys
from pathlib import Path

from _devguard import _native, import_watch, libraries, library_loads, locks, paths
from _devguard.config import output_owner, settings
from _devguard.errors import DeviceError, OptionError, is_interruption, print_line
from _devguard.startup import callbacks, torch_parts, workers

# The values as they were given, for whoever has to pass them on or put them back.
settings_in_force: dict[str, object] = {}

_lock = locks.Lock()
_started = False
_torch_ready = False
_hooked = False
_simulated = 0
_failure = ""


def has_started() -> bool:
    return _started


def start(**defaults: object) -> None:
    """Read the options and wait for torch. Only the first call does anything."""
    global _started
    with _lock.held():
        if _started:
            return
        if sys.__stderr__ is None:
            _native.note_closed_stderr()
        given = [
            *(("default", name, value) for name, value in defaults.items()),
            *settings.ambient(),
        ]
        _apply(settings.resolve(given), given)
        _native.set_callbacks(callbacks)
        _native.watch_frames(*_code_layout())
        _started = True
        _native.open_worker_channel()
        workers.watch(settings_in_force)
        atexit.register(_keep_interrupted_status)
        atexit.register(_native.finish)
        atexit.register(_native.settle_gpu_choice)
        if "_DEVGUARD_JOB" in os.environ:
            _native.watch_gpu_choice()
        _native.watch_exit()
        _native.watch_uncaught_errors()
        if "_DEVGUARD_PROBE" in os.environ:
            from _devguard.fix import probe

            probe.start()
        os.register_at_fork(before=lambda: output_owner.claim(_native.Options()))
    import_watch.after("torch", _on_torch)
    import_watch.after(
        "ctypes", lambda: library_loads.watch(functools.partial(explain_failure, ""))
    )
    for library, module, function in libraries.ADAPTERS:
        import_watch.after(library, functools.partial(_adapt, library, module, function))
    for package in libraries.FRAMEWORKS:
        import_watch.on_failure(package, functools.partial(explain_failure, package))


def _keep_interrupted_status() -> None:
    """Python ends with SIGINT if the last source text that it ran was interrupted. Writing the
    report imports dataclasses, which run source text of their own."""
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _adapt(library: str, module: str, function: str) -> None:
    try:
        getattr(importlib.import_module(f"_devguard.adapters.{module}"), function)()
    except Exception as error:
        if is_interruption(error, error.__traceback__):
            raise
        _native.fail_adapter(os.fsencode(f"{library} is not fully guarded: {error!r}"))


def explain_failure(package: str, error: Exception) -> None:
    """For a framework's import or a library's load, which has failed."""
    from _devguard.adapters import cuda_stack

    try:
        start()
    except OptionError:
        return  # The program has imported no GPU library, so the settings are not for it.
    cuda_stack.explain_failure(error, package)


def start_preloaded() -> None:
    """As `start`, for a program that knows nothing of devguard and so gets no traceback."""
    try:
        start()
    except OptionError as error:
        print_line(error)
        raise SystemExit(2) from None


def configure(**options: object) -> None:
    """Set options for the whole process: all of them, or none if one is wrong."""
    with _lock.held():
        given = [("configure()", name, value) for name, value in options.items()]
        resolved = settings.resolve(given)
        if _torch_ready and resolved.simulate != _native.Options().simulate:
            _check_simulator_change(resolved.simulate)
        _apply(resolved, given)
        arm()


def arm(strict: bool = False) -> None:
    """Install whatever the options, or a strict scope, need and is not yet there."""
    global _failure
    options = _native.Options()
    strict = strict or options.mode == "strict"
    with _lock.held():
        if _torch_ready and not _failure:
            try:
                _install(options, hooks=strict or options.mode != "off")
            except Exception as error:
                if is_interruption(error, error.__traceback__):
                    raise
                _failure = str(error)
                if not strict:
                    _native.fail_guard(_failure)
    if _failure and strict:
        _native.count_strict_failure(_failure)
        raise DeviceError(f"devguard: strict mode cannot run unguarded: {_failure}")


def _apply(options: _native.Options, given: list[settings.Setting]) -> None:
    named = {name.strip().lower().replace("-", "_"): value for _, name, value in given}
    if "baseline" in named:
        settings.load_baseline(options.baseline)
    options.apply()
    settings_in_force.update(named)
    output_owner.claim(options)


def _on_torch() -> None:
    global _torch_ready
    _torch_ready = True
    _native.watch_frames(*_code_layout())
    arm()


def _gpus_to_simulate(simulate: int) -> int:
    if simulate != _native.SIMULATE_AUTO:
        return simulate
    from _devguard.simulator import runtime as simulator

    return _simulated or int(not simulator.real_gpu_present())


def _check_simulator_change(simulate: int) -> None:
    wanted = _gpus_to_simulate(simulate)
    if wanted != _simulated and (_simulated or sys.modules["torch"].cuda.is_initialized()):
        raise OptionError(
            "devguard: 'simulate' cannot change once a real or simulated GPU has started. "
            "Set DEVGUARD_SIMULATE, or call configure() earlier."
        )


def _install(options: _native.Options, hooks: bool) -> None:
    gpus = 0 if _simulated else _gpus_to_simulate(options.simulate)
    hooks = hooks and not _hooked
    parts = ["torch"] * hooks + ["simulator"] * (gpus > 0)
    if parts:
        found = torch_parts.find(parts, options.cache)
        install_parts({part: found[part] for part in parts}, gpus)
    if _simulated:
        from _devguard.simulator import accounts

        accounts.set_size(options.simulate_memory)


def install_parts(built: dict[str, Path], gpus: int) -> None:
    global _hooked, _simulated
    if gpus:
        from _devguard.simulator import runtime as simulator

        simulator.install(built["simulator"], gpus, _native.simulator_sink())
        _simulated = gpus
    if "torch" in built:
        _native.install_hooks(os.fsencode(built["torch"]))
        _hooked = True
        if not _simulated:
            from _devguard.torch_hooks import cuda_access

            _native.watch_cuda_transfers()
            cuda_access.watch()


def _code_layout() -> tuple[list[bytes], list[bytes]]:
    """The folders of torch and devguard, and those of all other code that is not the user's."""
    torch = getattr(import_watch.genuine("torch"), "__path__", ())
    framework = [*torch, paths.PACKAGE, paths.PUBLIC_PACKAGE]
    installed = [os.path.dirname(os.__file__), *site.getsitepackages()]  # sysconfig loads slowly.
    # The user's own site, and an environment that lies beneath this one.
    endings = ("/site-packages", "/dist-packages")
    installed += [folder for folder in map(str, sys.path) if folder.endswith(endings)]
    return list(map(os.fsencode, framework)), list(map(os.fsencode, installed))
