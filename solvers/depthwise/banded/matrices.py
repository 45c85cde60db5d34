"""Loads a block's filters as banded matrices, and stores the bands of their gradients."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.depthwise.banded.layouts import (
    along,
    matrix_channels,
    operand_layout,
    sums_layout,
)
from convtune.solvers.depthwise.banded.stack import find_lanes
from convtune.solvers.depthwise.patches import program_index
from convtune.solvers.depthwise.taps import locate_first_tap
from convtune.solvers.shared.gluon import unrolled


@gluon.jit
def load_matrices(
    weights: gl.tensor,
    source: gl.constexpr,
    target: gl.constexpr,
    filter: gl.constexpr,
    walk: gl.constexpr,
    products: gl.constexpr,
) -> Any:
    """From the source's width to the target's, for each held tap."""
    source_tile: gl.constexpr = products.source
    target_tile: gl.constexpr = products.target
    layout: gl.constexpr = operand_layout(source_tile, 1)
    source_lanes = find_lanes(source, walk, matrix_channels(source_tile, 1, layout))
    target_lanes = find_lanes(target, walk, matrix_channels(target_tile, 2, layout))
    offsets, exists = locate_first_tap(filter, source_lanes, target_lanes)
    if source_tile.is_toeplitz:
        axis: gl.constexpr = products.columns
        sources = along(source_tile.width, 1, layout) + source_tile.first_column
        targets = along(target_tile.width, 2, layout)
        if filter.is_backward:
            reach = targets + axis.pad - sources * axis.stride
        else:
            reach = sources + axis.pad - targets * axis.stride
        taps = reach // axis.dilation
        offsets += taps * axis.tap_stride
        exists &= (reach >= 0) & (reach % axis.dilation == 0) & (taps < axis.taps)
    return [
        gl.load(weights + offsets + filter.held_offsets[tap], exists, other=0.0)
        for tap in unrolled(len(filter.held_offsets))
    ]


@gluon.jit
def store_bands(
    weights: gl.tensor,
    totals: gl.tuple,
    source: gl.constexpr,
    target: gl.constexpr,
    filter: gl.constexpr,
    walk: gl.constexpr,
    products: gl.constexpr,
) -> None:
    """Into the partial filter of this block of strips. A Toeplitz tap is a diagonal's sum."""
    source_tile: gl.constexpr = products.source
    target_tile: gl.constexpr = products.target
    layout: gl.constexpr = sums_layout(source_tile)
    x_lanes = find_lanes(source, walk, matrix_channels(source_tile, 1, layout))
    y_lanes = find_lanes(target, walk, matrix_channels(target_tile, 2, layout))
    offsets, exists = locate_first_tap(filter, x_lanes, y_lanes)
    split = (program_index(walk) // walk.channel_blocks).to(gl.int64) * target.channels.fold
    if target.channels.fold > 1:
        split += y_lanes.strip
    if source_tile.is_toeplitz:
        axis: gl.constexpr = products.columns
        taps = along(products.tap_lanes, 1, layout)
        targets = along(target_tile.width, 2, layout)
        reach = targets * axis.stride + taps * axis.dilation - axis.pad
        sources = reach - source_tile.first_column
        is_term = (sources >= 0) & (sources < source_tile.used_columns) & exists
        is_term &= targets < target_tile.used_columns
        totals = [_sum_diagonals(total, sources, is_term) for total in totals]
        offsets += taps * axis.tap_stride
        exists &= taps < axis.taps
    pointers = weights + (split * filter.numel + offsets)
    for tap in gl.static_range(len(totals)):
        total = totals[tap].to(weights.dtype.element_ty)
        gl.store(pointers + filter.held_offsets[tap], total, exists)


@gluon.jit
def _sum_diagonals(total: gl.tensor, rows: gl.tensor, is_term: gl.tensor) -> Any:
    diagonals = gl.gather(total, gl.where(is_term, rows, 0), 1)
    return gl.expand_dims(gl.sum(gl.where(is_term, diagonals, 0.0), 2), 2)
