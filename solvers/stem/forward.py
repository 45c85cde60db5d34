"""Forward: the filter stays in shared memory, and each tile in registers while taps need it."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from convtune.solvers.shared.epilogue_kernels import apply_steps, load_operand
from convtune.solvers.shared.epilogue_moments import (
    merge_tile,
    no_moments,
    row_numbers,
    store_moments,
)
from convtune.solvers.shared.epilogue_staging import (
    allocate_per_channel,
    fetch_per_channel,
    read_per_channel,
    stage_per_channel,
)
from convtune.solvers.shared.gluon import sums_layout, sync_threads, unrolled
from convtune.solvers.shared.overlap import follow_previous_launch
from convtune.solvers.stem.layouts import (
    COLUMNS,
    b_tile_layout,
    y_buffer_layout,
    y_layout,
)
from convtune.solvers.stem.shares import Share, find_share, locate_y, rows_of_strip
from convtune.solvers.stem.tiles import (
    as_operand,
    chunk_under_tap,
    clear_beside_window,
    in_filter_order,
    load_tile,
    locate_weights,
    open_strip,
    prefetch_beyond,
)


@gluon.jit
def stem_forward(
    x: gl.tensor,
    w: gl.tensor,
    y: gl.tensor,
    scale: gl.tensor,
    bias: gl.tensor,
    add: gl.tensor,
    shares: gl.tensor,
    plan: gl.constexpr,
    epilogue: gl.constexpr,
) -> None:
    dtype: gl.constexpr = y.dtype.element_ty
    staging = gl.allocate_shared_memory(dtype, [COLUMNS, plan.block_n], y_buffer_layout(plan))
    layout: gl.constexpr = (
        y_layout(plan) if plan.stores_from_registers else sums_layout(plan.block_n)
    )
    share = find_share(plan)
    follow_previous_launch()
    per_channel = allocate_per_channel(1, plan.block_n, gl.float32)
    scales = fetch_per_channel(scale, share.first_filter, plan.filters, plan.block_n)
    biases = fetch_per_channel(bias, share.first_filter, plan.filters, plan.block_n)
    b_tiles = [_load_b_tile(w, share, plan, product) for product in unrolled(len(plan.products))]
    stage_per_channel(scale, scales, per_channel, 0)
    stage_per_channel(bias, biases, per_channel, 1)
    hopper.fence_async_shared()
    sync_threads()
    moments = no_moments(plan.block_n)
    for strip in range(share.first_strip, share.end_strip):
        first_row, end_row = rows_of_strip(share, strip, plan)
        cursor = open_strip(x, strip, plan)
        offsets, exists = locate_y(share, strip, plan)
        tiles = [load_tile(cursor, first_row + tap, plan) for tap in unrolled(plan.taps)]
        tiles = [clear_beside_window(tile, plan) for tile in tiles[:-1]] + tiles[-1:]
        for row in range(first_row, end_row):
            upcoming = load_tile(cursor, row + plan.taps, plan)
            prefetch_beyond(cursor, row + plan.taps, plan)
            # Only now, since this waits for the tile's loads.
            tiles = tiles[:-1] + [clear_beside_window(tiles[-1], plan)]  # noqa: RUF005
            added = load_operand(add, row * plan.y.row + offsets, exists)
            sums = _multiply(tiles, b_tiles, plan)
            if plan.stores_from_registers:
                sums = in_filter_order(sums, plan)
            elif add is not None:
                staging.store(added)
                added = staging.load(layout)
            row_scales = read_per_channel(scale, per_channel, 0, 0, plan.block_n, layout)
            row_biases = read_per_channel(bias, per_channel, 1, 0, plan.block_n, layout)
            values = apply_steps(sums, row_scales, row_biases, added, epilogue).to(dtype)
            if not plan.stores_from_registers:
                staging.store(values)
                values = staging.load(y_layout(plan))
            gl.store(y + row * plan.y.row + offsets, values, exists)
            if shares is not None:
                moments = _merge_strip_row(moments, staging, strip, plan)
            tiles = tiles[1:] + [upcoming]  # noqa: RUF005
    if shares is not None:
        store_moments(shares, plan.shares, share.number, moments, share.first_filter, plan.filters)


@gluon.jit
def _merge_strip_row(
    moments: gl.tuple, staging: gl.shared_memory_descriptor, strip: gl.tensor, plan: gl.constexpr
) -> Any:
    if plan.columns % COLUMNS == 0:
        columns, exists = gl.to_tensor(COLUMNS), None
    else:
        columns = gl.minimum(plan.columns - strip * COLUMNS, COLUMNS)
        exists = row_numbers(COLUMNS) < columns
    return merge_tile(moments, staging, columns, exists)


@gluon.jit
def _load_b_tile(w: gl.tensor, share: Share, plan: gl.constexpr, product: gl.constexpr) -> Any:
    """A product's weights, patch by filters. Elements that lie outside the window get zeros."""
    offsets, exists = locate_weights(share, plan, product)
    weights = gl.load(w + offsets, exists, other=0.0)
    layout: gl.constexpr = b_tile_layout(weights.shape[1])
    return gl.allocate_shared_memory(weights.dtype, weights.shape, layout, weights).permute((1, 0))


@gluon.jit
def _multiply(tiles: gl.tuple, b_tiles: gl.tuple, plan: gl.constexpr) -> Any:
    zeros = gl.full((COLUMNS, plan.block_n), 0, gl.float32, sums_layout(plan.block_n))
    sums = hopper.warpgroup_mma_init(zeros)
    for product in gl.static_range(len(b_tiles)):
        chunk = as_operand(chunk_under_tap(tiles, plan, product), b_tiles[product].dtype, plan)
        sums = hopper.warpgroup_mma(
            chunk, b_tiles[product], sums, use_acc=product > 0, is_async=True
        )
    return hopper.warpgroup_mma_wait(0, deps=(sums,))
