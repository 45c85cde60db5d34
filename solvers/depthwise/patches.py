"""Device functions that the kernels share.

A tile is strips by channels. A patch is a tuple of tiles, one for each pixel that a strip touches,
so neighbouring pixels lie in one thread's registers and every loop over them unrolls.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Position(NamedTuple):
    """Where each strip of a tile lies."""

    batch: tl.tensor
    depth: tl.tensor
    band: tl.tensor
    strip: tl.tensor
    exists: tl.tensor


class Lanes(NamedTuple):
    """The channel that each lane of a tile holds."""

    group: tl.tensor
    within_group: tl.tensor
    offset: tl.tensor
    exists: tl.tensor
    strip: tl.tensor
    """Among those of a fold."""


class Cursor(NamedTuple):
    """The corner of each strip's band in an image."""

    pointers: tl.tensor
    """To row 0."""
    exists: tl.tensor
    row: tl.tensor
    end_row: tl.tensor
    column: tl.tensor


@triton.jit
def program_index(walk: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64 if walk.wide else tl.int32)


@triton.jit
def along(count: tl.constexpr, axis: tl.constexpr) -> tl.tensor:
    """The indices along one axis of a tile."""
    return tl.expand_dims(tl.arange(0, count), 1 - axis)


@triton.jit
def find_position(
    image: tl.constexpr,
    walk: tl.constexpr,
    position_block: tl.tensor,
    lanes: Lanes,
    axis: tl.constexpr,
) -> Position:
    """Strips along one axis of a tile."""
    index = position_block * walk.block + along(walk.block, axis)
    if image.channels.fold > 1:
        index = index * image.channels.fold + lanes.strip
    plane = index // (walk.strips * walk.bands)
    band = index // walk.strips % walk.bands
    return Position(
        plane // walk.depth, plane % walk.depth, band, index % walk.strips, index < walk.positions
    )


@triton.jit
def find_lanes(
    image: tl.constexpr, channel_block: tl.tensor, member: tl.tensor, axis: tl.constexpr
) -> Lanes:
    """Lanes along one axis of a tile. `member` picks among the channels of one lane."""
    lanes: Lanes = describe_lanes(image, channel_block, member, along(image.channels.lanes, axis))
    return lanes


@triton.jit
def describe_lanes(
    image: tl.constexpr, channel_block: tl.tensor, member: tl.tensor, lane: tl.tensor
) -> Lanes:
    channels: tl.constexpr = image.channels
    dot_lanes: tl.constexpr = channels.lanes // channels.dots
    if channels.per_dot == dot_lanes:
        index = channel_block * channels.lanes + lane
        exists = index < channels.fold * channels.total
    else:
        dot = channel_block * channels.dots + lane // dot_lanes
        index = dot * channels.per_dot + lane % dot_lanes
        exists = (lane % dot_lanes < channels.per_dot) & (index < channels.total)
    strip = index // channels.total
    if channels.fold > 1:
        index %= channels.total
    if channels.lanes_per_channel > 1:
        index //= channels.lanes_per_channel
    if channels.channels_per_lane > 1:
        index = index * channels.channels_per_lane + member
    group = index // channels.group_size
    within_group = index % channels.group_size
    if channels.group_stride == channels.group_size * channels.stride:
        offset = index * channels.stride
    else:
        offset = group * channels.group_stride + within_group * channels.stride
    return Lanes(group, within_group, offset, exists, strip)


@triton.jit
def open_cursor(
    start: tl.tensor,
    image: tl.constexpr,
    position: Position,
    lanes: Lanes,
    depth: tl.tensor,
    row: tl.tensor,
) -> Cursor:
    column = position.strip * image.column_advance
    offset = position.batch * image.batch_stride + depth * image.depth_stride
    pointers = start + (offset + column * image.column_stride + lanes.offset)
    exists = position.exists & (depth >= 0) & (depth < image.depth) & lanes.exists
    return Cursor(pointers, exists, row, tl.minimum(row + image.band_height, image.height), column)


@triton.jit
def band_row(image: tl.constexpr, walk: tl.constexpr, position: Position) -> tl.tensor:
    return position.band * (walk.band_steps * image.row_advance) + image.first_row


@triton.jit
def _locate_patch(cursor: Cursor, image: tl.constexpr, step: tl.tensor) -> tl.tuple:
    pointers: tl.tuple = ()
    masks: tl.tuple = ()
    for row_index in tl.static_range(len(image.patch_rows)):
        row = cursor.row + (step * image.row_advance + image.patch_rows[row_index])
        row_pointers = cursor.pointers + row * image.row_stride
        row_exists = cursor.exists & ((row >= 0) & (row < cursor.end_row) & (step >= 0))
        for column_index in tl.static_range(len(image.patch_columns)):
            column = cursor.column + image.patch_columns[column_index]
            pointers += (row_pointers + image.patch_columns[column_index] * image.column_stride,)
            masks += (row_exists & ((column >= 0) & (column < image.width)),)
    return pointers, masks


@triton.jit
def load_patch(cursor: Cursor, image: tl.constexpr, step: tl.tensor) -> tl.tuple:
    pointers, masks = _locate_patch(cursor, image, step)
    patch: tl.tuple = ()
    for pixel in tl.static_range(len(pointers)):
        patch += (tl.load(pointers[pixel], masks[pixel], other=0),)
    return patch


@triton.jit
def store_patch(cursor: Cursor, image: tl.constexpr, step: tl.tensor, totals: tl.tuple) -> None:
    """Stores as many of the first totals as the patch has pixels. A negative step stores none."""
    pointers, masks = _locate_patch(cursor, image, step)
    for pixel in tl.static_range(len(pointers)):
        tl.store(pointers[pixel], totals[pixel].to(cursor.pointers.dtype.element_ty), masks[pixel])


@triton.jit
def zero_patch(
    count: tl.constexpr, height: tl.constexpr, width: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    patch: tl.tuple = ()
    for _ in tl.static_range(count):
        patch += (tl.full((height, width), 0, dtype),)
    return patch
