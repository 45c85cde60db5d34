"""Turns a config into a plan, or into the reason why there is none."""

import itertools
from dataclasses import dataclass, replace
from math import gcd, prod

from convtune.core.problem import Direction, Problem, Tensor
from convtune.core.target import Target
from convtune.solvers.planar.plan import (
    ITEM_BYTES,
    SLAB_ROWS,
    VECTOR_BYTES,
    ZERO_BYTES,
    Plan,
    Planes,
    Registers,
    SourceAxis,
    Window,
)
from convtune.solvers.shared.arithmetic import ceil_div, round_up
from convtune.solvers.shared.epilogue import Epilogue, per_channel_bytes
from convtune.solvers.shared.occupancy import WARPGROUP_WARPS, register_allowance
from convtune.solvers.shared.typed import InvalidConfigError

BLOCK_NS = (16, 32, 64, 128, 256)
BLOCK_CS = (16, 32, 64)
MAX_ELEMENTS = 2**30
"""Offsets are 32 bits wide, and the last tile overhangs."""

_VECTOR = VECTOR_BYTES // ITEM_BYTES
_MIN_B_TILES, _MAX_B_TILES = 3, 8
_MAX_B_BYTES = 80 << 10
"""More would only take room from L1, through which the windows are loaded."""
_MAX_RESIDENT_B_TILES = 32
_STORE_COLUMNS = 64
_BARRIER_BYTES = 1024
_MAX_WINDOW_PIXELS = 1024
_MAX_LAUNCH_REGISTERS, _MAX_CONSUMER_REGISTERS = 168, 240
_WINDOW_PRODUCER_REGISTERS, _TILE_PRODUCER_REGISTERS = (64, 120), (56, 80)
"""The least and the most."""
_FILTER_LOADER_REGISTERS = 24
_ADDRESS_REGISTERS = 32


@dataclass(frozen=True)
class PlanarConfig:
    warpgroups: int
    ping_pong: bool
    slabs: int
    block_n: int
    block_c: int
    steps: int
    stages: int
    splits: int
    resident: bool


def is_pointwise(problem: Problem) -> bool:
    return all(axis.is_pointwise for axis in problem.axes)


def make_plan(problem: Problem, config: PlanarConfig, target: Target) -> Plan:
    is_weights, is_backward = (problem.direction is each for each in (Direction.WRW, Direction.BWD))
    _check_fields(problem, config)
    source, tiled = map(_planes, (problem.y, problem.x) if is_backward else (problem.x, problem.y))
    axes = _source_axes(problem)
    teams = 2 if config.ping_pong else 1
    rows = config.warpgroups // teams * config.slabs * SLAB_ROWS
    block_c = rows if is_weights and is_pointwise(problem) else config.block_c
    stage_pixels = config.steps * SLAB_ROWS if is_weights else rows
    stage_taps = rows // block_c if is_weights else config.steps
    tap_runs = ceil_div(problem.taps, stage_taps)
    pixel_blocks = ceil_div(tiled.pixels, stage_pixels)
    filter_blocks = ceil_div(source.channels, block_c) * tap_runs
    row_tiles, parts = (filter_blocks, pixel_blocks)[:: 1 if is_weights else -1]
    _require(config.splits <= parts, f"the sum has only {parts} stages to split")
    _require(config.splits * problem.result.numel <= MAX_ELEMENTS, "the partial sums are too many")
    column_blocks = ceil_div(tiled.channels, config.block_n)
    jobs = row_tiles * column_blocks * problem.groups * config.splits
    programs = min(jobs, target.compute_units)
    can_keep_columns = problem.groups == config.splits == 1 and column_blocks <= programs
    _require(can_keep_columns or not config.resident, "a program would need several filters")
    takes_moments = can_keep_columns and "stats" in problem.epilogue
    if config.resident or takes_moments:
        programs -= programs % column_blocks

    window = None
    if not is_pointwise(problem):
        # Wider loads measured no faster: their stores would meet in the same banks.
        source = replace(source, vector=min(source.vector, 2))
        window = _window(axes, source, stage_pixels, stage_taps, block_c)
    has_filter_warp = bool(window) and not is_weights
    b_shape = (config.block_n, SLAB_ROWS if is_weights else block_c)
    b_bytes = prod(b_shape) * ITEM_BYTES
    store_columns = min(config.block_n, _STORE_COLUMNS)
    store_bytes = config.warpgroups * SLAB_ROWS * store_columns * ITEM_BYTES
    other_bytes = _BARRIER_BYTES + (store_bytes if config.splits == 1 else 0)
    other_bytes += config.warpgroups * per_channel_bytes(Epilogue.of(problem).operands, b_shape[0])
    if window:
        # `addressed.py` finds the windows only if they are in the largest allocation.
        window_bytes = max(ZERO_BYTES + config.stages * window.nbytes, store_bytes)
        spare_b_tiles = ceil_div(window_bytes, b_bytes)
        other_bytes += spare_b_tiles * b_bytes
    else:
        spare_b_tiles = 0
        other_bytes += config.stages * stage_pixels * block_c * ITEM_BYTES
    room = (target.shared_memory - other_bytes) // b_bytes
    if config.resident:
        b_tiles = parts * config.steps
        _require(b_tiles <= _MAX_RESIDENT_B_TILES, "the filter has too many tiles to be resident")
    elif has_filter_warp:
        b_tiles = min(max(room, _MIN_B_TILES), _MAX_B_TILES, _MAX_B_BYTES // b_bytes)
    else:
        b_tiles = config.stages * config.steps
    _require(b_tiles <= room, "it needs more shared memory than there is")

    sums = config.slabs * config.block_n // 2
    slab_registers = b_shape[1] // 4 if window else 0
    registers = _share_registers(config, sums + slab_registers, bool(window), has_filter_warp)
    spare_slabs = (registers.consumer - sums - _ADDRESS_REGISTERS) // max(slab_registers, 1) - 1
    return Plan(
        is_weights=is_weights,
        is_backward=is_backward,
        source=source,
        tiled=tiled,
        result=_filter_planes(problem) if is_weights else tiled,
        result_elements=problem.result.numel,
        axes=axes,
        taps=problem.taps,
        groups=problem.groups,
        warpgroups=config.warpgroups,
        teams=teams,
        team_size=config.warpgroups // teams,
        slabs=config.slabs,
        rows=rows,
        block_n=config.block_n,
        block_c=block_c,
        steps=config.steps,
        stage_pixels=stage_pixels,
        stage_taps=stage_taps,
        tap_runs=tap_runs,
        window=window,
        stages=config.stages,
        b_tiles=b_tiles,
        b_shape=b_shape[::-1] if is_backward else b_shape,
        b_tile_bytes=b_bytes,
        spare_b_tiles=spare_b_tiles,
        resident=config.resident,
        has_filter_warp=has_filter_warp,
        store_columns=store_columns,
        shared_bytes=other_bytes + b_tiles * b_bytes,
        registers=registers,
        running_slabs=min(max(spare_slabs, 0), 1),
        loading_registers=registers.producer - _ADDRESS_REGISTERS - 8,
        row_tiles=row_tiles,
        column_blocks=column_blocks,
        parts=parts,
        splits=config.splits,
        jobs=jobs,
        programs=programs,
        cut_jobs=0 if window or is_weights else _cut_jobs(config, jobs, programs),
        shares=programs // column_blocks * config.warpgroups if takes_moments else 0,
    )


def _cut_jobs(config: PlanarConfig, jobs: int, programs: int) -> int:
    is_one_team = config.warpgroups > 1 and not config.ping_pong
    left_over = jobs % programs
    return left_over if is_one_team and left_over * config.warpgroups <= programs else 0


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise InvalidConfigError(reason)


def _check_fields(problem: Problem, config: PlanarConfig) -> None:
    _require(config.warpgroups <= 3, "it has at most 3 consumer warpgroups")
    _require(config.warpgroups == 2 or not config.ping_pong, "ping_pong takes 2 warpgroups")
    _require(config.block_n in BLOCK_NS, f"block_n is one of {BLOCK_NS}")
    _require(config.block_c in BLOCK_CS, f"block_c is one of {BLOCK_CS}")
    _require(config.stages >= 2, "it needs at least 2 stages")
    _require(config.steps == 1 or not is_pointwise(problem), "a pointwise filter takes steps=1")
    if problem.direction is Direction.WRW:
        is_whole = config.block_c == SLAB_ROWS or not is_pointwise(problem)
        _require(is_whole, f"a pointwise filter's gradient takes block_c={SLAB_ROWS}")
        _require(not config.resident, "backward weights has no filter to keep resident")
    else:
        _require(problem.taps % config.steps == 0, f"steps must divide the {problem.taps} taps")


def _planes(tensor: Tensor) -> Planes:
    plane = prod(tensor.size(letter) for letter in "DHW")
    image, group, channel = map(tensor.stride, "NGC")
    pixels = tensor.size("N") * plane
    return Planes(plane, pixels, tensor.size("C"), image, group, channel, gcd(plane, _VECTOR))


def _filter_planes(problem: Problem) -> Planes:
    """Of a filter with its input channels fastest."""
    channels, filters = problem.group_in_channels, problem.group_out_channels
    plane = problem.taps * channels
    return Planes(plane, plane, filters, 0, filters * plane, plane, gcd(channels, _VECTOR))


def _source_axes(problem: Problem) -> tuple[SourceAxis, ...]:
    """Backward data of stride 1 is a convolution of y with the reversed filter."""
    axes, pitch = [], 1
    for axis in reversed(problem.axes):
        size, out, pad = axis.size, axis.out, axis.pad_before
        if problem.direction is Direction.BWD:
            size, out, pad = out, size, axis.window - 1 - pad
        is_padded = pad > 0 or (out - 1) * axis.stride + axis.window - pad > size
        axes.append(
            SourceAxis(size, out, axis.filter, axis.stride, axis.dilation, pad, pitch, is_padded)
        )
        pitch *= size
    return tuple(axes)


def _window(
    axes: tuple[SourceAxis, ...], source: Planes, pixels: int, taps: int, block_c: int
) -> Window:
    """It holds what any aligned run of pixels reads under any aligned run of taps."""
    # What is read moves by a stride from pixel to pixel, and jumps at each row, plane and image.
    moves = [axis.stride * axis.pitch for axis in axes] + [source.plane]
    back, ahead, period = 0, (pixels - 1) * moves[0], 1
    for axis, (inner, outer) in zip(axes, itertools.pairwise(moves), strict=True):
        period *= axis.out
        jumps = (pixels - 1 + period - gcd(pixels, period)) // period
        distance = jumps * (outer - axis.out * inner)
        back, ahead = back + max(-distance, 0), ahead + max(distance, 0)
    shifts = [range(0, a.filter * a.dilation * a.pitch, a.dilation * a.pitch) for a in axes]
    offsets = list(map(sum, itertools.product(*reversed(shifts))))
    from_first = [offset - offsets[tap - tap % taps] for tap, offset in enumerate(offsets)]
    lead = back - min(from_first)
    length = round_up(lead + ahead + max(from_first) + source.vector, source.vector)
    _require(length <= _MAX_WINDOW_PIXELS, f"a stage would span {length} pixels")
    pixel_bytes = block_c * ITEM_BYTES + VECTOR_BYTES
    return Window(lead, length, pixel_bytes, length * pixel_bytes)


def _share_registers(
    config: PlanarConfig, operands: int, has_window: bool, has_filter_warp: bool
) -> Registers:
    """A window passes through the producer's registers, so it gets what consumers can spare."""
    consumers = config.warpgroups
    warpgroups = consumers + (2 if has_filter_warp else 1)
    at_launch = min(register_allowance(WARPGROUP_WARPS * warpgroups), _MAX_LAUNCH_REGISTERS)
    free = warpgroups * at_launch - (_FILTER_LOADER_REGISTERS if has_filter_warp else 0)
    least, most = _WINDOW_PRODUCER_REGISTERS if has_window else _TILE_PRODUCER_REGISTERS
    producer = min(free - consumers * round_up(operands + _ADDRESS_REGISTERS, 8), most)
    # ptxas holds each instruction to the registers that the kernel was launched with.
    fits = producer >= least and config.block_n // 2 + _ADDRESS_REGISTERS <= at_launch
    consumer = min((free - producer) // consumers // 8 * 8, _MAX_CONSUMER_REGISTERS)
    _require(
        fits and consumer >= operands + _ADDRESS_REGISTERS, "it needs more registers than there are"
    )
    return Registers(at_launch, consumer, producer, _FILTER_LOADER_REGISTERS)
