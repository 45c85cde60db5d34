"""How the stem kernels' tensors lie over threads and in shared memory."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.shared.gluon import sums_layout
from convtune.solvers.stem.plan import STRIP_COLUMNS, WARPS, Plan

COLUMNS = gl.constexpr(STRIP_COLUMNS)
PREFETCHED_COLUMNS = gl.constexpr(16)


@gluon.constexpr_function
def operand_layout(columns: int) -> Any:
    """wgmma's left operand in registers, for a product of this many columns."""
    return gl.DotOperandLayout(0, sums_layout(columns), 2)


@gluon.constexpr_function
def b_tile_layout(columns: int) -> Any:
    """wgmma's right operand in shared memory, where a row is this many elements."""
    return gl.NVMMASharedLayout(2 * columns, 16, 2)


@gluon.constexpr_function
def filter_layout(width: int) -> Any:
    """Filters by patch, with neighbouring threads on neighbouring elements."""
    threads = min(width, 32)
    return gl.BlockedLayout([1, 1], [32 // threads, threads], [WARPS, 1], [1, 0])


@gluon.constexpr_function
def prefetch_layout() -> Any:
    """Columns by runs."""
    return gl.BlockedLayout([1, 1], [16, 2], [1, WARPS], [0, 1])


@gluon.constexpr_function
def y_layout(plan: Plan) -> Any:
    """Columns by filters, with neighbouring threads on neighbouring addresses."""
    vector = plan.y_vector
    if plan.stores_from_registers:
        filters = [[0, 1 << bit] for bit in range(plan.block_n.bit_length() - 1)]
        own, lanes = [*filters[:3], [8, 0], *filters[5:]], [*filters[3:5], [1, 0], [2, 0], [4, 0]]
        return gl.DistributedLinearLayout(
            own, lanes, [[16, 0], [32, 0]], [], [STRIP_COLUMNS, plan.block_n]
        )
    if plan.y_is_channels_last:
        threads = min(plan.block_n // vector, 32)
        return gl.BlockedLayout([1, vector], [32 // threads, threads], [WARPS, 1], [1, 0])
    threads = min(STRIP_COLUMNS // vector, 32)
    return gl.BlockedLayout([vector, 1], [threads, 32 // threads], [1, WARPS], [0, 1])


@gluon.constexpr_function
def y_buffer_layout(plan: Plan) -> Any:
    return gl.SwizzledSharedLayout(8, 1, 8, [1, 0] if plan.y_is_channels_last else [0, 1])
