"""The solver's face: where it applies, its parameters and its kernel."""

from collections.abc import Iterable

from convtune.core.dtypes import DType
from convtune.core.launches import Kernel
from convtune.core.problem import Direction, Problem
from convtune.core.target import Target
from convtune.solvers.shared.card import why_not_hopper
from convtune.solvers.shared.depth import without_depth
from convtune.solvers.shared.typed import TypedSolver, space_of
from convtune.solvers.stem import ranking
from convtune.solvers.stem.planning import StemConfig, lay_out_patch, make_plan, why_cannot_build

_MAX_CHANNELS = 4
_MAX_ELEMENTS = 2**30
_LONGEST_REACH = 64
"""Of a filter, a stride or padding. With the limit on elements, it keeps offsets in 32 bits."""
_MIN_ROWS_TO_LEAD = 8


class StemSolver(TypedSolver[StemConfig]):
    """Up to 4 input channels, gathered straight into wgmma's registers: fp16, bf16, Hopper."""

    name = "stem"
    devices = ("gpu",)
    is_implicit_gemm = True
    config_type = StemConfig
    space = space_of(
        block_n=ranking.BLOCK_NS,
        occupancy=range(1, ranking.MAX_OCCUPANCY + 1),
        waves=range(1, 5),
        stages=range(2, 7),
    )

    def why_not_applicable(self, problem: Problem, target: Target) -> str | None:
        if reason := why_not_hopper(target):
            return reason
        if problem.factor_type not in (DType.FP16, DType.BF16):
            return "it takes fp16 and bf16 only"
        if problem.in_channels > _MAX_CHANNELS or problem.groups > 1:
            return f"it takes one group of at most {_MAX_CHANNELS} input channels"
        if problem.direction is Direction.BWD:
            return "it does not solve backward data"
        problem = without_depth(problem)
        if reason := _why_not_these_axes(problem):
            return reason
        if not lay_out_patch(problem):
            return "it needs x's rows to be dense, with the channels either first or last"
        return why_cannot_build(problem, ranking.lightest(problem), target)

    def priority(self, problem: Problem, target: Target) -> int:
        """Loads run ahead only down a strip, so a flat image leaves it waiting for memory."""
        return 12 if without_depth(problem).axes[-2].out >= _MIN_ROWS_TO_LEAD else 2

    def ranked(self, problem: Problem, target: Target) -> Iterable[StemConfig]:
        return ranking.short_list(without_depth(problem), target)

    def why_unbuildable(self, problem: Problem, config: StemConfig, target: Target) -> str | None:
        return why_cannot_build(without_depth(problem), config, target)

    def build(self, problem: Problem, config: StemConfig, target: Target) -> Kernel:
        from convtune.solvers.stem.launches import build_kernel

        problem = without_depth(problem)
        return build_kernel(problem, make_plan(problem, config, target), config.registers, target)


def _why_not_these_axes(problem: Problem) -> str | None:
    axes = problem.axes
    if len(axes) > 2:
        return "it takes depth only under a filter of one pixel, or of one frame with channels last"
    if any(axis.window > axis.filter for axis in axes):
        return "it takes no dilation"
    reach = max(max(axis.filter, axis.stride, axis.pad_before, axis.pad_after) for axis in axes)
    if reach > _LONGEST_REACH:
        return f"it takes filters, strides and padding of at most {_LONGEST_REACH}"
    if max(problem.x.numel, problem.w.numel, problem.y.numel) > _MAX_ELEMENTS:
        return f"it takes tensors of at most {_MAX_ELEMENTS:,} elements"
    return None
