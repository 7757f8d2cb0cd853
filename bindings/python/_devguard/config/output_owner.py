"""Tells child processes, through the environment, where each file is and who writes it."""

import os

from _devguard import START_FOLDER, _native

_ANCHORS = "_DEVGUARD_ANCHOR_"  # As in guard/process/outputs.cc.


def options_in_force() -> _native.Options:
    """A copy, which resolves the paths that are set on it against the start folder."""
    _native.set_start_folder(os.fsencode(START_FOLDER))
    return _native.Options()


def claim(options: _native.Options) -> None:
    os.environ.update(options.claims)


def claim_from_environment() -> None:
    options = options_in_force()
    for name in ("report", "timeline"):
        options.set(name, os.fsencode(os.environ.get(f"DEVGUARD_{name.upper()}", "")))
    claim(options)


def forget_anchors() -> None:
    """For a command that begins a run of its own inside another."""
    for variable in [name for name in os.environ if name.startswith(_ANCHORS)]:
        del os.environ[variable]


def pass_on_anchors(options: _native.Options) -> None:
    """For a command, which leaves the files themselves to the program."""
    os.environ.update({k: v for k, v in options.claims.items() if k.startswith(_ANCHORS)})
