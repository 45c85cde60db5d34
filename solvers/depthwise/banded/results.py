"""Takes finished sums through shared memory and the epilogue to the result."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.depthwise.banded.layouts import (
    as_tile,
    global_layout,
    shared_layout,
    summing_layout,
)
from convtune.solvers.depthwise.banded.stack import locate_patch
from convtune.solvers.depthwise.patches import Cursor
from convtune.solvers.shared.epilogue_kernels import apply_steps
from convtune.solvers.shared.gluon import unrolled


@gluon.jit
def allocate_staging(dtype: gl.constexpr, tile: gl.constexpr, pixels: gl.constexpr) -> Any:
    """A buffer for each pixel of a patch, so that one barrier serves them all."""
    if tile.sums_matrices:
        shape: gl.constexpr = [tile.matrices, tile.strips, tile.width]
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
        buffers = [gl.allocate_shared_memory(gl.float32, shape, plain) for _ in unrolled(pixels)]
    else:
        swizzled: gl.constexpr = shared_layout(tile, False)
        buffers = [gl.allocate_shared_memory(dtype, tile.shape, swizzled) for _ in unrolled(pixels)]
    return buffers


@gluon.jit
def store_patch(
    totals: gl.tuple,
    staging: gl.tuple,
    writer: Cursor,
    add: gl.tensor,
    adder: Cursor,
    per_channel: gl.tuple,
    step: gl.tensor,
    target: gl.constexpr,
    tile: gl.constexpr,
    epilogue: gl.constexpr,
) -> None:
    """Stores as many of the first totals as the patch has pixels. A negative step stores none."""
    added = totals
    if add is not None:
        places = locate_patch(adder, target, tile, step)
        added = [gl.load(place[0], place[1], other=0.0) for place in places]
    for pixel in gl.static_range(len(staging)):
        total = totals[pixel] if tile.sums_matrices else as_tile(totals[pixel], tile)
        staging[pixel].store(total.to(staging[pixel].dtype))
    sums = [_read_back(buffer, tile) for buffer in staging]
    patch = locate_patch(writer, target, tile, step)
    for pixel in gl.static_range(len(staging)):
        pointers, exists = patch[pixel]
        result = apply_steps(sums[pixel], per_channel[0], per_channel[1], added[pixel], epilogue)
        gl.store(pointers, result.to(pointers.dtype.element_ty), exists)


@gluon.jit
def _read_back(buffer: gl.shared_memory_descriptor, tile: gl.constexpr) -> Any:
    if tile.sums_matrices:
        sums = gl.sum(buffer.load(summing_layout(tile)), 0).reshape(tile.shape)
        sums = gl.convert_layout(sums, global_layout(tile), assert_trivial=True)
    else:
        sums = buffer.load(global_layout(tile))
    return sums
