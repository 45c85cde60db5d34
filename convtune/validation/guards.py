"""Buffers between guard zones, and the bytes that fill them."""

import numpy as np

from convtune.core.arrays import ALIGNMENT, Array, Arrays, Pair
from convtune.core.dtypes import DType
from convtune.core.problem import View

GUARD_BYTES = 64 * 1024

FINITE_BYTE = 0x41
"""Repeated, it is a fraction between 2 and 13 in every float type. So adding to it changes it,
which adding to NaN would not, and reading it spoils an exact sum."""


def poison_byte(dtype: DType) -> int:
    """Repeated, it is NaN in every float type, and a huge integer."""
    return 0x7F if dtype.is_integer else 0xFF


def is_poison(values: Array, dtype: DType, arrays: Arrays) -> Array:
    """Any NaN counts, since arithmetic on the poison need not keep its bits."""
    if dtype.is_integer:
        return values == _repeated(poison_byte(dtype), dtype.itemsize)
    with np.errstate(invalid="ignore"):
        return arrays.xp.isnan(arrays.widened(values))


class GuardedBuffer:
    """A flat, typed `array`. One guard ends at its first byte, and one starts after its last."""

    def __init__(self, count: int, dtype: DType, arrays: Arrays) -> None:
        self.dtype = dtype
        self._arrays, self._nbytes = arrays, count * dtype.itemsize
        self._storage = arrays.empty(self._nbytes + 2 * GUARD_BYTES + ALIGNMENT, DType.I8)
        self._guard_value = 0
        self.place(0)

    def place(self, misalignment: int) -> None:
        """Starts the array so many bytes past a multiple of `ALIGNMENT`. Set the guards anew."""
        arrays, storage, end = (
            self._arrays,
            self._storage[misalignment:],
            GUARD_BYTES + self._nbytes,
        )
        self.array = storage[GUARD_BYTES:end].view(arrays.dtype(self.dtype))
        self._words = arrays.words(self.array)
        self._guards = arrays.view(storage, View((2, GUARD_BYTES), (end, 1)))

    def fill(self, byte: int) -> None:
        self._words[...] = _repeated(byte, self._words.itemsize)

    def against(self, flat: Array) -> Pair:
        return self._words, self._arrays.words(flat)

    def against_poison(self) -> Pair:
        return self._words, _repeated(poison_byte(self.dtype), self._words.itemsize)

    def set_guards(self, byte: int) -> None:
        self._guard_value = _repeated(byte, 1)
        self._guards[...] = self._guard_value

    def guards_against_set(self) -> Pair:
        return self._guards, self._guard_value

    def describe_changed_guards(self, name: str) -> str:
        """Where the stray writes fell, in elements counted from the start of the buffer."""
        changed = self._arrays.to_numpy(self._guards != self._guard_value)
        before, after = changed.reshape(2, -1, self.dtype.itemsize).max(axis=2)
        sides = {
            f"before the start of {name}": np.flatnonzero(before) - len(before),
            f"past the end of {name}": np.flatnonzero(after) + len(self.array),
        }
        return " and ".join(
            f"1 element {side}, at index {at[0]:,}"
            if len(at) == 1
            else f"{len(at):,} elements {side}, at indices {at[0]:,} to {at[-1]:,}"
            for side, at in sides.items()
            if len(at)
        )


def _repeated(byte: int, width: int) -> int:
    return int.from_bytes(bytes([byte]) * width, signed=True)
