"""Backward weights: A tiles are blocks of x's channels under a tap, and B tiles are boxes of y.

The A tiles of a job may lie under different taps, so one load of y serves several even if x has few
channels.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from convtune.solvers.hopper.kernels.jobs import (
    Job,
    advance,
    box_position,
    in_group,
    in_stored_order,
    job_of_turn,
    load_a_tile,
    share_of_sum,
)
from convtune.solvers.hopper.kernels.ptx import join_cluster
from convtune.solvers.hopper.kernels.ring import (
    Ring,
    begin_filling,
    begin_filling_b,
    pace_first_lap,
)
from convtune.solvers.hopper.kernels.stream_k import own_stages
from convtune.solvers.hopper.kernels.turns import first_turn, next_turn
from convtune.solvers.shared.gluon import tma_load, unrolled
from convtune.solvers.shared.overlap import follow_previous_launch


class Walk(NamedTuple):
    """The stages of a tile's whole sum, axis by axis and slowest first."""

    starts: gl.tuple
    counts: gl.tuple
    stages: gl.tensor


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
    turn = first_turn(tiles, plan)
    if plan.pipeline.reduced_splits > 1:
        join_cluster()
    follow_previous_launch()
    stage = 0
    while turn.number < turn.end:
        job = job_of_turn(turn, plan)
        walk = _walk(job, plan)
        if plan.schedule.helpers > 0:
            first_part, end_part = own_stages(turn.tile, walk.stages, plan)
        else:
            first_part, end_part = share_of_sum(job, walk.stages, plan)
        counters = _counters_at(first_part, walk)
        for _ in range(first_part, end_part):
            corner = [_position(counters, walk, plan, axis) for axis in unrolled(len(counters))]
            _load_a_tiles(x, a_ring, stage, job, corner, plan)
            _load_b_tiles(y, b_ring, stage, job, corner, plan)
            counters = advance(counters, walk.counts)
            stage += 1
        turn = next_turn(turn, dealt, tiles, plan)


@gluon.jit
def count_stages(job: Job, plan: gl.constexpr) -> Any:
    first_part, end_part = share_of_sum(job, _walk(job, plan).stages, plan)
    return end_part - first_part


@gluon.jit
def locate_result(job: Job, a_tile: gl.tensor, offset: gl.constexpr, plan: gl.constexpr) -> Any:
    tap, channel = _tap_and_channel(a_tile, plan)
    if plan.pipeline.swaps_operands:
        return [job.first_column, tap, channel + offset]
    return [job.first_column + offset, tap, channel]


@gluon.jit
def _walk(job: Job, plan: gl.constexpr) -> Walk:
    starts: gl.tuple = ()
    counts: gl.tuple = ()
    stages = 1
    for nth in gl.static_range(len(plan.box_axes)):
        start, end = _boxes_inside(job, plan, plan.slowest_first[nth])
        starts, counts, stages = starts + (start,), counts + (end - start,), stages * (end - start)  # noqa: RUF005
    return Walk(starts, counts, stages)


@gluon.jit
def _boxes_inside(job: Job, plan: gl.constexpr, axis: gl.constexpr) -> Any:
    """The start and end of those in which one of the job's taps reads more than padding."""
    along: gl.constexpr = plan.box_axes[axis]
    start, end = gl.to_tensor(0), gl.cdiv(gl.to_tensor(along.positions), _stage_extent(plan, axis))
    if along.skips_padding:
        least = _shift(_tap_and_channel(job.first_a_tile, plan)[0], along)
        most = least
        for a_tile in gl.static_range(1, gl.constexpr(plan.pipeline.team_a_tiles)):
            shift = _shift(_tap_and_channel(job.first_a_tile + a_tile, plan)[0], along)
            least, most = gl.minimum(least, shift), gl.maximum(most, shift)
        offset: gl.constexpr = along.phases[0].offset
        before = gl.maximum(-((along.box - 1) * along.stride + offset + most), 0)
        remaining = gl.maximum(along.source_size - offset - least, 0)
        end = gl.minimum(end, gl.cdiv(remaining, along.box * along.stride))
        start = gl.minimum(end, gl.cdiv(before, along.box * along.stride))
    return start, end


@gluon.constexpr_function
def _stage_extent(plan: Any, axis: int) -> Any:
    halo = plan.pipeline.halo
    return halo.b_tiles if axis == halo.axis else plan.box_axes[axis].box


@gluon.jit
def _counters_at(part: gl.tensor, walk: Walk) -> Any:
    counters: gl.tuple = ()
    for nth in gl.static_range(len(walk.counts) - 1, -1, -1):
        count = gl.maximum(walk.counts[nth], 1)
        counters, part = (part % count,) + counters, part // count  # noqa: RUF005
    return counters


@gluon.jit
def _position(counters: gl.tuple, walk: Walk, plan: gl.constexpr, axis: gl.constexpr) -> Any:
    nth: gl.constexpr = _place_in_walk(plan, axis)
    return (walk.starts[nth] + counters[nth]) * _stage_extent(plan, axis)


@gluon.constexpr_function
def _place_in_walk(plan: Any, axis: int) -> Any:
    return plan.slowest_first.index(axis)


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
    axes: gl.constexpr = plan.axes
    if plan.im2col:
        corner = [box_position(corner[0], gl.constexpr(axes[axis])) for axis in unrolled(plan.rank)]
    slot = begin_filling(a_ring, stage, pipeline.stage_bytes)
    for a_tile in gl.static_range(gl.constexpr(pipeline.stage_a_tiles)):
        own_tap = job.first_a_tile + (a_tile if pipeline.halo.axis < 0 else 0)
        tap, channel = _tap_and_channel(own_tap, plan)
        window = [
            corner[axis] * axes[axis].stride
            + axes[axis].phases[0].offset
            + (a_tile if axis == pipeline.halo.axis else 0)
            for axis in unrolled(plan.rank)
        ]
        shifts = [_shift(tap, gl.constexpr(axes[axis])) for axis in unrolled(plan.rank)]
        buffer = a_ring.buffers.index(slot * pipeline.stage_a_tiles + a_tile)
        load_a_tile(x, window, shifts, channel, a_ring.full.index(slot), buffer, job, plan)


@gluon.jit
def _shift(tap: gl.tensor, along: gl.constexpr) -> Any:
    return tap // along.tap_step % along.phases[0].taps * along.spacing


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
        pixel = [corner[axis] + (row if axis == halo.axis else 0) for axis in unrolled(len(corner))]
        for part in gl.static_range(gl.constexpr(pipeline.b_loads)):
            column = job.first_column + part * pipeline.part_columns
            place = in_stored_order(pixel + [column], plan)  # noqa: RUF005
            buffer = b_ring.buffers.index(slot * pipeline.b_parts + part)
            tma_load(y, in_group(place, job, plan), b_ring.full.index(slot), buffer)
        pace_first_lap(count, plan)
