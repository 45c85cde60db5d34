"""A rough price for a plan, in cycles. It only has to put the best config near the front."""

from dataclasses import dataclass

from convtune.core.problem import Problem
from convtune.solvers.planar.plan import ITEM_BYTES, SLAB_ROWS, VECTOR_BYTES, Plan, Planes
from convtune.solvers.shared.arithmetic import ceil_div, soft_maximum

_PARTIAL_BYTES = 4


@dataclass(frozen=True)
class Rates:
    """Fitted to timings on an H200, with a cycle counted as 1/1700 of a microsecond.

    The soft maximum adds to each limit, so some are above the card's true rates.
    """

    # Each cycle: products and bytes for one multiprocessor, then bytes for the whole card.
    products: float = 7000
    shared_bytes: float = 135
    load_bytes: float = 68
    window_bytes: float = 12
    store_bytes: float = 65
    memory_bytes: float = 2600
    partial_bytes: float = 1350
    # Cycles.
    gather: float = 130
    """A warpgroup's pause between the products of two steps."""
    slab: float = 120
    """More for each of its slabs."""
    latency: float = 1400
    launch: float = 4000
    # Exponents.
    narrow_copies: float = 1.05
    """By which a copy of under 16 bytes costs more than its share."""
    sharpness: float = 2.9
    """Of the soft maximum."""


H200_RATES = Rates()


def estimate_cycles(problem: Problem, plan: Plan, rates: Rates = H200_RATES) -> float:
    def narrowness(planes: Planes) -> float:
        return float((VECTOR_BYTES / ITEM_BYTES / planes.vector) ** rates.narrow_copies)

    jobs = ceil_div(plan.jobs, plan.programs) - (1 - 1 / plan.warpgroups if plan.cut_jobs else 0)
    stages = jobs * ceil_div(plan.parts, plan.splits)
    steps = stages * plan.steps
    depth = SLAB_ROWS if plan.is_weights else plan.block_c
    a_pixels = plan.window.pixels if plan.window else plan.stage_pixels
    a_bytes = stages * a_pixels * plan.block_c * ITEM_BYTES
    b_bytes = (plan.b_tiles if plan.resident else steps) * plan.b_tile_bytes
    job_bytes = plan.rows * plan.block_n * (_PARTIAL_BYTES if plan.splits > 1 else ITEM_BYTES)

    multiplying = steps * plan.rows * plan.block_n * depth / rates.products
    operand_bytes = steps * plan.rows * depth * ITEM_BYTES * (1 + plan.block_n / SLAB_ROWS)
    loading = b_bytes * (narrowness(plan.tiled) if plan.is_weights else 1) / rates.load_bytes
    one_warpgroup = multiplying / plan.team_size
    if plan.window:
        # It passes through L1, which shares its banks.
        operand_bytes += 2 * a_bytes
        loading += a_bytes / rates.window_bytes
        one_warpgroup += steps * (rates.gather + plan.slabs * rates.slab)
    else:
        loading += a_bytes * narrowness(plan.source) / rates.load_bytes
    storing = job_bytes / rates.store_bytes
    limits = (
        multiplying,
        one_warpgroup,
        (operand_bytes + a_bytes + b_bytes) / rates.shared_bytes,
        loading,
        stages * rates.latency / (plan.stages - 1),
        jobs * storing,
        problem.nbytes / rates.memory_bytes,
    )
    steady = soft_maximum(limits, rates.sharpness)
    # Nothing hides the first stage's loads, nor without teams any store.
    cycles = rates.launch + loading / stages + steady + storing * (jobs if plan.teams == 1 else 1)
    if plan.splits > 1:
        cycles += rates.launch + plan.jobs * job_bytes / rates.partial_bytes
    return float(cycles)
