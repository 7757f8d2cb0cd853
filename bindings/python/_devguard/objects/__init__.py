"""Looks at the program's modules, optimizers and handlers, without running any of its code."""
