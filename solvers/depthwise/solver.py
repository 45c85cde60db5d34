"""The `depthwise` and `small_groups` solvers. They differ only in how they multiply."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from convtune.core.case import Value
from convtune.core.launches import Kernel
from convtune.core.problem import Problem
from convtune.core.target import Target
from convtune.solvers.depthwise import candidates, estimates
from convtune.solvers.depthwise.plan import SMALLEST_DOT, Plan
from convtune.solvers.shared.card import MAX_PROGRAMS, ranked_as, uses_tensor_cores
from convtune.solvers.shared.typed import TypedSolver, space_of

_WIDEST_SMALL_GROUP = 32
_LARGEST_MULTIPLIER = 32
_LONGEST_STRIDE = 16
_MAX_UNROLLED = 4096
"""A thread's products, or totals, in one step. Beyond it, compiling takes minutes."""


def _powers_of_2(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << bits for bits in range(least.bit_length() - 1, most.bit_length()))


def _space(min_block: int, max_block_p: int, max_block_c: int) -> Mapping[str, Sequence[Value]]:
    return space_of(
        block_p=_powers_of_2(min_block, max_block_p),
        block_c=_powers_of_2(min_block, max_block_c),
        strip=range(1, 17),
        rows=range(1, candidates.MAX_ROWS + 1),
        rolling=(0, 1),
        warps=_powers_of_2(1, 16),
        stages=range(1, 7),
        unroll=range(17),
    )


class _StripSolver(TypedSolver[Plan]):
    """A tile is `block_p` strips, each `strip` columns by `rows` rows, by `block_c` channels."""

    devices = ("gpu", "interpreter")
    config_type = Plan
    uses_dot: bool

    def fixed_fields(self, problem: Problem) -> Mapping[str, Any]:
        return {"problem": problem, "uses_dot": self.uses_dot}

    def why_not_applicable(self, problem: Problem, target: Target) -> str | None:
        if problem.factor_type.is_float8:
            return "it takes no 8-bit floats"
        if max(axis.stride for axis in problem.axes) > _LONGEST_STRIDE:
            return f"it unrolls strides of at most {_LONGEST_STRIDE}"
        card = ranked_as(target)
        if not candidates.fits(candidates.lightest_plan(problem, card, self.uses_dot), card):
            return "the filter is too large for a thread's registers"
        return None

    def priority(self, problem: Problem, target: Target) -> int:
        return 10

    def ranked(self, problem: Problem, target: Target) -> Iterable[Plan]:
        return candidates.ranked_plans(problem, ranked_as(target), self.uses_dot)

    def why_unbuildable(self, problem: Problem, plan: Plan, target: Target) -> str | None:
        card = ranked_as(target)
        if plan.rolling and (reason := candidates.why_cannot_roll(problem, self.uses_dot)):
            return reason
        if plan.unroll and not plan.rolling:
            return "unroll needs rolling=1, which holds the whole filter"
        tiles = max(plan.products_per_step, plan.live_targets)
        if tiles * estimates.elements_per_thread(plan, card) > _MAX_UNROLLED:
            return "a step unrolls into too much code: shrink the tile or strip, or set rolling=0"
        if (needed := estimates.shared_memory(plan, card)) > card.shared_memory:
            return f"it needs {needed} bytes of shared memory, and there are {card.shared_memory}"
        if plan.programs > MAX_PROGRAMS:
            return f"{plan.programs} programs are more than a grid can hold"
        return None

    def build(self, problem: Problem, plan: Plan, target: Target) -> Kernel:
        from convtune.solvers.depthwise.build import build_kernel

        return build_kernel(plan, target)


class Depthwise(_StripSolver):
    """Depthwise convolution in Triton, with neighbouring pixels reused from registers."""

    name = "depthwise"
    uses_dot = False
    space = _space(1, max_block_p=1024, max_block_c=1024)

    def why_not_applicable(self, problem: Problem, target: Target) -> str | None:
        if problem.group_in_channels > 1:
            return "it needs one input channel in each group"
        if problem.group_out_channels > _LARGEST_MULTIPLIER:
            return f"it needs at most {_LARGEST_MULTIPLIER} output channels in each group"
        return super().why_not_applicable(problem, target)

    def priority(self, problem: Problem, target: Target) -> int:
        # With a large multiplier, an implicit GEMM fills its narrowest tile.
        fills_tile = problem.group_out_channels >= SMALLEST_DOT
        return 1 if fills_tile else super().priority(problem, target)


class SmallGroups(_StripSolver):
    """Grouped convolution in Triton, with narrow groups merged into block-diagonal products."""

    name = "small_groups"
    uses_dot = True
    space = _space(SMALLEST_DOT, max_block_p=256, max_block_c=128)

    def why_not_applicable(self, problem: Problem, target: Target) -> str | None:
        if problem.groups == 1 or problem.group_in_channels == 1:
            return "it needs several groups, each of several input channels"
        if max(problem.group_in_channels, problem.group_out_channels) > _WIDEST_SMALL_GROUP:
            return f"it needs at most {_WIDEST_SMALL_GROUP} channels in each group"
        if problem.x_type.is_integer or not uses_tensor_cores(problem):
            return "it needs fp16, bf16 or tf32"
        cannot_roll = candidates.why_cannot_roll(problem, self.uses_dot)
        return cannot_roll or super().why_not_applicable(problem, target)

    def why_unbuildable(self, problem: Problem, plan: Plan, target: Target) -> str | None:
        if plan.block_c < plan.widest_group:
            return f"block_c must hold a group of {plan.widest_group} channels"
        if not plan.rolling and not plan.is_weights:
            return "only backward weights can do without rolling"
        return super().why_unbuildable(problem, plan, target)
