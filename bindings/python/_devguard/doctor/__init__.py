"""Judges the chain from the driver to the frameworks, by reading files and asking NVML."""
