"""Keeps the keys of the program's dicts out of messages, unless its source spells them as keys.

Any other key is data, and may be a token or a customer's name.
"""

import functools
import linecache
import re
import sys
from types import FrameType

from _devguard.analysis import source
from _devguard.analysis.objects import MAX_ITEMS, fields
from _devguard.paths import PACKAGE

_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_SUBSCRIPT = re.compile(rf"(?<=[\w\])])\[\s*({_STRING}|-?\d+)\s*\]")
_SPELLINGS = [
    _SUBSCRIPT,
    re.compile(rf"[{{,]\s*(?:#.*\n\s*)?({_STRING}|-?\d+)\s*:"),
    re.compile(rf"\.(?:get|pop|setdefault|add_module|register_\w+)\(\s*({_STRING})"),
    re.compile(r"\b([^\W\d]\w*)\s*[=:]"),  # As in dict(loss=0), or a field.
    re.compile(r"\.([^\W\d]\w*)"),
]


def _unquoted(key: str) -> str:
    return key[1:-1] if key[0] in "'\"" else key


@functools.lru_cache(maxsize=256)
def _keys_in(text: str) -> frozenset[str]:
    return frozenset(_unquoted(key) for spelling in _SPELLINGS for key in spelling.findall(text))


def _files() -> list[str]:
    """Those of the running code, and then all of the user's, a notebook's cells included."""
    running = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_code.co_filename.startswith(PACKAGE):
            running.append(frame.f_code.co_filename)
        frame = frame.f_back
    loaded = [fields(module).get("__file__") for module in list(sys.modules.values())]
    named = [file for file in (*loaded, *list(linecache.cache)) if type(file) is str]
    own = [file for file in named if not file.endswith(".so") and source.is_editable(file)]
    return list(dict.fromkeys([*running, *own]))


def _is_position(key: str) -> bool:
    return key.isdecimal() and len(key) < len(str(MAX_ITEMS))


def masked(paths: list[str]) -> list[str]:
    """Such as `sessions[...]` for `sessions['sk-1234']`."""
    keys = {key for path in paths for key in _SUBSCRIPT.findall(path) if not _is_position(key)}
    hidden = set(map(_unquoted, keys))
    for file in _files() if hidden else ():
        if hidden:
            hidden -= _keys_in("".join(linecache.getlines(file)))

    def mask(found: re.Match[str]) -> str:
        return "[...]" if found[1] in keys and _unquoted(found[1]) in hidden else found[0]

    return [_SUBSCRIPT.sub(mask, path) for path in paths]
