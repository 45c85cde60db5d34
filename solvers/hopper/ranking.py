"""The short list of configs worth timing, cheapest first by the cost model."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from convtune.problem import Direction, Problem
from convtune.solvers.hopper.cost import estimate_cycles
from convtune.solvers.hopper.operands import FOLDS, lay_out, why_cannot_fold
from convtune.solvers.hopper.plan import SLAB_ROWS, Plan, ceil_div, round_up
from convtune.solvers.hopper.planning import InvalidConfigError, Knobs, make_plan, slab_role
from convtune.solvers.hopper.sweeps import BOXES
from convtune.target import Target

BLOCK_NS = (16, 32, 64, 128, 256)
BLOCK_KS = (16, 32, 64)
MOST_STAGES = 8
MOST_SPLITS = 256

_LIST_LENGTH = 16
_LIKENESS_PENALTY = 1.06
"""Each config on the list makes those of the same tile shape look this much slower."""
_MOST_FOLDED_CHANNELS = 32
# Warpgroups, whether they take turns, and the slabs of each.
_CREWS = (
    (1, False, 1),
    (1, False, 2),
    *((2, False, slabs) for slabs in (1, 2, 3, 4)),
    *((3, False, slabs) for slabs in (1, 2, 3)),
    *((2, True, slabs) for slabs in (1, 2, 3, 4)),
)


@functools.lru_cache(maxsize=16)
def short_list(problem: Problem, target: Target) -> tuple[Knobs, ...]:
    prices = {
        knobs: estimate_cycles(problem, lay_out(problem, knobs.fold), plan)
        for knobs, plan in candidates(problem, target)
    }
    chosen: list[Knobs] = []
    likenesses: Counter[tuple[int, ...]] = Counter()
    while prices and len(chosen) < _LIST_LENGTH:
        best = min(prices, key=lambda k: prices[k] * _LIKENESS_PENALTY ** likenesses[_shape(k)])
        del prices[best]
        likenesses[_shape(best)] += 1
        chosen.append(best)
    return tuple(chosen)


def _shape(knobs: Knobs) -> tuple[int, ...]:
    return knobs.warpgroups, knobs.ping_pong, knobs.slabs, knobs.block_n


def candidates(problem: Problem, target: Target) -> Iterator[tuple[Knobs, Plan]]:
    """Valid configs, each with as many stages as fit, and no two with the same plan."""
    seen = set()
    for shallow in _shallow_configs(problem):
        with contextlib.suppress(InvalidConfigError):
            unsplit = make_plan(problem, shallow, target)
            for splits in _split_counts(problem, unsplit, target):
                knobs = _deepened(replace(shallow, splits=splits), unsplit, target)
                plan = make_plan(problem, knobs, target)
                if (knobs.fold, plan) not in seen:
                    seen.add((knobs.fold, plan))
                    yield knobs, plan


def _shallow_configs(problem: Problem) -> Iterator[Knobs]:
    is_weights = problem.direction is Direction.WRW
    is_backward = problem.direction is Direction.BWD
    columns = problem.group_in_channels if is_backward else problem.group_out_channels
    widths = [width for width in BLOCK_NS if min(columns, 64) <= width < 2 * round_up(columns, 16)]
    switch = (False,) if is_weights else (False, True)
    for fold in _folds(problem):
        channels = lay_out(problem, fold).channels[slab_role(problem)]
        depths = [SLAB_ROWS] if is_weights else _block_depths(channels)
        for crew, block_n, block_k, resident, halo, box in itertools.product(
            _CREWS, widths, depths, switch, switch, BOXES
        ):
            yield Knobs(*crew, block_n, block_k, 2, 1, 1, resident, halo, box, fold)


def _folds(problem: Problem) -> list[str]:
    may_pay = problem.in_channels <= _MOST_FOLDED_CHANNELS and problem.axes[-1].filter > 1
    return [fold for fold in FOLDS if not why_cannot_fold(problem, fold)] if may_pay else ["none"]


def _block_depths(channels: int) -> list[int]:
    """The deepest block, and each shallower one that multiplies fewer zeros."""
    depths: list[int] = []
    for depth in reversed(BLOCK_KS):
        if not depths or round_up(channels, depth) < round_up(channels, depths[-1]):
            depths.append(depth)
    return depths


def _split_counts(problem: Problem, unsplit: Plan, target: Target) -> list[int]:
    """One, and those that fill the card once, half or twice."""
    parts = unsplit.boxes if problem.direction is Direction.WRW else unsplit.channel_blocks
    tiles, units = unsplit.schedule.tiles, target.compute_units
    if unsplit.pipeline.resident or tiles >= units:
        return [1]
    counts = {1}
    for jobs in (units // 2, units, 2 * units):
        most = min(max(jobs // tiles, 1), parts, MOST_SPLITS)
        # More splits than make the longest one shorter only add partial results.
        counts.add(ceil_div(parts, ceil_div(parts, most)))
    return sorted(counts)


def _deepened(knobs: Knobs, shallow: Plan, target: Target) -> Knobs:
    """Spends the spare shared memory: on stages, but on a second store buffer if that is cheap."""
    pipeline = replace(shallow.pipeline, result_bytes=4 if knobs.splits > 1 else 2)
    stage_bytes = pipeline.slab_stage_bytes
    if not knobs.resident:
        stage_bytes += pipeline.halo.taps * pipeline.panel_bytes

    def stages(store_buffers: int) -> int:
        panels = pipeline.panel_stages if knobs.resident else 0
        bare = replace(pipeline, slab_stages=0, panel_stages=panels, store_buffers=store_buffers)
        return min(max((target.shared_memory - bare.shared_bytes) // stage_bytes, 2), MOST_STAGES)

    def is_cheap(store_buffers: int) -> bool:
        panels = pipeline.panel_stages if knobs.resident else 2 * pipeline.halo.taps
        least = replace(pipeline, panel_stages=min(panels, 32), store_buffers=store_buffers)
        fits = least.shared_bytes <= target.shared_memory
        return fits and stages(store_buffers) >= min(stages(1), 2 + store_buffers)

    store_buffers = next((count for count in (4, 2) if is_cheap(count)), 1)
    store_buffers = min(store_buffers, max(2, pipeline.slabs * pipeline.slab_chunks))
    return replace(knobs, stages=stages(store_buffers), store_buffers=store_buffers)
