"""The kernels. They are `rolling_rows` and `filter_gradient`, with every layout chosen."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.language.extra import cuda

from convtune.solvers.depthwise.banded.feed import allocate_rings, fetch, next_slot, read
from convtune.solvers.depthwise.banded.layouts import (
    along,
    from_pairs,
    global_layout,
    in_pairs,
    operand_layout,
    sums_layout,
)
from convtune.solvers.depthwise.banded.matrices import load_matrices, store_bands
from convtune.solvers.depthwise.banded.results import allocate_staging, store_patch
from convtune.solvers.depthwise.banded.stack import find_lanes, open_cursor
from convtune.solvers.depthwise.kernels import load_per_channel
from convtune.solvers.depthwise.patches import program_index
from convtune.solvers.igemm.kernels import set_alarm
from convtune.solvers.shared.gluon import unrolled


@gluon.jit
def banded_rows(
    sources: gl.tensor,
    weights: gl.tensor,
    targets: gl.tensor,
    scale: gl.tensor,
    bias: gl.tensor,
    add: gl.tensor,
    alarms: gl.tensor,
    source: gl.constexpr,
    target: gl.constexpr,
    filter: gl.constexpr,
    walk: gl.constexpr,
    products: gl.constexpr,
    epilogue: gl.constexpr,
) -> None:
    """Forward or backward data."""
    dtype: gl.constexpr = targets.dtype.element_ty
    source_tile: gl.constexpr = products.source
    tile: gl.constexpr = products.target
    reader = open_cursor(sources, source, source_tile, walk)
    writer = open_cursor(targets, target, tile, walk)
    adder = writer if add is None else open_cursor(add, target, tile, walk)
    rings = allocate_rings(dtype, source, source_tile, walk, False)
    patch_size: gl.constexpr = len(target.patch_rows) * len(target.patch_columns)
    staging = allocate_staging(dtype if len(epilogue.steps) == 0 else gl.float32, tile, patch_size)

    cuda.gdc_wait()
    for ahead in gl.static_range(gl.constexpr(walk.pipeline_stages)):
        fetch(rings, ahead, reader, source, source_tile, ahead)
        async_copy.commit_group()
        if ahead == 0:
            matrices = load_matrices(weights, source, target, filter, walk, products)
    lanes = find_lanes(target, walk, along(tile.channels, 2, global_layout(tile)))
    operands = load_per_channel(scale, bias, lanes, epilogue)
    zeros = gl.full((tile.matrices, tile.strips, tile.width), 0, gl.float32, sums_layout(tile))
    totals = [zeros for _ in unrolled(len(products.pairs))]
    fresh = totals[:patch_size]
    checksum = _sum_own_matrices(zeros, tile)
    slot = 0
    for step in range(walk.steps):
        async_copy.wait_group(walk.pipeline_stages - 1)
        pixels = [read(ring.index(slot), source_tile, 0, False) for ring in rings]
        # The last step's results leave only now, when its products are long done.
        last = step - 1 - (walk.steps - walk.band_steps)
        store_patch(totals, staging, writer, add, adder, operands, last, target, tile, epilogue)
        fetch(rings, slot, reader, source, source_tile, step + walk.pipeline_stages)
        async_copy.commit_group()
        totals = _add_products(totals[patch_size:] + fresh, pixels, matrices, products)
        if alarms is not None:
            for pixel in gl.static_range(patch_size):
                checksum += _sum_own_matrices(totals[pixel], tile)
        slot = next_slot(slot, walk)
    cuda.gdc_launch_dependents()
    last = walk.band_steps - 1
    store_patch(totals, staging, writer, add, adder, operands, last, target, tile, epilogue)
    async_copy.wait_group(0)
    if alarms is not None:
        set_alarm(alarms + program_index(walk), checksum)


@gluon.jit
def banded_gradient(
    sources: gl.tensor,
    weights: gl.tensor,
    targets: gl.tensor,
    source: gl.constexpr,
    target: gl.constexpr,
    filter: gl.constexpr,
    walk: gl.constexpr,
    products: gl.constexpr,
) -> None:
    """Backward weights. It computes whole matrices, and keeps their bands."""
    dtype: gl.constexpr = targets.dtype.element_ty
    x_tile: gl.constexpr = products.source
    y_tile: gl.constexpr = products.target
    x_reader = open_cursor(sources, source, x_tile, walk)
    y_reader = open_cursor(targets, target, y_tile, walk)

    x_rings = allocate_rings(dtype, source, x_tile, walk, True)
    y_rings = allocate_rings(dtype, target, y_tile, walk, True)

    cuda.gdc_wait()
    for ahead in gl.static_range(gl.constexpr(walk.pipeline_stages)):
        fetch(x_rings, ahead, x_reader, source, x_tile, ahead)
        fetch(y_rings, ahead, y_reader, target, y_tile, ahead)
        async_copy.commit_group()
    shape: gl.constexpr = (x_tile.matrices, x_tile.width, y_tile.width)
    zeros = gl.full(shape, 0, gl.float32, sums_layout(x_tile))
    totals = [zeros for _ in unrolled(len(products.pairs))]
    y_shape: gl.constexpr = (y_tile.matrices, y_tile.strips, y_tile.width)
    no_pixel = in_pairs(gl.full(y_shape, 0, dtype, operand_layout(y_tile, 1)))
    y_above = [no_pixel for _ in unrolled((walk.steps - walk.band_steps) * len(y_rings))]
    slot = 0
    for step in range(walk.steps):
        async_copy.wait_group(walk.pipeline_stages - 1)
        x_pixels = [read(ring.index(slot), x_tile, 0, True) for ring in x_rings]
        y_window = y_above + [
            in_pairs(read(ring.index(slot), y_tile, 1, False)) for ring in y_rings
        ]
        y_pixels = [from_pairs(pixel, dtype, y_tile) for pixel in y_window]
        totals = _add_products(totals, x_pixels, y_pixels, products)
        fetch(x_rings, slot, x_reader, source, x_tile, step + walk.pipeline_stages)
        fetch(y_rings, slot, y_reader, target, y_tile, step + walk.pipeline_stages)
        async_copy.commit_group()
        y_above = y_window[len(y_rings) :]
        slot = next_slot(slot, walk)
    cuda.gdc_launch_dependents()
    async_copy.wait_group(0)
    store_bands(weights, totals, source, target, filter, walk, products)


@gluon.jit
def _add_products(
    totals: gl.tuple, lefts: gl.tuple, rights: gl.tuple, products: gl.constexpr
) -> Any:
    sums = []
    for place in gl.static_range(len(totals)):
        total = totals[place]
        for pair in gl.static_range(len(products.pairs[place])):
            left = lefts[products.pairs[place][pair][0]]
            total = mma_v2(left, rights[products.pairs[place][pair][1]], total)
        sums += [total]
    return sums


@gluon.jit
def _sum_own_matrices(total: gl.tensor, tile: gl.constexpr) -> Any:
    """No thread needs another's values for this."""
    each: gl.constexpr = tile.matrices // tile.warps[0]
    return gl.sum(total.reshape(each, tile.warps[0], tile.strips * tile.width), 0)
