"""A consumer warpgroup: multiplies each job's stages as they arrive, and stores the result."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from convtune.solvers.hopper.kernels.ring import Ring, as_matrix, release_previous, wait_until_full
from convtune.solvers.planar.kernels.jobs import Job, corner_of, count_turns, job_of_turn, runs_on
from convtune.solvers.planar.kernels.planes import ROWS
from convtune.solvers.planar.kernels.storing import (
    end_share,
    fetch_columns,
    prefetch_add,
    start_share,
    store_sums,
)
from convtune.solvers.planar.kernels.windows import gather_slab
from convtune.solvers.shared.epilogue_staging import stage_per_channel
from convtune.solvers.shared.gluon import sums_layout, sync_threads, unrolled, wait_for_products
from convtune.solvers.shared.overlap import follow_previous_launch


@gluon.jit
def consume(
    result: gl.tensor,
    scale: gl.tensor,
    bias: gl.tensor,
    add: gl.tensor,
    shares: gl.tensor,
    a_ring: Ring,
    b_ring: Ring,
    store_buffers: gl.shared_memory_descriptor,
    per_channel: gl.shared_memory_descriptor,
    order_barriers: gl.shared_memory_descriptor,
    plan: gl.constexpr,
    epilogue: gl.constexpr,
    warpgroup: gl.constexpr,
) -> None:
    team: gl.constexpr = warpgroup % plan.teams
    first_slab: gl.constexpr = warpgroup // plan.teams * plan.slabs
    follow_previous_launch()
    stage = 0
    moments = start_share(plan)
    for turn in range(count_turns(plan)):
        job = job_of_turn(turn, plan)
        end = stage + job.end_part - job.first_part
        if plan.cut_jobs > 0 and not runs_on(job, warpgroup):
            for passed in range(stage, end):
                wait_until_full(a_ring, passed)
                _release_tiles(a_ring, b_ring, passed + 1, True, plan)
        elif turn % plan.teams == team:
            # The epilogue's operands travel while the products run.
            scales = fetch_columns(scale, job, plan)
            biases = fetch_columns(bias, job, plan)
            if add is not None:
                prefetch_add(add, job, first_slab, plan)
            if plan.teams == 2:
                # Team 0 goes first: it starts on the parity that a new barrier has passed.
                mbarrier.wait(order_barriers.index(team), (turn // 2 + 1 - team) & 1)
            if plan.window is None:
                sums = _multiply_tiles(a_ring, b_ring, stage, end, first_slab, plan)
            else:
                sums = _multiply_windows(a_ring, b_ring, job, stage, first_slab, plan)
            if plan.teams == 2:
                sync_threads()
                mbarrier.arrive(order_barriers.index(1 - team))
            if plan.window is None:
                sums = wait_for_products(sums, 0)
                _release_tiles(a_ring, b_ring, end, True, plan)
            stage_per_channel(scale, scales, per_channel, 2 * warpgroup)
            stage_per_channel(bias, biases, per_channel, 2 * warpgroup + 1)
            moments = store_sums(
                result,
                scale,
                bias,
                add,
                store_buffers,
                per_channel,
                sums,
                moments,
                job,
                plan,
                epilogue,
                warpgroup,
            )
        stage = end
    if shares is not None:
        end_share(shares, moments, plan, warpgroup)


@gluon.jit
def _multiply_tiles(
    a_ring: Ring,
    b_ring: Ring,
    start: gl.tensor,
    end: gl.tensor,
    first_slab: gl.constexpr,
    plan: gl.constexpr,
) -> Any:
    """Under a pointwise filter, a stage is one step. The last one's products are left running."""
    sums = [hopper.warpgroup_mma_init(zeros) for zeros in _no_sums(plan)]
    for stage in range(start, end):
        slot = wait_until_full(a_ring, stage)
        b_tile = _wait_for_b_tile(b_ring, stage, plan)
        # The producer does not see its copies land, so it cannot fence them itself.
        hopper.fence_async_shared()
        sums = [
            hopper.warpgroup_mma(
                _a_tile(a_ring, slot, first_slab + slab, plan), b_tile, sums[slab], is_async=True
            )
            for slab in unrolled(plan.slabs)
        ]
        sums = [hopper.warpgroup_mma_init(each) for each in wait_for_products(sums, plan.slabs)]
        _release_tiles(a_ring, b_ring, stage, stage > start, plan)
    return sums


@gluon.jit
def _multiply_windows(
    a_ring: Ring,
    b_ring: Ring,
    job: Job,
    stage: gl.tensor,
    first_slab: gl.constexpr,
    plan: gl.constexpr,
) -> Any:
    """ptxas serialises all products if one that reads registers runs on into a loop's next turn."""
    layout: gl.constexpr = sums_layout(plan.block_n)
    sums = _no_sums(plan)
    for part in range(job.first_part, job.end_part):
        corner = corner_of(job, part, plan)
        slot = wait_until_full(a_ring, stage)
        if plan.is_weights:
            hopper.fence_async_shared()
        for step in range(plan.steps):
            running = [hopper.warpgroup_mma_init(each) for each in sums]
            b_tile = _wait_for_b_tile(b_ring, stage * plan.steps + step, plan)
            for slab in gl.static_range(first_slab, first_slab + plan.slabs):
                if slab - first_slab > plan.running_slabs:
                    earlier = wait_for_products(running, plan.running_slabs)
                    running = [hopper.warpgroup_mma_init(each) for each in earlier]
                a_tile = gather_slab(corner, slot, step, slab, b_tile.dtype, layout, plan)
                product = hopper.warpgroup_mma(a_tile, b_tile, running[0], is_async=True)
                # They go round, so that the next slab's come first.
                running = running[1:] + [product]  # noqa: RUF005
            sums = wait_for_products(running, 0)
            if not plan.is_weights and not plan.resident:
                sync_threads()
                release_previous(b_ring, stage * plan.steps + step + 1, True)
        stage += 1
        sync_threads()
        release_previous(a_ring, stage, True)
    return sums


@gluon.jit
def _no_sums(plan: gl.constexpr) -> Any:
    zeros = gl.full((ROWS, plan.block_n), 0, gl.float32, sums_layout(plan.block_n))
    return [zeros for _ in unrolled(plan.slabs)]


@gluon.jit
def _a_tile(a_ring: Ring, slot: gl.tensor, slab: gl.constexpr, plan: gl.constexpr) -> Any:
    a_tile = a_ring.buffers.index(slot * (plan.rows // ROWS) + slab)
    if not plan.is_weights:
        a_tile = a_tile.permute((1, 0))
    return a_tile


@gluon.jit
def _wait_for_b_tile(b_ring: Ring, count: gl.tensor, plan: gl.constexpr) -> Any:
    slot = count % plan.b_tiles
    if not plan.is_weights:
        # A resident B tile never leaves its first lap.
        wait_until_full(b_ring, slot if plan.resident else count)
    depth: gl.constexpr = ROWS if plan.is_weights else plan.block_c
    return as_matrix(b_ring.buffers.index(slot), depth, plan.block_n, not plan.is_backward)


@gluon.jit
def _release_tiles(
    a_ring: Ring, b_ring: Ring, stage: gl.tensor, condition: gl.tensor, plan: gl.constexpr
) -> None:
    """Frees those of the stage before this one."""
    sync_threads()
    release_previous(a_ring, stage, condition)
    if not plan.is_weights and not plan.resident:
        release_previous(b_ring, stage, condition)
