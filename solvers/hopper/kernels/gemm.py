"""The kernel's entry: it lays out shared memory and gives each warp its role."""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from convtune.solvers.hopper.kernels import data, weights
from convtune.solvers.hopper.kernels.compat import unrolled
from convtune.solvers.hopper.kernels.consumer import consume
from convtune.solvers.hopper.kernels.ring import (
    Ring,
    allocate_barriers,
    allocate_boxes,
    allocate_ring,
    init_barrier,
    init_slot,
)


@dataclass(frozen=True)
class DirectionCode:
    """The three functions in which the directions differ."""

    produce: Any
    count_stages: Any
    locate_result: Any

    @property
    def cache_key(self) -> str:
        """Triton does not follow functions that arrive as constants."""
        return "".join(function.cache_key for function in vars(self).values())


DATA = DirectionCode(data.produce, data.count_stages, data.locate_result)
WEIGHTS = DirectionCode(weights.produce, weights.count_stages, weights.locate_result)


@gluon.jit
def hopper_convolution(
    slab_source: tma.tensor_descriptor,
    panel_source: tma.tensor_descriptor,
    result: tma.tensor_descriptor,
    plan: gl.constexpr,
    direction: gl.constexpr,
    consumer_registers: gl.constexpr,
    producer_registers: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    slabs = allocate_ring(slab_source, pipeline.slab_stages, pipeline.loaded_slabs)
    if pipeline.in_step:
        boxes = allocate_boxes(panel_source, pipeline.panel_stages)
        panels = Ring(boxes, slabs.filled, slabs.drained)
    else:
        panels = allocate_ring(panel_source, pipeline.panel_stages, 1)
    staging = allocate_boxes(result, pipeline.warpgroups * pipeline.store_buffers)
    batons = allocate_barriers(2)
    # Triton syncs the threads between two writes to one array, so the arrays take turns.
    for slot in gl.static_range(gl.constexpr(max(pipeline.slab_stages, pipeline.panel_stages))):
        init_slot(slabs, slot, pipeline.team_size)
        if not pipeline.in_step:
            init_slot(panels, slot, pipeline.team_size)
        init_barrier(batons, slot, 1)
    hopper.fence_async_shared()

    # The first role runs on the warps that the kernel was launched with; the producer is last.
    consumers: gl.constexpr = pipeline.warpgroups
    gl.warp_specialize(
        [
            (consume, (result, slabs, panels, staging, batons, plan, direction, role))
            if role < consumers
            else (direction.produce, (slab_source, panel_source, slabs, panels, plan))
            for role in unrolled(consumers + 1)
        ],
        [4 for _ in unrolled(consumers - 1)] + [1],
        [consumer_registers for _ in unrolled(consumers - 1)] + [producer_registers],
    )
