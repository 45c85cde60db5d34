"""From a program's turn to its job, and from a box's number to its place and its load."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from convtune.solvers.hopper.kernels.ptx import load_windows
from convtune.solvers.hopper.kernels.turns import Turn
from convtune.solvers.shared.gluon import tma_load, unrolled


class Job(NamedTuple):
    first_a_tile: gl.tensor
    first_column: gl.tensor
    group: gl.tensor
    split: gl.tensor
    phase: gl.tensor


@gluon.jit
def job_of_turn(turn: Turn, plan: gl.constexpr) -> Job:
    schedule: gl.constexpr = plan.schedule
    # The splits of a cluster are neighbours.
    reduced: gl.constexpr = plan.pipeline.reduced_splits
    rank_in_cluster, tile = turn.tile % reduced, turn.tile // reduced
    plane_tiles: gl.constexpr = schedule.row_tiles * schedule.column_blocks
    plane = tile // plane_tiles if plane_tiles > 0 else gl.to_tensor(0)
    row_tile = tile // (1 if schedule.rows_first else schedule.column_blocks)
    column_block = tile // (schedule.row_tiles if schedule.rows_first else 1)
    if plan.lone_phase is None:
        # Neighbours start on different phases, so that they do not all store at once.
        first_phase = row_tile
    else:
        # The first team multiplies and then stores its empty phases, and the second the reverse.
        first_phase = plan.lone_phase + turn.number // schedule.phases % 2
    return Job(
        _wrapped(row_tile, schedule.row_tiles) * plan.pipeline.team_a_tiles,
        column_block % schedule.column_blocks * plan.pipeline.block_n,
        plane % schedule.groups,
        plane // schedule.groups % plan.partials + rank_in_cluster,
        (turn.number + first_phase) % schedule.phases,
    )


@gluon.jit
def share_of_sum(job: Job, parts: gl.tensor, plan: gl.constexpr) -> Any:
    """The start and end of this job's split."""
    least, longer = parts // plan.schedule.splits, parts % plan.schedule.splits
    start = job.split * least + gl.minimum(job.split, longer)
    return start, start + least + (job.split < longer).to(gl.int32)


@gluon.jit
def box_position(box: gl.tensor, along: gl.constexpr) -> Any:
    return _wrapped(box // along.box_period, along.boxes) * along.box


@gluon.jit
def advance(counters: gl.tuple, ends: gl.tuple) -> Any:
    """As on an odometer. Run-time ends would make a division slow."""
    advanced: gl.tuple = ()
    carry = 1
    for axis in gl.static_range(len(counters) - 1, -1, -1):
        counter = counters[axis] + carry
        wraps = counter == ends[axis]
        advanced = (gl.where(wraps, 0, counter),) + advanced  # noqa: RUF005
        carry = wraps.to(gl.int32)
    return advanced


@gluon.jit
def load_a_tile(
    source: tma.tensor_descriptor,
    corner: gl.tuple,
    shifts: gl.tuple,
    channel: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
    job: Job,
    plan: gl.constexpr,
) -> None:
    """`corner` is where the box's first window starts, and a tap moves it by `shifts`."""
    if plan.im2col:
        load_windows(source, corner, shifts[1:], channel, barrier, buffer)
    else:
        place = [corner[axis] + shifts[axis] for axis in unrolled(plan.rank)] + [channel]
        place = in_stored_order(place, plan)
        tma_load(source, in_group(place, job, plan), barrier, buffer)


@gluon.jit
def in_stored_order(place: gl.tuple, plan: gl.constexpr) -> Any:
    """From a pixel and its channel to a tensor map's coordinates, and back."""
    if plan.pipeline.channels_first:
        place = place[:-2] + [place[-1], place[-2]]  # noqa: RUF005
    return place


@gluon.jit
def in_group(coordinates: gl.tuple, job: Job, plan: gl.constexpr) -> Any:
    """A tensor map has an axis for the group only if there are several: five axes are few."""
    if plan.schedule.groups > 1:
        coordinates = [job.group] + coordinates  # noqa: RUF005
    return coordinates


@gluon.jit
def in_result(coordinates: gl.tuple, job: Job, plan: gl.constexpr) -> Any:
    coordinates = in_group(coordinates, job, plan)
    if plan.partials > 1:
        coordinates = [job.split] + coordinates  # noqa: RUF005
    return coordinates


@gluon.jit
def _wrapped(index: gl.tensor, count: gl.constexpr) -> Any:
    """A count of 0 has no end. See `Plan.open_ended`."""
    return index % count if count > 0 else index
