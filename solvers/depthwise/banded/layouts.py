"""How tiles lie over threads and in shared memory, and how they become a product's operands."""

import math
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.depthwise.banded.plan import MMA_COLUMNS, MMA_ROWS, Tile

_WARP_SIZE = 32
_LINE_VECTORS = 8
_STRIPS, _COLUMNS, _CHANNELS = range(3)
_FASTEST_FIRST = (_CHANNELS, _COLUMNS, _STRIPS)


@gluon.constexpr_function
def sums_layout(tile: Tile) -> Any:
    return gl.NVMMADistributedLayout([2, 0], list(tile.warps), [1, MMA_ROWS, MMA_COLUMNS])


@gluon.constexpr_function
def operand_layout(tile: Tile, side: int) -> Any:
    return gl.DotOperandLayout(side, sums_layout(tile), 2)


@gluon.constexpr_function
def global_layout(tile: Tile) -> Any:
    """Threads read whole cache lines. Beyond that each keeps to one strip, and so to one row."""
    warps = math.prod(tile.warps)
    in_strip = max(warps * _WARP_SIZE // tile.strips, _LINE_VECTORS)
    over_channels = min(in_strip, tile.channels // tile.vector)
    over_columns = min(in_strip // over_channels, tile.columns)
    threads = [_WARP_SIZE // (over_channels * over_columns), over_columns, over_channels]
    return gl.BlockedLayout([1, 1, tile.vector], threads, [warps, 1, 1], list(_FASTEST_FIRST))


@gluon.constexpr_function
def shared_layout(tile: Tile, sums_strips: bool) -> Any:
    """As in global memory, but swizzled so that eight vectors read together share no bank."""
    bits = [
        (axis, 1 << bit)
        for axis in _FASTEST_FIRST
        for bit in range(tile.shape[axis].bit_length() - 1)
    ]
    summed, other = (_STRIPS, _COLUMNS) if sums_strips else (_COLUMNS, _STRIPS)
    # The bits of an index in which those eight differ, and those that choose a vector's banks.
    differing = [(summed, 2), (summed, 4), (other, 1)]
    if not tile.is_toeplitz:
        differing = [(_STRIPS, 1), (_STRIPS, 2), (_STRIPS, 4)]
    banks = bits[3:6]
    beyond = [bit for bit in differing if bit not in banks]
    swizzle = dict(zip(beyond, [bit for bit in banks if bit not in differing], strict=True))
    bases = [[0, 0, 0] for _ in bits]
    for basis, bit in zip(bases, bits, strict=True):
        for axis, step in (bit, swizzle.get(bit, (0, 0))):
            basis[axis] += step
    return gl.SharedLinearLayout(bases)


@gluon.constexpr_function
def summing_layout(tile: Tile) -> Any:
    """A thread has all the matrices of its place in `global_layout`."""
    strips, _, channels = global_layout(tile).threads_per_warp
    threads, warps = [1, strips, channels], [1, tile.matrices, 1]
    return gl.BlockedLayout([tile.matrices, 1, 1], threads, warps, [2, 1, 0])


@gluon.constexpr_function
def _axis_layout(layout: Any, axis: int) -> Any:
    first, second = (other for other in range(3) if other != axis)
    return gl.SliceLayout(first, gl.SliceLayout(second, layout))


@gluon.jit
def along(count: gl.constexpr, axis: gl.constexpr, layout: gl.constexpr) -> Any:
    """The indices along one of three axes."""
    indices = gl.arange(0, count, _axis_layout(layout, axis))
    for other in gl.static_range(3):
        if other != axis:
            indices = gl.expand_dims(indices, other)
    return indices


@gluon.jit
def matrix_channels(tile: gl.constexpr, axis: gl.constexpr, layout: gl.constexpr) -> Any:
    """The tile's channel for each matrix, and for each place on the axis that has its width."""
    matrix = along(tile.matrices, 0, layout)
    if tile.is_toeplitz:
        # Warps take matrices in turn. A warp's channels adjoin, so that it reads them as vectors.
        channels = (
            matrix % tile.warps[0] * (tile.channels // tile.warps[0]) + matrix // tile.warps[0]
        )
    elif tile.sums_matrices:
        channels = 0 * matrix + along(tile.width, axis, layout)
    else:
        channels = matrix * tile.width + along(tile.width, axis, layout)
    return channels


@gluon.jit
def as_matrices(values: gl.tensor, tile: gl.constexpr) -> Any:
    """Matrices by strips by width. No value moves."""
    if tile.is_toeplitz:
        each: gl.constexpr = tile.channels // tile.warps[0]
        values = values.reshape(tile.strips, tile.width, tile.warps[0], each).permute(3, 2, 0, 1)
    else:
        values = values.reshape(tile.strips, tile.matrices, tile.width).permute(1, 0, 2)
    return values.reshape(tile.matrices, tile.strips, tile.width)


@gluon.jit
def as_tile(values: gl.tensor, tile: gl.constexpr) -> Any:
    """The inverse of `as_matrices`."""
    if tile.is_toeplitz:
        each: gl.constexpr = tile.channels // tile.warps[0]
        values = values.reshape(each, tile.warps[0], tile.strips, tile.width).permute(2, 3, 1, 0)
    else:
        values = values.permute(1, 0, 2)
    return values.reshape(tile.strips, tile.columns, tile.channels)


@gluon.jit
def in_pairs(operand: gl.tensor) -> Any:
    """A right operand as registers hold it. A loop would carry the elements, and repack them."""
    bits = operand.to(gl.uint16, bitcast=True).permute(0, 2, 1)
    low, high = bits.reshape(bits.shape[0], bits.shape[1], bits.shape[2] // 2, 2).split()
    return low.to(gl.uint32) | high.to(gl.uint32) << 16


@gluon.jit
def from_pairs(words: gl.tensor, dtype: gl.constexpr, tile: gl.constexpr) -> Any:
    bits = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16))
    bits = bits.reshape(words.shape[0], words.shape[1], 2 * words.shape[2]).permute(0, 2, 1)
    operand = bits.to(dtype, bitcast=True)
    return gl.convert_layout(operand, operand_layout(tile, 1), assert_trivial=True)
