"""Hashes of integers, and sets of their buckets."""

from typing import Any

import numpy as np

from effectwrap.core.types import Array
from effectwrap.training.jit import jit

BUCKETS = 2**20


@jit
def combine_hash(key: Any, value: Any) -> Any:
    """Hash a pair of integers to a signed 64-bit key, with the SplitMix64 finalizer."""
    bits = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))


@jit
def add_bucket(table: Array, bucket: int) -> bool:
    """Add `bucket` to a uint32 set, and return whether it was absent.

    A table with `BUCKETS` bits is a bitset. A smaller one stores `bucket + 1` by linear probing.
    """
    if 32 * len(table) == BUCKETS:
        index, bit = bucket // 32, np.uint32(1 << bucket % 32)
        entry = table[index] | bit
    else:
        index, entry = bucket % len(table), np.uint32(bucket + 1)
        while table[index] and table[index] != entry:
            index = (index + 1) % len(table)
    is_absent: bool = table[index] != entry
    table[index] = entry
    return is_absent


@jit
def grow_bucket_sets(tables: Array, max_count: int) -> Array:
    """Return `tables`, one set per row, at twice the size if `max_count` fills half of a row."""
    count, size = tables.shape
    if 2 * max_count < size or 32 * size == BUCKETS:
        return tables
    grown = np.zeros((count, 2 * size), np.uint32)
    for row in range(count):
        for entry in tables[row]:
            if entry:
                add_bucket(grown[row], int(entry) - 1)
    return grown
