"""A job's main loop: waits for each stage, starts its wgmmas, and frees the stage before."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from convtune.solvers.hopper.kernels.ptx import view_patch
from convtune.solvers.hopper.kernels.ring import Ring, as_matrix, release_previous, wait_until_full
from convtune.solvers.hopper.kernels.storing import tile_layout
from convtune.solvers.hopper.pipeline import A_TILE_ROWS, GROUP_ROWS
from convtune.solvers.shared.gluon import sync_threads, unrolled, wait_for_products

_ROWS = gl.constexpr(A_TILE_ROWS)
_GROUPS = gl.constexpr(A_TILE_ROWS // GROUP_ROWS)


class Gate(NamedTuple):
    """At one step of a job, a warpgroup waits until the one before has started all its products."""

    barrier: gl.shared_memory_descriptor
    parity: gl.tensor
    step: gl.tensor


@gluon.jit
def multiply(
    a_ring: Ring,
    b_ring: Ring,
    gate: Gate,
    start: gl.tensor,
    stages: gl.tensor,
    pipeline: gl.constexpr,
    warpgroup: gl.constexpr,
) -> Any:
    """Starts the products of a range of stages. The last B tile's are left running.

    There is a sum for each A tile and each part of the B tile.
    """
    own_a_tile: gl.constexpr = warpgroup // pipeline.teams * pipeline.a_tiles
    halo: gl.constexpr = pipeline.halo
    parts: gl.constexpr = pipeline.b_parts
    count: gl.constexpr = pipeline.a_tiles * parts
    totals = [_zeros(pipeline.part_columns, pipeline) for _ in unrolled(count)]
    sums = [hopper.warpgroup_mma_init(zeros) for zeros in totals]
    for step in range(stages):
        # Ahead of the loop, ptxas would put this wait before the zeroing of the sums.
        if pipeline.teams == 2 or (pipeline.staggered_stages > 0 and warpgroup > 0):
            mbarrier.wait(gate.barrier, gate.parity, pred=step == gate.step)
        stage = start + step
        slot = wait_until_full(a_ring, stage)
        for nth_b in gl.static_range(gl.constexpr(halo.b_tiles)):
            b_parts = _wait_for_b_tile(b_ring, stage * halo.b_tiles + nth_b, pipeline)
            a_tiles = [
                _a_tile(a_ring, slot, own_a_tile + a_tile, nth_b, pipeline)
                for a_tile in unrolled(pipeline.a_tiles)
            ]
            for nth in gl.static_range(count):
                left, right = a_tiles[nth // parts], b_parts[nth % parts]
                if halo.patch is not None:
                    left = _in_patch(left, own_a_tile + nth // parts, nth_b, pipeline)
                if pipeline.swaps_operands:
                    left, right = right.permute((1, 0)), left.permute((1, 0))
                started = hopper.warpgroup_mma(
                    left, right, sums[0], use_acc=nth_b > 0 or not pipeline.promotes, is_async=True
                )
                sums = sums[1:] + [started]  # noqa: RUF005
                # As soon as one product keeps the tensor cores busy.
                if nth == pipeline.joined_products - 1 and (nth_b == 0 or not pipeline.resident):
                    earlier = wait_for_products(sums, 1)
                    sums = [hopper.warpgroup_mma_init(partial) for partial in earlier]
                    has_previous = (step > 0) | (nth_b > 0)
                    release_operands(a_ring, b_ring, stage, nth_b, has_previous, pipeline)
        if pipeline.promotes:
            narrow = wait_for_products(sums, 0)
            totals = [totals[nth] + narrow[nth] for nth in unrolled(count)]
            sums = [hopper.warpgroup_mma_init(partial) for partial in narrow]
    if pipeline.promotes:
        sums = [hopper.warpgroup_mma_init(total) for total in totals]
    return sums


@gluon.jit
def _zeros(columns: gl.constexpr, pipeline: gl.constexpr) -> Any:
    """Constant ones would be written twice, wherever a job might have no stages."""
    dtype: gl.constexpr = gl.int32 if pipeline.is_integer else gl.float32
    zeros = gl.full((_ROWS, columns), 0, dtype, tile_layout(columns, pipeline))
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [zeros], zeros.dtype, False, 1)


@gluon.jit
def _a_tile(
    a_ring: Ring,
    slot: gl.tensor,
    nth_a: gl.constexpr,
    nth_b: gl.constexpr,
    pipeline: gl.constexpr,
) -> Any:
    halo: gl.constexpr = pipeline.halo
    row = nth_a * halo.a_step + nth_b * halo.b_step if halo.patch is None else 0
    box = a_ring.buffers.index(slot * pipeline.stage_a_tiles + row)
    return as_matrix(box, _ROWS, pipeline.block_k, pipeline.transposed_a)


@gluon.jit
def _in_patch(
    stage: gl.shared_memory_descriptor,
    nth_a: gl.constexpr,
    nth_b: gl.constexpr,
    pipeline: gl.constexpr,
) -> Any:
    patch: gl.constexpr = pipeline.halo.patch
    start: gl.constexpr = patch.tap_starts[nth_b] + nth_a * _GROUPS * patch.pitch
    return view_patch(stage, start, patch.pitch, pipeline.row_bytes, pipeline.swaps_operands)


@gluon.jit
def _wait_for_b_tile(b_ring: Ring, count: gl.tensor, pipeline: gl.constexpr) -> Any:
    slot = count % pipeline.b_stages
    if not pipeline.in_step:
        # A resident B tile never leaves its first lap.
        wait_until_full(b_ring, slot if pipeline.resident else count)
    return [
        as_matrix(
            b_ring.buffers.index(slot * pipeline.b_parts + part),
            pipeline.block_k,
            pipeline.part_columns,
            pipeline.transposed_b,
        )
        for part in unrolled(pipeline.b_parts)
    ]


@gluon.jit
def release_operands(
    a_ring: Ring,
    b_ring: Ring,
    stage: gl.tensor,
    nth_b: gl.constexpr,
    condition: gl.tensor,
    pipeline: gl.constexpr,
) -> None:
    """Frees what was last read by the products before those of this stage's `nth_b`."""
    sync_threads()
    if nth_b == 0:
        release_previous(a_ring, stage, condition)
    if not pipeline.resident and not pipeline.in_step:
        release_previous(b_ring, stage * pipeline.halo.b_tiles + nth_b, condition)
