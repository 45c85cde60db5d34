"""From a config to the constants of a kernel, or to the reason why there is none."""

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from convtune.problem import Direction, Problem, Role
from convtune.solvers.hopper.operands import Operands, lay_out, why_cannot_fold
from convtune.solvers.hopper.plan import (
    OPERAND_BYTES,
    SLAB_ROWS,
    Halo,
    Pipeline,
    Plan,
    Schedule,
    Sweep,
    ceil_div,
)
from convtune.solvers.hopper.sweeps import cut_into_boxes, find_halo, sweep_axes
from convtune.target import Target

_MOST_TMA_AXES = 5
_MOST_PANELS = 32
_PARTIAL_BYTES = 4
_REGISTERS_BESIDE_SUMS = 32
"""For addresses, counters and the chunk on its way out."""


class Registers(NamedTuple):
    """For each thread. The producer's warpgroup gives up its share to the consumers."""

    at_launch: int
    consumer: int
    producer: int


REGISTERS = {1: Registers(128, 216, 40), 2: Registers(168, 232, 40), 3: Registers(128, 160, 32)}
"""By the number of consumer warpgroups."""


class InvalidConfigError(Exception):
    """Its message is the reason."""


@dataclass(frozen=True)
class Knobs:
    """A config, typed."""

    warpgroups: int
    ping_pong: bool
    slabs: int
    block_n: int
    block_k: int
    stages: int
    store_buffers: int
    splits: int
    resident: bool
    halo: bool
    box: str
    fold: str


def slab_role(problem: Problem) -> Role:
    return "y" if problem.direction is Direction.BWD else "x"


def make_plan(problem: Problem, knobs: Knobs, target: Target) -> Plan:
    """Raises `InvalidConfigError`."""
    _check_knobs(problem, knobs)
    operands = lay_out(problem, knobs.fold)
    is_weights = problem.direction is Direction.WRW
    sweeps = sweep_axes(operands.axes, backward=problem.direction is Direction.BWD)
    channel_blocks = ceil_div(operands.channels[slab_role(problem)], knobs.block_k)
    pipeline = _pipeline(problem, knobs, sweeps, channel_blocks, target)

    cut = cut_into_boxes(
        sweeps,
        knobs.box,
        tile_boxes=1 if is_weights else pipeline.tile_slabs,
        halo_axis=pipeline.halo.axis,
        skip_padding=not (is_weights or knobs.resident),
    )
    if cut is None:
        raise InvalidConfigError("no box of 64 pixels is within TMA's limits on strides")
    sweeps, boxes = cut
    slabs, summed = (
        (operands.taps * channel_blocks, boxes) if is_weights else (boxes, channel_blocks)
    )
    if knobs.splits > summed:
        raise InvalidConfigError(f"the sum has only {summed} parts to split")
    _check_rank(problem, knobs, operands)
    schedule = _schedule(problem, knobs, ceil_div(slabs, pipeline.tile_slabs), sweeps, target)
    return Plan(pipeline, schedule, sweeps, channel_blocks, boxes)


def _check_knobs(problem: Problem, knobs: Knobs) -> None:
    if reason := why_cannot_fold(problem, knobs.fold):
        raise InvalidConfigError(reason)
    if knobs.ping_pong and knobs.warpgroups != 2:
        raise InvalidConfigError("ping_pong takes two warpgroups")
    if problem.direction is Direction.WRW and (
        knobs.halo or knobs.resident or knobs.block_k != SLAB_ROWS
    ):
        raise InvalidConfigError(f"backward weights needs halo=0, resident=0, block_k={SLAB_ROWS}")
    if knobs.resident and (knobs.splits > 1 or problem.groups > 1):
        raise InvalidConfigError("a resident filter needs one split and one group")


def _check_rank(problem: Problem, knobs: Knobs, operands: Operands) -> None:
    is_split = knobs.splits > 1 and problem.direction is not Direction.WRW
    rank = is_split + (problem.groups > 1) + len(operands.axes) + 1
    if rank > _MOST_TMA_AXES:
        raise InvalidConfigError(
            f"splits, groups, pixels and channels make {rank} axes, and TMA has {_MOST_TMA_AXES}"
        )


def _pipeline(
    problem: Problem, knobs: Knobs, sweeps: tuple[Sweep, ...], channel_blocks: int, target: Target
) -> Pipeline:
    halo = find_halo(sweeps) if knobs.halo else Halo()
    if halo is None:
        raise InvalidConfigError("no windows overlap, so there is no halo to share")
    pipeline = Pipeline(
        warpgroups=knobs.warpgroups,
        teams=2 if knobs.ping_pong else 1,
        slabs=knobs.slabs,
        block_n=knobs.block_n,
        block_k=knobs.block_k,
        slab_stages=knobs.stages,
        panel_stages=_resident_taps(sweeps) * channel_blocks if knobs.resident else knobs.stages,
        resident=knobs.resident,
        store_buffers=knobs.store_buffers,
        result_bytes=_PARTIAL_BYTES if knobs.splits > 1 else OPERAND_BYTES,
        halo=halo,
        transposed_slabs=problem.direction is Direction.WRW,
        transposed_panel=problem.direction is Direction.FWD,
    )
    spare = target.shared_memory - pipeline.shared_bytes
    if spare < 0:
        raise InvalidConfigError(
            f"needs {pipeline.shared_bytes:,} bytes of shared memory,"
            f" and the card has {target.shared_memory:,}"
        )
    if pipeline.panel_stages > _MOST_PANELS:
        raise InvalidConfigError(f"the filter takes more than {_MOST_PANELS} panels")
    registers = REGISTERS[knobs.warpgroups].consumer
    if pipeline.accumulator_registers + _REGISTERS_BESIDE_SUMS > registers:
        raise InvalidConfigError(f"the sums would not fit in {registers} registers")
    if knobs.resident:
        return pipeline
    # With a halo, each stage of slabs meets several panels.
    panels = min(knobs.stages * halo.taps, knobs.stages + spare // pipeline.panel_bytes)
    return replace(pipeline, panel_stages=min(panels, _MOST_PANELS))


def _resident_taps(sweeps: tuple[Sweep, ...]) -> int:
    """Panels stay in the order in which they were first needed, so every job must need the same."""
    reached = [[phase.taps for phase in sweep.phases if phase.taps] for sweep in sweeps]
    if any(len(taps) != 1 for taps in reached):
        raise InvalidConfigError("a resident filter needs the same taps for every pixel")
    return prod(taps[0] for taps in reached)


def _schedule(
    problem: Problem, knobs: Knobs, row_tiles: int, sweeps: tuple[Sweep, ...], target: Target
) -> Schedule:
    is_backward = problem.direction is Direction.BWD
    columns = problem.group_in_channels if is_backward else problem.group_out_channels
    schedule = Schedule(
        column_blocks=ceil_div(columns, knobs.block_n),
        row_tiles=row_tiles,
        groups=problem.groups,
        splits=knobs.splits,
        phases=prod(sweep.phase_count for sweep in sweeps),
        programs=target.compute_units,
    )
    programs = min(schedule.tiles, target.compute_units)
    if knobs.resident:
        # Each program then stays in one block of columns.
        programs -= programs % schedule.column_blocks
        if not programs:
            raise InvalidConfigError("a resident filter needs a program for each block of columns")
    return replace(schedule, programs=programs)
