"""The kernel's entry: it lays out shared memory and gives each warp its role."""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from convtune.solvers.hopper.kernels import data, weights
from convtune.solvers.hopper.kernels.consumer import consume
from convtune.solvers.hopper.kernels.ptx import declare_cluster, declare_joins, prefetch
from convtune.solvers.hopper.kernels.reduction import allocate_inbox
from convtune.solvers.hopper.kernels.ring import (
    Ring,
    allocate_barriers,
    allocate_boxes,
    init_barrier,
    init_slot,
    make_ring,
)
from convtune.solvers.hopper.kernels.roles import run_roles
from convtune.solvers.hopper.kernels.storing import allocate_staging
from convtune.solvers.hopper.kernels.turns import allocate_dealt, deal
from convtune.solvers.shared.gluon import unrolled

_LINE_BYTES = gl.constexpr(128)


@dataclass(frozen=True)
class DirectionCode:
    """The three functions in which the directions differ."""

    produce: Any
    count_stages: Any
    locate_result: Any


DATA = DirectionCode(data.produce, data.count_stages, data.locate_result)
WEIGHTS = DirectionCode(weights.produce, weights.count_stages, weights.locate_result)


@gluon.jit
def hopper_convolution(
    a_source: tma.tensor_descriptor,
    b_source: tma.tensor_descriptor,
    result: tma.tensor_descriptor,
    tiles: gl.tensor,
    a_memory: gl.tensor,
    b_memory: gl.tensor,
    scale: gl.tensor,
    bias: gl.tensor,
    add: tma.tensor_descriptor,
    shares: gl.tensor,
    alarms: gl.tensor,
    handover: gl.tensor,
    counters: gl.tensor,
    plan: gl.constexpr,
    epilogue: gl.constexpr,
    direction: gl.constexpr,
    consumer_registers: gl.constexpr,
    producer_registers: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    if plan.cluster_size > 1:
        declare_cluster(plan.cluster_size)
    if pipeline.joins_products:
        declare_joins(pipeline.joined_products, pipeline.part_bytes, pipeline.joined_columns)
    if len(plan.prefetched_bytes) > 0:
        # The launch before may still run, but L2 is coherent, so this makes no load stale.
        _prefetch_share(b_memory, plan.prefetched_bytes[1], plan.schedule.programs)
        _prefetch_share(a_memory, plan.prefetched_bytes[0], plan.schedule.programs)
    a_tiles = allocate_boxes(a_source, pipeline.a_stages * pipeline.stage_a_tiles)
    a_ring = make_ring(a_tiles, pipeline.a_stages)
    b_tiles = allocate_boxes(b_source, pipeline.b_stages * pipeline.b_parts)
    if pipeline.in_step:
        b_ring = Ring(b_tiles, a_ring.full, a_ring.empty)
    else:
        b_ring = make_ring(b_tiles, pipeline.b_stages)
    staging = allocate_staging(result, scale, bias, add, pipeline)
    order_barriers = allocate_barriers(max(2, pipeline.warpgroups))
    inbox = allocate_inbox(pipeline) if pipeline.reduced_splits > 1 else order_barriers
    dealt = a_ring if counters is None else allocate_dealt(pipeline)
    # Triton syncs the threads between two writes to one array, so the arrays take turns.
    for slot in gl.static_range(
        gl.constexpr(max(pipeline.a_stages, pipeline.b_stages, pipeline.warpgroups))
    ):
        init_slot(a_ring, slot, pipeline.team_size)
        if not pipeline.in_step:
            init_slot(b_ring, slot, pipeline.team_size)
        if pipeline.teams == 2 or pipeline.staggered_stages > 0:
            init_barrier(order_barriers, slot, 1)
    hopper.fence_async_shared()

    # The first role runs on the warps that the kernel was launched with. Consumers come first.
    consumers: gl.constexpr = pipeline.warpgroups
    lone_warps: gl.constexpr = 1 if counters is None else 2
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
                    alarms,
                    handover,
                    a_ring,
                    b_ring,
                    staging,
                    inbox,
                    order_barriers,
                    dealt,
                    tiles,
                    plan,
                    epilogue,
                    direction,
                    role,
                ),
            )
            if role < consumers
            else (direction.produce, (a_source, b_source, a_ring, b_ring, dealt, tiles, plan))
            if role == consumers
            else (deal, (counters, dealt, tiles, plan))
            for role in unrolled(consumers + lone_warps)
        ],
        [4 for _ in unrolled(consumers - 1)] + [1 for _ in unrolled(lone_warps)],
        [consumer_registers for _ in unrolled(consumers - 1)]
        + [producer_registers for _ in unrolled(lone_warps)],
    )


@gluon.jit
def _prefetch_share(memory: gl.tensor, nbytes: gl.constexpr, programs: gl.constexpr) -> None:
    """No two programs ask for the same line: unlike loads, prefetches are not served together."""
    share: gl.constexpr = ((nbytes - 1) // (_LINE_BYTES * programs) + 1) * _LINE_BYTES
    start = gl.program_id(0) * share
    if start < nbytes:
        prefetch(memory, start, gl.minimum(nbytes - start, share))
