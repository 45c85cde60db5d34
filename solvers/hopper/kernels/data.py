"""Forward and backward data: A tiles are boxes of the source's pixels, B tiles the filter."""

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
from convtune.solvers.hopper.pipeline import A_TILE_ROWS
from convtune.solvers.shared.gluon import tma_load, unrolled
from convtune.solvers.shared.overlap import follow_previous_launch

_ROWS = gl.constexpr(A_TILE_ROWS)


class TapRange(NamedTuple):
    """The taps of one axis that a job steps through: a `Phase`, less those in the padding."""

    taps: gl.tensor
    first_tap: gl.tensor
    offset: gl.tensor


@gluon.jit
def produce(
    source: tma.tensor_descriptor,
    weights: tma.tensor_descriptor,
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
        tap_ranges = [_tap_range(job, plan, axis) for axis in unrolled(plan.rank)]
        corners = [
            _source_corner(job, a_tile, tap_ranges, plan)
            for a_tile in unrolled(pipeline.stage_boxes)
        ]
        first_block, end_block = share_of_sum(job, plan.summed_parts, plan)
        counters = [gl.to_tensor(0) for _ in unrolled(plan.rank)]
        taps = _count_taps(tap_ranges)
        first_own, end_own = own_stages(turn.tile, taps * (end_block - first_block), plan)
        for nth_tap in range(taps):
            tap, shifts = _tap_and_shifts(counters, tap_ranges, plan)
            if plan.schedule.helpers > 0:
                passed = nth_tap * plan.channel_blocks
                first_block = gl.maximum(first_own - passed, 0)
                end_block = gl.minimum(end_own - passed, plan.channel_blocks)
            for block in range(first_block, end_block):
                channel = block * pipeline.block_k
                _load_a_tiles(source, a_ring, stage, job, corners, shifts, channel, plan)
                _load_b_tiles(weights, b_ring, stage, job, tap, channel, plan)
                stage += 1
            counters = advance(counters, [tap_ranges[axis].taps for axis in unrolled(plan.rank)])
        turn = next_turn(turn, dealt, tiles, plan)


@gluon.jit
def count_stages(job: Job, plan: gl.constexpr) -> Any:
    first_block, end_block = share_of_sum(job, plan.summed_parts, plan)
    tap_ranges = [_tap_range(job, plan, axis) for axis in unrolled(plan.rank)]
    return _count_taps(tap_ranges) * (end_block - first_block)


@gluon.jit
def locate_result(job: Job, a_tile: gl.tensor, offset: gl.constexpr, plan: gl.constexpr) -> Any:
    axes: gl.constexpr = plan.box_axes
    pixel = [_result_pixel(job, a_tile, gl.constexpr(axes[axis])) for axis in unrolled(len(axes))]
    return in_stored_order(pixel + [job.first_column + offset], plan)  # noqa: RUF005


@gluon.jit
def _result_pixel(job: Job, a_tile: gl.tensor, along: gl.constexpr) -> Any:
    return box_position(a_tile, along) * along.phase_count + _phase(job, along)


@gluon.jit
def _phase(job: Job, along: gl.constexpr) -> Any:
    return job.phase // along.phase_period % along.phase_count


@gluon.jit
def _tap_range(job: Job, plan: gl.constexpr, axis: gl.constexpr) -> TapRange:
    along: gl.constexpr = plan.axes[axis]
    phase = _phase(job, along)
    taps, first_tap, offset = 0, 0, 0
    for index in gl.static_range(gl.constexpr(along.phase_count)):
        taps = gl.where(phase == index, along.phases[index].taps, taps)
        first_tap = gl.where(phase == index, along.phases[index].first_tap, first_tap)
        offset = gl.where(phase == index, along.phases[index].offset, offset)
    if plan.pipeline.halo.serves(axis):
        taps = 1
    elif along.skips_padding:
        lowest = box_position(job.first_a_tile, along)
        highest = lowest
        for a_tile in gl.static_range(1, gl.constexpr(plan.pipeline.team_a_tiles)):
            position = box_position(job.first_a_tile + a_tile, along)
            lowest, highest = gl.minimum(lowest, position), gl.maximum(highest, position)
        before = gl.maximum(-((highest + along.box - 1) * along.stride + offset), 0)
        remaining = gl.maximum(along.source_size - (lowest * along.stride + offset), 0)
        skipped = gl.cdiv(before, along.spacing)
        taps = gl.maximum(gl.minimum(taps, gl.cdiv(remaining, along.spacing)) - skipped, 0)
        first_tap += skipped * along.tap_step
        offset += skipped * along.spacing
    return TapRange(taps, first_tap, offset)


@gluon.jit
def _count_taps(tap_ranges: gl.tuple) -> Any:
    taps = 1
    for axis in gl.static_range(len(tap_ranges)):
        taps *= tap_ranges[axis].taps
    return taps


@gluon.jit
def _tap_and_shifts(counters: gl.tuple, tap_ranges: gl.tuple, plan: gl.constexpr) -> Any:
    """A tap's index in the filter, and how far it moves a box on each axis."""
    tap = 0
    for axis in gl.static_range(gl.constexpr(plan.rank)):
        tap += tap_ranges[axis].first_tap + counters[axis] * plan.axes[axis].tap_step
    return tap, [counters[axis] * plan.axes[axis].spacing for axis in unrolled(plan.rank)]


@gluon.jit
def _source_corner(job: Job, a_tile: gl.constexpr, tap_ranges: gl.tuple, plan: gl.constexpr) -> Any:
    """With a halo, a stage's A tiles are consecutive source rows, from the tile's first on."""
    halo_axis: gl.constexpr = plan.pipeline.halo.axis
    box = (job.first_a_tile + (a_tile if halo_axis < 0 else 0)) * (_ROWS if plan.im2col else 1)
    return [
        box_position(box, gl.constexpr(plan.axes[axis])) * plan.axes[axis].stride
        + tap_ranges[axis].offset
        + (a_tile if axis == halo_axis else 0)
        for axis in unrolled(plan.rank)
    ]


@gluon.jit
def _load_a_tiles(
    source: tma.tensor_descriptor,
    a_ring: Ring,
    stage: gl.tensor,
    job: Job,
    corners: gl.tuple,
    shifts: gl.tuple,
    channel: gl.tensor,
    plan: gl.constexpr,
) -> None:
    slot = begin_filling(a_ring, stage, plan.pipeline.stage_bytes)
    for a_tile in gl.static_range(len(corners)):
        buffer = a_ring.buffers.index(slot * plan.pipeline.stage_a_tiles + a_tile)
        load_a_tile(
            source, corners[a_tile], shifts, channel, a_ring.full.index(slot), buffer, job, plan
        )


@gluon.jit
def _load_b_tiles(
    weights: tma.tensor_descriptor,
    b_ring: Ring,
    stage: gl.tensor,
    job: Job,
    tap: gl.tensor,
    channel: gl.tensor,
    plan: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    halo: gl.constexpr = pipeline.halo
    if not pipeline.resident or stage * halo.b_tiles < pipeline.b_stages:
        for shared_tap in gl.static_range(gl.constexpr(halo.b_tiles)):
            count = stage * halo.b_tiles + shared_tap
            slot = begin_filling_b(b_ring, count, pipeline)
            own_tap = tap + shared_tap * halo.tap_step
            for part in gl.static_range(gl.constexpr(pipeline.b_loads)):
                column = job.first_column + part * pipeline.part_columns
                if pipeline.transposed_b:
                    place = [column, own_tap, channel]
                else:
                    place = [channel, own_tap, column]
                buffer = b_ring.buffers.index(slot * pipeline.b_parts + part)
                tma_load(weights, in_group(place, job, plan), b_ring.full.index(slot), buffer)
            pace_first_lap(count, plan)
