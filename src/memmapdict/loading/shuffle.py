"""Randomness as a pure function of a key and a position, so that any part of an epoch can be worked out on its own.

Saved loader states depend on every constant here, and on none of NumPy's generators.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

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
    keys, bits = [derive(key, number) for number in range(_ROUNDS)], (length.bit_length() + 1) // 2
    grid = _U64(bits), _U64(-(-length >> bits))
    return _walk(lambda _, numbers: _feistel(keys, *grid, numbers), lambda _: length, positions)


def permute_runs(key: int, bounds: Array, positions: Array) -> Array:
    """What a permutation has at these positions, which shuffles each run between two `bounds` on its own."""
    runs = bounds.searchsorted(positions, side="right") - 1
    starts = bounds[runs]
    lengths = (bounds[runs + 1] - starts).astype(_U64)
    bits = ((np.frexp(lengths)[1] + 1) // 2).astype(_U64)
    heights, own = ((lengths - _U64(1)) >> bits) + _U64(1), _hashed(key, runs.astype(_U64))

    def step(at: Any, numbers: Array) -> Array:
        return _feistel([own[at] ^ _U64(derive(number)) for number in range(_ROUNDS)], bits[at], heights[at], numbers)

    return starts + _walk(step, lengths.__getitem__, positions - starts)


def _walk(step: Callable[[Any, Array], Array], length: Callable[[Any], Any], positions: Array) -> Array:
    """`step` permutes a few more numbers than `length`: follow its cycle until it is back. Both are told for which."""
    found = step(..., positions.astype(_U64))
    outside = np.flatnonzero(found >= length(...))
    while outside.size:
        found[outside] = again = step(outside, found[outside])
        outside = outside[again >= length(outside)]
    return found.view(INT64)


def _feistel(keys: list[Any], bits: Any, height: Any, numbers: Array) -> Array:
    """A permutation of a grid of `height` rows and `2**bits` columns, which is near square and just covers a length."""
    row, column = numbers >> bits, numbers & ((_U64(1) << bits) - _U64(1))
    for first, second in zip(keys[::2], keys[1::2], strict=True):
        column ^= _hashed(first, row) >> (_U64(64) - bits)
        row += (_hashed(second, column) >> _U64(32)) * height >> _U64(32)
        row = np.minimum(row, row - height)  # modulo `height`, as a difference below zero wraps round
    return row << bits | column


def _hashed(key: Any, numbers: Array) -> Array:
    """The outputs of SplitMix64 at these steps."""
    mixed = numbers * _GOLDEN
    mixed += _U64(key)
    mixed ^= mixed >> _U64(30)
    mixed *= _FIRST
    mixed ^= mixed >> _U64(27)
    mixed *= _SECOND
    mixed ^= mixed >> _U64(31)
    return mixed
