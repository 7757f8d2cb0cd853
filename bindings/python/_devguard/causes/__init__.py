"""Finds where a stray tensor should have been moved, from its recorded history.

Each place at which an edit could move it is a gate. `network` picks the cheapest set of gates that
gets every stray to the GPU and leaves on the CPU what host code needs.
"""
