"""Stream-K: programs that the last round of tiles would leave idle sum those tiles' last stages.

Such a *helper* hands its sums over through a workspace, and the tile's owner adds them to its own.
Helpers have the lowest numbers and wait for nobody, so they run even if the card has room for only
some of the blocks.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.hopper.plan import FLAG_BYTES
from convtune.solvers.shared.gluon import sync_threads, unrolled

_FLAG_BYTES = gl.constexpr(FLAG_BYTES)
_READY = gl.constexpr(0x7FF5_7FA3_1D47_C96B)
"""No launch clears the flags. An owner lowers its own, and no finite floats look like this."""


@gluon.jit
def last_round(plan: gl.constexpr) -> Any:
    """This program's first tile in it, and how many it takes."""
    schedule: gl.constexpr = plan.schedule
    nth = gl.program_id(0) - gl.where(_is_helper(plan), 0, schedule.helpers)
    if_helper = gl.cdiv(schedule.left_over - nth % schedule.helpers, schedule.helpers)
    if_owner = (nth < schedule.left_over).to(gl.int32)
    return schedule.whole_tiles + nth, gl.where(_is_helper(plan), if_helper, if_owner)


@gluon.jit
def is_shared(tile: gl.tensor, plan: gl.constexpr) -> Any:
    return tile >= plan.schedule.whole_tiles


@gluon.jit
def is_helping(tile: gl.tensor, plan: gl.constexpr) -> Any:
    return is_shared(tile, plan) & _is_helper(plan)


@gluon.jit
def own_stages(tile: gl.tensor, stages: gl.tensor, plan: gl.constexpr) -> Any:
    """The start and end of those that this program sums."""
    first, end = 0, stages
    if plan.schedule.helpers > 0:
        cut = gl.where(is_shared(tile, plan), gl.minimum(plan.kept_stages, stages), stages)
        first = gl.where(is_helping(tile, plan), cut, 0)
        end = gl.where(is_helping(tile, plan), stages, cut)
    return first, end


@gluon.jit
def hand_over(
    handover: gl.tensor,
    sums: gl.tuple,
    tile: gl.tensor,
    plan: gl.constexpr,
    warpgroup: gl.constexpr,
) -> None:
    flag, values = _locate(handover, sums, tile, plan, warpgroup)
    for nth in gl.static_range(len(sums)):
        fragments = _in_thread_order(sums[nth])
        gl.store(_pointers(values, nth, fragments), fragments)
    sync_threads()
    gl.atomic_xchg(flag, _READY, sem="release")


@gluon.jit
def take_over(
    handover: gl.tensor,
    sums: gl.tuple,
    tile: gl.tensor,
    plan: gl.constexpr,
    warpgroup: gl.constexpr,
) -> Any:
    flag, values = _locate(handover, sums, tile, plan, warpgroup)
    ready = gl.to_tensor(_READY)
    while gl.atomic_cas(flag, ready, ready - ready, sem="acquire") != ready:
        pass
    places = [_pointers(values, nth, _in_thread_order(sums[nth])) for nth in unrolled(len(sums))]
    return [
        sums[nth] + _like(gl.load(places[nth], cache_modifier=".cg"), sums[nth])
        for nth in unrolled(len(sums))
    ]


@gluon.jit
def _is_helper(plan: gl.constexpr) -> Any:
    return gl.program_id(0) < plan.schedule.helpers


@gluon.jit
def _locate(
    handover: gl.tensor,
    sums: gl.tuple,
    tile: gl.tensor,
    plan: gl.constexpr,
    warpgroup: gl.constexpr,
) -> Any:
    """Each warpgroup of each shared tile has a flag, and then its sums."""
    pipeline: gl.constexpr = plan.pipeline
    slot = (tile - plan.schedule.whole_tiles) * pipeline.team_size + warpgroup // pipeline.teams
    start = handover + slot * plan.handover_bytes
    values = (start + _FLAG_BYTES).to(gl.pointer_type(sums[0].dtype))
    return start.to(gl.pointer_type(gl.int64)), values


@gluon.jit
def _pointers(values: gl.tensor, nth: gl.constexpr, fragments: gl.tensor) -> Any:
    count: gl.constexpr = fragments.shape[0]
    return values + nth * count + gl.arange(0, count, fragments.type.layout)


@gluon.jit
def _in_thread_order(sums: gl.tensor) -> Any:
    """A thread holds four of each eight columns' sums. These then lie together, as one vector."""
    # Warp, half of its rows, row; eight columns, thread of the row, column.
    by_thread = sums.reshape(4, 2, 8, sums.shape[1] // 8, 4, 2).permute(3, 0, 2, 4, 1, 5)
    return by_thread.reshape(sums.shape[0] * sums.shape[1])


@gluon.jit
def _like(fragments: gl.tensor, sums: gl.tensor) -> Any:
    """The way back."""
    by_row = fragments.reshape(sums.shape[1] // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5)
    return gl.convert_layout(by_row.reshape(sums.shape), sums.type.layout, assert_trivial=True)
