"""Loads a block's filters, and stores their gradients. A tile holds one tap of every channel.

In memory a channel's taps lie together, so a tile alone would touch many cache lines for little.
"""

import triton
import triton.language as tl

from convtune.solvers.depthwise.patches import Lanes, along, describe_lanes, zero_patch
from convtune.solvers.depthwise.products import as_operands, join_dots


@triton.jit
def filter_lanes(
    source: tl.constexpr, target: tl.constexpr, channel_block: tl.tensor, axis: tl.constexpr
) -> tl.tuple:
    """For tiles that hold each dot's matrix, the source's lanes by the target's, along `axis`."""
    dots: tl.constexpr = source.channels.dots
    height: tl.constexpr = source.channels.lanes // dots
    width: tl.constexpr = target.channels.lanes // dots
    rows = along(height if axis else dots * height, 0)
    columns = along(dots * width if axis else width, 1)
    if dots > 1 and axis:
        rows += columns // width * height
    elif dots > 1:
        columns += rows // height * width
    source_lanes = describe_lanes(source, channel_block, 0, rows)
    return source_lanes, describe_lanes(target, channel_block, 0, columns)


@triton.jit
def load_taps(
    weights: tl.tensor,
    filter: tl.constexpr,
    source: Lanes,
    target: Lanes,
    walk: tl.constexpr,
    products: tl.constexpr,
) -> tl.tuple:
    """As operands."""
    count: tl.constexpr = len(filter.held_offsets)
    offsets, exists = locate_first_tap(filter, source, target)
    taps: tl.tuple = ()
    if filter.vector > 1:
        taps = _load_as_vectors(weights, target, count, filter.vector, walk.block)
    elif filter.tap_block > 1:
        for first in tl.static_range(0, count, tl.constexpr(filter.tap_block)):
            pointers, mask = _locate_block(weights + offsets, exists, filter, first)
            taps += _unstack(tl.load(pointers, mask, other=0))
    else:
        for tap in tl.static_range(count):
            taps += (tl.load(weights + offsets + filter.held_offsets[tap], exists, other=0),)
    return as_operands(taps[:count], products, filter.dot_axis)


@triton.jit
def store_taps(
    weights: tl.tensor,
    totals: tl.tuple,
    filter: tl.constexpr,
    source: Lanes,
    target: Lanes,
    products: tl.constexpr,
) -> None:
    """Where no dot has summed over the strips, this does."""
    count: tl.constexpr = len(filter.held_offsets)
    dtype: tl.constexpr = weights.dtype.element_ty
    offsets, exists = locate_first_tap(filter, source, target)
    if filter.tap_block > 1:
        totals += zero_patch(filter.tap_block, totals[0].shape[0], totals[0].shape[1], tl.float32)
        for first in tl.static_range(0, count, tl.constexpr(filter.tap_block)):
            block = tl.sum(_stack(totals, first, 1, filter.tap_block), 0, keep_dims=True)
            pointers, mask = _locate_block(weights + offsets, exists, filter, first)
            tl.store(pointers, block.to(dtype), mask)
    else:
        for tap in tl.static_range(count):
            if products.uses_dot:
                total = join_dots(totals[tap], filter.dot_axis)
            else:
                total = tl.sum(totals[tap], 0, keep_dims=True)
            tl.store(weights + offsets + filter.held_offsets[tap], total.to(dtype), exists)


@triton.jit
def locate_first_tap(filter: tl.constexpr, source: Lanes, target: Lanes) -> tl.tuple:
    """The first tap's offset for each pair of lanes, and whether the two share a group."""
    offsets = (
        target.group * filter.group_stride
        + target.within_group * filter.target_stride
        + source.within_group * filter.source_stride
    )
    return offsets, source.exists & target.exists & (source.group == target.group)


@triton.jit
def _locate_block(
    filters: tl.tensor, exists: tl.tensor, filter: tl.constexpr, first: tl.constexpr
) -> tl.tuple:
    """Neighbouring taps, along a third axis."""
    tap = first + tl.arange(0, filter.tap_block)[None, None, :]
    return filters[:, :, None] + tap, exists[:, :, None] & (tap < len(filter.held_offsets))


@triton.jit
def _load_as_vectors(
    weights: tl.tensor,
    lanes: Lanes,
    count: tl.constexpr,
    vector: tl.constexpr,
    height: tl.constexpr,
) -> tl.tuple:
    """Each thread loads its own channels' filters as they lie. Sorting them costs nothing."""
    width: tl.constexpr = lanes.group.shape[1]
    offsets = lanes.group // vector * (vector * count) + along(width, 1) % vector
    offsets = tl.multiple_of(tl.max_contiguous(offsets, [1, vector]), [1, vector])
    pointers = weights + offsets.broadcast_to(height, width)
    values: tl.tuple = ()
    for part in tl.static_range(count):
        loaded = tl.load(pointers + part * vector, lanes.exists, other=0)
        values += _unstack(loaded.reshape(height, width // vector, vector))
    taps: tl.tuple = ()
    for tap in tl.static_range(count):
        taps += (_stack(values, tap, count, vector).reshape(height, width),)
    return taps


@triton.jit
def _stack(
    tiles: tl.tuple, first: tl.constexpr, stride: tl.constexpr, count: tl.constexpr
) -> tl.tensor:
    """Some of the tiles, along a third axis."""
    if count == 1:
        block = tiles[first][:, :, None]
    else:
        evens = _stack(tiles, first, 2 * stride, count // 2)
        odds = _stack(tiles, first + stride, 2 * stride, count // 2)
        block = tl.join(evens, odds).reshape(evens.shape[0], evens.shape[1], count)
    return block


@triton.jit
def _unstack(block: tl.tensor) -> tl.tuple:
    """The tiles along the third axis."""
    if block.shape[2] == 2:
        even, odd = block.split()
        tiles: tl.tuple = (even, odd)
    else:
        even, odd = block.reshape(block.shape[0], block.shape[1], block.shape[2] // 2, 2).split()
        evens, odds = _unstack(even), _unstack(odd)
        tiles = ()
        for index in tl.static_range(len(evens)):
            tiles += (evens[index], odds[index])
    return tiles
