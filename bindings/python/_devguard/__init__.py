"""devguard's implementation. Unlike `devguard`, importing this package arms nothing.

PYTEST_DONT_REWRITE: the preload imports it before pytest can, and pytest would warn of that.
"""
