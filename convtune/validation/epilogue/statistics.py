"""Judges `mean` and `variance`, against those of the result that the kernel itself stored."""

from collections.abc import Iterator, Mapping

import numpy as np

from convtune.core.arrays import Array, Arrays
from convtune.core.dtypes import DType
from convtune.core.problem import Tensor, View
from convtune.validation.blocks import box_of, slices_of, split
from convtune.validation.epilogue.moments import STATISTICS, Moments


@np.errstate(all="ignore")
def moments_of(tensor: Tensor, flat: Array, max_chain: int, arrays: Arrays) -> Moments:
    """In two passes, and in float64. They come to the host, where small arrays are quicker."""
    xp, channels = arrays.xp, tensor.size("G") * tensor.size("C")
    pixels = tensor.numel // channels
    summed = tuple(axis for axis, letter in enumerate(tensor.layout) if letter not in "GC")
    kept = [axis for axis, letter in enumerate(tensor.layout) if letter in "GC"]
    strides = tuple(tensor.size("C") if tensor.layout[axis] == "G" else 1 for axis in kept)
    as_stored = View(tuple(tensor.stored_shape[axis] for axis in kept), strides)
    totals = [arrays.zeros((channels,), DType.FP64) for _ in range(4)]
    mean, variance, magnitude, peak = (arrays.view(each, as_stored) for each in totals)

    def blocks() -> Iterator[tuple[tuple[slice, ...], Array]]:
        for box in split(box_of(tensor, tensor.layout), arrays.block_size):
            values = flat.reshape(tensor.stored_shape)[slices_of(box)]
            yield slices_of([box[axis] for axis in kept]), arrays.cast(values, DType.FP64)

    for part, values in blocks():
        mean[part] += values.sum(summed) / pixels
        magnitude[part] += abs(values).sum(summed) / pixels
    for part, values in blocks():
        shape = [1 if axis in summed else size for axis, size in enumerate(values.shape)]
        squares = (values - mean[part].reshape(shape)) ** 2
        variance[part] += squares.sum(summed) / pixels
        peak[part] = xp.maximum(peak[part], xp.amax(squares, summed))
    found = arrays.to_numpy(xp.stack(totals))
    return Moments(pixels, found[0], found[1], found[2], found[3], max_chain)


@np.errstate(all="ignore")
def any_wrong_statistic(moments: Moments, buffers: Mapping[str, Array], arrays: Arrays) -> bool:
    return any(moments.wrong(name, arrays.to_numpy(buffers[name])).any() for name in STATISTICS)
