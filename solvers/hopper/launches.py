"""Pairs a plan with the device code: its tensor maps and its launch."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from convtune.core.dtypes import DType
from convtune.core.launches import Argument, Jit, Kernel, Launch, Pointer, TensorMap, Workspace
from convtune.core.problem import Direction, Problem, Role
from convtune.core.target import Target
from convtune.solvers.hopper.kernels.gemm import DATA, WEIGHTS, hopper_convolution
from convtune.solvers.hopper.kernels.ptx import rewrite
from convtune.solvers.hopper.kernels.roles import separate_roles
from convtune.solvers.hopper.operands import Operands, has_filter_transposed, multiplied_type
from convtune.solvers.hopper.pipeline import A_TILE_ROWS
from convtune.solvers.hopper.plan import COUNTER_BYTES, Plan
from convtune.solvers.hopper.planning import a_role, b_role, registers_of
from convtune.solvers.igemm.repair import ALARMS, with_repair
from convtune.solvers.igemm.statistics import FUSED_SHARES, with_statistics
from convtune.solvers.shared.arguments import with_optional
from convtune.solvers.shared.epilogue import Epilogue, with_epilogue
from convtune.solvers.shared.repack import Pieces, Pointers, with_copies

_COUNTERS = Pointer("counters", DType.I8)
_HANDOVER = Pointer("handover", DType.I8)


class _MapAxis(NamedTuple):
    size: int
    stride: int
    box: int = 1
    step: int = 1


def build_kernel(problem: Problem, operands: Operands, plan: Plan, target: Target) -> Kernel:
    main = partial(_main_launch, problem, operands, plan)
    dtype = multiplied_type(problem)
    widened = None if dtype is problem.factor_type else Pieces(1, dtype)
    kernel = with_copies(problem, target, main, operands.packings, plan.partials, widened)
    workspaces, schedule = dict(kernel.workspaces), plan.schedule
    if schedule.counters:
        workspaces[_COUNTERS.buffer] = Workspace(DType.I8, schedule.counters * COUNTER_BYTES)
    if schedule.helpers:
        slots = schedule.left_over * plan.pipeline.team_size
        workspaces[_HANDOVER.buffer] = Workspace(DType.I8, slots * plan.handover_bytes)
    kernel = Kernel(kernel.launches, workspaces)
    if plan.makes_false_nans:
        kernel = with_repair(kernel, problem, target, plan.pipeline.warpgroups)
    return with_statistics(kernel, problem, target, plan.shares)


def _edit_ptx(ptx: str) -> str:
    return separate_roles(rewrite(ptx))


def _main_launch(problem: Problem, operands: Operands, plan: Plan, buffers: Pointers) -> Launch:
    def tensor_map(role: Role, axes: list[_MapAxis]) -> TensorMap:
        packing = operands.packings[role]
        if problem.groups > 1:
            axes = [_MapAxis(problem.groups, packing.stride("G")), *axes]
        if role == problem.result_role and plan.partials > 1:
            axes = [_MapAxis(plan.partials, packing.count), *axes]
        shape, strides, box, steps = zip(*axes, strict=True)
        described = TensorMap(buffers[role].buffer, buffers[role].dtype, shape, strides, box)
        return replace(described, steps=steps) if max(steps) > 1 else described

    def pixels(role: Role, channels: int) -> TensorMap:
        if plan.im2col:
            pixel_stride = operands.packings[role].stride("W")
            axes = [_MapAxis(plan.box_axes[0].positions, pixel_stride, A_TILE_ROWS)]
        else:
            axes = _pixel_axes(operands, plan, role)
        stride = operands.packings[role].stride("C") if operands.channels_first else 1
        place = len(axes) - operands.channels_first
        axes.insert(place, _MapAxis(operands.channels[role], stride, channels))
        return tensor_map(role, axes)

    def windows(role: Role) -> TensorMap:
        channels = _MapAxis(operands.channels[role], 1)
        described = tensor_map(role, [*_window_axes(operands, plan, role), channels])
        corners = tuple(along.corners for along in plan.axes[1:])
        return replace(described, box=(A_TILE_ROWS, plan.pipeline.block_k), corners=corners)

    def filters(box_rows: int, box_length: int) -> TensorMap:
        length = operands.channels["w"]
        rows = problem.w.size("C" if has_filter_transposed(problem) else "N")
        axes = [
            _MapAxis(rows, operands.taps * length, box_rows),
            _MapAxis(operands.taps, length),
            _MapAxis(length, 1, box_length),
        ]
        return tensor_map("w", axes)

    def b_tiles(columns: int) -> TensorMap:
        if is_weights:
            return pixels("y", columns)
        box = (columns, pipeline.block_k)
        return filters(*(box if pipeline.transposed_b else reversed(box)))

    pipeline, is_weights = plan.pipeline, problem.direction is Direction.WRW
    if is_weights:
        chunk = (pipeline.store_columns, A_TILE_ROWS)
        result = filters(*(reversed(chunk) if pipeline.swaps_operands else chunk))
    else:
        result = pixels(problem.result_role, pipeline.store_columns)
    b_source = b_tiles(pipeline.part_columns)
    if pipeline.b_loads < pipeline.b_parts:
        b_source = replace(b_tiles(pipeline.block_n), declared_box=b_source.box)
    source = a_role(problem)
    a_source = windows(source) if plan.im2col else pixels(source, pipeline.block_k)
    if patch := pipeline.halo.patch:
        whole = (*a_source.box[: -plan.rank - 1], *patch.shape, pipeline.block_k)
        a_source = replace(a_source, box=whole, declared_box=a_source.box)
    registers = registers_of(pipeline)
    launch = Launch(
        Jit(hopper_convolution, edit_ptx=_edit_ptx),
        arguments={
            "a_source": a_source,
            "b_source": b_source,
            "result": result,
            "tiles": plan.schedule.tiles,
            "a_memory": buffers[source],
            "b_memory": buffers[b_role(problem)],
        },
        grid=(plan.schedule.programs,),
        constants={
            "plan": plan.open_ended(),
            "direction": WEIGHTS if is_weights else DATA,
            "consumer_registers": registers.consumer,
            "producer_registers": registers.producer,
        },
        options={"num_warps": 4, "maxnreg": registers.at_launch, "launch_pdl": True},
    )
    fused: dict[str, Argument] = dict(buffers)
    if "add" in pipeline.operands:
        fused["add"] = replace(result, buffer=buffers["add"].buffer)
    epilogue = Epilogue.of(problem) if plan.partials == 1 else Epilogue()
    launch = with_optional(
        with_epilogue(launch, epilogue, fused), FUSED_SHARES, pipeline.takes_moments
    )
    launch = with_optional(launch, ALARMS, plan.makes_false_nans)
    launch = with_optional(launch, _HANDOVER, plan.schedule.helpers > 0)
    return with_optional(launch, _COUNTERS, plan.schedule.counters > 0)


def _pixel_axes(operands: Operands, plan: Plan, role: Role) -> list[_MapAxis]:
    """Only x is ever stepped through: as a strided source, or as a result written by phases."""
    axes = []
    for pixel_axis, along in zip(operands.axes, plan.axes, strict=True):
        axis = pixel_axis.axis
        if role == "x":
            step = axis.stride if along.box > 1 else 1
            axes.append(_MapAxis(axis.size, pixel_axis.x_stride, along.box, step))
        else:
            axes.append(_MapAxis(axis.out, pixel_axis.y_stride, along.box))
    return axes


def _window_axes(operands: Operands, plan: Plan, role: Role) -> list[_MapAxis]:
    strides = [each.x_stride if role == "x" else each.y_stride for each in operands.axes]
    if plan.rank > len(strides):
        strides.insert(0, operands.packings[role].count)
    return [
        _MapAxis(along.source_size, stride, step=along.stride)
        for along, stride in zip(plan.axes, strides, strict=True)
    ]
