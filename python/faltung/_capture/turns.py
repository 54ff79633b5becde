"""Lets threads take turns at recordings that share a model or a module's globals."""

import os
import threading

_locks: dict[int, threading.RLock] = {}


def lock() -> threading.RLock:
    """One for each process, since a forked child may find its parent's held for ever."""
    return _locks.setdefault(os.getpid(), threading.RLock())
