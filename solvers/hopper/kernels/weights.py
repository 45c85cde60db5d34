"""Backward weights: slabs are blocks of x's channels under a tap, and panels are boxes of y.

A tile's slabs may lie under different taps, so one load of y serves several even when x has few
channels.
"""

from typing import Any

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


@gluon.jit
def produce(
    x: tma.tensor_descriptor,
    y: tma.tensor_descriptor,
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
        first_part, end_part = share_of_sum(job, plan)
        for part in range(first_part, end_part):
            first_box = part * pipeline.halo.panels
            corner = [box_position(first_box, plan, axis) for axis in unrolled(plan.rank)]
            _load_slabs(x, slabs, stage, job, corner, plan)
            _load_panels(y, panels, stage, job, corner, plan)
            stage += 1


@gluon.jit
def count_stages(job: Job, plan: gl.constexpr) -> Any:
    first_part, end_part = share_of_sum(job, plan)
    return end_part - first_part


@gluon.jit
def locate_result(job: Job, slab: gl.tensor, column: gl.tensor, plan: gl.constexpr) -> Any:
    tap, channel = _tap_and_channel(slab, plan)
    return [column, tap, channel]


@gluon.jit
def _tap_and_channel(slab: gl.tensor, plan: gl.constexpr) -> Any:
    """Slabs count the halo's taps fastest, then the channel blocks, then the other taps."""
    halo: gl.constexpr = plan.pipeline.halo
    halo_taps: gl.constexpr = 1 if halo.axis < 0 else plan.pipeline.tile_slabs
    block = slab // halo_taps % plan.channel_blocks
    other = slab // halo_taps // plan.channel_blocks
    slower, faster = other // halo.tap_step, other % halo.tap_step
    tap = (slower * halo_taps + slab % halo_taps) * halo.tap_step + faster
    return tap, block * plan.pipeline.block_k


@gluon.jit
def _load_slabs(
    x: tma.tensor_descriptor,
    slabs: Ring,
    stage: gl.tensor,
    job: Job,
    corner: gl.tuple,
    plan: gl.constexpr,
) -> None:
    """With a halo, they are consecutive rows of x, from the one under the tile's first tap on."""
    pipeline: gl.constexpr = plan.pipeline
    slot = begin_filling(slabs, stage, pipeline.stage_bytes)
    for slab in gl.static_range(gl.constexpr(pipeline.loaded_slabs)):
        own_tap = job.first_slab + (slab if pipeline.halo.axis < 0 else 0)
        tap, channel = _tap_and_channel(own_tap, plan)
        place = [
            _under_tap(corner[axis], tap, plan, axis) + (slab if axis == pipeline.halo.axis else 0)
            for axis in unrolled(plan.rank)
        ] + [channel]
        buffer = slabs.buffers.index(slot * pipeline.loaded_slabs + slab)
        tma_load(x, in_group(place, job, plan), slabs.filled.index(slot), buffer)


@gluon.jit
def _under_tap(position: gl.tensor, tap: gl.tensor, plan: gl.constexpr, axis: gl.constexpr) -> Any:
    sweep: gl.constexpr = plan.sweeps[axis]
    shift = tap // sweep.tap_step % sweep.phases[0].taps * sweep.spacing + sweep.phases[0].offset
    return position * sweep.stride + shift


@gluon.jit
def _load_panels(
    y: tma.tensor_descriptor,
    panels: Ring,
    stage: gl.tensor,
    job: Job,
    corner: gl.tuple,
    plan: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    halo: gl.constexpr = pipeline.halo
    for row in gl.static_range(gl.constexpr(halo.panels)):
        slot = begin_filling_panel(panels, stage * halo.panels + row, pipeline)
        place = [
            corner[axis] + (row if axis == halo.axis else 0) for axis in unrolled(plan.rank)
        ] + [job.first_column]
        barrier, buffer = panels.filled.index(slot), panels.buffers.index(slot)
        tma_load(y, in_group(place, job, plan), barrier, buffer)
