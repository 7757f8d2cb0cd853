"""The Python side of the simulated GPU."""
