"""From a program's turn to its job, and from a part of a job's sum to the data that it takes."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class Job(NamedTuple):
    row_tile: gl.tensor
    first_column: gl.tensor
    group: gl.tensor
    split: gl.tensor
    first_part: gl.tensor
    end_part: gl.tensor
    warpgroup: gl.tensor
    """The only one that this program runs it on, or negative for all."""


class Corner(NamedTuple):
    """The first of a stage's tiled pixels, of its source's channels, and of its taps."""

    pixel: gl.tensor
    channel: gl.tensor
    tap: gl.tensor


@gluon.jit
def count_turns(plan: gl.constexpr) -> Any:
    return gl.cdiv(
        plan.jobs + plan.cut_jobs * (plan.warpgroups - 1) - gl.program_id(0), plan.programs
    )


@gluon.jit
def job_of_turn(turn: gl.tensor, plan: gl.constexpr) -> Job:
    number = gl.program_id(0) + turn * plan.programs
    warpgroup = gl.to_tensor(-1)
    if plan.cut_jobs > 0:
        past_whole = number - (plan.jobs - plan.cut_jobs)
        warpgroup = gl.where(past_whole < 0, -1, gl.maximum(past_whole, 0) // plan.cut_jobs)
        number -= gl.maximum(warpgroup, 0) * plan.cut_jobs
    outer = number // (plan.column_blocks * plan.row_tiles)
    split = outer // plan.groups % plan.splits
    least: gl.constexpr = plan.parts // plan.splits
    longer: gl.constexpr = plan.parts % plan.splits
    return Job(
        number // plan.column_blocks % plan.row_tiles,
        number % plan.column_blocks * plan.block_n,
        outer % plan.groups,
        split,
        split * least + gl.minimum(split, longer),
        (split + 1) * least + gl.minimum(split + 1, longer),
        warpgroup,
    )


@gluon.jit
def runs_on(job: Job, warpgroup: gl.constexpr) -> Any:
    return (job.warpgroup < 0) | (job.warpgroup == warpgroup)


@gluon.jit
def corner_of(job: Job, part: gl.tensor, plan: gl.constexpr) -> Corner:
    """What one direction tiles, the other sums."""
    pixel_block = part if plan.is_weights else job.row_tile
    filter_block = job.row_tile if plan.is_weights else part
    return Corner(
        pixel_block * plan.stage_pixels,
        filter_block // plan.tap_runs * plan.block_c,
        filter_block % plan.tap_runs * plan.stage_taps,
    )
