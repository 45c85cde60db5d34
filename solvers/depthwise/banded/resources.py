"""What a plan needs of a multiprocessor, and why it may not be built."""

from math import prod

from convtune.core.problem import Role
from convtune.core.target import Target
from convtune.solvers.depthwise.banded.plan import (
    MMA_COLUMNS,
    MMA_ROWS,
    BandedPlan,
    FewTargetsPlan,
    ToeplitzPlan,
)
from convtune.solvers.depthwise.plan import SMALLEST_DOT
from convtune.solvers.shared.arithmetic import ceil_div
from convtune.solvers.shared.epilogue import Epilogue
from convtune.solvers.shared.occupancy import likely_resident_blocks, register_allowance

_MAX_REGISTERS = 255
_MAX_MMAS = 256
"""Of one warp in one step. Compile time grows with them."""
_REDUCTION_BYTES = 1024


def why_unbuildable(plan: BandedPlan, card: Target) -> str | None:
    if isinstance(plan, FewTargetsPlan):
        if plan.block_c < max(plan.total_channels(plan.source), SMALLEST_DOT * plan.warps):
            return f"block_c must hold every channel, and {SMALLEST_DOT} for each warp"
    elif isinstance(plan, ToeplitzPlan):
        if plan.block_c < plan.warps:
            return "each warp needs a channel of its own"
    elif plan.block_c < plan.dot_width:
        return f"block_c must hold a product of {plan.dot_width} channels"
    if plan.warp_grid[2] * MMA_COLUMNS > plan.width(plan.target):
        return "some warps would repeat the products of others"
    if mmas(plan) > _MAX_MMAS * plan.warps:
        return "a step unrolls into too much code"
    allowed = min(register_allowance(plan.warps), _MAX_REGISTERS)
    if (needed := registers(plan)) > allowed:
        return f"a thread would need about {needed} registers, and has {allowed}"
    if (needed := shared_memory(plan)) > card.shared_memory:
        return f"it needs {needed} bytes of shared memory, and there are {card.shared_memory}"
    return None


def registers(plan: BandedPlan) -> int:
    """Of a thread, roughly."""
    matrices, rows, columns, terms = plan.product_shape
    over_matrices, over_rows, over_columns = plan.warp_grid
    matrices, rows, columns = matrices // over_matrices, rows // over_rows, columns // over_columns
    sums, left, right = rows * columns // 32, rows * terms // 64, terms * columns // 64
    totals, rights = plan.live_targets, plan.held_taps
    if plan.is_weights:
        totals, rights = rights, totals
    lefts = min(plan.loads_per_step, 4) * left
    operands = len(Epilogue.of(plan.problem).operands)
    return matrices * (totals * sums + rights * right + lefts) + 8 * operands + 40


def _tile_bytes(plan: BandedPlan, role: Role) -> int:
    return plan.matrices * plan.block_p * plan.width(role) * plan.problem.x_type.itemsize


def step_bytes(plan: BandedPlan) -> tuple[int, int]:
    """Those that pass shared memory on their way in, and on their way out."""
    sources = plan.loads_per_step * _tile_bytes(plan, plan.source)
    targets = plan.finished_per_step * _tile_bytes(plan, plan.target)
    if plan.is_weights:
        return sources + targets, 0
    is_fp32 = plan.problem.epilogue or isinstance(plan, FewTargetsPlan)
    return sources, targets * (2 if is_fp32 else 1)


def shared_memory(plan: BandedPlan) -> int:
    loaded, staged = step_bytes(plan)
    return plan.stages * loaded + staged + _REDUCTION_BYTES


def mmas(plan: BandedPlan) -> int:
    """Of one step."""
    instruction = MMA_ROWS * MMA_COLUMNS * SMALLEST_DOT
    return plan.products_per_step * prod(plan.product_shape) // instruction


def register_limit(plan: BandedPlan, card: Target) -> int:
    """Unchecked, ptxas may take so many that fewer programs fit than the bands were cut for."""
    together = min(resident_programs(plan, card), ceil_div(plan.programs, card.compute_units))
    return min(register_allowance(together * plan.warps), _MAX_REGISTERS)


def resident_programs(plan: BandedPlan, card: Target) -> int:
    return likely_resident_blocks(plan.warps, registers(plan), shared_memory(plan), card)
