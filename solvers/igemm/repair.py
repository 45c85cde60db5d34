"""A last launch that recomputes a result's NaNs, for kernels that may make false ones.

To fill its tiles, a fast kernel may multiply a real value by a zero that is no term of the sum.
With a finite value that changes nothing, and with any other it gives NaN. So only NaNs can be
wrong, and `igemm` computes those again without such zeros. Every step of an epilogue keeps a NaN.

Finding them takes a pass over the result. A kernel spares it by taking `alarms`:
`alarms_each` bytes in which each of its programs says whether it made one.
"""

from dataclasses import replace
from math import prod

from convtune.core.dtypes import DType
from convtune.core.launches import Kernel, Launch, Pointer, Workspace
from convtune.core.problem import Problem
from convtune.core.target import Target
from convtune.solvers.igemm import kernels
from convtune.solvers.igemm.gemm import lower
from convtune.solvers.igemm.plan import make_plan
from convtune.solvers.shared.arguments import with_optional
from convtune.solvers.shared.arithmetic import next_power_of_2
from convtune.solvers.shared.card import (
    can_overlap_launches,
    dot_precision,
    ranked_as,
    uses_tensor_cores,
)
from convtune.solvers.shared.epilogue import Epilogue, pointers_of, with_epilogue
from convtune.solvers.shared.packing import Packing
from convtune.solvers.shared.repack import pack_launch

ALARMS = Pointer("alarms", DType.I8)

_NARROWEST_TILE, _WIDEST_TILE = 16, 64
_OPERAND_TILE_BYTES = 4096
"""Small, so that the kernel is quick to compile and can wait beside the one before it."""
_MAX_ALARM_BLOCK = 8192
# For each multiprocessor. With alarms, every program reads them all.
_PROGRAMS_WITH_ALARMS, _PROGRAMS_WITHOUT = 1, 8


def with_repair(kernel: Kernel, problem: Problem, target: Target, alarms_each: int = 1) -> Kernel:
    plan = make_plan(problem, frozenset(), may_pad_phases=False)
    block_m, block_n = (
        min(max(next_power_of_2(side.size), _NARROWEST_TILE), _WIDEST_TILE)
        for side in (plan.m, plan.n)
    )
    block_k = _OPERAND_TILE_BYTES // (max(block_m, block_n) * problem.factor_type.itemsize)
    plan = plan.tiled(block_m, block_n, block_k)
    alarms = alarms_each * sum(
        prod(each.grid) for each in kernel.launches if "alarms" in each.arguments
    )
    programs = _PROGRAMS_WITH_ALARMS if alarms else _PROGRAMS_WITHOUT
    roles, operands = plan.contraction.roles, pointers_of(problem)
    repair = Launch(
        kernels.repair,
        arguments={name: operands[role] for name, role in roles.items()},
        grid=(min(plan.tiles, programs * ranked_as(target).compute_units),),
        constants={
            "gemm": lower(plan, dot_precision(problem, target)),
            "alarm_count": alarms,
            "alarm_block": min(next_power_of_2(max(alarms, 1)), _MAX_ALARM_BLOCK),
            "overlaps": can_overlap_launches(target),
        },
        options={
            "num_warps": 4 if uses_tensor_cores(problem) else 8,
            "num_stages": 1,
            "launch_pdl": can_overlap_launches(target),
        },
        name="repair",
    )
    workspaces = {ALARMS.buffer: Workspace(ALARMS.dtype, alarms)} if alarms else {}
    saving = []
    if add := operands.get("add"):
        # It may be the result itself, which has been overwritten by then.
        saved = operands["add"] = Pointer("saved_add", add.dtype)
        workspaces[saved.buffer] = Workspace(add.dtype, problem.result.numel)
        copy = pack_launch(add, saved, Packing.like(problem.result, problem.result), target)
        saving.append(replace(copy, name="save_add"))
    repair = with_optional(
        with_epilogue(repair, Epilogue.of(problem), operands), ALARMS, alarms > 0
    )
    return Kernel([*saving, *kernel.launches, repair], {**kernel.workspaces, **workspaces})
