"""Dropout's mask on the host, bit for bit as the kernels draw it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]  # of 32 bits each

_WORD = 2**32 - 1


def philox(x: Any, y: Any, key: int, rounds: int) -> tuple[Words, Words]:
    """Philox2x32, of Salmon et al., 2011."""
    x, y = (np.asarray(each, np.uint64) & _WORD for each in (x, y))
    for step in range(rounds):
        product = x * np.uint64(0xD256D193)
        x, y = product >> 32 ^ y ^ np.uint64((key + step * 0x9E3779B9) & _WORD), product & _WORD
    return x, y


def kept(seed: Any, share: float, b: int, h: int, i: Any, j: Any) -> NDArray[np.bool_]:
    """`seed` is a number, or a seed and an offset. `i` and `j` broadcast together."""
    seed, offset = (int(each) % 2**64 for each in (seed if np.ndim(seed) else (seed, 0)))
    x, y = philox(seed & _WORD, seed >> 32, offset & _WORD, 10)
    x, y = philox(x, y, offset >> 32, 10)
    x, y = philox(int(x) ^ b, int(y) ^ h, 0, 10)
    # One draw serves queries i and i + 8, on keys j and j + 8.
    x, y = philox(int(x) + (i & ~8), int(y) + (j & ~8), 0, 7)
    word = np.where(i & 8, y, x)
    bits: Words = np.where(j & 8, word >> 16, word & 0xFFFF)
    return bits >= min(round(share * 2**16), 2**16 - 1)
