"""`strict`, `allow` and `budget`. Context variables make them follow their thread or task."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar, cast

from _devguard import _native, arming
from _devguard.errors import DeviceError, OptionError

_F = TypeVar("_F", bound=Callable[..., Any])
_Block = contextlib.AbstractContextManager[None]

# Kept for each context and not in the Scope, which several threads or tasks may enter at once.
_open_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("devguard.blocks", default=())


class Scope:
    """A context manager, and a decorator for functions, coroutine functions and test classes."""

    def __init__(self, block: Callable[[], _Block]) -> None:
        self._block = block

    def __enter__(self) -> None:
        block = self._block()
        # First, because an account knows its task by the variables that are set when it opens.
        token = _open_blocks.set((*_open_blocks.get(), block))
        try:
            block.__enter__()
        except BaseException:
            _open_blocks.reset(token)
            raise

    def __exit__(self, *error: Any) -> None:
        *outer, block = _open_blocks.get()
        _open_blocks.set(tuple(outer))
        block.__exit__(*error)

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


@contextlib.contextmanager
def _account(is_budget: bool) -> Iterator[_native.Account]:
    """Tells the transfer hooks, which run without the GIL, about this task."""
    variables = copy_context()  # Keeps their address from being reused.
    account = _native.Account(is_budget)
    try:
        yield account
    finally:
        account.close()
        del variables


@contextlib.contextmanager
def _enter(scope: _native.Scope, needs_account: bool) -> Iterator[None]:
    token = _native.scope.set(scope)
    try:
        with _account(False) if needs_account else contextlib.nullcontext():
            yield
    finally:
        _native.scope.reset(token)


@contextlib.contextmanager
def _strict() -> Iterator[None]:
    arming.arm(strict=True)
    scope = _native.Scope()
    scope.make_strict()
    with _enter(scope, needs_account=_native.Options().mode == "off"):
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
    return Scope(lambda: _enter(scope(), needs_account=True))


def _limit(name: str, value: object) -> int | None:
    try:
        if name == "bytes" and isinstance(value, str | float):
            return _native.parse_bytes(str(value))
        if value is None or (type(value) is int and 0 <= value < 2**62):
            return value
        raise ValueError(f"{name} takes a whole number from 0 up, not {value!r}.")
    except ValueError as error:
        raise OptionError(f"devguard: budget(): {error}") from None


def budget(
    *, syncs: int | None = None, bytes: int | float | str | None = None, copies: int | None = None
) -> Scope:
    """Raise DeviceError at the end of the block if it has synced or copied more than this.

    Copies and bytes count when they cross between the host and a GPU, or between GPUs.
    """
    limits = _limit("syncs", syncs), _limit("copies", copies), _limit("bytes", bytes)
    if limits == (None, None, None):
        raise OptionError("devguard: budget(): give syncs, copies or bytes.")

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        arming.arm(strict=True)
        with _account(True) as account:
            yield
        if excess := account.excess(*limits):
            raise DeviceError(excess)

    return Scope(block)
