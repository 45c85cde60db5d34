"""The `stats` step: which of a box's rows count, and where a warpgroup leaves its moments."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.hopper.kernels.jobs import Job, in_stored_order
from convtune.solvers.hopper.pipeline import A_TILE_ROWS
from convtune.solvers.shared.epilogue_moments import (
    Moments,
    merge_tile,
    no_moments,
    row_numbers,
    store_moments,
)
from convtune.solvers.shared.gluon import unrolled

_ROWS = gl.constexpr(A_TILE_ROWS)


@gluon.jit
def start_share(pipeline: gl.constexpr) -> Any:
    """Moments for each chunk of a tile's columns, or none if the launch takes none."""
    chunks: gl.constexpr = pipeline.store_chunks if pipeline.takes_moments else 0
    return [no_moments(pipeline.store_columns) for _ in unrolled(chunks)]


@gluon.jit
def merge_box(
    moments: Moments, tile: gl.shared_memory_descriptor, place: gl.tuple, plan: gl.constexpr
) -> Moments:
    """Rows that overhang the result hold sums like any other. TMA drops them, and so must this."""
    axes: gl.constexpr = plan.box_axes
    place = in_stored_order(place, plan)
    rows, exists = 1, None
    for axis in gl.static_range(len(axes)):
        inside = _rows_inside(place[len(place) - 1 - len(axes) + axis], gl.constexpr(axes[axis]))
        rows *= inside
        if axes[axis].cuts_boxes:
            is_inside = row_numbers(_ROWS) // plan.box_strides[axis] % axes[axis].box < inside
            exists = is_inside if exists is None else exists & is_inside
    return merge_tile(moments, tile, rows, exists)


@gluon.jit
def end_share(
    shares: gl.tensor,
    moments: gl.tuple,
    job: Job,
    plan: gl.constexpr,
    epilogue: gl.constexpr,
    warpgroup: gl.constexpr,
) -> None:
    """`job` is any of those that the share covers. `Plan.shares` counts them."""
    pipeline: gl.constexpr = plan.pipeline
    schedule: gl.constexpr = plan.schedule
    if schedule.keeps_columns:
        share = gl.program_id(0) // schedule.column_blocks * pipeline.warpgroups + warpgroup
    else:
        row_job = job.first_a_tile // pipeline.team_a_tiles * schedule.phases + job.phase
        share = row_job * pipeline.team_size + warpgroup // pipeline.teams
    group_start = job.group * epilogue.group_channels
    end = group_start + epilogue.group_channels
    for nth in gl.static_range(len(moments)):
        first = group_start + job.first_column + nth * pipeline.store_columns
        store_moments(shares, plan.shares, share, moments[nth], first, end)


@gluon.jit
def _rows_inside(corner: gl.tensor, along: gl.constexpr) -> Any:
    remaining = gl.maximum(along.result_size - corner, 0)
    return gl.minimum(gl.cdiv(remaining, along.phase_count), along.box)
