"""The short list of configs worth timing, cheapest first by a rough cost model."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from convtune.core.problem import Direction, Problem
from convtune.core.target import Target
from convtune.solvers.planar.cost import estimate_cycles
from convtune.solvers.planar.plan import ITEM_BYTES, VECTOR_BYTES, Plan
from convtune.solvers.planar.planning import (
    BLOCK_CS,
    BLOCK_NS,
    PlanarConfig,
    is_pointwise,
    make_plan,
)
from convtune.solvers.shared.arithmetic import ceil_div, round_up
from convtune.solvers.shared.shortlist import shortlist
from convtune.solvers.shared.typed import InvalidConfigError

MAX_STEPS, MAX_STAGES, MAX_SPLITS = 49, 8, 132

_MAX_RING_BYTES, _MAX_SHARED_BYTES = 144 << 10, 195 << 10
# Warpgroups, whether they take turns, and the slabs of each.
_WARPGROUP_LAYOUTS = (
    (1, False, 1),
    *((2, False, slabs) for slabs in (1, 2, 3, 4)),
    *((3, False, slabs) for slabs in (1, 2, 3)),
    *((2, True, slabs) for slabs in (1, 2, 4)),
)


@functools.lru_cache(maxsize=16)
def short_list(problem: Problem, target: Target) -> tuple[PlanarConfig, ...]:
    prices = {
        config: estimate_cycles(problem, plan) for config, plan in _candidates(problem, target)
    }
    return shortlist(
        prices, lambda each: (each.warpgroups, each.ping_pong, each.slabs, each.block_n)
    )


def _candidates(problem: Problem, target: Target) -> Iterator[tuple[PlanarConfig, Plan]]:
    for shallow in _shallow_configs(problem):
        with contextlib.suppress(InvalidConfigError):
            unsplit = make_plan(problem, shallow, target)
            for splits in _split_counts(unsplit, target):
                config, plan = _deepened(problem, replace(shallow, splits=splits), target)
                # With one job each, the second warpgroup would never get its turn. And a
                # warpgroup that gathers cannot keep the tensor cores busy alone.
                if not config.ping_pong or (plan.jobs > plan.programs and not plan.window):
                    yield config, plan


def _shallow_configs(problem: Problem) -> Iterator[PlanarConfig]:
    summed, columns = problem.group_in_channels, problem.group_out_channels
    if problem.direction is Direction.BWD:
        summed, columns = columns, summed
    widths = [width for width in BLOCK_NS if min(columns, 64) <= width < 2 * round_up(columns, 16)]
    if is_pointwise(problem):
        steps = {1}
    elif problem.direction is Direction.WRW:
        steps = {1, 2, 4}
    else:
        # A window serves the taps along the last few axes.
        filters = (axis.filter for axis in reversed(problem.axes))
        steps = {1, *itertools.accumulate(filters, int.__mul__)}
    depths = [depth for depth in BLOCK_CS if depth < 2 * round_up(summed, 16)]
    if is_pointwise(problem):
        depths = [max(BLOCK_CS)] if problem.direction is Direction.WRW else depths[-1:]
    for layout, block_n, block_c, step_count, resident in itertools.product(
        _WARPGROUP_LAYOUTS, widths, depths[::-1], sorted(steps), (False, True)
    ):
        if step_count <= MAX_STEPS:
            yield PlanarConfig(*layout, block_n, block_c, step_count, 2, 1, resident)


def _split_counts(unsplit: Plan, target: Target) -> list[int]:
    """One, and as many as just fill the card."""
    most = min(max(target.compute_units // unsplit.jobs, 1), unsplit.parts, MAX_SPLITS)
    # More splits than make the longest one shorter only add partial results.
    return sorted({1, ceil_div(unsplit.parts, ceil_div(unsplit.parts, most))})


def _deepened(problem: Problem, config: PlanarConfig, target: Target) -> tuple[PlanarConfig, Plan]:
    """With as many stages as help."""
    plan = make_plan(problem, config, target)
    most = 2 if plan.has_filter_warp else 3 if plan.window else 6
    with contextlib.suppress(InvalidConfigError):
        for stages in range(3, most + 1):
            deeper = make_plan(problem, replace(config, stages=stages), target)
            if not plan.window and _starves_l1(deeper):
                break
            plan = deeper
    return replace(config, stages=plan.stages), plan


def _starves_l1(plan: Plan) -> bool:
    """Copies of under 16 bytes pass through L1, which is what shared memory leaves."""
    stage_bytes = plan.stage_pixels * plan.block_c * ITEM_BYTES
    stage_bytes += 0 if plan.resident else plan.b_tile_bytes
    is_large = plan.stages * stage_bytes > _MAX_RING_BYTES or plan.shared_bytes > _MAX_SHARED_BYTES
    return is_large and plan.source.vector * ITEM_BYTES < VECTOR_BYTES
