"""A running function of the program's, and its variables."""

import builtins
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, TypeVar

MISSING: Any = object()
MAX_ITEMS = 1000  # Of any one container.
MAX_CACHED = 32

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def cached_by_identity(compute: Callable[[_Key], _Value]) -> Callable[[_Key], _Value]:
    """For the latest few code objects or lists, whose hash would cost as much as reading them."""
    cache: dict[int, tuple[_Key, _Value]] = {}

    def cached(key: _Key) -> _Value:
        entry = cache.pop(id(key), None) or (key, compute(key))
        cache[id(key)] = entry
        for oldest in list(cache)[:-MAX_CACHED]:
            cache.pop(oldest, None)
        return entry[1]

    return cached


def _ends(names: dict[str, Any]) -> dict[str, Any]:
    if len(names) <= MAX_ITEMS:
        return names
    ends = iter(names.items()), reversed(names.items())
    return dict(itertools.chain(*(itertools.islice(end, MAX_ITEMS // 4) for end in ends)))


@dataclass
class Frame:
    code: CodeType
    offset: int
    globals: dict[str, Any]
    locals: dict[str, Any]
    is_user: bool

    def variable(self, name: str) -> Any:
        for names in (self.locals, self.globals, vars(builtins)):
            if name in names:
                return names[name]
        return MISSING

    @property
    def module(self) -> str:
        return str(self.globals.get("__name__"))

    @property
    def instance(self) -> Any:
        """The first argument of a method, or of a wrapper that calls it `self`."""
        owner = self.code.co_qualname.rpartition(".")[0]
        is_method = self.code.co_argcount and owner and not owner.endswith("<locals>")
        return self.locals.get(self.code.co_varnames[0] if is_method else "self")

    def variables(self) -> dict[str, Any]:
        """Of very many, the first and the latest."""
        return (_ends(self.globals) if self.is_user else {}) | _ends(self.locals)
