"""C++ names its callbacks in strings, which no compiler or type checker follows."""

import pkgutil
import re

from support import ROOT


def test_every_callback_names_a_function():
    table = (ROOT / "bindings/guard/callbacks.h").read_text().partition("struct Callbacks {")[2]
    names = re.findall(r'\{\s*"([\w.]+)"\}', table)
    assert len(names) == table.count("Callback<") > 0
    for name in names:
        path = name if "." in name else f"startup.callbacks.{name}"
        assert callable(pkgutil.resolve_name(f"_devguard.{path}")), name
