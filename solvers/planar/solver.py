"""The solver's face: where it applies, its parameters and its kernel."""

from collections.abc import Iterable
from math import prod

from convtune.core.dtypes import DType
from convtune.core.launches import Kernel
from convtune.core.problem import Direction, Problem
from convtune.core.target import Target
from convtune.solvers.planar import ranking
from convtune.solvers.planar.planning import (
    BLOCK_CS,
    BLOCK_NS,
    MAX_ELEMENTS,
    PlanarConfig,
    is_pointwise,
    make_plan,
)
from convtune.solvers.shared.card import why_not_hopper
from convtune.solvers.shared.typed import InvalidConfigError, TypedSolver, space_of

_MIN_CHANNELS = 16
_MAX_LEADING_CHANNELS = 96


class PlanarSolver(TypedSolver[PlanarConfig]):
    """Implicit GEMM on channels-first tensors as they are stored: fp16, bf16, Hopper."""

    name = "planar"
    devices = ("gpu",)
    is_implicit_gemm = True
    config_type = PlanarConfig
    space = space_of(
        warpgroups=(1, 2, 3),
        ping_pong=(False, True),
        slabs=(1, 2, 3, 4),
        block_n=BLOCK_NS,
        block_c=BLOCK_CS,
        steps=range(1, ranking.MAX_STEPS + 1),
        stages=range(2, ranking.MAX_STAGES + 1),
        splits=range(1, ranking.MAX_SPLITS + 1),
        resident=(False, True),
    )

    def why_not_applicable(self, problem: Problem, target: Target) -> str | None:
        if reason := why_not_hopper(target):
            return reason
        if problem.factor_type not in (DType.FP16, DType.BF16):
            return "it takes fp16 and bf16 only"
        if not all(each.layout.endswith(problem.spatial) for each in (problem.x, problem.y)):
            return "it takes x and y with their channels before their pixels, as in NCHW"
        if problem.direction is Direction.BWD and any(axis.stride > 1 for axis in problem.axes):
            return "it does not solve strided backward data"
        channels = min(problem.group_in_channels, problem.group_out_channels)
        if problem.groups > 1 and channels < _MIN_CHANNELS:
            return f"groups of under {_MIN_CHANNELS} channels would leave its tiles empty"
        if max(problem.x.numel, problem.w.numel, problem.y.numel) > MAX_ELEMENTS:
            return f"it takes tensors of at most {MAX_ELEMENTS:,} elements"
        if not ranking.short_list(problem, target):
            return "neighbouring pixels read too far apart for its windows"
        return None

    def priority(self, problem: Problem, target: Target) -> int:
        """Against `hopper`'s 8, or 2 under one tap, and `igemm`'s 1 or 2."""
        channels = min(problem.group_in_channels, problem.group_out_channels)
        if problem.taps == 1:
            # It copies an odd plane an element at a time, and loads the pixels that a stride skips.
            is_even = prod(axis.size for axis in problem.axes) % 2 == 0
            return 4 if is_even and is_pointwise(problem) and channels >= _MIN_CHANNELS else 1
        if channels < _MIN_CHANNELS:
            return 2
        # The more channels, the less it costs `hopper` to repack them.
        is_behind = problem.direction is Direction.WRW and channels > _MAX_LEADING_CHANNELS
        return 4 if is_behind else 10

    def ranked(self, problem: Problem, target: Target) -> Iterable[PlanarConfig]:
        return ranking.short_list(problem, target)

    def why_unbuildable(self, problem: Problem, config: PlanarConfig, target: Target) -> str | None:
        try:
            make_plan(problem, config, target)
        except InvalidConfigError as error:
            return str(error)
        return None

    def build(self, problem: Problem, config: PlanarConfig, target: Target) -> Kernel:
        from convtune.solvers.planar.launches import build_kernel

        return build_kernel(problem, make_plan(problem, config, target), target)
