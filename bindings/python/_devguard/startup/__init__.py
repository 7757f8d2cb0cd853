"""Brings the guard up. The preload imports this package, so it must stay empty."""
