"""Backward weights: a row of y meets the tiles under it, which wait in a ring in shared memory."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from convtune.solvers.shared.gluon import (
    async_load,
    sums_layout,
    sync_threads,
    unrolled,
    wait_for_products,
)
from convtune.solvers.shared.overlap import follow_previous_launch
from convtune.solvers.stem.layouts import (
    COLUMNS,
    b_tile_layout,
    filter_layout,
    operand_layout,
    y_buffer_layout,
)
from convtune.solvers.stem.shares import Share, find_share, locate_y, rows_of_strip
from convtune.solvers.stem.tiles import (
    as_operand,
    load_tile,
    locate_weights,
    open_strip,
    prefetch_beyond,
)


@gluon.jit
def stem_weights(x: gl.tensor, w: gl.tensor, y: gl.tensor, plan: gl.constexpr) -> None:
    """`w` holds a copy of the gradient for each share."""
    dtype: gl.constexpr = x.dtype.element_ty
    tiles = [_allocate_chunk(dtype, plan, chunk) for chunk in unrolled(len(plan.chunks))]
    y_rows = gl.allocate_shared_memory(
        dtype, [plan.stages, COLUMNS, plan.block_n], y_buffer_layout(plan)
    )
    sums = [_zeros(plan, product) for product in unrolled(len(plan.products))]
    share = find_share(plan)
    follow_previous_launch()
    for strip in range(share.first_strip, share.end_strip):
        sums = _walk_strip(x, y, tiles, y_rows, sums, share, strip, plan)
    for product in gl.static_range(len(sums)):
        offsets, exists = locate_weights(share, plan, product)
        values = sums[product].to(w.dtype.element_ty)
        values = gl.convert_layout(values, filter_layout(values.shape[1]))
        gl.store(w + share.number * plan.w_numel + offsets, values, exists)


@gluon.jit
def _walk_strip(
    x: gl.tensor,
    y: gl.tensor,
    tiles: gl.tuple,
    y_rows: gl.shared_memory_descriptor,
    sums: gl.tuple,
    share: Share,
    strip: gl.tensor,
    plan: gl.constexpr,
) -> Any:
    first_row, end_row = rows_of_strip(share, strip, plan)
    cursor = open_strip(x, strip, plan)
    offsets, exists = locate_y(share, strip, plan)
    for early in gl.static_range(gl.constexpr(plan.stages - 1)):
        _fetch_y_row(y, offsets, exists, y_rows, first_row + early, end_row, plan)
    for early in gl.static_range(gl.constexpr(plan.taps - 1)):
        _keep_tile(tiles, load_tile(cursor, first_row + early, plan), first_row + early, plan)
    newest = load_tile(cursor, first_row + plan.taps - 1, plan)
    for row in range(first_row, end_row):
        _keep_tile(tiles, newest, row + plan.taps - 1, plan)
        async_copy.wait_group(plan.stages - 2)
        # The fence waits for loads into registers too, so the next ones start after it.
        hopper.fence_async_shared()
        sync_threads()
        y_row = y_rows.index(row % plan.stages).permute((1, 0)).load(operand_layout(plan.block_n))
        newest = load_tile(cursor, row + plan.taps, plan)
        _fetch_y_row(y, offsets, exists, y_rows, row + plan.stages - 1, end_row, plan)
        prefetch_beyond(cursor, row + plan.taps, plan)
        running = [
            _multiply(y_row, tiles, sums[product], row, plan, product)
            for product in unrolled(len(sums))
        ]
        sums = wait_for_products(running, 0)
        sync_threads()
    # The last fetches only write zeros, but the next strip's must not overtake them.
    async_copy.wait_group(0)
    sync_threads()
    return sums


@gluon.jit
def _allocate_chunk(dtype: gl.constexpr, plan: gl.constexpr, chunk: gl.constexpr) -> Any:
    width: gl.constexpr = plan.chunks[chunk].width
    return gl.allocate_shared_memory(dtype, [plan.taps, COLUMNS, width], b_tile_layout(width))


@gluon.jit
def _zeros(plan: gl.constexpr, product: gl.constexpr) -> Any:
    width: gl.constexpr = plan.chunks[plan.products[product].chunk].width
    return gl.full((plan.block_n, width), 0, gl.float32, sums_layout(width))


@gluon.jit
def _keep_tile(tiles: gl.tuple, tile: gl.tuple, step: gl.tensor, plan: gl.constexpr) -> None:
    for chunk in gl.static_range(len(tile)):
        slot = tiles[chunk].index(step % plan.taps)
        slot.store(as_operand(tile[chunk], slot.dtype, plan))


@gluon.jit
def _fetch_y_row(
    y: gl.tensor,
    offsets: gl.tensor,
    exists: gl.tensor,
    y_rows: gl.shared_memory_descriptor,
    row: gl.tensor,
    end_row: gl.tensor,
    plan: gl.constexpr,
) -> None:
    pointers = y + row * plan.y.row + offsets
    async_load(y_rows.index(row % plan.stages), pointers, exists & (row < end_row))
    async_copy.commit_group()


@gluon.jit
def _multiply(
    y_row: gl.tensor,
    tiles: gl.tuple,
    sums: gl.tensor,
    row: gl.tensor,
    plan: gl.constexpr,
    product: gl.constexpr,
) -> Any:
    ring = tiles[plan.products[product].chunk]
    chunk = ring.index((row + plan.products[product].tap) % plan.taps)
    y_row = gl.convert_layout(y_row, operand_layout(sums.shape[1]))
    return hopper.warpgroup_mma(y_row, chunk, sums, is_async=True)
