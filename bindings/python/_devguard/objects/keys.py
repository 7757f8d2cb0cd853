"""Keeps the keys of the program's dicts out of messages, unless its source spells them as keys.

Any other key is data, and may be a token or a customer's name.
"""

import functools
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator

from _devguard.objects.values import fields, file_of
from _devguard.paths import PACKAGE
from _devguard.source import index as source
from _devguard.source.frames import MAX_ITEMS

_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_SUBSCRIPT = re.compile(rf"(?<=[\w\])])\[\s*({_STRING}|-?\d+)\s*\]")
_ATTRIBUTE = re.compile(r"(?<=[\w\]])\.([^.\[\]]+)")
# What would stand out in a name such as `weight_ih_l0` or `block12`.
_TELLING_PART = re.compile(r"[^\W\d_]{3,}|\d(?:\D*\d){4,}")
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


def _files(holders: Iterable[object] = ()) -> Iterator[str]:
    """Those of the running code and the holders' classes, and then all of the user's."""
    running = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    yield from (file for file in running if not file.startswith(PACKAGE))
    yield from (file_of(cls) for holder in holders for cls in type(holder).__mro__)
    loaded = [fields(module).get("__file__") for module in list(sys.modules.values())]
    for file in *loaded, *list(linecache.cache):  # The cache has a notebook's cells.
        if type(file) is str and not file.endswith(".so") and source.is_editable(file):
            yield file


def _unwritten(
    words: set[str], is_in: Callable[[str, str], bool], holders: Iterable[object] = ()
) -> set[str]:
    seen = set()
    for file in _files(holders) if words else ():
        if file not in seen:
            seen.add(file)
            text = "".join(linecache.getlines(file))
            if not (words := {word for word in words if not is_in(word, text)}):
                break
    return words


def _is_position(key: str) -> bool:
    return key.isdecimal() and len(key) < len(str(MAX_ITEMS))


def masked(paths: list[str]) -> list[str]:
    """Such as `sessions[...]` for `sessions['sk-1234']`."""
    keys = {key for path in paths for key in _SUBSCRIPT.findall(path) if not _is_position(key)}
    hidden = _unwritten(set(map(_unquoted, keys)), lambda key, text: key in _keys_in(text))

    def mask(found: re.Match[str]) -> str:
        return "[...]" if found[1] in keys and _unquoted(found[1]) in hidden else found[0]

    return [_SUBSCRIPT.sub(mask, path) for path in paths]


def masked_attributes(path: str, holders: Iterable[object]) -> str:
    """For names from setattr() or add_module(). Code often puts them together from its own words
    and a number, and those stay."""
    (path,) = masked([path])
    parts = {name: set(_TELLING_PART.findall(name)) for name in _ATTRIBUTE.findall(path)}
    hidden = _unwritten(set().union(*parts.values()), lambda part, text: part in text, holders)
    return _ATTRIBUTE.sub(lambda found: "[...]" if parts[found[1]] & hidden else found[0], path)
