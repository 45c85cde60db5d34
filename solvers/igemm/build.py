"""The launches of one config: packing, the matrix product, and what must follow it."""

from convtune.core.dtypes import DType
from convtune.core.launches import Kernel, Launch
from convtune.core.problem import Problem
from convtune.core.target import Target
from convtune.solvers.igemm import kernels
from convtune.solvers.igemm.gemm import lower
from convtune.solvers.igemm.pieces import cut_into_pieces
from convtune.solvers.igemm.repair import ALARMS, with_repair
from convtune.solvers.igemm.statistics import with_statistics
from convtune.solvers.igemm.tiling import Tiling
from convtune.solvers.shared.arguments import with_optional
from convtune.solvers.shared.card import dot_precision
from convtune.solvers.shared.epilogue import Epilogue, with_epilogue
from convtune.solvers.shared.packing import Packing
from convtune.solvers.shared.repack import Pieces, Pointers, with_copies


def build_kernel(problem: Problem, tiling: Tiling, target: Target) -> Kernel:
    plan = tiling.plan(problem)
    packed = sorted(tiling.packed_roles(problem))
    packings = {role: Packing.like(problem.tensor(role), plan.tensors[role]) for role in packed}
    pieces = Pieces(tiling.pieces, DType.BF16, cut_into_pieces) if tiling.pieces > 1 else None
    gemm = lower(plan, dot_precision(problem, target), tiling.split_k, bool(pieces))
    needs_repair = bool(pieces) or plan.contraction.pads_phases
    epilogue = Epilogue.of(problem) if tiling.split_k == 1 else Epilogue()

    def product(pointers: Pointers) -> Launch:
        launch = Launch(
            kernels.implicit_gemm,
            arguments={name: pointers[role] for name, role in plan.contraction.roles.items()},
            grid=(plan.tiles, tiling.split_k),
            constants={"gemm": gemm},
            options={"num_warps": tiling.warps, "num_stages": tiling.stages},
        )
        return with_optional(with_epilogue(launch, epilogue, pointers), ALARMS, needs_repair)

    kernel = with_copies(problem, target, product, packings, tiling.split_k, pieces)
    if needs_repair:
        kernel = with_repair(kernel, problem, target)
    return with_statistics(kernel, problem, target)
