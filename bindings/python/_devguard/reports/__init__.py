"""Reports as Python objects and as HTML."""
