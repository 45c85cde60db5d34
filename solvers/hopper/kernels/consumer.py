"""A warpgroup's work, the same in every direction: multiply what arrives, and store the result."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from convtune.solvers.hopper.kernels.jobs import job_of_turn
from convtune.solvers.hopper.kernels.ptx import join_cluster, view_patch
from convtune.solvers.hopper.kernels.reduction import owned_part, reduce_splits
from convtune.solvers.hopper.kernels.ring import Ring, as_matrix, release_previous, wait_until_full
from convtune.solvers.hopper.kernels.statistics import end_share, start_share
from convtune.solvers.hopper.kernels.storing import (
    Staging,
    fetch_add,
    fetch_columns,
    store_sums,
    tile_layout,
)
from convtune.solvers.hopper.kernels.stream_k import (
    hand_over,
    is_helping,
    is_shared,
    own_stages,
    take_over,
)
from convtune.solvers.hopper.kernels.turns import Turn, first_turn, next_turn
from convtune.solvers.hopper.pipeline import A_TILE_ROWS, GROUP_ROWS
from convtune.solvers.shared.epilogue_staging import stage_per_channel
from convtune.solvers.shared.gluon import (
    sync_threads,
    unrolled,
    wait_for_products,
)
from convtune.solvers.shared.overlap import follow_previous_launch

_ROWS = gl.constexpr(A_TILE_ROWS)
_GROUPS = gl.constexpr(A_TILE_ROWS // GROUP_ROWS)


class Gate(NamedTuple):
    """At one step of a job, a warpgroup waits until the one before has started all its products."""

    barrier: gl.shared_memory_descriptor
    parity: gl.tensor
    step: gl.tensor


@gluon.jit
def consume(
    result: tma.tensor_descriptor,
    scale: gl.tensor,
    bias: gl.tensor,
    add: tma.tensor_descriptor,
    shares: gl.tensor,
    alarms: gl.tensor,
    handover: gl.tensor,
    a_ring: Ring,
    b_ring: Ring,
    staging: Staging,
    inbox: gl.shared_memory_descriptor,
    order_barriers: gl.shared_memory_descriptor,
    dealt: Ring,
    tiles: gl.tensor,
    plan: gl.constexpr,
    epilogue: gl.constexpr,
    direction: gl.constexpr,
    warpgroup: gl.constexpr,
) -> None:
    pipeline: gl.constexpr = plan.pipeline
    team: gl.constexpr = warpgroup % pipeline.teams
    in_a_row: gl.constexpr = plan.jobs_in_a_row
    turn = first_turn(tiles, plan)
    if pipeline.reduced_splits > 1:
        join_cluster()
    follow_previous_launch()
    stage = 0
    checksum = gl.to_tensor(0.0)
    moments = start_share(pipeline)
    while turn.number < turn.end:
        job = job_of_turn(turn, plan)
        first_own, end_own = own_stages(turn.tile, direction.count_stages(job, plan), plan)
        stages = end_own - first_own
        if pipeline.reduced_splits > 1:
            job = owned_part(job, plan)
        if turn.number // in_a_row % pipeline.teams == team:
            own_round = turn.number // in_a_row // pipeline.teams
            own_turn = own_round * in_a_row + turn.number % in_a_row
            is_ordered = True if plan.lone_phase is None else job.phase == plan.lone_phase
            # The epilogue's operands travel while the products run.
            scales = fetch_columns(scale, job, plan, epilogue)
            biases = fetch_columns(bias, job, plan, epilogue)
            if add is not None and (handover is None or not is_helping(turn.tile, plan)):
                fetch_add(add, staging, job, own_turn, plan, direction, warpgroup)
            gate = _gate(order_barriers, turn, own_round, stages, is_ordered, pipeline, warpgroup)
            sums = _multiply(a_ring, b_ring, gate, stage, stages, pipeline, warpgroup)
            _open_next_gate(order_barriers, turn, is_ordered, pipeline, warpgroup)
            sums = wait_for_products(sums, 0)
            _release_previous(a_ring, b_ring, stage + stages, 0, stages > 0, pipeline)
            stage_per_channel(scale, scales, staging.per_channel, 2 * warpgroup)
            stage_per_channel(bias, biases, staging.per_channel, 2 * warpgroup + 1)
            if pipeline.reduced_splits > 1:
                totals = reduce_splits(sums, inbox, job.split, pipeline, warpgroup)
            if handover is not None and is_helping(turn.tile, plan):
                hand_over(handover, sums, turn.tile, plan, warpgroup)
            else:
                if handover is not None and is_shared(turn.tile, plan):
                    sums = take_over(handover, sums, turn.tile, plan, warpgroup)
                moments = store_sums(
                    result,
                    scale,
                    bias,
                    add,
                    staging,
                    totals if pipeline.reduced_splits > 1 else sums,
                    moments,
                    job,
                    own_turn,
                    plan,
                    epilogue,
                    direction,
                    warpgroup,
                )
                if shares is not None and not plan.schedule.keeps_columns:
                    end_share(shares, moments, job, plan, epilogue, warpgroup)
                    moments = start_share(pipeline)
            if alarms is not None:
                for a_tile in gl.static_range(len(sums)):
                    checksum += gl.sum(gl.sum(sums[a_tile], axis=1), axis=0)
        stage += stages
        turn = next_turn(turn, dealt, tiles, plan)
    if shares is not None and plan.schedule.keeps_columns:
        first_job = job_of_turn(first_turn(tiles, plan), plan)
        end_share(shares, moments, first_job, plan, epilogue, warpgroup)
    if alarms is not None:
        alarm = alarms + gl.program_id(0) * pipeline.warpgroups + warpgroup
        gl.store(alarm, (checksum != checksum).to(gl.int8))
    tma.store_wait(0)


@gluon.jit
def _gate(
    order_barriers: gl.shared_memory_descriptor,
    turn: Turn,
    own_round: gl.tensor,
    stages: gl.tensor,
    is_ordered: gl.tensor,
    pipeline: gl.constexpr,
    warpgroup: gl.constexpr,
) -> Gate:
    """Teams take every job in turn, and a team's warpgroups the last stages of its last."""
    barrier = order_barriers.index(warpgroup)
    if pipeline.teams == 2:
        # Team 0 goes first: it starts on the parity that a new barrier has passed.
        gate = Gate(barrier, (own_round + 1 - warpgroup) & 1, gl.to_tensor(0))
        mbarrier.wait(barrier, gate.parity, pred=(stages == 0) & is_ordered)
    else:
        step = gl.maximum(stages - pipeline.staggered_stages, 0)
        gate = Gate(barrier, gl.to_tensor(0), gl.where(turn.number == turn.end - 1, step, -1))
    return gate


@gluon.jit
def _open_next_gate(
    order_barriers: gl.shared_memory_descriptor,
    turn: Turn,
    is_ordered: gl.tensor,
    pipeline: gl.constexpr,
    warpgroup: gl.constexpr,
) -> None:
    if pipeline.teams == 2:
        sync_threads()
        mbarrier.arrive(order_barriers.index(1 - warpgroup), pred=is_ordered)
    elif pipeline.staggered_stages > 0 and warpgroup + 1 < pipeline.warpgroups:
        mbarrier.arrive(order_barriers.index(warpgroup + 1), pred=turn.number == turn.end - 1)


@gluon.jit
def _multiply(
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
                    _release_previous(a_ring, b_ring, stage, nth_b, has_previous, pipeline)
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
def _release_previous(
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
