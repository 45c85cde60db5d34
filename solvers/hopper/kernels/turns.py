"""Which tile a program takes in each turn: every so many, or with `dynamic` the next that is left.

There a warp of each program draws tiles from a counter, and deals them to the other roles.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from convtune.solvers.hopper.kernels.ring import (
    Ring,
    init_slot,
    make_ring,
    wait_until_empty,
    wait_until_full,
)
from convtune.solvers.hopper.kernels.stream_k import last_round
from convtune.solvers.hopper.plan import COUNTER_BYTES, TILES_AHEAD
from convtune.solvers.shared.gluon import sync_threads
from convtune.solvers.shared.overlap import follow_previous_launch

_AHEAD = gl.constexpr(TILES_AHEAD)
_COUNTER_STRIDE = gl.constexpr(COUNTER_BYTES // 8)
_NONE_LEFT = gl.constexpr(0x7FF5_7FA3_C96B_1D47)
"""Where a counter ends. Its upper half is a NaN in every float of 16 bits or more."""
_ENDLESS = gl.constexpr(2**31 - 1)


class Turn(NamedTuple):
    """A program takes all phases of a tile, since they differ in length but their sum does not."""

    number: gl.tensor
    tile: gl.tensor
    end: gl.tensor


@gluon.jit
def first_turn(tiles: gl.tensor, plan: gl.constexpr) -> Turn:
    schedule: gl.constexpr = plan.schedule
    tile = gl.program_id(0)
    if schedule.counters > 0:
        end = gl.to_tensor(_ENDLESS)
    elif schedule.helpers > 0:
        first_shared, count = last_round(plan)
        tile = tile if schedule.whole_tiles > 0 else first_shared
        end = schedule.whole_tiles // schedule.programs + count
    else:
        tiles = schedule.tiles if schedule.tiles > 0 else tiles
        end = gl.cdiv(tiles - gl.program_id(0), schedule.programs) * schedule.phases
    return Turn(gl.to_tensor(0), tile, end)


@gluon.jit
def next_turn(turn: Turn, dealt: Ring, tiles: gl.tensor, plan: gl.constexpr) -> Turn:
    schedule: gl.constexpr = plan.schedule
    number, tile, end = turn.number + 1, turn.tile, turn.end
    if schedule.counters > 0:
        if number % schedule.phases == 0:
            tile = _pick_up(dealt, number // schedule.phases - 1)
            end = gl.where(tile < tiles, end, number)
    else:
        tile = gl.program_id(0) + number // schedule.phases * schedule.programs
        if schedule.helpers > 0:
            helped = number - schedule.whole_tiles // schedule.programs
            tile = gl.where(helped < 0, tile, last_round(plan)[0] + helped * schedule.helpers)
    return Turn(number, tile, end)


@gluon.jit
def allocate_dealt(pipeline: gl.constexpr) -> Any:
    """The numbers of a program's next tiles, which every consumer and the producer read."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    dealt = make_ring(gl.allocate_shared_memory(gl.int32, [_AHEAD, 1], layout), _AHEAD)
    for slot in gl.static_range(_AHEAD):
        init_slot(dealt, slot, pipeline.warpgroups + 1)
    return dealt


@gluon.jit
def deal(counters: gl.tensor, dealt: Ring, tiles: gl.tensor, plan: gl.constexpr) -> None:
    """The first rounds are fixed, so that nothing waits for the counter to be set."""
    programs: gl.constexpr = plan.schedule.programs
    decks: gl.constexpr = plan.schedule.counters
    for slot in gl.static_range(_AHEAD):
        _put_down(dealt, slot, gl.program_id(0) + (slot + 1) * programs)
    follow_previous_launch()
    deck = gl.program_id(0) % decks
    counter = counters.to(gl.pointer_type(gl.int64)) + deck * _COUNTER_STRIDE
    # Each program draws once more than it is dealt, and so learns that no tile is left.
    _set_counter(counter, (tiles - _AHEAD * programs) // decks)
    count, tile = gl.to_tensor(_AHEAD), gl.to_tensor(0)
    while tile < tiles:
        free = wait_until_empty(dealt, count)
        left = (gl.atomic_add(counter, -1, sem="relaxed") - _NONE_LEFT).to(gl.int32)
        tile = tiles + programs - left * decks + deck
        _put_down(dealt, free, tile)
        count += 1


@gluon.jit
def _set_counter(counter: gl.tensor, draws: gl.tensor) -> None:
    """Unless another program has. A workspace starts as garbage, and clearing it takes a launch.

    So a counter is taken to be running if it is just above its end. Every launch leaves it at its
    end, and random bits fall in that range `draws` times in 2^64.
    """
    found = gl.atomic_add(counter, 0, sem="relaxed")
    full = draws.to(gl.int64) + _NONE_LEFT
    if (found <= _NONE_LEFT) | (found > full):
        gl.atomic_cas(counter, found, full, sem="relaxed")


@gluon.jit
def _put_down(dealt: Ring, slot: gl.tensor, tile: gl.tensor) -> None:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    dealt.buffers.index(slot).store(gl.full((1,), tile, gl.int32, layout))
    sync_threads()
    mbarrier.arrive(dealt.full.index(slot))


@gluon.jit
def _pick_up(dealt: Ring, count: gl.tensor) -> Any:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    slot = wait_until_full(dealt, count)
    tile = gl.sum(dealt.buffers.index(slot).load(layout), axis=0)
    sync_threads()
    mbarrier.arrive(dealt.empty.index(slot))
    return tile
