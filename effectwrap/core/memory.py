"""Frees large buffers that only reference cycles keep alive.

SB3's `learn` leaves a model, and so its env, in a cycle. Python's collector counts objects and not
bytes, so it would let the buffers of many finished trials accumulate.
"""

import gc
from weakref import WeakSet

_MAX_DISPOSABLE_COUNT = 4
_DISPOSABLE: WeakSet[object] = WeakSet()


def mark_disposable(owner: object) -> None:
    """Record that `owner` has large buffers, and will probably soon be garbage."""
    _DISPOSABLE.add(owner)


def collect_disposable() -> None:
    """Run the collector if several such objects are still alive. Call it before allocating more."""
    if len(_DISPOSABLE) >= _MAX_DISPOSABLE_COUNT:
        _DISPOSABLE.clear()
        gc.collect()
