"""A report's JSON with its fields as attributes. docs/report.md lists them.

The page cannot use the classes in results.py, because that module uses the page.
"""

import json
from types import SimpleNamespace

from _devguard import _native

Finding = SimpleNamespace
Fix = SimpleNamespace
Site = SimpleNamespace
TextEdit = SimpleNamespace


def content_of(report: _native.Report) -> SimpleNamespace:
    content: SimpleNamespace = json.loads(
        report.json(), object_hook=lambda fields: SimpleNamespace(**fields)
    )
    return content
