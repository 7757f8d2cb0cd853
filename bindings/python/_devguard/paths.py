"""Where the installed package keeps its parts."""

import os

PACKAGE = os.path.dirname(os.path.abspath(__file__))
PUBLIC_PACKAGE = os.path.join(os.path.dirname(PACKAGE), "devguard")
PRELOAD_LIBRARY = os.path.join(PACKAGE, "libdevguard.so")
OVERLAY_LIBRARY = os.path.join(PACKAGE, "libdevguard_overlay.so")
# The parts that use libtorch: compiled for known builds of torch, and as source for the others.
PREBUILT = os.path.join(PACKAGE, "prebuilt")
SOURCES = os.path.join(PACKAGE, "src")
