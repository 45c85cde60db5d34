"""A plan's registers, shared memory and time, estimated without compiling it."""

from math import ceil

from convtune.core.problem import Role
from convtune.core.target import Target
from convtune.solvers.depthwise.plan import MANY_TAPS, Plan
from convtune.solvers.igemm.indexing import VECTOR_BYTES
from convtune.solvers.shared import card as figures
from convtune.solvers.shared.arithmetic import soft_maximum
from convtune.solvers.shared.occupancy import likely_resident_blocks

_CACHE_LINE_BYTES = 128
_SECTOR_BYTES = 32
_PRODUCTS_PER_MMA = 2048
_SCHEDULERS = 4

# These, and the factors below, were fitted to timings of 54 problems on an H200.
_CYCLES_PER_INSTRUCTION = 1.67
_LATENCY_CYCLES = 630
_BYTES_PER_CYCLE = 15
_PROGRAM_START_CYCLES = 1.7
"""The card starts programs one at a time."""
_LATER_LAUNCH_CYCLES = 1900
_OVERLAP_NORM = 2.8
"""Demands overlap, though not wholly, so the time is their norm of this order."""


def elements_per_thread(plan: Plan, card: Target) -> float:
    """The elements of one tile that a thread holds."""
    return max(1, plan.block_p * plan.block_c / (plan.warps * card.warp_size))


def _loaded_tiles(plan: Plan) -> int:
    return plan.loads_per_step + (plan.finished_per_step if plan.is_weights else 0)


def registers(plan: Plan, card: Target) -> int:
    elements = elements_per_thread(plan, card)
    words = max(1, elements * plan.problem.x_type.itemsize / 4)
    waiting = _loaded_tiles(plan) * words if plan.prefetches else 0
    if plan.unroll and not plan.uses_dot:
        # Pixels stay narrow until their turn, and the first rows are done before the last begin.
        pending = _loaded_tiles(plan) * words + 0.5 * elements * plan.live_targets
        return int(20 + pending + elements * plan.held_taps)
    if not plan.uses_dot:
        # A window of y is copied at each step, whereas totals move as they are added to.
        live = plan.live_targets * (1.5 if plan.is_weights else 1)
        return int(28 + waiting + elements * (plan.held_taps + live + plan.loads_per_step))
    if not can_pipeline(plan, card):
        waiting = _loaded_tiles(plan) * elements * (1.5 if plan.is_weights else 1)
    if not plan.is_weights:
        others = 45 if plan.dots > 1 else 60
        return int(others + waiting + 2 * plan.loads_per_step + elements * plan.live_targets)
    # Warps divide the rows of a product, 16 to each.
    sharing_warps = min(plan.warps, plan.block_c // 16)
    totals = plan.held_taps * plan.block_c * plan.dot_width / (sharing_warps * card.warp_size)
    window = plan.live_targets * words * plan.warps / plan.dots
    return int(50 + waiting + totals + window + words * plan.loads_per_step)


def shared_memory(plan: Plan, card: Target) -> int:
    buffers = plan.pipeline_stages - (0 if plan.uses_dot and plan.block_p >= 64 else 1)
    elements = buffers * _loaded_tiles(plan) * plan.block_p * plan.lanes(plan.source)
    if plan.uses_dot and not plan.is_weights:
        elements += plan.held_taps * plan.lanes("x") * plan.lanes("y") // plan.dots
    return elements * plan.problem.x_type.itemsize


def can_pipeline(plan: Plan, card: Target) -> bool:
    """Whether a thread's loads are wide enough to be copied asynchronously."""
    nbytes = elements_per_thread(plan, card) * plan.problem.x_type.itemsize
    return has_adjacent_channels(plan, plan.source) and nbytes >= figures.NARROWEST_ASYNC_COPY


def has_adjacent_channels(plan: Plan, role: Role) -> bool:
    tensor = plan.problem.tensor(role)
    return tensor.stride("C" if tensor.size("C") > 1 else "G") == 1 and plan.problem.groups > 1


def _run_bytes(plan: Plan) -> float:
    """How much of a tile lies together in memory."""
    itemsize = plan.problem.x_type.itemsize
    if has_adjacent_channels(plan, plan.source):
        return plan.block_channels(plan.source) * itemsize
    # Threads lie side by side along a row, a strip apart.
    row_bytes = plan.problem.tensor(plan.source).size("W") * itemsize
    return min(row_bytes, _CACHE_LINE_BYTES) / max(plan.columns.advance, plan.columns.targets) / 2


def _moved_tiles(plan: Plan) -> int:
    """Those that one step loads or stores."""
    return plan.loads_per_step + plan.finished_per_step


def _step_instructions(plan: Plan, card: Target) -> float:
    """Those of one warp."""
    elements, moved = elements_per_thread(plan, card), _moved_tiles(plan)
    products = elements * plan.products_per_step
    if plan.skips:
        steps = plan.steps - plan.first_step
        products = products * (0.15 + 0.85 * plan.band_steps / steps) + 6 * plan.step.lifetime
    window = plan.live_targets if plan.is_weights and plan.step.lifetime > 1 else 0
    epilogue = plan.finished_per_step * len(plan.problem.epilogue)
    others = 20 + elements * (window + epilogue) + (2.8 * moved if plan.pipeline_stages > 1 else 0)
    if plan.uses_dot:
        # A tensor core instruction takes the time of several others.
        return others + 4 * products * plan.dot_width * 32 / _PRODUCTS_PER_MMA + 9 * moved
    return others + products + moved * (1 + elements)


def _filter_instructions(plan: Plan, card: Target) -> float:
    """Those of one warp to fetch the filter, or to sum and store its gradient."""
    taps = plan.held_taps * (1 if plan.is_weights else plan.passes)
    if plan.uses_dot:
        return taps * plan.dot_width**2 / 4
    # Many taps are transposed through shared memory, and a pass gathers its own.
    each = 17 if plan.is_weights else 8 if taps >= MANY_TAPS or not plan.rolling else 1
    return taps * elements_per_thread(plan, card) * each


def _cycles_per_line(plan: Plan, card: Target) -> float:
    """What a multiprocessor takes to move a cache line."""
    elements = elements_per_thread(plan, card)
    is_channels_last = has_adjacent_channels(plan, plan.source)
    cycles = 3.5 if plan.uses_dot else 1.5 if is_channels_last else 1
    if plan.pipeline_stages > 1:
        # Only the widest copies pass by the first cache.
        return cycles * (1.6 if elements * plan.problem.x_type.itemsize < VECTOR_BYTES else 1)
    # As measured, more than two channels to a thread seldom pay.
    return cycles * (2.5 if elements > 2 and not plan.uses_dot else 1)


def cycles(plan: Plan, card: Target) -> float:
    problem = plan.problem
    steps = (plan.steps - plan.first_step) * (1 if plan.is_weights else plan.passes)
    instructions, fixed = _step_instructions(plan, card), 10 + _filter_instructions(plan, card)
    programs = ceil(plan.programs / card.compute_units)
    warps = ceil(programs * plan.warps / _SCHEDULERS)
    issuing = warps * (steps * instructions + fixed) * _CYCLES_PER_INSTRUCTION

    tile_bytes = plan.block_p * plan.block_c * problem.x_type.itemsize
    run = _run_bytes(plan)
    touched = programs * steps * _moved_tiles(plan) * tile_bytes
    caching = touched / min(2 * run, _CACHE_LINE_BYTES) * _cycles_per_line(plan, card)

    resources = registers(plan, card), shared_memory(plan, card)
    resident = likely_resident_blocks(plan.warps, *resources, card)
    if plan.stages > 1 and steps > 1:
        step_time = max(_LATENCY_CYCLES / max(1, plan.pipeline_stages - 1), 1.2 * instructions)
    else:
        step_time = _LATENCY_CYCLES + 1.2 * instructions
    waiting = ceil(programs / resident) * (steps * step_time + 1.2 * fixed)

    bandwidth = card.compute_units * _BYTES_PER_CYCLE
    halo = (plan.steps - plan.band_steps) / plan.band_steps if plan.bands > 1 else 0
    streaming = problem.nbytes * (1 + halo / 5) * max(1, _SECTOR_BYTES / run) ** 0.5 / bandwidth
    if has_adjacent_channels(plan, plan.source):
        streaming *= max(1, _CACHE_LINE_BYTES / run) ** 0.15
    if plan.is_weights and not plan.uses_dot:
        # Each pass reads the images again, mostly from the cache.
        streaming *= 1 + 0.15 * (plan.passes - 1)
    if steps > 1 and plan.pipeline_stages == 1:
        # One step's loads are too few to keep memory busy.
        streaming *= 1.15

    demands = (issuing, caching, waiting, streaming, plan.programs * _PROGRAM_START_CYCLES)
    busy = soft_maximum(demands, _OVERLAP_NORM)
    total = figures.LAUNCH_CYCLES + busy + _LATER_LAUNCH_CYCLES * plan.makes_false_nans
    if plan.splits > 1:
        total += _LATER_LAUNCH_CYCLES + 8 * plan.splits * problem.w.numel / bandwidth
    return total
