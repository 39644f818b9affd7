"""Randomness as a pure function of a key and a position, so that any part of an epoch can be worked out on its own.

Saved loader states depend on every constant here, and on none of NumPy's generators.
"""

from __future__ import annotations

import hashlib

import numpy as np

from memmapdict.kernels.types import INT64, Array

#: A Feistel network on a few bits is visibly biased, so permutations up to this length are made by sorting.
_SORTED = 4096
_ROUNDS = 8
_U64 = np.uint64
_GOLDEN, _FIRST, _SECOND = _U64(0x9E3779B97F4A7C15), _U64(0xBF58476D1CE4E5B9), _U64(0x94D049BB133111EB)


def derive(*parts: int | str) -> int:
    """A 64-bit key. Different parts give unrelated keys: (1, 0) is not (0, 1)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def uniform(key: int, positions: Array) -> Array:
    """A number in [0, 1) for each position."""
    return (_hashed(key, positions.astype(_U64)) >> _U64(11)) * 2.0**-53


def permute(key: int, length: int, positions: Array) -> Array:
    """What a random permutation of `range(length)` has at these positions."""
    if length <= _SORTED:
        return _hashed(key, np.arange(length, dtype=_U64)).argsort().astype(INT64, copy=False)[positions]
    keys = [derive(key, number) for number in range(_ROUNDS)]
    found = _feistel(keys, length, positions.astype(_U64))
    outside = np.flatnonzero(found >= length)
    while outside.size:  # the network permutes a few more numbers than `length`: follow the cycle until it is back
        found[outside] = again = _feistel(keys, length, found[outside])
        outside = outside[again >= length]
    return found.view(INT64)


def _feistel(keys: list[int], length: int, numbers: Array) -> Array:
    """A permutation of a near-square grid that just covers `length`."""
    bits = (length.bit_length() + 1) // 2
    height = _U64(-(-length >> bits))
    row, column = numbers >> _U64(bits), numbers & _U64((1 << bits) - 1)
    for first, second in zip(keys[::2], keys[1::2], strict=True):
        column ^= _hashed(first, row) >> _U64(64 - bits)
        row += (_hashed(second, column) >> _U64(32)) * height >> _U64(32)
        row = np.minimum(row, row - height)  # modulo `height`, as a difference below zero wraps round
    return row << _U64(bits) | column


def _hashed(key: int, numbers: Array) -> Array:
    """The outputs of SplitMix64 at these steps."""
    mixed = numbers * _GOLDEN
    mixed += _U64(key)
    mixed ^= mixed >> _U64(30)
    mixed *= _FIRST
    mixed ^= mixed >> _U64(27)
    mixed *= _SECOND
    mixed ^= mixed >> _U64(31)
    return mixed
