"""From a warpgroup's sums to the result: the epilogue, then TMA stores, chunk by chunk.

A chunk leaves through a staging buffer. With an `add` step, that chunk of `add` has landed in the
same buffer beforehand. No other job touches its elements, so `add` may be the result itself.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from convtune.solvers.hopper.kernels.jobs import Job, in_result
from convtune.solvers.hopper.kernels.ring import (
    allocate_barriers,
    allocate_boxes,
    as_matrix,
    init_barrier,
)
from convtune.solvers.hopper.kernels.statistics import merge_box
from convtune.solvers.shared.epilogue_kernels import apply_steps
from convtune.solvers.shared.epilogue_staging import (
    allocate_per_channel,
    fetch_per_channel,
    read_per_channel,
)
from convtune.solvers.shared.gluon import (
    split_columns,
    sums_layout,
    sync_threads,
    tma_load,
    tma_store,
)


class Staging(NamedTuple):
    """Each warpgroup has its share of all three."""

    buffers: gl.shared_memory_descriptor
    per_channel: gl.shared_memory_descriptor
    add_barriers: gl.shared_memory_descriptor


@gluon.constexpr_function
def tile_layout(columns: int, pipeline: Any) -> Any:
    return sums_layout(min(columns, pipeline.instruction_columns), pipeline.instruction_depth)


@gluon.jit
def allocate_staging(
    result: tma.tensor_descriptor,
    scale: gl.tensor,
    bias: gl.tensor,
    add: tma.tensor_descriptor,
    pipeline: gl.constexpr,
) -> Staging:
    """What the epilogue does not need is left as another name for the buffers."""
    buffers = allocate_boxes(result, pipeline.warpgroups * pipeline.staged_chunks)
    per_channel, add_barriers = buffers, buffers
    if scale is not None or bias is not None:
        dtype: gl.constexpr = gl.int32 if pipeline.is_integer else gl.float32
        per_channel = allocate_per_channel(pipeline.warpgroups, pipeline.staged_channels, dtype)
    if add is not None:
        add_barriers = allocate_barriers(pipeline.warpgroups)
        for warpgroup in gl.static_range(gl.constexpr(pipeline.warpgroups)):
            init_barrier(add_barriers, warpgroup, 1)
    return Staging(buffers, per_channel, add_barriers)


@gluon.jit
def fetch_columns(operand: gl.tensor, job: Job, plan: gl.constexpr, epilogue: gl.constexpr) -> Any:
    group_start = job.group * epilogue.group_channels
    end = group_start + epilogue.group_channels
    first = group_start + job.first_column
    return fetch_per_channel(operand, first, end, plan.pipeline.staged_channels)


@gluon.jit
def fetch_add(
    add: tma.tensor_descriptor,
    staging: Staging,
    job: Job,
    own_turn: gl.tensor,
    plan: gl.constexpr,
    direction: gl.constexpr,
    warpgroup: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    barrier = staging.add_barriers.index(warpgroup)
    tma.store_wait(pipeline.staged_chunks - pipeline.job_chunks)
    sync_threads()
    mbarrier.expect(barrier, pipeline.job_chunks * pipeline.chunk_bytes)
    for chunk in gl.static_range(gl.constexpr(pipeline.job_chunks)):
        place, buffer = _locate_chunk(staging, job, own_turn, chunk, plan, direction, warpgroup)
        tma_load(add, place, barrier, buffer)


@gluon.jit
def store_sums(
    result: tma.tensor_descriptor,
    scale: gl.tensor,
    bias: gl.tensor,
    add: tma.tensor_descriptor,
    staging: Staging,
    sums: gl.tuple,
    moments: gl.tuple,
    job: Job,
    own_turn: gl.tensor,
    plan: gl.constexpr,
    epilogue: gl.constexpr,
    direction: gl.constexpr,
    warpgroup: gl.constexpr,
) -> Any:
    """Returns `moments`, with what was stored merged into them."""
    pipeline: gl.constexpr = plan.pipeline
    width: gl.constexpr = pipeline.store_columns
    parts: gl.constexpr = pipeline.b_parts
    if add is not None:
        mbarrier.wait(staging.add_barriers.index(warpgroup), own_turn & 1)
    for a_tile in gl.static_range(gl.constexpr(pipeline.a_tiles)):
        chunks: gl.tuple = ()
        for part in gl.static_range(a_tile * parts, (a_tile + 1) * parts):
            chunks += split_columns(
                sums[part] if len(epilogue.steps) > 0 else sums[part].to(result.dtype), width
            )
        for nth in gl.static_range(gl.constexpr(pipeline.store_chunks)):
            place, buffer = _locate_chunk(
                staging,
                job,
                own_turn,
                a_tile * pipeline.store_chunks + nth,
                plan,
                direction,
                warpgroup,
            )
            chunk = chunks[nth]
            if pipeline.swaps_operands:
                chunk = chunk.permute(1, 0)
            tile = as_matrix(buffer, chunk.shape[0], chunk.shape[1], pipeline.transposed_result)
            if len(epilogue.steps) > 0:
                chunk = _apply_epilogue(
                    chunk, nth * width, scale, bias, add, staging, tile, epilogue, warpgroup
                ).to(result.dtype)
            if add is None:
                tma.store_wait(pipeline.staged_chunks - 1)
            sync_threads()
            tile.store(chunk)
            hopper.fence_async_shared()
            sync_threads()
            tma_store(result, place, buffer)
            if pipeline.takes_moments:
                # They go round, so that the next chunk's come first.
                moments = moments[1:] + [merge_box(moments[0], tile, place, plan)]  # noqa: RUF005
    return moments


@gluon.jit
def _apply_epilogue(
    chunk: gl.tensor,
    column: gl.constexpr,
    scale: gl.tensor,
    bias: gl.tensor,
    add: tma.tensor_descriptor,
    staging: Staging,
    tile: gl.shared_memory_descriptor,
    epilogue: gl.constexpr,
    warpgroup: gl.constexpr,
) -> Any:
    layout: gl.constexpr = chunk.type.layout
    width: gl.constexpr = chunk.shape[1]
    return apply_steps(
        chunk,
        read_per_channel(scale, staging.per_channel, 2 * warpgroup, column, width, layout),
        read_per_channel(bias, staging.per_channel, 2 * warpgroup + 1, column, width, layout),
        0 if add is None else tile.load(layout),
        epilogue,
    )


@gluon.jit
def _locate_chunk(
    staging: Staging,
    job: Job,
    own_turn: gl.tensor,
    chunk: gl.constexpr,
    plan: gl.constexpr,
    direction: gl.constexpr,
    warpgroup: gl.constexpr,
) -> Any:
    """Its place in the result, and its buffer. A warpgroup takes its buffers in turn."""
    pipeline: gl.constexpr = plan.pipeline
    first_a_tile = job.first_a_tile + warpgroup // pipeline.teams * pipeline.a_tiles
    a_tile = first_a_tile + chunk // pipeline.store_chunks
    offset: gl.constexpr = chunk % pipeline.store_chunks * pipeline.store_columns
    place = direction.locate_result(job, a_tile, offset, plan)
    slot = (own_turn * pipeline.job_chunks + chunk) % pipeline.staged_chunks
    buffer = staging.buffers.index(warpgroup * pipeline.staged_chunks + slot)
    return in_result(place, job, plan), buffer
