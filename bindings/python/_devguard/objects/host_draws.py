"""Notices that Python's or numpy's global generator has been drawn from during a capture."""

import ast
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _devguard.source.index import Span

_DRAW_NOTHING = ("seed", "getstate", "get_state", "setstate", "set_state", "Random", "default_rng")


def _states() -> dict[str, object]:
    states: dict[str, object] = {}
    if random := sys.modules.get("random"):
        states["random"] = random.getstate()
    if numpy := sys.modules.get("numpy.random"):
        state: Any = numpy.get_state(legacy=False)["state"]
        states["numpy.random"] = [bytes(v) if hasattr(v, "dtype") else v for v in state.values()]
    return states


class HostDraws:
    def __init__(self) -> None:
        self._before = _states()
        self._drawn: list[str] = []

    def have_happened(self) -> bool:
        self._drawn = [
            name for name, now in _states().items() if self._before.get(name, now) != now
        ]
        return bool(self._drawn)

    def find(self, capture: "Span | None", work: "list[Span | None]") -> "tuple[Span, str] | None":
        """A draw in the capture's block, or in a function with captured work, and that function.

        Without one, another thread may have drawn.
        """
        from _devguard.source import flow, index

        if not (block := index.statement_at(capture)):
            return None
        places: dict[ast.AST, index.Source] = {block.node: block.source}
        for statement in filter(None, map(index.statement_at, work)):
            if statement.scope is not block.scope and isinstance(statement.scope, index.Function):
                places[statement.scope] = statement.source
        for top, file in places.items():
            for call in index.calls_in(top):
                module, _, name = flow.qualified(file, call.func).rpartition(".")
                if module in self._drawn and name not in _DRAW_NOTHING:
                    return index.span_of(file, call), index.function_around(file, call)
        return None
