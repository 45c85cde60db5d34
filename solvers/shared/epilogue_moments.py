"""The `stats` step inside a Gluon kernel: a warpgroup's share of each channel's moments.

It reads each rounded tile back from the buffer through which that is stored. There a thread can
take many rows of a few columns, so the moments need few registers. A tile's own are found in two
passes, and merged into the share's by Chan's formula. `igemm/statistics.py` combines the shares.
"""

from typing import Any, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.shared.epilogue_shares import locate_share, store_share
from convtune.solvers.shared.gluon import down

Moments: TypeAlias = gl.tuple
"""The rows so far, and each column's mean and sum of squared deviations. Triton would lose a named
tuple's names in a loop."""


@gluon.constexpr_function
def _tile_layout() -> Any:
    """What a transposing ldmatrix gives. Each column stays within one warp."""
    return gl.BlockedLayout([2, 1], [4, 8], [1, 4], [0, 1])


@gluon.jit
def row_numbers(count: gl.constexpr) -> Any:
    """From which to make the `exists` of `merge_tile`."""
    return down(count, _tile_layout())


@gluon.jit
def no_moments(columns: gl.constexpr) -> Moments:
    zeros = gl.full((columns,), 0, gl.float32, gl.SliceLayout(0, _tile_layout()))
    return gl.to_tensor(0), zeros, zeros


@gluon.jit
def merge_tile(
    moments: Moments, tile: gl.shared_memory_descriptor, rows: gl.tensor, exists: gl.tensor
) -> Moments:
    """Only `rows` of its rows count. `exists` marks them, or is None if that is all or none."""
    total, mean, squares = moments
    if rows > 0:
        values = tile.load(_tile_layout()).to(gl.float32)
        tile_mean = _sum_rows(values, exists) * (1 / gl.cast(rows, gl.float32))
        deviations = values - gl.expand_dims(tile_mean, 0)
        shift = tile_mean - mean
        step = shift * (gl.cast(rows, gl.float32) / gl.cast(total + rows, gl.float32))
        squares += _sum_rows(deviations * deviations, exists) + step * total * shift
        mean += step
    return total + rows, mean, squares


@gluon.jit
def store_moments(
    shares: gl.tensor,
    count: gl.constexpr,
    share: gl.tensor,
    moments: Moments,
    first: gl.tensor,
    end: gl.tensor,
) -> None:
    """They are those of the channels from `first` on. Any from `end` on are dropped."""
    channels = first + gl.arange(0, moments[1].shape[0], gl.SliceLayout(0, _tile_layout()))
    store_share(locate_share(shares, count, share, channels), moments, channels < end)


@gluon.jit
def _sum_rows(values: gl.tensor, exists: gl.tensor) -> Any:
    return gl.sum(values if exists is None else gl.where(exists, values, 0), axis=0)
