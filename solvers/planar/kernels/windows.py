"""A stage's window: how the producer fills it, and how consumers gather their operands from it."""

from typing import Any

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.planar.kernels.addressed import (
    load_matrices,
    opaque,
    store_vectors,
    swap_pairs,
)
from convtune.solvers.planar.kernels.jobs import Corner
from convtune.solvers.planar.kernels.planes import ROWS, locate_tile, prefetch_tile, vector_starts
from convtune.solvers.planar.plan import ITEM_BYTES, VECTOR_BYTES, ZERO_BYTES, Plan
from convtune.solvers.shared.gluon import across, down, sync_threads, unrolled

_ITEM_BYTES = gl.constexpr(ITEM_BYTES)
_ZERO_BYTES = gl.constexpr(ZERO_BYTES)
_VECTOR_BYTES = gl.constexpr(VECTOR_BYTES)
_BANK_BYTES = gl.constexpr(128)
_PIECE_REGISTERS = 16


@gluon.constexpr_function
def _piece_layout(plan: Plan, is_transposed: bool) -> Any:
    """A window is loaded in pieces. A thread loads 8 channels of a vector of pixels, which it
    stores pixel by pixel. Lanes go along the pixels, and warps across the channels first."""
    pixels = [[1 << bit, 0] for bit in range(10)]
    channels = [[0, 1 << bit] for bit in range(plan.block_c.bit_length() - 1)]
    vector, pixels = pixels[: plan.source.vector // 2], pixels[plan.source.vector // 2 :]
    own = channels[:3] + vector if is_transposed else vector + channels[:3]
    lanes, others = pixels[:5], channels[3:] + pixels[5:]
    warps, own = others[:2], [*own, others[2]]
    height = 2 * max(pixel for pixel, _ in own + lanes + warps)
    return gl.DistributedLinearLayout(own, lanes, warps, [], [height, plan.block_c])


@gluon.constexpr_function
def _piece_pixels(plan: Plan) -> int:
    return int(_piece_layout(plan, False).shape[0])


@gluon.constexpr_function
def _count_pieces(plan: Plan) -> int:
    assert plan.window
    return int(triton.cdiv(plan.window.pixels, _piece_pixels(plan)))


@gluon.constexpr_function
def _pieces_in_flight(plan: Plan) -> int:
    return min(plan.loading_registers // _PIECE_REGISTERS, _count_pieces(plan))


@gluon.jit
def write_zeros(dtype: gl.constexpr, plan: gl.constexpr) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [4, 1], [1, 0])
    addresses = _zeros_address(plan) + down(128, layout) * _VECTOR_BYTES % _ZERO_BYTES
    store_vectors(addresses, gl.full((128, 8), 0, dtype, layout), gl.to_tensor(True))


@gluon.jit
def prefetch_window(
    source: gl.tensor, group: gl.tensor, corner: Corner, is_wanted: gl.tensor, plan: gl.constexpr
) -> None:
    """Registers and L1 hold too few loads in flight to hide the latency of memory."""
    planes: gl.constexpr = plan.source
    start = _window_start(corner, plan)
    prefetch_tile(
        source, planes, group, start, corner.channel, plan.window.pixels, plan.block_c, is_wanted
    )


@gluon.jit
def start_loading(source: gl.tensor, group: gl.tensor, corner: Corner, plan: gl.constexpr) -> Any:
    """The first pieces, which may travel before the window's slot is free."""
    return [
        _load_piece(source, group, corner, nth, plan) for nth in unrolled(_pieces_in_flight(plan))
    ]


@gluon.jit
def finish_loading(
    pieces: gl.tuple,
    source: gl.tensor,
    group: gl.tensor,
    corner: Corner,
    slot: gl.tensor,
    plan: gl.constexpr,
) -> None:
    layout: gl.constexpr = _piece_layout(plan, True)
    height: gl.constexpr = _piece_pixels(plan)
    rows = down(height, layout)
    rows ^= _is_swapped(rows, plan)
    addresses = _window_address(slot, plan) + rows * plan.window.pixel_bytes
    addresses += across(plan.block_c, layout) // 8 * _VECTOR_BYTES
    for nth in gl.static_range(_count_pieces(plan)):
        piece = pieces[nth]
        if plan.source.vector > 1:
            piece = swap_pairs(piece, _is_swapped(down(height, _piece_layout(plan, False)), plan))
        store_vectors(
            addresses + nth * height * plan.window.pixel_bytes,
            gl.convert_layout(piece, layout, assert_trivial=True),
            rows < plan.window.pixels - nth * height,
        )
        if len(pieces) < _count_pieces(plan):
            # Or ptxas starts the load before there are registers for it.
            sync_threads()
            pieces += (_load_piece(source, group, corner, len(pieces), plan),)


@gluon.jit
def gather_slab(
    corner: Corner,
    slot: gl.tensor,
    step: gl.tensor,
    slab: gl.constexpr,
    dtype: gl.constexpr,
    sums_layout: gl.constexpr,
    plan: gl.constexpr,
) -> Any:
    """A step's left operand for one slab of the tile."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [4, 1], [1, 0])
    thread = down(128, layout)
    warp_row, lane = slab * ROWS + thread // 32 * 16, thread % 32
    if plan.is_weights:
        row = warp_row + (lane & 8)
        tap, channel = corner.tap + row // plan.block_c, row % plan.block_c
        pixel = (
            opaque(corner.pixel + step * ROWS + lane // 16 * 8 + lane % 8) + across(4, layout) * 16
        )
    else:
        tap, channel = corner.tap + step, lane // 16 * 8
        pixel = corner.pixel + warp_row + lane % 16
    position, coordinates = _under_first_tap(pixel, plan)
    offset, shifts = _tap_shifts(tap, plan)
    origin = _window_address(slot, plan) - _window_start(corner, plan) * plan.window.pixel_bytes
    addresses = opaque(origin + position * plan.window.pixel_bytes + channel * _ITEM_BYTES)
    addresses += offset * plan.window.pixel_bytes
    # Padding reads its zeros from the same banks, and so gets in no other lane's way.
    zeros = _zeros_address(plan) + (addresses & (_BANK_BYTES - 1))
    for axis in gl.static_range(len(shifts)):
        if plan.axes[axis].is_padded:
            coordinate = (coordinates[axis] + shifts[axis]).to(gl.uint32)
            addresses = gl.where(coordinate < plan.axes[axis].size, addresses, zeros)
    if not plan.is_weights:
        addresses += across(plan.block_c // 16, layout) * 16 * _ITEM_BYTES
    else:
        # An infinity in x must not meet the zeros that follow y.
        if plan.tiled.pixels % plan.stage_pixels != 0:
            addresses = gl.where(pixel < plan.tiled.pixels, addresses, zeros)
        if plan.taps % plan.stage_taps != 0:
            addresses = gl.where(tap < plan.taps, addresses, zeros)
    return load_matrices(addresses, plan.is_weights, dtype, gl.DotOperandLayout(0, sums_layout, 2))


@gluon.jit
def _load_piece(
    source: gl.tensor, group: gl.tensor, corner: Corner, nth: gl.constexpr, plan: gl.constexpr
) -> Any:
    layout: gl.constexpr = _piece_layout(plan, False)
    rows = nth * _piece_pixels(plan) + vector_starts(
        _piece_pixels(plan), gl.constexpr(plan.source), layout
    )
    pixels = _window_start(corner, plan) + rows
    pointers, exists = locate_tile(
        source,
        gl.constexpr(plan.source),
        group,
        pixels,
        corner.channel,
        plan.block_c,
        plan.block_c,
        layout,
    )
    if (nth + 1) * _piece_pixels(plan) > plan.window.pixels:
        exists &= rows < plan.window.pixels
    return gl.load(pointers, exists, other=0.0)


@gluon.jit
def _is_swapped(rows: gl.tensor, plan: gl.constexpr) -> Any:
    """Pixels 8 apart share banks. So of 8 lanes that store pairs, 4 store the odd pixel first."""
    return rows // 8 % plan.source.vector


@gluon.jit
def _zeros_address(plan: gl.constexpr) -> Any:
    """They follow the B tiles, and the windows follow them."""
    return plan.b_tiles * plan.b_tile_bytes


@gluon.jit
def _window_address(slot: gl.tensor, plan: gl.constexpr) -> Any:
    return _zeros_address(plan) + _ZERO_BYTES + slot * plan.window.nbytes


@gluon.jit
def _window_start(corner: Corner, plan: gl.constexpr) -> Any:
    position, _ = _under_first_tap(corner.pixel, plan)
    offset, _ = _tap_shifts(corner.tap, plan)
    return (position + offset - plan.window.lead) & -plan.source.vector


@gluon.jit
def _under_first_tap(pixel: gl.tensor, plan: gl.constexpr) -> Any:
    """The number and coordinates of the source's pixel that a tiled one reads, in bounds or not."""
    position = 0
    coordinates: gl.tuple = ()
    for axis in gl.static_range(len(plan.axes)):
        outer = (pixel.to(gl.uint32) // plan.axes[axis].out).to(gl.int32)
        index, pixel = pixel - outer * plan.axes[axis].out, outer
        coordinates += (index * plan.axes[axis].stride - plan.axes[axis].pad,)
        position += coordinates[axis] * plan.axes[axis].pitch
    return position + pixel * plan.source.plane, coordinates


@gluon.jit
def _tap_shifts(tap: gl.tensor, plan: gl.constexpr) -> Any:
    """How far a tap moves that, likewise."""
    offset = 0
    shifts: gl.tuple = ()
    for axis in gl.static_range(len(plan.axes)):
        outer = (tap.to(gl.uint32) // plan.axes[axis].filter).to(gl.int32)
        index, tap = tap - outer * plan.axes[axis].filter, outer
        shifts += (index * plan.axes[axis].dilation,)
        offset += shifts[axis] * plan.axes[axis].pitch
    return offset, shifts
