"""Split-K within a cluster: its blocks add their partial sums through each other's shared memory.

The first blocks each own some of the tile's columns. An owner adds the others' sums to its own in
the order of their splits, so the result is the same on every run.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from convtune.solvers.hopper.kernels.jobs import Job
from convtune.solvers.hopper.kernels.ptx import address_of, load_fragments, send_fragments
from convtune.solvers.hopper.kernels.ring import allocate_barriers, init_barrier
from convtune.solvers.hopper.kernels.storing import tile_layout
from convtune.solvers.hopper.pipeline import A_TILE_ROWS, PARTIAL_BYTES
from convtune.solvers.shared.gluon import across, down, split_columns

_ROWS = gl.constexpr(A_TILE_ROWS)
_VALUE_BYTES = gl.constexpr(PARTIAL_BYTES)
_HEADER_BYTES = gl.constexpr(128)


@gluon.jit
def allocate_inbox(pipeline: gl.constexpr) -> Any:
    """A barrier for each warpgroup, then room for what they receive."""
    inbox = allocate_barriers((_HEADER_BYTES + pipeline.warpgroups * pipeline.inbox_bytes) // 8)
    for warpgroup in gl.static_range(gl.constexpr(pipeline.warpgroups)):
        init_barrier(inbox, warpgroup, 1)
    return inbox


@gluon.jit
def owned_part(job: Job, plan: gl.constexpr) -> Job:
    """A block that owns no columns gets some past the last, which TMA drops."""
    pipeline: gl.constexpr = plan.pipeline
    column = job.first_column + job.split * pipeline.owned_columns
    past_end: gl.constexpr = plan.schedule.column_blocks * pipeline.block_n
    column = gl.where(job.split < pipeline.owners, column, past_end)
    return Job(job.first_a_tile, column, job.group, job.split, job.phase)


@gluon.jit
def reduce_splits(
    sums: gl.tuple,
    inbox: gl.shared_memory_descriptor,
    split: gl.tensor,
    pipeline: gl.constexpr,
    warpgroup: gl.constexpr,
) -> Any:
    """Returns the whole sums of this block's own columns."""
    width: gl.constexpr = pipeline.owned_columns
    layout: gl.constexpr = tile_layout(width, pipeline)
    piece_bytes: gl.constexpr = _ROWS * width * _VALUE_BYTES
    barrier, start = inbox.index(warpgroup), address_of(inbox.index(0))
    first_piece = start + _HEADER_BYTES + warpgroup * pipeline.inbox_bytes
    addresses = first_piece + _fragment_offsets(width, layout)

    totals: gl.tuple = ()
    for a_tile in gl.static_range(len(sums)):
        pieces = split_columns(sums[a_tile], width)
        own = gl.convert_layout(pieces[0], layout, assert_trivial=True)
        for owner in gl.static_range(len(pieces)):
            piece = gl.convert_layout(pieces[owner], layout, assert_trivial=True)
            own = gl.where(split == owner, piece, own)
            if split != owner:
                sender = split - (split > owner).to(gl.int32)
                place = addresses + (sender * len(sums) + a_tile) * piece_bytes
                send_fragments(piece, place, start + 8 * warpgroup, gl.to_tensor(owner))
        totals += (own,)

    if split < pipeline.owners:
        mbarrier.expect(barrier, pipeline.inbox_bytes)
        mbarrier.wait(barrier, 0)
    for a_tile in gl.static_range(len(sums)):
        total = totals[0]
        for nth in gl.static_range(gl.constexpr(pipeline.reduced_splits - 1)):
            total += load_fragments(
                addresses + (nth * len(sums) + a_tile) * piece_bytes, total.dtype
            )
        totals = totals[1:] + (total,)  # noqa: RUF005
    return totals


@gluon.jit
def _fragment_offsets(width: gl.constexpr, layout: gl.constexpr) -> Any:
    """A thread holds four of each eight columns' sums. These lie together, thread by thread."""
    rows, columns = down(_ROWS, layout), across(width, layout)
    thread = rows // 16 * 32 + rows % 8 * 4 + columns % 8 // 2
    return ((columns // 8 * 128 + thread) * 4 + rows // 8 % 2 * 2 + columns % 2) * _VALUE_BYTES
