"""The kernel's entry: it lays out shared memory and gives each warp its role."""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from convtune.solvers.hopper.kernels import data, weights
from convtune.solvers.hopper.kernels.consumer import consume
from convtune.solvers.hopper.kernels.ring import (
    Ring,
    allocate_barriers,
    allocate_boxes,
    allocate_ring,
    init_barrier,
    init_slot,
)
from convtune.solvers.hopper.kernels.storing import allocate_staging
from convtune.solvers.shared.gluon import unrolled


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
    scale: gl.tensor,
    bias: gl.tensor,
    add: tma.tensor_descriptor,
    shares: gl.tensor,
    alarms: gl.tensor,
    plan: gl.constexpr,
    epilogue: gl.constexpr,
    direction: gl.constexpr,
    consumer_registers: gl.constexpr,
    producer_registers: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    a_ring = allocate_ring(a_source, pipeline.a_stages, pipeline.stage_a_tiles)
    if pipeline.in_step:
        boxes = allocate_boxes(b_source, pipeline.b_stages)
        b_ring = Ring(boxes, a_ring.full, a_ring.empty)
    else:
        b_ring = allocate_ring(b_source, pipeline.b_stages, 1)
    staging = allocate_staging(result, scale, bias, add, pipeline)
    order_barriers = allocate_barriers(2)
    # Triton syncs the threads between two writes to one array, so the arrays take turns.
    for slot in gl.static_range(gl.constexpr(max(pipeline.a_stages, pipeline.b_stages))):
        init_slot(a_ring, slot, pipeline.team_size)
        if not pipeline.in_step:
            init_slot(b_ring, slot, pipeline.team_size)
        init_barrier(order_barriers, slot, 1)
    hopper.fence_async_shared()

    # The first role runs on the warps that the kernel was launched with; the producer is last.
    consumers: gl.constexpr = pipeline.warpgroups
    gl.warp_specialize(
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
                    a_ring,
                    b_ring,
                    staging,
                    order_barriers,
                    tiles,
                    plan,
                    epilogue,
                    direction,
                    role,
                ),
            )
            if role < consumers
            else (direction.produce, (a_source, b_source, a_ring, b_ring, tiles, plan))
            for role in unrolled(consumers + 1)
        ],
        [4 for _ in unrolled(consumers - 1)] + [1],
        [consumer_registers for _ in unrolled(consumers - 1)] + [producer_registers],
    )
