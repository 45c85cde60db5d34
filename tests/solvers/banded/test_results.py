"""The kernels' results on integer data: in a simulator, and on a card if there is one."""

import pytest

from convtune.core.problem import Axis, Direction
from tests.solvers.banded.cases import KINDS, SOLVER, random_case
from tests.support.interpreting import layer

pytest.importorskip("triton")

from tests.support.gluon_results import check_exact, on_card


@pytest.mark.parametrize(("kind", "direction"), KINDS)
def test_random_configs_are_exact_in_the_simulator(kind, direction):
    for seed in range(6):
        check_exact(SOLVER, *random_case(seed, kind, direction), seed)


@pytest.mark.hopper
@pytest.mark.parametrize(("kind", "direction"), KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_random_configs_are_exact_on_the_card(kind, direction, seed):
    check_exact(SOLVER, *random_case(seed, kind, direction), seed, on_card)


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize(
    "height",
    [Axis(4, 5, 1, 1, 4, 0), Axis(4, 5, 1, 1, 0, 4), Axis(7, 2, 3), Axis(2, 1, 2, 1, 5, 3)],
    ids=["padded above", "padded below", "rows unread", "rows of padding alone"],
)
def test_stacked_images_do_not_reach_each_other(height, direction):
    problem = layer(direction, 3, (8, 8), 1, 1, groups=8, axes=(height, Axis(5, 4)))
    check_exact(
        SOLVER, problem, {"block_c": 8, "strip": 2, "rows": 5, "warps": 2, "stages": 2, "unroll": 2}
    )
