"""A warpgroup's work, the same in every direction: multiply what arrives, and store the result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from convtune.solvers.hopper.kernels.jobs import job_of_turn
from convtune.solvers.hopper.kernels.products import Gate, multiply, release_operands
from convtune.solvers.hopper.kernels.ptx import join_cluster
from convtune.solvers.hopper.kernels.reduction import owned_part, reduce_splits
from convtune.solvers.hopper.kernels.ring import Ring
from convtune.solvers.hopper.kernels.statistics import end_share, start_share
from convtune.solvers.hopper.kernels.storing import (
    Staging,
    fetch_add,
    fetch_columns,
    store_sums,
)
from convtune.solvers.hopper.kernels.stream_k import (
    hand_over,
    is_helping,
    is_shared,
    own_stages,
    take_over,
)
from convtune.solvers.hopper.kernels.turns import Turn, first_turn, next_turn
from convtune.solvers.shared.epilogue_staging import stage_per_channel
from convtune.solvers.shared.gluon import sync_threads, wait_for_products
from convtune.solvers.shared.overlap import follow_previous_launch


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
            sums = multiply(a_ring, b_ring, gate, stage, stages, pipeline, warpgroup)
            _open_next_gate(order_barriers, turn, is_ordered, pipeline, warpgroup)
            sums = wait_for_products(sums, 0)
            release_operands(a_ring, b_ring, stage + stages, 0, stages > 0, pipeline)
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
