"""Tells child processes, through the environment, who writes the report under its plain name."""

import os

from _devguard import _native


def claim(options: _native.Options) -> None:
    if options.report_claim:
        os.environ[_native.CLAIM_VARIABLE] = options.report_claim


def claim_pattern(pattern: str) -> None:
    options = _native.Options()
    options.set("report", os.fsencode(pattern))
    claim(options)
