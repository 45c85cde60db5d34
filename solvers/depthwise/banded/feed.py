"""Brings patches to the tensor cores, through rings in shared memory."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.depthwise.banded.layouts import (
    as_matrices,
    as_tile,
    operand_layout,
    shared_layout,
)
from convtune.solvers.depthwise.banded.stack import locate_patch
from convtune.solvers.depthwise.patches import Cursor
from convtune.solvers.shared.gluon import async_load, unrolled


@gluon.jit
def allocate_rings(
    dtype: gl.constexpr,
    image: gl.constexpr,
    tile: gl.constexpr,
    walk: gl.constexpr,
    sums_strips: gl.constexpr,
) -> Any:
    """One for each pixel, since Triton puts a barrier between any two writes to one allocation."""
    shape: gl.constexpr = [walk.pipeline_stages, tile.strips, tile.columns, tile.channels]
    return [
        gl.allocate_shared_memory(dtype, shape, shared_layout(tile, sums_strips))
        for _ in unrolled(len(image.patch_rows) * len(image.patch_columns))
    ]


@gluon.jit
def next_slot(slot: gl.tensor, walk: gl.constexpr) -> Any:
    """A remainder would hold up every step's first reads."""
    return gl.where(slot == walk.pipeline_stages - 1, 0, slot + 1)


@gluon.jit
def fetch(
    rings: gl.tuple,
    slot: gl.tensor,
    cursor: Cursor,
    image: gl.constexpr,
    tile: gl.constexpr,
    step: gl.tensor,
) -> None:
    patch = locate_patch(cursor, image, tile, step)
    for pixel in gl.static_range(len(rings)):
        async_load(rings[pixel].index(slot), patch[pixel][0], patch[pixel][1])


@gluon.jit
def read(
    buffer: gl.shared_memory_descriptor,
    tile: gl.constexpr,
    side: gl.constexpr,
    is_transposed: gl.constexpr,
) -> Any:
    """A tile as the left operand of a product, or the right."""
    layout: gl.constexpr = operand_layout(tile, side)
    # Triton works out how the tile must be loaded, by undoing what makes an operand of it.
    if is_transposed:
        like = gl.full((tile.matrices, tile.width, tile.strips), 0, buffer.dtype, layout)
        like = like.permute(0, 2, 1)
    else:
        like = gl.full((tile.matrices, tile.strips, tile.width), 0, buffer.dtype, layout)
    matrices = as_matrices(buffer.load(as_tile(like, tile).type.layout), tile)
    if is_transposed:
        matrices = matrices.permute(0, 2, 1)
    return gl.convert_layout(matrices, layout, assert_trivial=True)
