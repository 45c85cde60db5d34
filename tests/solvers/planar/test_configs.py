"""Where the solver applies, and which configs it offers. None of this needs Triton."""

import pytest

from convtune.core.target import OFFLINE_TARGETS
from convtune.formats import read_case
from convtune.solvers.base import why_declined, why_rejected
from tests.solvers.hopper.cases import H200
from tests.solvers.planar.cases import LAYER, POINTWISE, SOLVER


@pytest.mark.parametrize("line", [LAYER, POINTWISE])
@pytest.mark.parametrize("direction", [1, 2, 4])
def test_its_configs_are_distinct_and_valid(line, direction):
    problem = read_case(f"{line} -F {direction}").problem
    configs = list(SOLVER.configs(problem, H200))
    assert len({tuple(config.items()) for config in configs}) == len(configs) > 1
    assert not any(why_rejected(SOLVER, problem, config, H200) for config in configs)


@pytest.mark.parametrize(
    ("line", "arch", "reason"),
    [
        (f"{LAYER} -F 1", "sm_80", "Hopper"),
        (f"{LAYER.replace('convfp16', 'conv')} -F 1", "sm_90", "fp16 and bf16"),
        (f"{LAYER} -F 1 -I NHWC", "sm_90", "NCHW"),
        (f"{LAYER} -F 2 -u 2", "sm_90", "strided backward data"),
        (f"{LAYER} -F 1 -g 8", "sm_90", "groups of under"),
        (f"{LAYER.replace('-n 64', '-n 6400')} -F 1", "sm_90", "elements"),
        ("convfp16 -n 1 -c 16 -H 1 -W 9000 -k 16 -y 1 -x 3 -v 40 -F 1", "sm_90", "too far apart"),
    ],
)
def test_it_declines_with_the_reason(line, arch, reason):
    assert reason in why_declined(SOLVER, read_case(line).problem, OFFLINE_TARGETS[arch])


@pytest.mark.parametrize(
    ("direction", "changes", "reason"),
    [
        (1, {"steps": 2}, "divide"),
        (1, {"stages": 8}, "shared memory"),
        (1, {"splits": 2, "block_c": 16, "resident": True}, "several filters"),
        (4, {"resident": True}, "no filter"),
        (4, {"warpgroups": 3, "slabs": 4, "block_n": 128, "steps": 1}, "registers"),
    ],
)
def test_it_rejects_a_config_with_the_reason(direction, changes, reason):
    problem = read_case(f"{LAYER} -F {direction}").problem
    config = {**SOLVER.default_config(problem, H200), **changes}
    assert reason in why_rejected(SOLVER, problem, config, H200)
