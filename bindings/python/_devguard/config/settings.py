"""Reads options from pyproject.toml and the environment. The C++ table gives them their meaning."""

import json
import os
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path

from _devguard import START_FOLDER, _native
from _devguard.config import output_owner, trust
from _devguard.errors import OptionError

PREFIX = "DEVGUARD_"
# Holds the file whose settings an ancestor has used, for a child that starts outside the project.
_PROJECT = "_DEVGUARD_ANCHOR_PROJECT"
_STRICT = "mode", "strict"
MAX_FILE_BYTES = 1_000_000
MAX_BASELINE_BYTES = 16_000_000

Setting = tuple[str, str, object]  # Where it comes from, its name, its value.
_TEXT, _LIST_OF_TEXT, _OTHER = range(3)  # As `Given` in options.h.


def _text(value: object) -> tuple[bytes, int]:
    """The value as the option table reads it, and what it was before."""
    if value is None:
        return b"", _TEXT
    if isinstance(value, list | tuple | set | frozenset):
        items = [_text(item) for item in value]
        kinds = [_LIST_OF_TEXT if len(items) > 1 else _TEXT, *(kind for _, kind in items)]
        return b",".join(text for text, _ in items), max(kinds)
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsencode(value), _TEXT
    return os.fsencode(str(value)), _OTHER


def _mentions_devguard(file: BufferedReader) -> bool:
    tail = b""
    while block := file.read(MAX_FILE_BYTES):
        text = tail + block.lower().replace(b"\0", b"")  # UTF-16 has a null beside each letter.
        if b"devguard" in text:
            return True
        tail = text[-len(b"devguard") :]
    return False


def _from_file(path: Path) -> Iterator[Setting]:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return
    with path.open("rb") as file:
        # Other tools' broken or huge settings are no reason to stop a program.
        if not _mentions_devguard(file):
            return
        file.seek(0)
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise OptionError(f"devguard: {path} is over the limit of {MAX_FILE_BYTES} bytes.")
    import tomllib

    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool", {})
    except ValueError as error:
        raise OptionError(f"devguard: {path} is not valid TOML in UTF-8: {error}") from None
    except RecursionError:
        raise OptionError(f"devguard: {path} is nested too deeply.") from None
    for tool, table in tools.items() if isinstance(tools, dict) else ():
        if tool.strip().lower() != "devguard":
            continue
        if not isinstance(table, dict):
            raise OptionError(f"devguard: {path}: write the options under [tool.devguard].")
        for name, value in table.items():
            # Unlike an output, the baseline belongs to the project, wherever it is run from.
            is_baseline = name.strip().lower() == "baseline" and isinstance(value, str) and value
            yield str(path), name, path.parent / value if is_baseline else value


def _from_trusted_file(path: Path) -> list[Setting]:
    if not trust.doubt_about(path):
        return list(_from_file(path))
    try:
        found = list(_from_file(path))
    except OptionError:
        trust.accepts(path)
        return []
    if not found:
        return []
    # Some CI runners check out files that everybody can write to. Dropping strict mode there would
    # let every fault pass.
    strict = [s for s in found if (s[1].strip().lower(), str(s[2]).strip().lower()) == _STRICT]
    kept = strict if trust.has_trusted_owner(path) else []
    trust.accepts(path, " except for its strict mode" * bool(kept))
    return kept


def _from_project() -> list[Setting]:
    folders = [Path(START_FOLDER), *Path(START_FOLDER).parents] if START_FOLDER else []
    nearest = next(filter(os.path.isfile, (f / "pyproject.toml" for f in folders)), None)
    for path in filter(None, [nearest, os.environ.get(_PROJECT)]):
        if found := _from_trusted_file(Path(path)):
            os.environ[_PROJECT] = str(path)
            return found
    return []


def _from_environment() -> Iterator[Setting]:
    for variable, value in os.environ.items():
        if variable.upper().startswith(PREFIX):
            yield variable, variable[len(PREFIX) :], value


def ambient() -> list[Setting]:
    """The settings that need no code, weakest first."""
    return [*_from_project(), *_from_environment()]


def read_json_text(path: Path, limit: int) -> str:
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"it is over the limit of {_native.format_bytes(limit)}")
    return content.decode(json.detect_encoding(content))


def load_baseline(file: str) -> None:
    path = Path(file if file and trust.accepts(Path(file)) else os.devnull)
    try:
        text = read_json_text(path, MAX_BASELINE_BYTES)
        _native.load_baseline(text, os.fsencode(Path(file).resolve().parent))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise OptionError(f"devguard: cannot read the baseline {file}: {reason}.") from None


def resolve(settings: Iterable[Setting]) -> _native.Options:
    """The options in force with these on top. Nothing changes until they are applied."""
    options = output_owner.options_in_force()
    try:
        for source, name, value in settings:
            where = f"{source}: "
            options.set(os.fsencode(name), *_text(value))
        where = ""
        options.check()
    except ValueError as error:
        raise OptionError(f"devguard: {where}{error}".replace("\n", r"\n")) from None
    except RecursionError:
        raise OptionError(f"devguard: {where}a value is nested too deeply.") from None
    return options
