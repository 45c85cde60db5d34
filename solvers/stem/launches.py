"""Pairs a plan with the device code."""

from convtune.core.launches import Kernel, Launch
from convtune.core.problem import ROLES, Problem
from convtune.core.target import Target
from convtune.solvers.igemm.statistics import FUSED_SHARES, with_statistics
from convtune.solvers.shared.arguments import with_optional
from convtune.solvers.shared.epilogue import Epilogue, with_epilogue
from convtune.solvers.shared.repack import Pointers, with_copies
from convtune.solvers.stem.forward import stem_forward
from convtune.solvers.stem.plan import WARPS, Plan
from convtune.solvers.stem.weights import stem_weights


def build_kernel(problem: Problem, plan: Plan, registers: int, target: Target) -> Kernel:
    def main(pointers: Pointers) -> Launch:
        launch = Launch(
            stem_weights if plan.is_weights else stem_forward,
            arguments={role: pointers[role] for role in ROLES},
            grid=(plan.shares * plan.filter_blocks,),
            constants={"plan": plan},
            options={"num_warps": WARPS, "maxnreg": registers, "launch_pdl": True},
        )
        if plan.is_weights:
            return launch
        launch = with_epilogue(launch, Epilogue.of(problem), pointers)
        return with_optional(launch, FUSED_SHARES, plan.takes_moments)

    kernel = with_copies(problem, target, main, {}, plan.shares if plan.is_weights else 1)
    return with_statistics(kernel, problem, target, plan.shares)
