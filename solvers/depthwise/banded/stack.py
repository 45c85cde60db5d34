"""Where a program's tiles lie in the stack of images."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.depthwise.banded.layouts import (
    along,
    global_layout,
)
from convtune.solvers.depthwise.patches import Cursor, describe_lanes, program_index


@gluon.jit
def find_lanes(image: gl.constexpr, walk: gl.constexpr, channels: gl.tensor) -> Any:
    return describe_lanes(image, program_index(walk) % walk.channel_blocks, 0, channels)


@gluon.jit
def open_cursor(
    start: gl.tensor, image: gl.constexpr, tile: gl.constexpr, walk: gl.constexpr
) -> Cursor:
    layout: gl.constexpr = global_layout(tile)
    lanes = find_lanes(image, walk, along(tile.channels, 2, layout))
    index = program_index(walk) // walk.channel_blocks * tile.strips + along(tile.strips, 0, layout)
    if image.channels.fold > 1:
        index = index * image.channels.fold + lanes.strip
    row = index // walk.strips * (walk.band_steps * image.row_advance) + image.first_row
    end_row = gl.minimum(row + image.band_height, tile.stack_height)
    columns = along(tile.columns, 1, layout)
    column = index % walk.strips * image.column_advance + tile.first_column + columns
    exists = (index < walk.positions) & (columns < tile.used_columns) & lanes.exists
    pointers = start + (column * image.column_stride + lanes.offset)
    return Cursor(pointers, exists, row, end_row, column)


@gluon.jit
def locate_patch(cursor: Cursor, image: gl.constexpr, tile: gl.constexpr, step: gl.tensor) -> Any:
    """A pointer and a mask for each pixel. At a negative step none exists."""
    pixels = []
    for row_index in gl.static_range(len(image.patch_rows)):
        stacked = cursor.row + (step * image.row_advance + image.patch_rows[row_index])
        batch, row = gl.maximum(stacked, 0) // tile.period, gl.maximum(stacked, 0) % tile.period
        row_exists = (
            (stacked >= 0) & (stacked < cursor.end_row) & (row < image.height) & (step >= 0)
        )
        row_pointers = cursor.pointers + (batch * image.batch_stride + row * image.row_stride)
        for column_index in gl.static_range(len(image.patch_columns)):
            column = cursor.column + image.patch_columns[column_index]
            exists = cursor.exists & (column >= 0) & (column < image.width)
            pointers = row_pointers + image.patch_columns[column_index] * image.column_stride
            pixels += [(pointers, exists & row_exists)]
    return pixels
