"""Makes one tensor of another, a block at a time, and the same in every layout."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convtune.core.arrays import Array, Arrays
from convtune.core.dtypes import DType
from convtune.core.problem import Problem, Tensor
from convtune.validation.blocks import Box, box_of, slices_of, split

LETTERS = "GNCDHW"
Coordinates = Mapping[str, Any]
"""For each of `LETTERS`, an index or a NumPy array of them."""

_INDICES = {"x": "nc", "w": "kc", "y": "nk"}
"""What the axes N and C count in each tensor: images, input channels or output channels."""


@dataclass(frozen=True)
class Block:
    """Where a block of a tensor lies."""

    tensor: Tensor
    box: Box
    arrays: Arrays

    def of(self, flat: Array) -> Array:
        """This part of a stored tensor."""
        return flat.reshape(self.tensor.stored_shape)[slices_of(self.box)]

    def index(self, letters: str) -> Array:
        """Each element's row-major index on these axes alone, in a shape that broadcasts."""
        layout = self.tensor.layout
        index = self.arrays.zeros([1] * len(layout), DType.I64)
        for letter in letters:
            if self.tensor.size(letter) > 1:
                axis = layout.index(letter)
                along = self.arrays.arange(self.box[axis])
                trailing = [1] * (len(layout) - 1 - axis)
                index = index * self.tensor.size(letter) + along.reshape(-1, *trailing)
        return index


Change = Callable[[Array, Block], Array]
"""Takes a block's values in fp32, leaves them as they are, and returns new ones."""


def mapped(tensor: Tensor, flat: Array, change: Change, arrays: Arrays) -> Array:
    changed = arrays.empty(tensor.numel, tensor.dtype)
    source, target = (each.reshape(tensor.stored_shape) for each in (flat, changed))
    for box in split(box_of(tensor, tensor.layout), arrays.block_size):
        values = arrays.cast(source[slices_of(box)], DType.FP32)
        target[slices_of(box)] = change(values, Block(tensor, box, arrays))
    return changed


def times(factor: float) -> Change:
    return lambda values, _: values * factor


def shifted(values: Array, exponent: int) -> Array:
    """Times a power of two that fp32 itself may not hold."""
    if abs(exponent) < DType.FP32.info.max_exponent:
        return values * 2.0**exponent
    return values * 2.0 ** (exponent // 2) * 2.0 ** (exponent - exponent // 2)


def count_of(tensor: Tensor, letters: str) -> int:
    return prod(map(tensor.size, letters))


def offsets_of(tensor: Tensor, where: Coordinates) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    """The elements' flat, stored indices."""
    steps = (np.asarray(where[letter], np.int64) * tensor.stride(letter) for letter in LETTERS)
    return np.ravel(sum(steps))


def unravel(tensor: Tensor, letters: str, indices: ArrayLike) -> dict[str, Any]:
    coordinates = np.unravel_index(np.asarray(indices), [*map(tensor.size, letters)])
    return dict(zip(letters, coordinates, strict=True))


def put(tensor: Tensor, flat: Array, where: Coordinates, values: ArrayLike, arrays: Arrays) -> None:
    """Where an element is named twice, the first value stands."""
    offsets = offsets_of(tensor, where)
    unique, firsts = np.unique(offsets, return_index=True)
    chosen = np.broadcast_to(np.asarray(values, np.float32), offsets.shape)[firsts]
    arrays.put(
        flat, arrays.from_numpy(unique), arrays.cast(arrays.from_numpy(chosen), tensor.dtype)
    )


def summed_axis(problem: Problem, role: str) -> str:
    """N or C: the axis of an operand that the other one shares, and that the result lacks."""
    return "C" if _INDICES[role][0] in _INDICES[problem.result_role] else "N"


def kept_axis(problem: Problem, role: str) -> str:
    """The other of the two."""
    return "N" if summed_axis(problem, role) == "C" else "C"


def result_axis(problem: Problem, role: str) -> str:
    """The result's letter for an operand's `kept_axis`."""
    return "N" if _INDICES[problem.result_role][0] in _INDICES[role] else "C"


def kept_span(problem: Problem, role: str, *places: Coordinates) -> slice:
    """Where an operand's elements lie on its `kept_axis`."""
    indices = np.hstack([where[kept_axis(problem, role)] for where in places])
    return slice(int(indices.min()), int(indices.max()) + 1)


def narrowed(problem: Problem, role: str, span: slice) -> Problem:
    """With only that span of an operand's `kept_axis`, and so of the result."""
    index, count = _INDICES[role]["NC".index(kept_axis(problem, role))], span.stop - span.start
    field = {"n": "batch", "c": "in_channels", "k": "out_channels"}[index]
    size: dict[str, Any] = {field: count if index == "n" else count * problem.groups}
    return replace(problem, **size)


def used_element(problem: Problem, role: str, shares: Iterable[Any]) -> dict[str, Any]:
    """Elements that reach the result, so far along each axis: 0 is the first and 1 the last."""
    used = _used_indices(problem, role)
    return {
        letter: used[letter][np.rint(share * (len(used[letter]) - 1)).astype(int)]
        for letter, share in zip(LETTERS, shares, strict=True)
    }


@functools.lru_cache(maxsize=8)
def _used_indices(problem: Problem, role: str) -> Coordinates:
    tensor = problem.tensor(role)
    used = {letter: np.arange(tensor.size(letter)) for letter in "GNC"}
    for letter, axis in zip("DHW", problem.axes_3d, strict=True):
        is_used = np.zeros(tensor.size(letter), bool)
        for tap in range(axis.filter):
            outputs = np.asarray(axis.outputs_reached(tap), np.int64)
            pixels = outputs * axis.stride + tap * axis.dilation - axis.pad_before
            is_used[{"x": pixels, "w": np.full_like(outputs, tap), "y": outputs}[role]] = True
        used[letter] = np.flatnonzero(is_used) if is_used.any() else np.arange(1)
    return used
