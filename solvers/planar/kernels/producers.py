"""The producers. Threads load the channels-first operands, and TMA the packed filter."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from convtune.solvers.hopper.kernels.ring import Ring, begin_filling, wait_until_empty
from convtune.solvers.planar.kernels.jobs import (
    Corner,
    Job,
    corner_of,
    count_turns,
    job_of_turn,
    runs_on,
)
from convtune.solvers.planar.kernels.planes import ROWS, copy_tile
from convtune.solvers.planar.kernels.windows import finish_loading, prefetch_window, start_loading
from convtune.solvers.shared.gluon import sync_threads, tma_load
from convtune.solvers.shared.overlap import follow_previous_launch


@gluon.jit
def load_stages(
    source: gl.tensor, b_source: gl.tensor, a_ring: Ring, b_ring: Ring, plan: gl.constexpr
) -> None:
    """Unless a warp of their own does, it loads the B tiles too."""
    if plan.has_filter_warp:
        _prefetch_stage(source, 0, job_of_turn(0, plan).first_part, plan)
    follow_previous_launch()
    stage = 0
    for turn in range(count_turns(plan)):
        job = job_of_turn(turn, plan)
        for part in range(job.first_part, job.end_part):
            corner, slot = corner_of(job, part, plan), stage % plan.stages
            if plan.window is not None:
                pieces = start_loading(source, job.group, corner, plan)
            if plan.has_filter_warp:
                is_last = part + 1 == job.end_part
                upcoming = gl.where(is_last, job_of_turn(turn + 1, plan).first_part, part + 1)
                _prefetch_stage(source, turn + is_last.to(gl.int32), upcoming, plan)
            wait_until_empty(a_ring, stage)
            if plan.is_weights:
                _copy_b_tiles(b_source, b_ring, slot, job, corner, plan)
            elif plan.window is None:  # noqa: SIM102
                if not plan.resident or turn == 0:
                    _load_b_tile(b_source, b_ring, stage, job, corner.channel, corner.tap, plan)
            if plan.window is None:
                _copy_a_tiles(source, a_ring, slot, job, corner, plan)
            else:
                finish_loading(pieces, source, job.group, corner, slot, plan)
            if not plan.has_filter_warp:
                # The barrier now also waits for this thread's copies.
                async_copy.mbarrier_arrive(a_ring.full.index(slot))
                if plan.tiled.vector == 1:
                    hopper.fence_async_shared()
            sync_threads()
            mbarrier.arrive(a_ring.full.index(slot))
            stage += 1


@gluon.jit
def _prefetch_stage(
    source: gl.tensor, turn: gl.tensor, part: gl.tensor, plan: gl.constexpr
) -> None:
    job = job_of_turn(turn, plan)
    prefetch_window(source, job.group, corner_of(job, part, plan), turn < count_turns(plan), plan)


@gluon.jit
def _copy_b_tiles(
    y: gl.tensor, b_ring: Ring, slot: gl.tensor, job: Job, corner: Corner, plan: gl.constexpr
) -> None:
    planes: gl.constexpr = plan.tiled
    for step in gl.static_range(gl.constexpr(plan.steps)):
        buffer = b_ring.buffers.index(slot * plan.steps + step)
        pixel = corner.pixel + step * ROWS
        copy_tile(buffer, y, planes, job.group, pixel, job.first_column, plan.block_n)


@gluon.jit
def _copy_a_tiles(
    source: gl.tensor, a_ring: Ring, slot: gl.tensor, job: Job, corner: Corner, plan: gl.constexpr
) -> None:
    slabs: gl.constexpr = plan.rows // ROWS
    for nth in gl.static_range(slabs):
        pixel = corner.pixel + (0 if plan.is_weights else nth * ROWS)
        channel = corner.channel + (nth * ROWS if plan.is_weights else 0)
        buffer = a_ring.buffers.index(slot * slabs + nth)
        if plan.cut_jobs == 0 or runs_on(job, nth // plan.slabs):
            copy_tile(
                buffer, source, gl.constexpr(plan.source), job.group, pixel, channel, plan.block_c
            )


@gluon.jit
def load_filter(weights: tma.tensor_descriptor, b_ring: Ring, plan: gl.constexpr) -> None:
    follow_previous_launch()
    count = 0
    for turn in range(1 if plan.resident else count_turns(plan)):
        job = job_of_turn(turn, plan)
        for part in range(job.first_part, job.end_part):
            corner = corner_of(job, part, plan)
            for tap in range(corner.tap, corner.tap + plan.steps):
                _load_b_tile(weights, b_ring, count, job, corner.channel, tap, plan)
                count += 1


@gluon.jit
def _load_b_tile(
    weights: tma.tensor_descriptor,
    b_ring: Ring,
    count: gl.tensor,
    job: Job,
    channel: gl.tensor,
    tap: gl.tensor,
    plan: gl.constexpr,
) -> None:
    slot = begin_filling(b_ring, count, plan.b_tile_bytes)
    if plan.is_backward:
        place = [job.group, channel, plan.taps - 1 - tap, job.first_column]
    else:
        place = [job.group, job.first_column, tap, channel]
    tma_load(weights, place, b_ring.full.index(slot), b_ring.buffers.index(slot))
