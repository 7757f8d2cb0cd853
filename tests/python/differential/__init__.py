"""A differential test of repairs. `python -m differential --help` runs it from tests/python."""
