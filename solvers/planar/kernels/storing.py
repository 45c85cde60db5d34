"""From a warpgroup's sums to the result: the epilogue, then a transposition, chunk by chunk."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.planar.kernels.jobs import Job, corner_of, job_of_turn
from convtune.solvers.planar.kernels.planes import (
    ROWS,
    locate_tile,
    prefetch_tile,
    slab_layout,
    vector_starts,
)
from convtune.solvers.shared.epilogue_kernels import apply_steps
from convtune.solvers.shared.epilogue_moments import (
    merge_tile,
    no_moments,
    row_numbers,
    store_moments,
)
from convtune.solvers.shared.epilogue_staging import fetch_per_channel, read_per_channel
from convtune.solvers.shared.gluon import split_columns, sums_layout, unrolled


@gluon.jit
def fetch_columns(operand: gl.tensor, job: Job, plan: gl.constexpr) -> Any:
    group_start = job.group * plan.result.channels
    end = group_start + plan.result.channels
    return fetch_per_channel(operand, group_start + job.first_column, end, plan.block_n)


@gluon.jit
def prefetch_add(add: gl.tensor, job: Job, first_slab: gl.constexpr, plan: gl.constexpr) -> None:
    planes: gl.constexpr = plan.result
    first = job.row_tile * plan.rows + first_slab * ROWS
    prefetch_tile(
        add, planes, job.group, first, job.first_column, plan.slabs * ROWS, plan.block_n, True
    )


@gluon.jit
def store_sums(
    result: gl.tensor,
    scale: gl.tensor,
    bias: gl.tensor,
    add: gl.tensor,
    buffers: gl.shared_memory_descriptor,
    per_channel: gl.shared_memory_descriptor,
    sums: gl.tuple,
    moments: gl.tuple,
    job: Job,
    plan: gl.constexpr,
    epilogue: gl.constexpr,
    warpgroup: gl.constexpr,
) -> Any:
    """Returns `moments`, with what was stored merged into them.

    Each element of `add` is read before the result's is written, so they may be one tensor.
    """
    width: gl.constexpr = plan.store_columns
    layout: gl.constexpr = sums_layout(width)
    stored: gl.constexpr = slab_layout(plan.result.vector)
    first_slab: gl.constexpr = warpgroup // plan.teams * plan.slabs
    buffer = buffers.index(warpgroup)
    result += job.split * plan.result_elements
    if add is not None:
        upcoming = _load_add(add, job, first_slab, 0, plan)
    for slab in gl.static_range(len(sums)):
        chunks = split_columns(sums[slab], width)
        for nth in gl.static_range(len(chunks)):
            added = 0
            if add is not None:
                buffer.store(upcoming.permute(1, 0))
                if nth + 1 < len(chunks):
                    upcoming = _load_add(add, job, first_slab + slab, nth + 1, plan)
                elif slab + 1 < len(sums):
                    upcoming = _load_add(add, job, first_slab + slab + 1, 0, plan)
                added = buffer.permute((1, 0)).load(layout)
            chunk = apply_steps(
                gl.convert_layout(chunks[nth], layout, assert_trivial=True),
                read_per_channel(scale, per_channel, 2 * warpgroup, nth * width, width, layout),
                read_per_channel(bias, per_channel, 2 * warpgroup + 1, nth * width, width, layout),
                added,
                epilogue,
            )
            if plan.splits > 1:
                # Partial sums are so wide that they fill sectors as they lie in registers.
                pointers, exists = _locate_chunk(result, job, first_slab + slab, nth, layout, plan)
                gl.store(pointers, chunk, exists)
            else:
                buffer.store(chunk.to(buffer.dtype).permute(1, 0))
                pointers, exists = _locate_chunk(result, job, first_slab + slab, nth, stored, plan)
                gl.store(pointers, buffer.permute((1, 0)).load(stored), exists)
            if plan.shares > 0:
                # They go round, so that the next chunk's come first.
                merged = _merge_chunk(moments[0], buffer, job, first_slab + slab, plan)
                moments = moments[1:] + [merged]  # noqa: RUF005
    return moments


@gluon.jit
def start_share(plan: gl.constexpr) -> Any:
    """Moments for each chunk of a tile's columns, or none if the launch takes none."""
    chunks: gl.constexpr = plan.block_n // plan.store_columns if plan.shares > 0 else 0
    return [no_moments(plan.store_columns) for _ in unrolled(chunks)]


@gluon.jit
def end_share(
    shares: gl.tensor, moments: gl.tuple, plan: gl.constexpr, warpgroup: gl.constexpr
) -> None:
    """All of a program's jobs have had the same columns."""
    share = gl.program_id(0) // plan.column_blocks * plan.warpgroups + warpgroup
    for nth in gl.static_range(len(moments)):
        first = job_of_turn(0, plan).first_column + nth * plan.store_columns
        store_moments(shares, plan.shares, share, moments[nth], first, plan.result.channels)


@gluon.jit
def _merge_chunk(
    moments: gl.tuple,
    buffer: gl.shared_memory_descriptor,
    job: Job,
    slab: gl.constexpr,
    plan: gl.constexpr,
) -> Any:
    rows = gl.minimum(
        gl.maximum(plan.result.pixels - job.row_tile * plan.rows - slab * ROWS, 0), ROWS
    )
    exists = row_numbers(ROWS) < rows if plan.result.pixels % ROWS != 0 else None
    return merge_tile(moments, buffer.permute((1, 0)), rows, exists)


@gluon.jit
def _load_add(
    add: gl.tensor, job: Job, slab: gl.constexpr, nth: gl.constexpr, plan: gl.constexpr
) -> Any:
    pointers, exists = _locate_chunk(add, job, slab, nth, slab_layout(plan.result.vector), plan)
    return gl.load(pointers, exists, other=0.0)


@gluon.jit
def _locate_chunk(
    tensor: gl.tensor,
    job: Job,
    slab: gl.constexpr,
    nth: gl.constexpr,
    layout: gl.constexpr,
    plan: gl.constexpr,
) -> Any:
    corner = corner_of(job, job.first_part, plan)
    rows = slab * ROWS + vector_starts(ROWS, gl.constexpr(plan.result), layout)
    if plan.is_weights:
        tap, channel = corner.tap + rows // plan.block_c, corner.channel + rows % plan.block_c
        places = gl.where(channel < plan.source.channels, tap * plan.source.channels + channel, -1)
    else:
        places = corner.pixel + rows
    column = job.first_column + nth * plan.store_columns
    return locate_tile(
        tensor,
        gl.constexpr(plan.result),
        job.group,
        places,
        column,
        plan.store_columns,
        plan.block_n,
        layout,
    )
