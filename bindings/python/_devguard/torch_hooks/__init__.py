"""Hooks for what torch does in Python, where no C function can be replaced."""
