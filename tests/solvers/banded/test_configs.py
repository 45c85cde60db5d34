"""Where the solver applies and leads, and the configs that it lists."""

import pytest

from convtune.solvers.base import why_declined, why_rejected
from convtune.solvers.depthwise.solver import Depthwise, SmallGroups
from convtune.solvers.hopper.solver import HopperSolver
from tests.solvers.banded.cases import KINDS, SOLVER, random_case
from tests.solvers.hopper.cases import H200
from tests.support.interpreting import layer


@pytest.mark.parametrize(("kind", "direction"), KINDS)
def test_a_problem_that_is_taken_gets_a_short_list_of_valid_configs(kind, direction):
    problem, _ = random_case(0, kind, direction)
    configs = list(SOLVER.configs(problem, H200))
    assert 1 <= len(configs) <= 40
    assert not any(why_rejected(SOLVER, problem, config, H200) for config in configs)


def test_bands_run_on_through_the_images_to_fill_the_card_once():
    problem = layer("fwd", 64, (96, 96), 56, 7, groups=96)
    plan = SOLVER.typed(problem, SOLVER.default_config(problem, H200))
    assert 0.9 * H200.compute_units < plan.programs <= H200.compute_units


@pytest.mark.parametrize(
    ("problem", "rival", "leads"),
    [
        (layer("fwd", 64, (96, 96), 56, 7, groups=96), Depthwise(), True),
        (layer("bwd", 64, (96, 96), 56, 5, 2, groups=96), Depthwise(), False),
        (layer("wrw", 128, (256, 256), 28, 3, groups=32), SmallGroups(), True),
        (layer("fwd", 1, (128, 3), 512, 3), HopperSolver(), True),
        (layer("fwd", 1, (128, 3), 32, 3), HopperSolver(), False),
    ],
)
def test_it_is_the_default_only_where_it_gains(problem, rival, leads):
    assert why_declined(SOLVER, problem, H200) is None
    assert (SOLVER.priority(problem, H200) > rival.priority(problem, H200)) == leads


@pytest.mark.parametrize(
    ("channels", "filter_size", "changes", "reason"),
    [
        ((64, 64), 7, {"groups": 64, "dtype": "fp32"}, "fp16 and bf16"),
        ((64, 64), 7, {"groups": 64, "layout": "NCHW"}, "channels last"),
        ((64, 64), 3, {"groups": 64}, "under 4 columns"),
        ((60, 60), 7, {"groups": 60}, "vectors of 8"),
        ((48, 48), 3, {"groups": 4}, "vectors of 8"),
        ((64, 64), 3, {}, "at most 32 channels"),
        ((64, 64), 31, {"groups": 64}, "too large"),
    ],
)
def test_other_problems_are_declined_with_the_reason(channels, filter_size, changes, reason):
    problem = layer("fwd", 8, channels, 56, filter_size, **changes)
    assert reason in why_declined(SOLVER, problem, H200)
