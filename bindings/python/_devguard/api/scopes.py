"""`strict`, `allow` and `budget`. They follow their thread, task or generator."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

from _devguard import _native
from _devguard.errors import DeviceError, OptionError
from _devguard.startup import arming

_F = TypeVar("_F", bound=Callable[..., Any])

# A generator that these drive yields to the code that its scope is meant for.
_DRIVERS = ("contextlib", "_pytest", "pluggy", "pytest_asyncio")


def _is_driver(frame: FrameType | None) -> bool:
    name = str(frame.f_globals.get("__name__")) if frame is not None else ""
    return name.partition(".")[0] in _DRIVERS


def _iterated_generator(frame: FrameType | None, kinds: int) -> FrameType | None:
    """The generator that has the `with` statement, if its yields hand out items.

    Its scope must not cover the consumer's code, which runs in between.
    """
    generators = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
    while frame is not None:
        driver = frame.f_back
        while driver is not None and driver.f_code.co_flags & generators:
            driver = driver.f_back
        is_generator = frame.f_code.co_flags & generators
        if not _is_driver(frame) and not (is_generator and _is_driver(driver)):
            return frame if frame.f_code.co_flags & kinds else None
        frame = frame.f_back
    return None


class Scope:
    """A context manager, and a decorator for functions, coroutine functions and test classes."""

    def __init__(self, new_block: Callable[[], _native.Block], checks: bool) -> None:
        self._new_block = new_block
        # A check in an async generator has to cover the tasks that it starts.
        self._confined_to = inspect.CO_GENERATOR | (0 if checks else inspect.CO_ASYNC_GENERATOR)
        self._checks = checks
        # With the id of the frame that opened each. Several threads or tasks may be inside at once.
        self._open: list[tuple[int, _native.Block]] = []

    def __enter__(self) -> None:
        if self._checks:
            arming.arm(strict=True)
        block, frame = self._new_block(), sys._getframe(1)
        block.enter(_iterated_generator(frame, self._confined_to))
        self._open.append((id(frame), block))

    def __exit__(self, error_type: object, *rest: object) -> None:
        __tracebackhide__ = True  # pytest and IPython then end the traceback at the user's block.
        frame = id(sys._getframe(1))
        latest_first = self._open[::-1]
        entry = max(latest_first, key=lambda entry: (entry[0] == frame, entry[1].is_in_force()))
        self._open.remove(entry)
        entry[1].leave()
        if error_type is None and (failure := entry[1].failure()):
            raise DeviceError(failure)

    def __call__(self, function: _F) -> _F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("A generator runs after its call returns. Use `with` around the loop.")
        if inspect.isclass(function):
            for name, member in inspect.getmembers(function, inspect.isfunction):
                if name.startswith("test") or name in ("setUp", "tearDown"):
                    setattr(function, name, self(member))
            if not any(name.startswith("test") for name in dir(function)):
                raise TypeError("Only a test class can be decorated. Decorate its methods instead.")
            return cast(_F, function)

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = wait if inspect.iscoroutinefunction(function) else call
        return cast(_F, functools.wraps(function)(wrapper))


def strict() -> Scope:
    """Raise on every fault inside, whatever the mode."""
    return Scope(_native.Block.strict, checks=True)


def allow(*rules: str) -> Scope:
    """Silence these rules inside, or every rule. The mode still decides on repair."""
    try:
        # A misspelt rule on a decorator should fail now, not at the first call.
        _native.Block.allow(rules)
    except ValueError as error:
        raise OptionError(f"devguard: allow(): {error}") from None
    return Scope(lambda: _native.Block.allow(rules), checks=False)


def _limit(name: str, value: object) -> int | None:
    try:
        if name in ("bytes", "memory") and isinstance(value, str | float):
            return _native.parse_bytes(str(value))
        if value is None or (type(value) is int and 0 <= value < 2**62):
            return value
        raise ValueError(f"{name} takes a whole number from 0 up, not {value!r}.")
    except ValueError as error:
        raise OptionError(f"devguard: budget(): {error}") from None


def budget(
    *,
    syncs: int | None = None,
    bytes: int | float | str | None = None,
    copies: int | None = None,
    memory: int | float | str | None = None,
) -> Scope:
    """Raise DeviceError at the end of the block if it has used more than this.

    Copies and bytes count when they cross between the host and a GPU, or between GPUs. `memory` is
    how far the allocated memory of any one GPU may rise above its level at the start.
    """
    transfers = _limit("syncs", syncs), _limit("copies", copies), _limit("bytes", bytes)
    limits = *transfers, _limit("memory", memory)
    if limits == (None, None, None, None):
        raise OptionError("devguard: budget(): give syncs, copies, bytes or memory.")
    return Scope(lambda: _native.Block.budget(*limits), checks=True)
