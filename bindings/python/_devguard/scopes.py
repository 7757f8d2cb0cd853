"""`strict` and `allow`. A scope lives in a context variable, so it follows its thread or task."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from _devguard import _native, arming
from _devguard.errors import DeviceError, OptionError

_F = TypeVar("_F", bound=Callable[..., Any])
_Block = contextlib.AbstractContextManager[None]

# Kept for each context and not in the Scope, which several threads or tasks may enter at once.
_open_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("devguard.blocks", default=())


class Scope:
    """A context manager, and a decorator for functions and coroutine functions."""

    def __init__(self, block: Callable[[], _Block]) -> None:
        self._block = block

    def __enter__(self) -> None:
        block = self._block()
        block.__enter__()
        _open_blocks.set((*_open_blocks.get(), block))

    def __exit__(self, *error: Any) -> None:
        *outer, block = _open_blocks.get()
        _open_blocks.set(tuple(outer))
        block.__exit__(*error)

    def __call__(self, function: _F) -> _F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("A generator runs after its call returns. Use `with` around the loop.")
        if inspect.isclass(function):
            raise TypeError("Decorate the methods, not the class.")

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = wait if inspect.iscoroutinefunction(function) else call
        return cast(_F, functools.wraps(function)(wrapper))


@contextlib.contextmanager
def _enter(scope: _native.Scope) -> Iterator[None]:
    token = _native.scope.set(scope)
    try:
        yield
    finally:
        _native.scope.reset(token)


@contextlib.contextmanager
def _strict() -> Iterator[None]:
    arming.arm(strict=True)
    scope = _native.Scope()
    scope.make_strict()
    with _enter(scope):
        yield
    if scope.raised:
        raise DeviceError("A handler swallowed this strict error.\n" + scope.raised[0])


def strict() -> Scope:
    """Raise on every fault inside, whatever the mode."""
    return Scope(_strict)


def allow(*rules: str) -> Scope:
    """Silence these rules inside, or every rule. The mode still decides on repair."""

    def scope() -> _native.Scope:
        inner = _native.Scope()
        try:
            inner.allow(rules)
        except ValueError as error:
            raise OptionError(f"devguard: allow(): {error}") from None
        return inner

    scope()  # A misspelt rule on a decorator should fail now, not at the first call.
    return Scope(lambda: _enter(scope()))
