"""Reads and rewrites the user's Python source."""
