"""The kernel's entry: it lays out shared memory and gives each warp its role."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from convtune.solvers.hopper.kernels.ring import (
    Ring,
    allocate_barriers,
    allocate_boxes,
    init_barrier,
    init_slot,
    make_ring,
)
from convtune.solvers.hopper.kernels.roles import run_roles
from convtune.solvers.planar.kernels.consumer import consume
from convtune.solvers.planar.kernels.planes import ROWS
from convtune.solvers.planar.kernels.producers import load_filter, load_stages
from convtune.solvers.planar.kernels.windows import write_zeros
from convtune.solvers.shared.epilogue_staging import allocate_per_channel
from convtune.solvers.shared.gluon import unrolled


@gluon.jit
def planar_convolution(
    source: gl.tensor,
    b_source: tma.tensor_descriptor,
    result: gl.tensor,
    scale: gl.tensor,
    bias: gl.tensor,
    add: gl.tensor,
    shares: gl.tensor,
    plan: gl.constexpr,
    epilogue: gl.constexpr,
) -> None:
    """`b_source` is the filter's tensor map, or y in backward weights.

    What a kernel does not need is left as another name for something that it has.
    """
    a_full, a_empty = allocate_barriers(plan.stages), allocate_barriers(plan.stages)
    if plan.is_weights:
        b_tiles = _allocate_tiles(source, plan.b_tiles + plan.spare_b_tiles, plan.block_n)
        b_ring = Ring(b_tiles, a_full, a_empty)
    else:
        b_tiles = allocate_boxes(b_source, plan.b_tiles + plan.spare_b_tiles)
        b_ring = make_ring(b_tiles, plan.b_tiles)
    if plan.window is None:
        count: gl.constexpr = plan.stages * plan.rows // ROWS
        a_tiles = _allocate_tiles(source, count, ROWS if plan.is_weights else plan.block_c)
    else:
        a_tiles = b_tiles
        write_zeros(source.dtype.element_ty, plan)
    a_ring = Ring(a_tiles, a_full, a_empty)
    store_buffers = b_tiles
    if plan.splits == 1:
        store_buffers = _allocate_tiles(result, plan.warpgroups, plan.store_columns)
    per_channel = store_buffers
    if scale is not None or bias is not None:
        per_channel = allocate_per_channel(plan.warpgroups, plan.block_n, gl.float32)
    order_barriers = allocate_barriers(2)
    # Triton syncs the threads between two writes to one array, so the arrays take turns.
    for slot in gl.static_range(gl.constexpr(max(plan.stages, plan.b_tiles))):
        init_slot(a_ring, slot, plan.team_size)
        if not plan.is_weights:
            init_slot(b_ring, slot, plan.team_size)
        if plan.teams == 2:
            init_barrier(order_barriers, slot, 1)
    hopper.fence_async_shared()

    # The first role runs on the warps that the kernel was launched with.
    consumers: gl.constexpr = plan.warpgroups
    workers: gl.constexpr = consumers + plan.has_filter_warp
    registers: gl.constexpr = plan.registers
    run_roles(
        [
            (
                consume,
                (
                    result,
                    scale,
                    bias,
                    add,
                    shares,
                    a_ring,
                    b_ring,
                    store_buffers,
                    per_channel,
                    order_barriers,
                    plan,
                    epilogue,
                    role,
                ),
            )
            if role < consumers
            else (load_stages, (source, b_source, a_ring, b_ring, plan))
            if role == consumers
            else (load_filter, (b_source, b_ring, plan))
            for role in unrolled(workers + 1)
        ],
        [4 if worker < consumers else 1 for worker in unrolled(workers)],
        [
            registers.consumer
            if worker < consumers - 1
            else registers.producer
            if worker < consumers
            else registers.filter_loader
            for worker in unrolled(workers)
        ],
    )


@gluon.jit
def _allocate_tiles(tensor: gl.tensor, count: gl.constexpr, channels: gl.constexpr) -> Any:
    """Each is channels by pixels."""
    dtype: gl.constexpr = tensor.dtype.element_ty
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    return gl.allocate_shared_memory(dtype, [count, channels, ROWS], layout)
