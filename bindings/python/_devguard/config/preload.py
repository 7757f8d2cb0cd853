"""Has a child process preload a library of devguard's."""

import os
from collections.abc import MutableMapping


def _add_to(environment: MutableMapping[str, str], variable: str, entry: str, last: bool) -> None:
    present = environment.get(variable, "")
    if entry not in present:
        environment[variable] = ":".join(
            filter(None, [present, entry] if last else [entry, present])
        )


def add(library: str, environment: MutableMapping[str, str]) -> None:
    if " " in library or ":" in library:
        # LD_PRELOAD splits at these, but the loader's search path takes spaces.
        folder, library = os.path.split(library)
        _add_to(environment, "LD_LIBRARY_PATH", folder, last=False)
    _add_to(environment, "LD_PRELOAD", library, last=True)
