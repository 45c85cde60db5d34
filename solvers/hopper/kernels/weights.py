"""Backward weights: A tiles are blocks of x's channels under a tap, and B tiles are boxes of y.

The A tiles of a job may lie under different taps, so one load of y serves several even if x has few
channels.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from convtune.solvers.hopper.kernels.jobs import (
    Job,
    box_position,
    in_group,
    job_of_turn,
    share_of_sum,
)
from convtune.solvers.hopper.kernels.ptx import join_cluster
from convtune.solvers.hopper.kernels.ring import (
    Ring,
    begin_filling,
    begin_filling_b,
    pace_first_lap,
)
from convtune.solvers.hopper.kernels.turns import first_turn, next_turn
from convtune.solvers.shared.gluon import tma_load, unrolled
from convtune.solvers.shared.overlap import follow_previous_launch


@gluon.jit
def produce(
    x: tma.tensor_descriptor,
    y: tma.tensor_descriptor,
    a_ring: Ring,
    b_ring: Ring,
    dealt: Ring,
    tiles: gl.tensor,
    plan: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    turn = first_turn(tiles, plan)
    if pipeline.reduced_splits > 1:
        join_cluster()
    follow_previous_launch()
    stage = 0
    while turn.number < turn.end:
        job = job_of_turn(turn, plan)
        first_part, end_part = share_of_sum(job, plan)
        for part in range(first_part, end_part):
            first_box = part * pipeline.halo.b_tiles
            corner = [box_position(first_box, plan, axis) for axis in unrolled(plan.rank)]
            _load_a_tiles(x, a_ring, stage, job, corner, plan)
            _load_b_tiles(y, b_ring, stage, job, corner, plan)
            stage += 1
        turn = next_turn(turn, dealt, tiles, plan)


@gluon.jit
def count_stages(job: Job, plan: gl.constexpr) -> Any:
    first_part, end_part = share_of_sum(job, plan)
    return end_part - first_part


@gluon.jit
def locate_result(job: Job, a_tile: gl.tensor, offset: gl.constexpr, plan: gl.constexpr) -> Any:
    tap, channel = _tap_and_channel(a_tile, plan)
    if plan.pipeline.swaps_operands:
        return [job.first_column, tap, channel + offset]
    return [job.first_column + offset, tap, channel]


@gluon.jit
def _tap_and_channel(a_tile: gl.tensor, plan: gl.constexpr) -> Any:
    """A tiles count the halo's taps fastest, then the channel blocks, then the other taps."""
    halo: gl.constexpr = plan.pipeline.halo
    halo_taps: gl.constexpr = 1 if halo.axis < 0 else plan.pipeline.team_a_tiles
    block = a_tile // halo_taps % plan.channel_blocks
    other = a_tile // halo_taps // plan.channel_blocks
    slower, faster = other // halo.tap_step, other % halo.tap_step
    tap = (slower * halo_taps + a_tile % halo_taps) * halo.tap_step + faster
    return tap, block * plan.pipeline.block_k


@gluon.jit
def _load_a_tiles(
    x: tma.tensor_descriptor,
    a_ring: Ring,
    stage: gl.tensor,
    job: Job,
    corner: gl.tuple,
    plan: gl.constexpr,
) -> None:
    """With a halo, they are consecutive rows of x, from the one under the tile's first tap on."""
    pipeline: gl.constexpr = plan.pipeline
    slot = begin_filling(a_ring, stage, pipeline.stage_bytes)
    for a_tile in gl.static_range(gl.constexpr(pipeline.stage_a_tiles)):
        own_tap = job.first_a_tile + (a_tile if pipeline.halo.axis < 0 else 0)
        tap, channel = _tap_and_channel(own_tap, plan)
        place = [
            _under_tap(corner[axis], tap, plan, axis)
            + (a_tile if axis == pipeline.halo.axis else 0)
            for axis in unrolled(plan.rank)
        ] + [channel]
        buffer = a_ring.buffers.index(slot * pipeline.stage_a_tiles + a_tile)
        tma_load(x, in_group(place, job, plan), a_ring.full.index(slot), buffer)


@gluon.jit
def _under_tap(position: gl.tensor, tap: gl.tensor, plan: gl.constexpr, axis: gl.constexpr) -> Any:
    along: gl.constexpr = plan.axes[axis]
    shift = tap // along.tap_step % along.phases[0].taps * along.spacing + along.phases[0].offset
    return position * along.stride + shift


@gluon.jit
def _load_b_tiles(
    y: tma.tensor_descriptor,
    b_ring: Ring,
    stage: gl.tensor,
    job: Job,
    corner: gl.tuple,
    plan: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    halo: gl.constexpr = pipeline.halo
    for row in gl.static_range(gl.constexpr(halo.b_tiles)):
        count = stage * halo.b_tiles + row
        slot = begin_filling_b(b_ring, count, pipeline)
        pixel = [corner[axis] + (row if axis == halo.axis else 0) for axis in unrolled(plan.rank)]
        for part in gl.static_range(gl.constexpr(pipeline.b_parts)):
            place = pixel + [job.first_column + part * pipeline.part_columns]  # noqa: RUF005
            buffer = b_ring.buffers.index(slot * pipeline.b_parts + part)
            tma_load(y, in_group(place, job, plan), b_ring.full.index(slot), buffer)
        pace_first_lap(count, plan)
