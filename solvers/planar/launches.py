"""Pairs a plan with the device code, and with the packing of the filter."""

from convtune.core.launches import Argument, Jit, Kernel, Launch, TensorMap
from convtune.core.problem import Problem
from convtune.core.target import Target
from convtune.solvers.hopper.kernels.roles import separate_roles
from convtune.solvers.igemm.statistics import FUSED_SHARES, with_statistics
from convtune.solvers.planar.kernels.gemm import planar_convolution
from convtune.solvers.planar.plan import ITEM_BYTES, VECTOR_BYTES, Plan
from convtune.solvers.shared.arguments import with_optional
from convtune.solvers.shared.arithmetic import round_up
from convtune.solvers.shared.epilogue import Epilogue, with_epilogue
from convtune.solvers.shared.packing import PackedAxis, Packing
from convtune.solvers.shared.repack import Pointers, with_copies


def build_kernel(problem: Problem, plan: Plan, target: Target) -> Kernel:
    w = problem.w
    channels = round_up(w.size("C"), 1 if plan.is_weights else VECTOR_BYTES // ITEM_BYTES)
    slower = (PackedAxis(letter, w.size(letter)) for letter in "GNDHW")
    packing = Packing(w, (*slower, PackedAxis("C", channels)))

    def main(buffers: Pointers) -> Launch:
        b_source: Argument = buffers["y"]
        if not plan.is_weights:
            b_source = TensorMap(
                buffers["w"].buffer,
                w.dtype,
                shape=(problem.groups, w.size("N"), problem.taps, channels),
                strides=(packing.stride("G"), packing.stride("N"), channels, 1),
                box=(1, plan.b_shape[0], 1, plan.b_shape[1]),
            )
        launch = Launch(
            Jit(planar_convolution, edit_ptx=separate_roles),
            arguments={
                "source": buffers["y" if plan.is_backward else "x"],
                "b_source": b_source,
                "result": buffers[problem.result_role],
            },
            grid=(plan.programs,),
            constants={"plan": plan},
            options={"num_warps": 4, "maxnreg": plan.registers.at_launch, "launch_pdl": True},
        )
        epilogue = Epilogue.of(problem) if plan.splits == 1 else Epilogue()
        return with_optional(
            with_epilogue(launch, epilogue, buffers), FUSED_SHARES, plan.shares > 0
        )

    kernel = with_copies(problem, target, main, {"w": packing}, plan.splits)
    return with_statistics(kernel, problem, target, plan.shares)
