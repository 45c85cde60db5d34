"""The `stats` step of every GPU solver.

A main launch may leave the moments of `epilogue_shares` as it stores; otherwise a pass over the
result does. A last launch combines them in a fixed order. Both launches here sum in fp64, about a
pivot that lies among the values, so a large mean cancels nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convtune.core.dtypes import DType
from convtune.core.launches import Kernel, Launch, Pointer, Workspace
from convtune.core.problem import Problem
from convtune.core.target import Target
from convtune.solvers.igemm.indexing import Access, Affine, Index, Matrices
from convtune.solvers.igemm.tiles import locate
from convtune.solvers.shared.arithmetic import ceil_div, next_power_of_2
from convtune.solvers.shared.card import can_overlap_launches, ranked_as
from convtune.solvers.shared.epilogue_shares import (
    BLOCK_CHANNELS,
    locate_share,
    store_share,
    workspace_elements,
)
from convtune.solvers.shared.overlap import follow_previous_launch

_SHARES = Pointer("shares", DType.FP64)
FUSED_SHARES = Pointer("shares", DType.FP32)
_WARPS = 8
_TILE_ELEMENTS = 4096
_MAX_TILE_CHANNELS = 64
_MAX_TILE_PIXELS = 1024
_PROGRAMS_FOR_EACH_UNIT = 2
_BLOCK = tl.constexpr(BLOCK_CHANNELS)
_COMBINED_ROWS = tl.constexpr(32)
"""The shares of one step: one for each thread, so that little is left to add between threads."""
_MAX_UNROLLED = 13
"""Steps whose loads travel together. These cover three warpgroups on each multiprocessor."""
_COMBINING_REGISTERS = 96
"""Left to itself, ptxas takes so few that the loads must wait for each other."""


class _Tiles(NamedTuple):
    """The result as a matrix of pixels by channels. Each split takes every so many tiles."""

    access: Access
    first_pixel: Access
    pixels: int
    channels: int
    height: int
    width: int
    splits: int
    overlaps: bool


class _Table(NamedTuple):
    """The shares of every channel. A program combines those of one block of channels."""

    shares: int
    channels: int
    pixels: int
    unrolled: int


def with_statistics(
    kernel: Kernel, problem: Problem, target: Target, fused_shares: int = 0
) -> Kernel:
    """`fused_shares` is how many each channel gets, if one of the launches takes `shares`."""
    if "stats" not in problem.epilogue:
        return kernel
    tiles, launches = _cut_into_tiles(problem, target), list(kernel.launches)
    options = {"num_warps": _WARPS, "num_stages": 1, "launch_pdl": tiles.overlaps}
    shares, count = FUSED_SHARES, fused_shares
    if not any("shares" in launch.arguments for launch in launches):
        shares, count = _SHARES, tiles.splits
        operands = {"result": Pointer(problem.result_role, problem.result.dtype), "shares": shares}
        grid = (ceil_div(tiles.channels, tiles.width) * tiles.splits,)
        launches += [Launch(sum_moments, operands, grid, {"tiles": tiles}, options, "sum_moments")]
    unrolled = min(ceil_div(count, _COMBINED_ROWS.value), _MAX_UNROLLED)
    combining = Launch(
        combine_moments,
        {"shares": shares} | {name: Pointer(name, DType.FP32) for name in ("mean", "variance")},
        grid=(ceil_div(tiles.channels, BLOCK_CHANNELS),),
        constants={
            "table": _Table(count, tiles.channels, tiles.pixels, unrolled),
            "overlaps": tiles.overlaps,
        },
        options=options | {"maxnreg": _COMBINING_REGISTERS},
        name="combine_moments",
    )
    workspace = Workspace(shares.dtype, workspace_elements(count, tiles.channels))
    return Kernel([*launches, combining], {**kernel.workspaces, shares.buffer: workspace})


def _cut_into_tiles(problem: Problem, target: Target) -> _Tiles:
    result = problem.result
    channels = Index({letter: result.size(letter) for letter in "GC"})
    pixels = Index({letter: result.size(letter) for letter in result.layout if letter not in "GC"})
    widest, tallest = next_power_of_2(channels.size), next_power_of_2(pixels.size)
    is_channels_last = any(result.stride(each) == 1 and result.size(each) > 1 for each in "GC")
    if is_channels_last:
        width = min(widest, _MAX_TILE_CHANNELS)
    else:
        width = min(widest, _TILE_ELEMENTS // min(tallest, _MAX_TILE_PIXELS))
    rows = Index(pixels.digits, min(tallest, _TILE_ELEMENTS // width))
    columns = Index(channels.digits, width)
    programs = _PROGRAMS_FOR_EACH_UNIT * ranked_as(target).compute_units

    def access(rows: Index) -> Access:
        coordinates = {letter: Affine({letter: 1}) for letter in (*rows.digits, *columns.digits)}
        return Matrices(Index({}), rows, columns).access(result, coordinates)

    return _Tiles(
        access(rows),
        access(Index({})),
        pixels.size,
        channels.size,
        rows.block,
        width,
        splits=min(rows.blocks, ceil_div(programs, columns.blocks)),
        overlaps=can_overlap_launches(target),
    )


@triton.jit
def sum_moments(result: tl.tensor, shares: tl.tensor, tiles: tl.constexpr) -> None:
    """Each split is a share."""
    program = tl.program_id(0).to(tl.int64)
    channel_blocks: tl.constexpr = (tiles.channels + tiles.width - 1) // tiles.width
    split, first_channel = program // channel_blocks, program % channel_blocks * tiles.width
    if tiles.overlaps:
        follow_previous_launch()
    first, is_channel = locate(
        tl.constexpr(tiles.first_pixel), split, split * 0, first_channel, 1, tiles.width
    )
    pivot = _as_pivot(tl.load(result + first, is_channel, other=0.0).to(tl.float32))
    pixels = split * 0
    sums = tl.full((tiles.height, tiles.width), 0, tl.float64)
    squares = sums
    for block in range(split, (tiles.pixels + tiles.height - 1) // tiles.height, tiles.splits):
        first_pixel = tl.cast(block, tl.int64) * tiles.height
        offsets, exists = locate(
            tl.constexpr(tiles.access), split, first_pixel, first_channel, tiles.height, tiles.width
        )
        values = tl.load(result + offsets, exists, other=0.0).to(tl.float32).to(tl.float64)
        deviations = tl.where(exists, values - pivot, 0)
        sums += deviations
        squares += deviations * deviations
        pixels += tl.minimum(tiles.pixels - first_pixel, tiles.height)
    shift = tl.sum(sums, axis=0, keep_dims=True) / pixels
    spread = tl.sum(squares, axis=0, keep_dims=True) - pixels * shift * shift
    channels = first_channel + tl.arange(0, tiles.width)[None, :]
    pointers = locate_share(shares, tiles.splits, split, channels)
    store_share(pointers, (pixels, pivot + shift, spread), channels < tiles.channels)


@triton.jit
def combine_moments(
    shares: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    table: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    is_channel = channels < table.channels
    if overlaps:
        follow_previous_launch()
    first_mean = locate_share(shares, table.shares, 0, channels)[1]
    pivot = _as_pivot(tl.load(first_mean, is_channel, other=0))
    sums = tl.full((_COMBINED_ROWS, _BLOCK), 0, tl.float64)
    squares = sums
    for first in range(0, table.shares, table.unrolled * _COMBINED_ROWS):
        for step in tl.static_range(tl.constexpr(table.unrolled)):
            share = first + step * _COMBINED_ROWS + tl.arange(0, _COMBINED_ROWS)[:, None]
            pointers = locate_share(shares, table.shares, share, channels)
            exists = (share < table.shares) & is_channel
            pixels = tl.load(pointers[0], exists, other=0).to(tl.float64)
            shifts = tl.load(pointers[1], exists, other=0).to(tl.float64) - pivot
            sums += pixels * shifts
            squares += pixels * shifts * shifts + tl.load(pointers[2], exists, other=0)
    weight = tl.full((1, _BLOCK), 1 / table.pixels, tl.float64)
    shift = tl.sum(sums, axis=0, keep_dims=True) * weight
    spread = tl.sum(squares, axis=0, keep_dims=True) * weight - shift * shift
    tl.store(mean + channels, (pivot + shift).to(tl.float32), is_channel)
    tl.store(variance + channels, spread.to(tl.float32), is_channel)


@triton.jit
def _as_pivot(values: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) < float("inf"), values, 0).to(tl.float64)
