"""Gives large outputs the memory of earlier ones, since touching fresh pages takes longer than the copy."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

LARGE_OUTPUT = 1 << 20  # bytes
SPARE_BLOCKS = 4


class Recycler:
    def __init__(self) -> None:
        # Appending takes no lock, so the garbage collector may do it at any time.
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=SPARE_BLOCKS)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size <= LARGE_OUTPUT:
            return np.empty(shape, dtype)
        block = self._take(size)
        # Every view of this array keeps it alive: NumPy looks for a view's base no further than the memoryview.
        array = np.frombuffer(block[:size].data, dtype)
        weakref.finalize(array, self._spare.append, block).atexit = False
        return array.reshape(shape)

    def clear(self) -> None:
        self._spare.clear()

    def _take(self, size: int) -> NDArray[np.uint8]:
        for _ in range(len(self._spare)):
            block = self._spare.popleft()
            if size <= block.size <= 2 * size:
                return block
            self._spare.append(block)
        return np.empty(size, np.uint8)
