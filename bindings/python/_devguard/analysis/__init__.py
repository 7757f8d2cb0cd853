"""Reads the user's source and objects, as evidence for hints and repairs."""
