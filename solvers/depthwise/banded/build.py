"""The launches of one plan."""

from typing import NamedTuple

from convtune.core.launches import Kernel
from convtune.core.target import Target
from convtune.solvers.depthwise import build
from convtune.solvers.depthwise.banded import kernels
from convtune.solvers.depthwise.banded.plan import BandedPlan, Tile
from convtune.solvers.depthwise.banded.resources import register_limit
from convtune.solvers.depthwise.constants import Pairs, PassAxis
from convtune.solvers.shared.arithmetic import next_power_of_2


class BandedProducts(NamedTuple):
    pairs: Pairs
    source: Tile
    target: Tile
    columns: PassAxis
    tap_lanes: int
    """They hold a row of the filter."""


def build_kernel(plan: BandedPlan, target: Target) -> Kernel:
    problem = plan.problem
    products = BandedProducts(
        build.pairs_of(plan),
        plan.tile(plan.source),
        plan.tile(plan.target),
        PassAxis.of(problem.axes[-1], problem.w.stride("W")),
        next_power_of_2(problem.axes[-1].filter),
    )
    source = kernels.banded_gradient if plan.is_weights else kernels.banded_rows
    return build.launches_of(plan, target, source, products, maxnreg=register_limit(plan, target))
