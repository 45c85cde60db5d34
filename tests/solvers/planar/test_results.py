"""The kernel's results on integer data: in a simulator, and on a card if there is one."""

from dataclasses import replace

import pytest

from convtune.core.problem import Direction
from convtune.formats import read_case
from tests.solvers.hopper.cases import TARGET
from tests.solvers.planar.cases import FEATURES, SOLVER, random_case

pytest.importorskip("triton")

from tests.support.fused_results import check
from tests.support.gluon_results import check_exact, in_simulator, on_card
from tests.support.gluon_simulator_block import ThreadBlock

FUSED = [each for each in FEATURES if each[0] is not Direction.WRW]


@pytest.mark.parametrize("feature", FEATURES, ids=str)
def test_random_configs_are_exact_in_the_simulator(feature):
    check_exact(SOLVER, *random_case(0, *feature))


@pytest.mark.hopper
@pytest.mark.parametrize("feature", FEATURES, ids=str)
def test_random_configs_are_exact_on_the_card(feature):
    check_exact(SOLVER, *random_case(1, *feature), run=on_card)


@pytest.mark.parametrize("feature", FUSED[::3], ids=str)
def test_every_step_is_applied(feature):
    epilogue = ("scale", "bias", "add", "leaky_relu:0.5", "stats")
    check(SOLVER, *random_case(2, *feature, epilogue=epilogue))


@pytest.mark.parametrize("flags", ["-y 3 -x 3 -p 1 -q 1", "-y 1 -x 1"])
def test_statistics_are_taken_as_the_result_is_stored(flags):
    problem = read_case(f"convfp16 -n 9 -c 16 -H 9 -W 10 -k 72 {flags} -F 1").problem
    problem = replace(problem, epilogue=("bias", "stats"))
    fields = {"warpgroups": 2, "ping_pong": True, "slabs": 2, "block_n": 128, "splits": 1}
    config = {**SOLVER.default_config(problem, TARGET), **fields, "stages": 2}
    assert "shares" in SOLVER.kernel(problem, config, TARGET).launches[-2].arguments
    check(SOLVER, problem, config)


def test_the_simulator_notices_a_stage_that_does_not_wait_for_its_copies(monkeypatch):
    monkeypatch.setattr(ThreadBlock, "mbarrier_arrive", lambda block, barrier: None)
    problem = read_case("convfp16 -n 2 -c 16 -H 4 -W 4 -k 16 -y 1 -x 1 -F 1").problem
    with pytest.raises(AssertionError, match=r"not equal"):
        check_exact(SOLVER, problem, SOLVER.default_config(problem, TARGET))


@pytest.mark.parametrize("run", [in_simulator, pytest.param(on_card, marks=pytest.mark.hopper)])
@pytest.mark.parametrize(("warpgroups", "slabs", "batch"), [(2, 1, 10), (2, 2, 19), (3, 1, 14)])
def test_a_short_last_round_has_a_program_for_each_warpgroup(warpgroups, slabs, batch, run):
    problem = read_case(f"convfp16 -n {batch} -c 200 -H 7 -W 7 -k 24 -y 1 -x 1 -F 1").problem
    config = {**SOLVER.default_config(problem, TARGET), "warpgroups": warpgroups, "slabs": slabs}
    config |= {"ping_pong": False, "block_n": 32, "splits": 1, "stages": 2, "resident": slabs > 1}
    assert SOLVER.kernel(problem, config, TARGET).launches[-1].constants["plan"].cut_jobs == 1
    check_exact(SOLVER, problem, config, run=run)
    if run is in_simulator:
        check(SOLVER, replace(problem, epilogue=("bias", "add", "stats")), config)
