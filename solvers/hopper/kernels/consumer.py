"""A warpgroup's work, the same in every direction: multiply what arrives, and store the result."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from convtune.solvers.hopper.kernels.compat import (
    sync_threads,
    tma_store,
    unrolled,
    wait_for_products,
)
from convtune.solvers.hopper.kernels.jobs import Job, count_turns, in_result, job_of_turn
from convtune.solvers.hopper.kernels.overlap import follow_previous_launch
from convtune.solvers.hopper.kernels.ring import Ring, release_previous, wait_until_filled
from convtune.solvers.hopper.plan import SLAB_ROWS

_ROWS = gl.constexpr(SLAB_ROWS)


@gluon.jit
def consume(
    result: tma.tensor_descriptor,
    slabs: Ring,
    panels: Ring,
    staging: gl.shared_memory_descriptor,
    batons: gl.shared_memory_descriptor,
    plan: gl.constexpr,
    direction: gl.constexpr,
    warpgroup: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    team: gl.constexpr = warpgroup % pipeline.teams
    own_slab: gl.constexpr = warpgroup // pipeline.teams * pipeline.slabs
    turns = count_turns(plan)
    follow_previous_launch()
    stage = 0
    for turn in range(turns):
        job = job_of_turn(turn, plan)
        end = stage + direction.count_stages(job, plan)
        if turn % pipeline.teams == team:
            own_turn = turn // pipeline.teams
            if pipeline.teams == 2:
                # Team 0 goes first: it starts on the parity that a new barrier has passed.
                mbarrier.wait(batons.index(team), (own_turn + 1 - team) & 1)
            sums = _multiply(slabs, panels, stage, end, own_slab, pipeline)
            if pipeline.teams == 2:
                sync_threads()
                mbarrier.arrive(batons.index(1 - team))
            sums = wait_for_products(sums, 0)
            _release_previous(slabs, panels, end, 0, end > stage, pipeline)
            _store_sums(result, staging, sums, job, own_turn, plan, direction, warpgroup)
        stage = end
    tma.store_wait(0)


@gluon.jit
def _multiply(
    slabs: Ring,
    panels: Ring,
    start: gl.tensor,
    end: gl.tensor,
    own_slab: gl.constexpr,
    pipeline: gl.constexpr,
) -> Any:
    """Starts the products of a range of stages. The last panel's are left running."""
    halo: gl.constexpr = pipeline.halo
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], pipeline.instruction_shape)
    zeros = gl.full((_ROWS, pipeline.block_n), 0, gl.float32, layout)
    sums = [hopper.warpgroup_mma_init(zeros) for _ in unrolled(pipeline.slabs)]
    for stage in range(start, end):
        slot = wait_until_filled(slabs, stage)
        for nth_panel in gl.static_range(gl.constexpr(halo.panels)):
            panel = _wait_for_panel(panels, stage * halo.panels + nth_panel, pipeline)
            operands = [
                _slab(slabs, slot, own_slab + slab, nth_panel, pipeline)
                for slab in unrolled(pipeline.slabs)
            ]
            sums = [
                hopper.warpgroup_mma(operands[slab], panel, sums[slab], is_async=True)
                for slab in unrolled(pipeline.slabs)
            ]
            if nth_panel == 0 or not pipeline.resident:
                earlier = wait_for_products(sums, pipeline.slabs)
                sums = [hopper.warpgroup_mma_init(partial) for partial in earlier]
                has_previous = (stage > start) | (nth_panel > 0)
                _release_previous(slabs, panels, stage, nth_panel, has_previous, pipeline)
    return sums


@gluon.jit
def _slab(
    slabs: Ring,
    slot: gl.tensor,
    nth_slab: gl.constexpr,
    nth_panel: gl.constexpr,
    pipeline: gl.constexpr,
) -> Any:
    row = nth_slab * pipeline.halo.slab_step + nth_panel * pipeline.halo.panel_step
    slab = slabs.buffers.index(slot * pipeline.loaded_slabs + row).reshape(
        [_ROWS, pipeline.block_k]
    )
    if pipeline.transposed_slabs:
        slab = slab.permute((1, 0))
    return slab


@gluon.jit
def _wait_for_panel(panels: Ring, count: gl.tensor, pipeline: gl.constexpr) -> Any:
    slot = count % pipeline.panel_stages
    if not pipeline.in_step:
        # A resident panel never leaves its first lap.
        wait_until_filled(panels, slot if pipeline.resident else count)
    panel = panels.buffers.index(slot)
    if pipeline.transposed_panel:
        panel = panel.reshape([pipeline.block_n, pipeline.block_k]).permute((1, 0))
    else:
        panel = panel.reshape([pipeline.block_k, pipeline.block_n])
    return panel


@gluon.jit
def _release_previous(
    slabs: Ring,
    panels: Ring,
    stage: gl.tensor,
    nth_panel: gl.constexpr,
    condition: gl.tensor,
    pipeline: gl.constexpr,
) -> None:
    """Frees what was last read by the products before those of this stage's `nth_panel`."""
    sync_threads()
    if nth_panel == 0:
        release_previous(slabs, stage, condition)
    if not pipeline.resident and not pipeline.in_step:
        release_previous(panels, stage * pipeline.halo.panels + nth_panel, condition)


@gluon.jit
def _store_sums(
    result: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    sums: gl.tuple,
    job: Job,
    own_turn: gl.tensor,
    plan: gl.constexpr,
    direction: gl.constexpr,
    warpgroup: gl.constexpr,
) -> None:
    """Chunk by chunk, through this warpgroup's staging buffers in turn."""
    pipeline: gl.constexpr = plan.pipeline
    first_slab = job.first_slab + warpgroup // pipeline.teams * pipeline.slabs
    first_buffer = warpgroup * pipeline.store_buffers
    for slab in gl.static_range(gl.constexpr(pipeline.slabs)):
        chunks = _split_columns(sums[slab].to(result.dtype), pipeline.store_columns)
        for chunk in gl.static_range(gl.constexpr(pipeline.slab_chunks)):
            column = job.first_column + chunk * pipeline.store_columns
            place = direction.locate_result(job, first_slab + slab, column, plan)
            stored = (own_turn * pipeline.slabs + slab) * pipeline.slab_chunks + chunk
            buffer = staging.index(first_buffer + stored % pipeline.store_buffers)
            _store(result, in_result(place, job, plan), chunks[chunk], buffer, pipeline)


@gluon.jit
def _split_columns(block: gl.tensor, width: gl.constexpr) -> Any:
    """Each thread keeps the values that it has, so this moves no data."""
    if block.shape[1] == width:
        chunks = (block,)
    else:
        left, right = block.reshape(_ROWS, 2, block.shape[1] // 2).permute(0, 2, 1).split()
        chunks = _split_columns(left, width) + _split_columns(right, width)
    return chunks


@gluon.jit
def _store(
    result: tma.tensor_descriptor,
    place: gl.tuple,
    chunk: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    pipeline: gl.constexpr,
) -> None:
    if pipeline.transposed_slabs:
        chunk = chunk.permute(1, 0)
    tma.store_wait(pipeline.store_buffers - 1)
    sync_threads()
    buffer.reshape(chunk.shape).store(chunk)
    hopper.fence_async_shared()
    sync_threads()
    tma_store(result, place, buffer)
