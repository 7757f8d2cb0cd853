"""Locks that survive fork(), after which the thread that held one is gone."""

from __future__ import annotations

import os
import threading


class Lock:
    """Reentrant, and free in a forked child. Take it as `with lock.held():`."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def held(self) -> threading.RLock:
        # A block that was open during the fork goes on to release the old one.
        return self._lock
