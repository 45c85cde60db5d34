"""A rough price for a plan, in cycles. It only has to put the best config near the front."""

from dataclasses import dataclass
from math import prod

from convtune.problem import Direction, Problem
from convtune.solvers.hopper.operands import Operands
from convtune.solvers.hopper.plan import OPERAND_BYTES, SLAB_ROWS, Plan, Sweep, ceil_div


@dataclass(frozen=True)
class Rates:
    """Bytes a cycle, or cycles. Fitted to timings on an H200."""

    multiplies: float = 2048
    shared_memory: float = 128
    load_per_unit: float = 55
    load_per_card: float = 5400
    store_per_unit: float = 30
    memory: float = 2500
    load_latency: float = 1200
    stage: float = 100
    chunk: float = 250
    job: float = 300
    launch: float = 3000
    sharpness: float = 5
    """Of the soft maximum: limits that are nearly equal get in each other's way."""


def estimate_cycles(
    problem: Problem, operands: Operands, plan: Plan, rates: Rates = Rates()
) -> float:
    pipeline, schedule = plan.pipeline, plan.schedule
    tiles = ceil_div(schedule.tiles, schedule.programs)
    jobs = tiles * schedule.phases
    stages = _stages_of_busiest(problem, plan, tiles)
    panels = stages * pipeline.halo.taps
    loaded_panels = pipeline.panel_stages if pipeline.resident else panels
    loaded = stages * pipeline.slab_stage_bytes + loaded_panels * pipeline.panel_bytes
    stored = jobs * pipeline.tile_slabs * SLAB_ROWS * pipeline.block_n * pipeline.result_bytes

    products = panels * pipeline.tile_slabs * SLAB_ROWS * pipeline.block_k
    instruction_width = pipeline.instruction_shape[1]
    read = products * pipeline.block_n * (1 / SLAB_ROWS + 1 / instruction_width) * OPERAND_BYTES
    multiplying = max(
        products * pipeline.block_n / rates.multiplies,
        (read + loaded + 2 * stored) / rates.shared_memory,
    )
    busy_units = schedule.tiles / tiles
    # TMA moves a short row no faster than a full one.
    narrowness = (SLAB_ROWS / pipeline.block_k) ** 0.5
    loading = loaded * narrowness / min(rates.load_per_unit, rates.load_per_card / busy_units)
    waiting = stages * rates.load_latency / (pipeline.slab_stages - 1)
    epilogue = rates.job + pipeline.slabs * pipeline.slab_chunks * rates.chunk
    turns_share = ceil_div(jobs, pipeline.teams) / jobs
    working = (multiplying + panels * rates.stage + jobs * epilogue) * turns_share
    traffic = _main_traffic(problem, operands, plan) / rates.memory

    limits = (multiplying, loading, waiting, working, stored / rates.store_per_unit, traffic)
    steady = sum(limit**rates.sharpness for limit in limits) ** (1 / rates.sharpness)
    draining = stored / jobs / rates.store_per_unit
    return float(steady + draining + rates.launch + _repacking(problem, operands, plan, rates))


def _stages_of_busiest(problem: Problem, plan: Plan, tiles: int) -> float:
    if problem.direction is Direction.WRW:
        return tiles * ceil_div(plan.boxes, plan.schedule.splits)
    sweeps = [sweep for axis, sweep in enumerate(plan.sweeps) if axis != plan.pipeline.halo.axis]
    taps = prod(sum(phase.taps for phase in sweep.phases) for sweep in sweeps)
    # Some program's first tiles all lie inside the image, and skip nothing.
    skipped = (1 - prod(map(_share_inside, sweeps))) * (1 - 1 / tiles)
    return tiles * taps * (1 - skipped) * ceil_div(plan.channel_blocks, plan.schedule.splits)


def _share_inside(sweep: Sweep) -> float:
    if not sweep.skips_padding:
        return 1
    overhangs = [
        max(0, -offset - (sweep.box - 1) * sweep.stride)
        + max(0, offset + (sweep.positions - sweep.box) * sweep.stride - sweep.source_size + 1)
        for phase in sweep.phases
        for offset in range(phase.offset, phase.offset + phase.taps * sweep.spacing, sweep.spacing)
    ]
    return max(0.1, 1 - sum(overhangs) / len(overhangs) / (sweep.positions * sweep.stride))


def _main_traffic(problem: Problem, operands: Operands, plan: Plan) -> float:
    elements = sum(packing.count for packing in operands.packings.values())
    if problem.direction is not Direction.BWD:
        # A stride may pass over most of x.
        read = prod(min(1, axis.window / axis.stride) for axis in problem.axes)
        elements -= round(operands.packings["x"].count * (1 - read))
    return elements * OPERAND_BYTES


def _repacking(problem: Problem, operands: Operands, plan: Plan, rates: Rates) -> float:
    cycles = 0.0
    for role, packing in operands.packings.items():
        splits = plan.schedule.splits if role == problem.result_role else 1
        if splits > 1 or not packing.is_identity:
            packed_bytes = splits * plan.pipeline.result_bytes if splits > 1 else OPERAND_BYTES
            moved = packing.count * packed_bytes + packing.tensor.nbytes
            cycles += rates.launch + moved / rates.memory
    return cycles
