"""Tells child processes, through the environment, who writes each file under its plain name."""

import os

from _devguard import _native


def claim(options: _native.Options) -> None:
    os.environ.update(options.claims)


def claim_from_environment() -> None:
    options = _native.Options()
    for name in ("report", "timeline"):
        options.set(name, os.fsencode(os.environ.get(f"DEVGUARD_{name.upper()}", "")))
    claim(options)
