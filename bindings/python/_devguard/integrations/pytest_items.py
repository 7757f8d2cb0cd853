"""What a test asks of devguard. The plugin needs this before it loads the guard."""

import pytest


def wants_report(item: pytest.Item) -> bool:
    return "devguard_report" in getattr(item, "fixturenames", ())
