"""The kernels' results on integer data: in a simulator, and on a card if there is one."""

import pytest

from convtune.core.problem import Direction
from convtune.formats import read_case
from tests.solvers.hopper.cases import TARGET
from tests.solvers.stem.cases import NHWC, SOLVER, random_case

pytest.importorskip("triton")

from tests.support.gluon_results import check_exact, in_simulator, on_card
from tests.support.gluon_simulator_block import ThreadBlock
from tests.support.gluon_simulator_memory import SimulationError

DIRECTIONS = [Direction.FWD, Direction.WRW]
SMALL_RESNET = "convfp16 -n 9 -c 3 -H 30 -W 32 -k 64 -y 7 -x 7 -p 3 -q 3 -u 2 -v 2"


def check_default(line):
    problem = read_case(line).problem
    check_exact(SOLVER, problem, SOLVER.default_config(problem, TARGET))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_random_configs_are_exact_in_the_simulator(direction):
    for seed in range(40):
        check_exact(SOLVER, *random_case(seed, direction), seed)


@pytest.mark.hopper
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("seed", range(20))
def test_random_configs_are_exact_on_the_card(direction, seed):
    check_exact(SOLVER, *random_case(seed, direction), seed, on_card)


@pytest.mark.parametrize("flags", ["-F 1", "-F 4", f"-F 1 {NHWC}", f"-F 4 {NHWC}"])
def test_resnets_first_layer_is_exact_in_the_simulator(flags):
    check_default(f"{SMALL_RESNET} {flags}")


@pytest.mark.parametrize("run", [in_simulator, pytest.param(on_card, marks=pytest.mark.hopper)])
@pytest.mark.parametrize("block_n", [32, 64, 128])
def test_whole_vectors_leave_from_registers_in_the_filters_order(block_n, run):
    problem = read_case(f"convfp16 -n 3 -c 3 -H 6 -W 30 -k 104 -y 3 -x 3 -F 1 {NHWC}").problem
    config = {"block_n": block_n, "occupancy": 1, "waves": 1, "stages": 2}
    (launch,) = SOLVER.kernel(problem, config, TARGET).launches
    assert launch.constants["plan"].stores_from_registers
    check_exact(SOLVER, problem, config, run=run)


def test_a_lone_share_writes_the_gradient_itself():
    line = f"convfp16 -n 1 -c 3 -H 3 -W 20 -k 8 -y 3 -x 3 -F 4 {NHWC}"
    problem = read_case(line).problem
    assert not SOLVER.kernel(problem, SOLVER.default_config(problem, TARGET), TARGET).workspaces
    check_default(line)


@pytest.mark.parametrize(
    ("laxer", "symptom"),
    [(lambda left: left and left + 1, "not equal|race"), (lambda left: left or 9, "race")],
    ids=["a row is read early", "the next strip starts early"],
)
def test_the_simulator_notices_a_missing_wait_for_a_copy(monkeypatch, laxer, symptom):
    wait = ThreadBlock.wait_group
    monkeypatch.setattr(ThreadBlock, "wait_group", lambda block, left: wait(block, laxer(left)))
    problem = read_case(f"{SMALL_RESNET.replace('-n 9', '-n 16')} -F 4 {NHWC}").problem
    with pytest.raises((SimulationError, AssertionError), match=symptom):
        check_exact(SOLVER, problem, {"block_n": 64, "occupancy": 1, "waves": 1, "stages": 3})
