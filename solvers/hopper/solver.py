"""The solver's face: where it applies, its parameters and its kernel."""

from collections.abc import Iterable
from math import gcd

from convtune.core.launches import Kernel
from convtune.core.problem import Problem
from convtune.core.target import Target
from convtune.solvers.hopper import candidates, ranking
from convtune.solvers.hopper.operands import FOLDS, lay_out
from convtune.solvers.hopper.pipeline import A_TILE_ROWS
from convtune.solvers.hopper.planning import HopperConfig, make_plan, operands_of
from convtune.solvers.shared.card import why_not_hopper
from convtune.solvers.shared.typed import InvalidConfigError, TypedSolver, space_of

_MIN_GROUP_CHANNELS = 16
_MAX_PIXELS = 2**30
"""Coordinates are 32 bits wide, and the last tile overhangs."""


class HopperSolver(TypedSolver[HopperConfig]):
    """Warp-specialised implicit GEMM with TMA and wgmma, for 16-bit and 8-bit types on Hopper."""

    name = "hopper"
    devices = ("gpu",)
    is_implicit_gemm = True
    config_type = HopperConfig
    space = space_of(
        warpgroups=(1, 2, 3),
        ping_pong=(False, True),
        slabs=(1, 2, 3, 4),
        block_n=candidates.BLOCK_NS,
        block_k=candidates.BLOCK_KS,
        stages=range(2, candidates.MAX_STAGES + 1),
        store_buffers=(1, 2),
        splits=range(1, candidates.MAX_SPLITS + 1),
        resident=(False, True),
        halo=(False, True),
        fold=FOLDS,
        cluster=(False, True),
        dynamic=(False, True),
        im2col=(False, True),
        patch=(False, True),
        stream_k=(False, True),
    )

    def why_not_applicable(self, problem: Problem, target: Target) -> str | None:
        if reason := why_not_hopper(target):
            return reason
        if problem.factor_type.itemsize > 2:
            return "it takes 16-bit and 8-bit types only"
        channels = min(problem.group_in_channels, problem.group_out_channels)
        if problem.groups > 1 and channels < _MIN_GROUP_CHANNELS:
            return f"groups of under {_MIN_GROUP_CHANNELS} channels would leave its tiles empty"
        pixels = max(
            tensor.numel // (tensor.size("G") * tensor.size("C"))
            for tensor in (problem.x, problem.y)
        )
        if pixels > _MAX_PIXELS:
            return f"it takes at most {_MAX_PIXELS:,} pixels"
        if not ranking.short_list(problem, target):
            return "its axes and strides are beyond what TMA can describe"
        return None

    def priority(self, problem: Problem, target: Target) -> int:
        """Pointwise layers do so little work that repacking may cost more than it brings."""
        return 2 if _is_repacked(problem) and problem.taps == 1 else 8

    def ranks_reliably(self, problem: Problem) -> bool:
        """The cost model was fitted on 16-bit layers whose channels fill the tiles."""
        channels = gcd(problem.group_in_channels, problem.group_out_channels)
        is_full = channels % A_TILE_ROWS == 0 and not _is_repacked(problem)
        return is_full and problem.factor_type.itemsize == 2

    def ranked(self, problem: Problem, target: Target) -> Iterable[HopperConfig]:
        return ranking.short_list(problem, target)

    def why_unbuildable(self, problem: Problem, config: HopperConfig, target: Target) -> str | None:
        try:
            make_plan(problem, config, target)
        except InvalidConfigError as error:
            return str(error)
        return None

    def build(self, problem: Problem, config: HopperConfig, target: Target) -> Kernel:
        from convtune.solvers.hopper.launches import build_kernel

        plan = make_plan(problem, config, target)
        return build_kernel(problem, operands_of(problem, config), plan, target)


def _is_repacked(problem: Problem) -> bool:
    return not all(each.is_identity for each in lay_out(problem, "none").packings.values())
