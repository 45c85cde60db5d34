"""A rough price for a plan, in cycles. It only has to put the best config near the front."""

from dataclasses import dataclass
from math import prod

from convtune.core.problem import Direction, Problem
from convtune.solvers.hopper.balance import count_stages
from convtune.solvers.hopper.operands import Operands
from convtune.solvers.hopper.pipeline import A_TILE_ROWS, PARTIAL_BYTES, Pipeline
from convtune.solvers.hopper.plan import Plan
from convtune.solvers.hopper.planning import a_role
from convtune.solvers.shared.arithmetic import ceil_div, soft_maximum
from convtune.solvers.shared.packing import Packing

_CACHE_LINE_BYTES = 128
_EXPONENTIAL_STEPS = frozenset(("sigmoid", "silu", "gelu", "gelu_tanh"))


@dataclass(frozen=True)
class Rates:
    """Fitted to timings on an H200 and an H100, with a cycle counted as 1/1700 of a microsecond.

    The soft maximum adds to each limit, so these are above the card's true rates.
    """

    # Each cycle: 16-bit products and bytes for one multiprocessor, then bytes for the whole card.
    products: float = 2400
    shared_bytes: float = 200
    load_bytes: float = 80
    first_bytes: float = 42
    store_bytes: float = 40
    exchanged_bytes: float = 14
    taken_bytes: float = 60
    cache_bytes: float = 13_000
    memory_bytes: float = 2600
    partial_bytes: float = 1500
    unshared_bytes: float = 7800
    """From the cache, once neighbours have fallen out of step."""
    powered_products: float = 300_000
    powered_bytes: float = 81_000
    """What the card's power would allow, if it were all spent on either."""
    # Cycles.
    load_latency: float = 1800
    stage: float = 9
    lone_stage: float = 130
    """The least for a B tile, if no other warpgroup multiplies between them."""
    promotion: float = 100
    """A guess, not fitted: the wait for a stage's last product."""
    chunk: float = 200
    chunk_moments: float = 260
    chunk_exponentials: float = 650
    job: float = 150
    launch: float = 2200
    crowded_launch: float = 3500
    """More for the launch that sums partials, if the main one leaves it no registers to wait in."""
    exchange: float = 250
    """For the partial sums of a cluster to meet, beside their bytes' time."""
    takeover: float = 2900
    """Likewise for a helper's to reach their owner."""
    # Factors.
    ragged_rows: float = 2.2
    """The cost of a row that straddles cache lines."""
    helping: float = 1.03
    """Of stream-K, whose helpers share fewer of their loads."""
    sharpness: float = 4.6
    """Of the soft maximum."""


H200_RATES = Rates()


def estimate_cycles(
    problem: Problem, operands: Operands, plan: Plan, rates: Rates = H200_RATES
) -> float:
    pipeline, schedule = plan.pipeline, plan.schedule
    tiles = ceil_div(schedule.tiles, schedule.programs)
    jobs = tiles * schedule.phases
    stages = unshared_stages = count_stages(plan, tiles)
    if schedule.helpers:
        stages -= max(count_stages(plan, 1) - plan.kept_stages, 0)
    b_tiles = stages * pipeline.halo.b_tiles
    a_bytes = stages * pipeline.a_stage_bytes
    b_bytes = (pipeline.b_stages if pipeline.resident else b_tiles) * pipeline.b_tile_bytes
    job_bytes = pipeline.team_a_tiles * A_TILE_ROWS * pipeline.block_n * pipeline.result_bytes

    products = stages * pipeline.stage_products
    product_bytes = products * pipeline.operand_bytes
    columns = pipeline.issued_columns
    operand_bytes = product_bytes * (1 / A_TILE_ROWS + 1 / columns)
    multiplying = max(
        product_bytes / 2 / rates.products * _narrowness(columns),
        (operand_bytes + a_bytes + b_bytes + 2 * jobs * job_bytes) / rates.shared_bytes,
    )
    if pipeline.promotes and pipeline.team_size == 1:
        # No other warpgroup multiplies meanwhile.
        multiplying += stages * (rates.promotion + pipeline.a_tiles * pipeline.block_n / 2)
    issuing = b_tiles * rates.lone_stage if pipeline.team_size == 1 else 0
    epilogue = rates.job + pipeline.job_chunks * _chunk_cycles(problem, plan, rates)
    own_jobs = ceil_div(jobs, pipeline.teams)
    one_team = own_jobs * ((multiplying + b_tiles * rates.stage) / jobs + epilogue)

    loaded = a_bytes * _a_row_cost(problem, operands, plan, rates) + b_bytes * _b_row_cost(pipeline)
    if "add" in pipeline.operands:
        loaded += jobs * job_bytes
    busy_programs = schedule.tiles / tiles * unshared_stages / stages
    drifts = tiles > 1 and any(along.skips_padding for along in plan.axes)
    limits = (
        multiplying,
        issuing,
        busy_programs * (product_bytes / 2 / rates.powered_products + loaded / rates.powered_bytes),
        one_team,
        stages / pipeline.lookahead * rates.load_latency,
        loaded / rates.load_bytes + (jobs - 1) * job_bytes / rates.store_bytes,
        busy_programs * loaded / (rates.unshared_bytes if drifts else rates.cache_bytes),
        _needed_bytes(problem, operands) / rates.memory_bytes,
    )
    steady = soft_maximum(limits, rates.sharpness) * (rates.helping if schedule.helpers else 1)
    first_load = (pipeline.a_stage_bytes + pipeline.b_tile_bytes) / rates.first_bytes
    last_store = job_bytes / pipeline.owners / rates.store_bytes
    further = _exchanging(plan, rates) + _repacking(problem, operands, plan, rates)
    return float(rates.launch + first_load + steady + last_store + further)


def _exchanging(plan: Plan, rates: Rates) -> float:
    pipeline = plan.pipeline
    if plan.schedule.helpers:
        return rates.takeover + pipeline.team_size * plan.handover_bytes / rates.taken_bytes
    if pipeline.reduced_splits == 1:
        return 0
    return rates.exchange + pipeline.warpgroups * pipeline.inbox_bytes / rates.exchanged_bytes


def _narrowness(columns: int) -> float:
    """A wgmma of under 64 columns takes as long as it needs to read its A tile."""
    return max(columns, (A_TILE_ROWS + columns) / 2) / columns


def _chunk_cycles(problem: Problem, plan: Plan, rates: Rates) -> float:
    """The rates of the epilogue's steps are for 64 columns."""
    steps = rates.chunk_moments if plan.pipeline.takes_moments else 0
    if plan.partials == 1 and _EXPONENTIAL_STEPS.intersection(problem.epilogue):
        steps += rates.chunk_exponentials
    return rates.chunk / plan.pipeline.buffer_parts + steps * plan.pipeline.store_columns / 64


def _a_row_cost(problem: Problem, operands: Operands, plan: Plan, rates: Rates) -> float:
    """What a byte costs TMA, which takes as long for any row as for a whole cache line."""
    pipeline, pixel = plan.pipeline, operands.axes[-1]
    if operands.channels_first:
        return rates.ragged_rows if pixel.axis.size % A_TILE_ROWS else 1
    stride = pixel.x_stride if a_role(problem) == "x" else pixel.y_stride
    raggedness = rates.ragged_rows if stride % pipeline.block_k else 1
    return _CACHE_LINE_BYTES / pipeline.row_bytes * raggedness


def _b_row_cost(pipeline: Pipeline) -> float:
    row = pipeline.block_k if pipeline.transposed_b else pipeline.part_columns
    return max(_CACHE_LINE_BYTES / (row * pipeline.operand_bytes), 1)


def _needed_bytes(problem: Problem, operands: Operands) -> float:
    nbytes = {role: _packed_bytes(packing) for role, packing in operands.packings.items()}
    added = problem.result.nbytes if "add" in problem.operands else 0
    # A stride may pass over most of x.
    unread = 1 - prod(min(1, axis.window / axis.stride) for axis in problem.axes)
    if problem.direction is Direction.BWD:
        unread = 0
    return sum(nbytes.values()) + added - nbytes["x"] * unread


def _packed_bytes(packing: Packing) -> int:
    return packing.count * packing.tensor.dtype.itemsize


def _repacking(problem: Problem, operands: Operands, plan: Plan, rates: Rates) -> float:
    cycles = 0.0
    for role, packing in operands.packings.items():
        if role == problem.result_role and plan.partials > 1:
            partials = packing.count * plan.schedule.splits * PARTIAL_BYTES
            cycles += rates.launch + partials / rates.partial_bytes
            cycles += rates.crowded_launch if plan.pipeline.warpgroups > 1 else 0
        elif not packing.is_identity:
            moved = _packed_bytes(packing) + packing.tensor.nbytes
            cycles += rates.launch + moved / rates.memory_bytes
    if plan.makes_false_nans:
        cycles += rates.launch
    if plan.pipeline.takes_moments:
        channels = problem.groups * problem.result.size("C")
        cycles += 3 * plan.shares * channels * PARTIAL_BYTES / rates.partial_bytes
    elif "stats" in problem.epilogue:
        cycles += rates.launch + problem.result.nbytes / rates.memory_bytes
    return cycles
