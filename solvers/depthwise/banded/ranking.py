"""The plans worth trying for a problem, best first."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import ceil, gcd, prod

from convtune.core.problem import Problem, Role
from convtune.core.target import Target
from convtune.solvers.depthwise.banded import resources
from convtune.solvers.depthwise.banded.plan import (
    VECTOR,
    BandedPlan,
    make_plan,
)
from convtune.solvers.depthwise.plan import SMALLEST_DOT
from convtune.solvers.shared.arithmetic import ceil_div, next_power_of_2, soft_maximum
from convtune.solvers.shared.shortlist import shortlist

BLOCK_CS = (8, 16, 32, 64, 128, 256, 512)
STRIPS = range(1, 17)
WARPS = (1, 2, 4, 8, 16)
UNROLLS = (1, 2)
MAX_ROWS = 4096

_STAGES = (2, 3, 4, 6)
_LINE_BYTES = 128
_SCHEDULERS = 4

# These, and the factors below, were fitted to timings of 21 problems on an H200.
_CYCLES_PER_MMA = 2
_STEP_CYCLES = 380
_LATENCY_CYCLES = 1580
_START_CYCLES = 970
_BYTES_PER_CYCLE = 16
_OVERLAP_NORM = 5


@lru_cache(maxsize=32)
def ranked_plans(problem: Problem, card: Target) -> tuple[BandedPlan, ...]:
    staged = (replace(each, stages=stages) for each in shapes(problem, card) for stages in _STAGES)
    times = {
        plan: _cycles(plan, card)
        for shape in staged
        if resources.shared_memory(shape) <= card.shared_memory
        for plan in _with_bands(shape, card)
    }
    return shortlist(times, lambda plan: (plan.block_c, plan.strip))


def shapes(problem: Problem, card: Target) -> Iterator[BandedPlan]:
    """The steps that can be built. Each strip is the shortest that covers a row with so many."""
    least = make_plan(problem)
    widest = next_power_of_2(max(problem.in_channels, problem.out_channels, SMALLEST_DOT))
    strips = sorted({ceil_div(least.strips, ceil_div(least.strips, strip)) for strip in STRIPS})
    blocks = [block_c for block_c in BLOCK_CS if block_c <= widest]
    for block_c, strip, warps, unroll in itertools.product(blocks, strips, WARPS, UNROLLS):
        shape = replace(least, block_c=block_c, strip=strip, warps=warps, unroll=unroll)
        if not resources.why_unbuildable(shape, card):
            yield shape


def _with_bands(shape: BandedPlan, card: Target) -> Iterator[BandedPlan]:
    """The shortest bands that give no multiprocessor more than so many programs."""
    resident = resources.resident_programs(shape, card)
    for programs in {*range(1, min(resident, 4)), resident}:
        blocks = max(programs * card.compute_units // shape.channel_blocks, 1)
        bands = max(blocks * shape.block_p * shape.fold // shape.strips, 1)
        yield replace(shape, rows=min(ceil_div(shape.full_steps, bands) * shape.unroll, MAX_ROWS))


def _cycles(plan: BandedPlan, card: Target) -> float:
    problem = plan.problem
    programs = ceil(plan.programs / card.compute_units)
    together = min(programs, resources.resident_programs(plan, card))
    moving, multiplying = _moving_cycles(plan), _CYCLES_PER_MMA * resources.mmas(plan)
    alone = _STEP_CYCLES + (moving + multiplying) / 2 * max(1, _SCHEDULERS / plan.warps)
    waiting = _LATENCY_CYCLES / (plan.stages - 1)
    step = soft_maximum((alone, together * moving, together * multiplying, waiting), _OVERLAP_NORM)
    filters = plan.held_taps * prod(plan.product_shape) / 150
    setup = _START_CYCLES + together * (filters + 0.6 * plan.stages * moving)
    walking = ceil(programs / together) * (plan.steps * step + setup)

    bandwidth = card.compute_units * _BYTES_PER_CYCLE
    halo = 1 + 0.76 * (plan.steps / plan.band_steps - 1)
    scatter = max(1, _LINE_BYTES / _run_bytes(plan, plan.source)) ** 0.18
    partials = 8 * plan.splits * problem.w.numel if plan.splits > 1 else 0
    streaming = problem.nbytes * halo * scatter / bandwidth
    return soft_maximum((walking, streaming), _OVERLAP_NORM) + partials / bandwidth


def _moving_cycles(plan: BandedPlan) -> float:
    """Of one step, in the unit that serves both the first cache and shared memory."""
    lines = _lines(plan, plan.source, plan.loads_per_step)
    lines += _lines(plan, plan.target, plan.finished_per_step)
    loaded, staged = resources.step_bytes(plan)
    # A warp that has part of a vector's channels uses that part of the banks.
    conflicts = 1 if plan.uses_dot else max(VECTOR * plan.warps / plan.block_c, 1)
    shared = (loaded * plan.warp_grid[2] + staged) * conflicts + staged
    return 0.47 * lines + 1.5 * shared / _LINE_BYTES


def _lines(plan: BandedPlan, role: Role, tiles: int) -> float:
    """The cache lines that so many tiles touch. Runs that are not aligned straddle some."""
    run, pixel = _run_bytes(plan, role), plan.total_channels(role) * plan.problem.x_type.itemsize
    each = 1 + (run - gcd(run, pixel, _LINE_BYTES)) / _LINE_BYTES
    return tiles * plan.block_p * plan.used_columns(role) * each


def _run_bytes(plan: BandedPlan, role: Role) -> int:
    channels = min(plan.block_channels(role), plan.total_channels(role))
    return channels * plan.problem.x_type.itemsize
