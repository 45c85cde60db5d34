"""The solver's face: where it applies, its parameters and its kernel."""

from collections.abc import Iterable
from pathlib import Path

from convtune.core.case import Config
from convtune.core.dtypes import DType
from convtune.core.launches import Kernel
from convtune.core.problem import Problem
from convtune.core.target import Target
from convtune.solvers.depthwise.banded import ranking, resources
from convtune.solvers.depthwise.banded.plan import (
    MAX_FEW_TARGETS,
    MMA_COLUMNS,
    VECTOR,
    WIDEST_GROUP,
    BandedPlan,
    FewTargetsPlan,
    ToeplitzPlan,
    make_plan,
)
from convtune.solvers.shared.card import why_not_hopper
from convtune.solvers.shared.depth import without_depth
from convtune.solvers.shared.typed import TypedSolver, space_of

_LONGEST_STRIDE, _LONGEST_REACH = 16, 64
_NARROWEST_TOEPLITZ_FILTER = 4
# From these sizes on, it was measured to be the fastest solver.
_LEADING_ELEMENTS = 2**21
_LEADING_TAPS, _LEADING_WIDTH = 25, 14


class BandedSolver(TypedSolver[BandedPlan]):
    """Depthwise, narrow groups and few result channels, as banded matrices: 16 bits, Hopper."""

    name = "banded"
    devices = ("gpu",)
    space = space_of(
        block_c=ranking.BLOCK_CS,
        strip=ranking.STRIPS,
        rows=range(1, ranking.MAX_ROWS + 1),
        warps=ranking.WARPS,
        stages=range(2, 9),
        unroll=ranking.UNROLLS,
    )

    def typed(self, problem: Problem, config: Config) -> BandedPlan:
        return make_plan(
            without_depth(problem), **{name: int(value) for name, value in config.items()}
        )

    def why_not_applicable(self, problem: Problem, target: Target) -> str | None:
        if reason := why_not_hopper(target):
            return reason
        if problem.factor_type not in (DType.FP16, DType.BF16):
            return "it takes fp16 and bf16 only"
        problem = without_depth(problem)
        if reason := _why_not_these_axes(problem) or _why_not_these_channels(problem):
            return reason
        if not any(ranking.shapes(problem, target)):
            return "its filter and tiles are too large for a multiprocessor"
        return None

    def priority(self, problem: Problem, target: Target) -> int:
        return 12 if _usually_leads(make_plan(without_depth(problem))) else 1

    def ranked(self, problem: Problem, target: Target) -> Iterable[BandedPlan]:
        return ranking.ranked_plans(without_depth(problem), target)

    def why_unbuildable(self, problem: Problem, plan: BandedPlan, target: Target) -> str | None:
        return resources.why_unbuildable(plan, target)

    def build(self, problem: Problem, plan: BandedPlan, target: Target) -> Kernel:
        from convtune.solvers.depthwise.banded.build import build_kernel

        return build_kernel(plan, target)

    def source_files(self) -> Iterable[Path]:
        return [*super().source_files(), *sorted(Path(__file__).parents[1].glob("*.py"))]


def _why_not_these_axes(problem: Problem) -> str | None:
    axes = problem.axes
    if len(axes) > 2:
        return "it takes depth only under a filter of one frame or one pixel, channels last"
    if max(axis.stride for axis in axes) > _LONGEST_STRIDE:
        return f"it unrolls strides of at most {_LONGEST_STRIDE}"
    if max(max(axis.window, axis.pad_before, axis.pad_after) for axis in axes) > _LONGEST_REACH:
        return f"it takes filters and padding of at most {_LONGEST_REACH}"
    is_toeplitz = isinstance(make_plan(problem), ToeplitzPlan)
    if is_toeplitz and axes[-1].filter < _NARROWEST_TOEPLITZ_FILTER:
        return f"a depthwise filter of under {_NARROWEST_TOEPLITZ_FILTER} columns gains nothing"
    return None


def _why_not_these_channels(problem: Problem) -> str | None:
    plan = make_plan(problem)
    has_few_targets = isinstance(plan, FewTargetsPlan)
    if plan.widest_group > WIDEST_GROUP and not has_few_targets:
        return (
            f"it needs at most {WIDEST_GROUP} channels in each group,"
            f" or one group whose result has at most {MAX_FEW_TARGETS}"
        )
    for role in (plan.source,) if has_few_targets else (plan.source, plan.target):
        if not problem.tensor(role).layout.endswith("GC"):
            return f"it needs {role}'s channels last"
        if plan.total_channels(role) % VECTOR or plan.block_channels(role) // plan.dots % VECTOR:
            return f"it moves {role}'s channels in vectors of {VECTOR}"
    return None


def _usually_leads(plan: BandedPlan) -> bool:
    problem = plan.problem
    if problem.taps == 1 or max(problem.x.numel, problem.y.numel) < _LEADING_ELEMENTS:
        return False
    is_strided = any(axis.stride > 1 for axis in problem.axes)
    if isinstance(plan, ToeplitzPlan):
        is_large = problem.taps >= _LEADING_TAPS and problem.axes[-1].out >= _LEADING_WIDTH
        fills_sectors = problem.groups % (2 * VECTOR) == 0
        return is_large and fills_sectors and (plan.is_weights or not is_strided)
    if isinstance(plan, FewTargetsPlan):
        return plan.total_channels(plan.target) <= MMA_COLUMNS
    return problem.groups > 1 or not (plan.is_weights or is_strided)
