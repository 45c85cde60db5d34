"""Forward and backward data: slabs are boxes of the source's pixels, and panels are the filter."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from convtune.solvers.hopper.kernels.compat import tma_load, unrolled
from convtune.solvers.hopper.kernels.jobs import (
    Job,
    box_position,
    count_turns,
    in_group,
    job_of_turn,
    share_of_sum,
)
from convtune.solvers.hopper.kernels.overlap import follow_previous_launch
from convtune.solvers.hopper.kernels.ring import Ring, begin_filling, begin_filling_panel


class Reach(NamedTuple):
    """The taps of one axis that a job steps through: a `Phase`, less those in the padding."""

    taps: gl.tensor
    first_tap: gl.tensor
    offset: gl.tensor


@gluon.jit
def produce(
    source: tma.tensor_descriptor,
    weights: tma.tensor_descriptor,
    slabs: Ring,
    panels: Ring,
    plan: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    turns = count_turns(plan)
    follow_previous_launch()
    stage = 0
    for turn in range(turns):
        job = job_of_turn(turn, plan)
        reaches = [_reach(job, plan, axis) for axis in unrolled(plan.rank)]
        corners = [_source_corner(job, slab, plan) for slab in unrolled(pipeline.loaded_slabs)]
        first_block, end_block = share_of_sum(job, plan)
        counters = [gl.to_tensor(0) for _ in unrolled(plan.rank)]
        for _ in range(_count_taps(reaches)):
            tap, shifts = _tap_and_shifts(counters, reaches, plan)
            for block in range(first_block, end_block):
                channel = block * pipeline.block_k
                _load_slabs(source, slabs, stage, job, corners, shifts, channel, plan)
                _load_panels(weights, panels, stage, job, tap, channel, plan)
                stage += 1
            counters = _advance(counters, reaches)


@gluon.jit
def count_stages(job: Job, plan: gl.constexpr) -> Any:
    first_block, end_block = share_of_sum(job, plan)
    reaches = [_reach(job, plan, axis) for axis in unrolled(plan.rank)]
    return _count_taps(reaches) * (end_block - first_block)


@gluon.jit
def locate_result(job: Job, slab: gl.tensor, column: gl.tensor, plan: gl.constexpr) -> Any:
    return [
        box_position(slab, plan, axis) * plan.sweeps[axis].phase_count + _phase(job, plan, axis)
        for axis in unrolled(plan.rank)
    ] + [column]


@gluon.jit
def _phase(job: Job, plan: gl.constexpr, axis: gl.constexpr) -> Any:
    return job.phase // plan.sweeps[axis].phase_period % plan.sweeps[axis].phase_count


@gluon.jit
def _reach(job: Job, plan: gl.constexpr, axis: gl.constexpr) -> Reach:
    sweep: gl.constexpr = plan.sweeps[axis]
    phase = _phase(job, plan, axis)
    taps, first_tap, offset = 0, 0, 0
    for index in gl.static_range(gl.constexpr(sweep.phase_count)):
        taps = gl.where(phase == index, sweep.phases[index].taps, taps)
        first_tap = gl.where(phase == index, sweep.phases[index].first_tap, first_tap)
        offset = gl.where(phase == index, sweep.phases[index].offset, offset)
    if axis == plan.pipeline.halo.axis:
        # One stage serves them all.
        taps = 1
    elif sweep.skips_padding:
        lowest = box_position(job.first_slab, plan, axis)
        highest = lowest
        for slab in gl.static_range(1, gl.constexpr(plan.pipeline.tile_slabs)):
            position = box_position(job.first_slab + slab, plan, axis)
            lowest, highest = gl.minimum(lowest, position), gl.maximum(highest, position)
        before = gl.maximum(-((highest + sweep.box - 1) * sweep.stride + offset), 0)
        remaining = gl.maximum(sweep.source_size - (lowest * sweep.stride + offset), 0)
        skipped = gl.cdiv(before, sweep.spacing)
        taps = gl.maximum(gl.minimum(taps, gl.cdiv(remaining, sweep.spacing)) - skipped, 0)
        first_tap += skipped * sweep.tap_step
        offset += skipped * sweep.spacing
    return Reach(taps, first_tap, offset)


@gluon.jit
def _count_taps(reaches: gl.tuple) -> Any:
    taps = 1
    for axis in gl.static_range(len(reaches)):
        taps *= reaches[axis].taps
    return taps


@gluon.jit
def _advance(counters: gl.tuple, reaches: gl.tuple) -> Any:
    """The next tap, as on an odometer. Run-time counts would make a division slow."""
    advanced: gl.tuple = ()
    carry = 1
    for axis in gl.static_range(len(counters) - 1, -1, -1):
        counter = counters[axis] + carry
        wraps = counter == reaches[axis].taps
        advanced = (gl.where(wraps, 0, counter),) + advanced  # noqa: RUF005
        carry = wraps.to(gl.int32)
    return advanced


@gluon.jit
def _tap_and_shifts(counters: gl.tuple, reaches: gl.tuple, plan: gl.constexpr) -> Any:
    """A tap's index in the filter, and how far it moves a box on each axis."""
    tap = 0
    for axis in gl.static_range(gl.constexpr(plan.rank)):
        tap += reaches[axis].first_tap + counters[axis] * plan.sweeps[axis].tap_step
    return tap, [
        reaches[axis].offset + counters[axis] * plan.sweeps[axis].spacing
        for axis in unrolled(plan.rank)
    ]


@gluon.jit
def _source_corner(job: Job, slab: gl.constexpr, plan: gl.constexpr) -> Any:
    """With a halo, a stage's slabs are consecutive source rows, from the tile's first on."""
    halo_axis: gl.constexpr = plan.pipeline.halo.axis
    box = job.first_slab + (slab if halo_axis < 0 else 0)
    return [
        box_position(box, plan, axis) * plan.sweeps[axis].stride
        + (slab if axis == halo_axis else 0)
        for axis in unrolled(plan.rank)
    ]


@gluon.jit
def _load_slabs(
    source: tma.tensor_descriptor,
    slabs: Ring,
    stage: gl.tensor,
    job: Job,
    corners: gl.tuple,
    shifts: gl.tuple,
    channel: gl.tensor,
    plan: gl.constexpr,
) -> None:
    slot = begin_filling(slabs, stage, plan.pipeline.stage_bytes)
    for slab in gl.static_range(len(corners)):
        place = [corners[slab][axis] + shifts[axis] for axis in unrolled(plan.rank)] + [channel]
        buffer = slabs.buffers.index(slot * len(corners) + slab)
        tma_load(source, in_group(place, job, plan), slabs.filled.index(slot), buffer)


@gluon.jit
def _load_panels(
    weights: tma.tensor_descriptor,
    panels: Ring,
    stage: gl.tensor,
    job: Job,
    tap: gl.tensor,
    channel: gl.tensor,
    plan: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    halo: gl.constexpr = pipeline.halo
    if not pipeline.resident or stage * halo.panels < pipeline.panel_stages:
        for shared_tap in gl.static_range(gl.constexpr(halo.panels)):
            slot = begin_filling_panel(panels, stage * halo.panels + shared_tap, pipeline)
            if pipeline.transposed_panel:
                place = [job.first_column, tap + shared_tap * halo.tap_step, channel]
            else:
                place = [channel, tap + shared_tap * halo.tap_step, job.first_column]
            barrier, buffer = panels.filled.index(slot), panels.buffers.index(slot)
            tma_load(weights, in_group(place, job, plan), barrier, buffer)
