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
    box_corner,
    count_turns,
    in_group,
    job_of_turn,
    share_of,
)
from convtune.solvers.hopper.kernels.overlap import follow_previous_launch
from convtune.solvers.hopper.kernels.ring import Ring, begin_filling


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
        first_box, end_box = share_of(plan.boxes, job, plan)
        for box in range(first_box, end_box):
            corner = box_corner(box, plan)
            slot = begin_filling(slabs, stage, pipeline.slab_stage_bytes)
            for slab in gl.static_range(gl.constexpr(pipeline.tile_slabs)):
                place = in_group(_under_tap(corner, job.first_slab + slab, plan), job, plan)
                buffer = slabs.buffers.index(slot * pipeline.tile_slabs + slab)
                tma_load(x, place, slabs.filled.index(slot), buffer)
            slot = begin_filling(panels, stage, pipeline.panel_bytes)
            place = in_group(corner + [job.first_column], job, plan)  # noqa: RUF005
            tma_load(y, place, panels.filled.index(slot), panels.buffers.index(slot))
            stage += 1


@gluon.jit
def count_stages(job: Job, plan: gl.constexpr) -> Any:
    first_box, end_box = share_of(plan.boxes, job, plan)
    return end_box - first_box


@gluon.jit
def locate_result(job: Job, slab: gl.tensor, column: gl.tensor, plan: gl.constexpr) -> Any:
    tap, channel = _tap_and_channel(slab, plan)
    return [column, tap, channel]


@gluon.jit
def _tap_and_channel(slab: gl.tensor, plan: gl.constexpr) -> Any:
    return slab // plan.channel_blocks, slab % plan.channel_blocks * plan.pipeline.block_k


@gluon.jit
def _under_tap(corner: gl.tuple, slab: gl.tensor, plan: gl.constexpr) -> Any:
    """The place in x that a slab multiplies with the box of y at `corner`."""
    tap, channel = _tap_and_channel(slab, plan)
    return [_source_pixel(corner, tap, plan, axis) for axis in unrolled(plan.rank)] + [channel]


@gluon.jit
def _source_pixel(corner: gl.tuple, tap: gl.tensor, plan: gl.constexpr, axis: gl.constexpr) -> Any:
    sweep: gl.constexpr = plan.sweeps[axis]
    shift = tap // sweep.tap_step % sweep.phases[0].taps * sweep.spacing + sweep.phases[0].offset
    return corner[axis] * sweep.stride + shift
