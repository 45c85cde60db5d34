"""The short list of configs worth timing, cheapest first by the cost model."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from convtune.core.problem import Problem
from convtune.core.target import Target
from convtune.solvers.hopper.candidates import BLOCK_NS, candidates
from convtune.solvers.hopper.cost import estimate_cycles
from convtune.solvers.hopper.operands import multiplied_type
from convtune.solvers.hopper.plan import Plan
from convtune.solvers.hopper.planning import HopperConfig, operands_of
from convtune.solvers.shared.shortlist import varied

Prices = Mapping[HopperConfig, float]

_LIST_LENGTH = 24
_HANDICAPS = tuple(1.06**better for better in range(_LIST_LENGTH))
"""Each config on the list makes those of the same tile shape look slower."""
_DYNAMIC_TWINS = 5
_COARSENESS = 0.03
"""The exponent by which high or narrow tiles look slower under a dynamic schedule."""
_MOST_BYTES = 0.75
_MIN_DYNAMIC_TILES = 8
"""For each program."""
_MEMORY_BOUND = 256
"""FLOPs for each byte moved, times the bytes of a factor."""


@functools.lru_cache(maxsize=16)
def short_list(problem: Problem, target: Target) -> tuple[HopperConfig, ...]:
    plans = dict(candidates(problem, target))
    prices = {
        config: estimate_cycles(problem, operands_of(problem, config), plan)
        for config, plan in plans.items()
    }
    dynamic = varied(_dynamic_twins(problem, plans, prices), _shape, _HANDICAPS, _DYNAMIC_TWINS)
    return dynamic + varied(prices, _shape, _HANDICAPS, _LIST_LENGTH - len(dynamic))


def _dynamic_twins(problem: Problem, plans: Mapping[HopperConfig, Plan], prices: Prices) -> Prices:
    """Where memory is the limit, some multiprocessors fall behind, unseen by the cost model.

    Then tiles do best that are low, and as wide as the result's rows. The widest gain from
    smaller stores, if most of the bytes are written.
    """
    flops = problem.useful_flops * multiplied_type(problem).itemsize
    if flops > _MEMORY_BOUND * problem.nbytes or "stats" in problem.epilogue:
        return {}
    mostly_writes = problem.result.nbytes > _MOST_BYTES * problem.nbytes

    def twin(config: HopperConfig) -> HopperConfig:
        is_halved = mostly_writes and config.block_n == max(BLOCK_NS)
        return replace(config, dynamic=True, store_buffers=1 if is_halved else config.store_buffers)

    return {
        twin(config): prices[config]
        * (plan.schedule.column_blocks**2 * plan.pipeline.team_a_tiles) ** _COARSENESS
        for config, plan in plans.items()
        if plan.schedule.tiles >= _MIN_DYNAMIC_TILES * plan.schedule.programs
    }


def _shape(config: HopperConfig) -> tuple[int, ...]:
    """All clusters count as one, and so does all stream-K, since their prices are uncertain."""
    if config.cluster or config.stream_k:
        return (config.cluster,)
    return config.warpgroups, config.ping_pong, config.slabs, config.block_n
