"""Gathers tiles from x, and finds the weights that belong to their elements."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.shared.gluon import across, down, prefetch_lines, unrolled
from convtune.solvers.stem.layouts import (
    COLUMNS,
    PREFETCHED_COLUMNS,
    filter_layout,
    operand_layout,
    prefetch_layout,
    y_layout,
)
from convtune.solvers.stem.plan import QUAD_FILTERS
from convtune.solvers.stem.shares import Share

_PREFETCH_DISTANCE = gl.constexpr(2)
_QUAD_FILTERS = gl.constexpr(QUAD_FILTERS)


class Reader(NamedTuple):
    """Elements of x, as they lie in a strip's step 0."""

    offsets: gl.tensor
    group_offsets: gl.tensor
    """Added to the pointers last, where they become the constants in load instructions."""
    rows: gl.tensor
    exists: gl.tensor


class Cursor(NamedTuple):
    """A strip of x."""

    x: gl.tensor
    chunks: gl.tuple
    prefetched: Reader
    """A few elements that between them touch the cache lines of a tile."""


@gluon.jit
def open_strip(x: gl.tensor, strip: gl.tensor, plan: gl.constexpr) -> Cursor:
    chunks = [_open_chunk(strip, plan, chunk) for chunk in unrolled(len(plan.chunks))]
    return Cursor(x, chunks, _open_prefetched(strip, plan))


@gluon.jit
def load_tile(cursor: Cursor, step: gl.tensor, plan: gl.constexpr) -> Any:
    """Its chunks, each columns by patch. They arrive in the registers where wgmma wants them."""
    return [_load_chunk(cursor.x, reader, step, plan) for reader in cursor.chunks]


@gluon.jit
def as_operand(words: gl.tensor, dtype: gl.constexpr, plan: gl.constexpr) -> Any:
    """A chunk that `load_tile` gave, as elements again. This takes no instructions."""
    halves = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16))
    chunk = halves.reshape(COLUMNS, 2 * words.shape[1]).to(dtype, bitcast=True)
    return gl.convert_layout(chunk, operand_layout(plan.block_n))


@gluon.jit
def clear_beside_window(tile: gl.tuple, plan: gl.constexpr) -> Any:
    """What lies outside the window has zero weights, but an infinity there would make a NaN."""
    if plan.reads_beside_window:
        tile = [tile[chunk] & _window_columns(plan, chunk) for chunk in unrolled(len(tile))]
    return tile


@gluon.jit
def chunk_under_tap(tiles: gl.tuple, plan: gl.constexpr, product: gl.constexpr) -> Any:
    """Likewise without the rows below the window, which the next row of y still needs."""
    tap: gl.constexpr = plan.products[product].tap
    chunk: gl.constexpr = plan.products[product].chunk
    words = tiles[tap][chunk]
    if plan.reads_below_window and tap == plan.taps - 1:
        row, _, _, _ = _split_patch(plan, chunk, operand_layout(plan.block_n))
        words &= _as_bit_mask(tap * plan.height.stride + row < plan.height.filter, plan)
    return words


@gluon.jit
def _window_columns(plan: gl.constexpr, chunk: gl.constexpr) -> Any:
    _, _, group, in_group = _split_patch(plan, chunk, operand_layout(plan.block_n))
    element = group + in_group
    end: gl.constexpr = plan.patch.lead + plan.width.filter * plan.patch.pixel_elements
    # Spare elements were never loaded, and a word that is kept whole takes no instruction.
    is_cleared = (element < plan.patch.lead) | ((element >= end) & (element < plan.patch.read))
    return _as_bit_mask(~is_cleared, plan)


@gluon.jit
def _as_bit_mask(is_kept: gl.tensor, plan: gl.constexpr) -> Any:
    ones = gl.full((COLUMNS, is_kept.shape[1]), 0xFFFF, gl.uint32, operand_layout(plan.block_n))
    return _as_words(ones * is_kept.to(gl.uint32))


@gluon.jit
def prefetch_beyond(cursor: Cursor, step: gl.tensor, plan: gl.constexpr) -> None:
    """Brings a later tile into L2. Registers have room to load only one step ahead."""
    pointers, exists = _at_step(cursor.x, cursor.prefetched, step + _PREFETCH_DISTANCE, plan)
    prefetch_lines(pointers, exists)


@gluon.jit
def locate_weights(share: Share, plan: gl.constexpr, product: gl.constexpr) -> Any:
    """The offsets of a product's weights, filters by patch, and which of them exist."""
    patch: gl.constexpr = plan.patch
    chunk: gl.constexpr = plan.products[product].chunk
    layout: gl.constexpr = filter_layout(plan.chunks[chunk].width)
    row, plane, group, in_group = _split_patch(plan, chunk, layout)
    filter = down(plan.block_n, layout)
    if plan.stores_from_registers:
        # A thread holds a pair of each eight columns. See `in_filter_order`.
        thread, pair = filter % 8 // 2, filter % _QUAD_FILTERS // 8
        filter = filter // _QUAD_FILTERS * _QUAD_FILTERS + thread * 8 + pair * 2 + filter % 2
    filter += share.first_filter
    filter_row = plan.products[product].tap * plan.height.stride + row
    in_window = gl.maximum(group + in_group - patch.lead, 0)
    filter_column = in_window // patch.pixel_elements
    channel = plane + in_window % patch.pixel_elements
    in_filter = filter_row * plan.w.row + filter_column * plan.w.column + channel * plan.w.channel
    exists = (row < patch.rows) & (filter_row < plan.height.filter)
    exists &= (group + in_group >= patch.lead) & (filter_column < plan.width.filter)
    return filter * plan.w.outer + in_filter, exists & (filter < plan.filters)


@gluon.jit
def in_filter_order(sums: gl.tensor, plan: gl.constexpr) -> Any:
    """Undoes the order in which `locate_weights` put the filters. No value leaves its thread."""
    by_thread = sums.reshape(COLUMNS, plan.block_n // _QUAD_FILTERS, 4, 4, 2).permute(0, 1, 3, 2, 4)
    return gl.convert_layout(by_thread.reshape(COLUMNS, plan.block_n), y_layout(plan))


@gluon.jit
def _split_patch(plan: gl.constexpr, chunk: gl.constexpr, layout: gl.constexpr) -> Any:
    """Each element's row, its plane, its group's place in the run, and its own place in the group.

    Spare elements at the end of a tile get a row that is too large.
    """
    patch: gl.constexpr = plan.patch
    place = plan.chunks[chunk].start + across(plan.chunks[chunk].width, layout)
    first_of_group = place // patch.group * patch.group
    run = first_of_group // patch.run
    return run // patch.planes, run % patch.planes, first_of_group % patch.run, place % patch.group


@gluon.jit
def _open_chunk(strip: gl.tensor, plan: gl.constexpr, chunk: gl.constexpr) -> Reader:
    patch: gl.constexpr = plan.patch
    layout: gl.constexpr = operand_layout(plan.block_n)
    row, plane, group, in_group = _split_patch(plan, chunk, layout)
    column = strip * COLUMNS + down(COLUMNS, layout)
    advance: gl.constexpr = plan.width.stride * patch.pixel_elements
    overhang: gl.constexpr = plan.width.pad_before * patch.pixel_elements + patch.lead
    run_start = column % plan.width.out * advance - overhang
    group_offsets = row * plan.x.row + group
    if patch.planes > 1:
        group_offsets += plane * plan.x.channel
    element = group + in_group
    in_row = run_start + element
    exists = (in_row >= 0) & (in_row < plan.width.size * patch.pixel_elements)
    exists &= (column < plan.columns) & (row < patch.rows) & (element < patch.read)
    offsets = column // plan.width.out * plan.x.outer + run_start + in_group
    return Reader(offsets, group_offsets, row, exists)


@gluon.jit
def _open_prefetched(strip: gl.tensor, plan: gl.constexpr) -> Reader:
    """The middle of each run, for columns spread from the strip's first to its last."""
    patch: gl.constexpr = plan.patch
    spread = down(PREFETCHED_COLUMNS, prefetch_layout()) * (COLUMNS - 1) // (PREFETCHED_COLUMNS - 1)
    column = gl.minimum(strip * COLUMNS + spread, plan.columns - 1)
    pixel = (
        column % plan.width.out * plan.width.stride - plan.width.pad_before + plan.width.filter // 2
    )
    pixel = gl.minimum(gl.maximum(pixel, 0), plan.width.size - 1)
    run = across(patch.run_block, prefetch_layout())
    row, plane = run // patch.planes, run % patch.planes
    offsets = column // plan.width.out * plan.x.outer + pixel * plan.x.column
    return Reader(offsets, row * plan.x.row + plane * plan.x.channel, row, row < patch.rows)


@gluon.jit
def _at_step(x: gl.tensor, reader: Reader, step: gl.tensor, plan: gl.constexpr) -> Any:
    top = step * plan.height.stride - plan.height.pad_before
    exists = reader.exists & (top + reader.rows >= 0) & (top + reader.rows < plan.height.size)
    return x + top * plan.x.row + reader.offsets + reader.group_offsets, exists


@gluon.jit
def _load_chunk(x: gl.tensor, reader: Reader, step: gl.tensor, plan: gl.constexpr) -> Any:
    """In 32-bit words. Halves that are carried round a loop get split, which waits for the load."""
    pointers, exists = _at_step(x, reader, step, plan)
    return _as_words(gl.load(pointers, exists, other=0.0).to(gl.uint16, bitcast=True).to(gl.uint32))


@gluon.jit
def _as_words(halves: gl.tensor) -> Any:
    low, high = halves.reshape(COLUMNS, halves.shape[1] // 2, 2).split()
    return low | high << 16
