"""The kernels' results on integer data: in a simulator, and on a card if there is one."""

from dataclasses import replace

import numpy as np
import pytest

from convtune.launches import CompiledLaunch, Program
from convtune.problem import Axis, Direction, DType
from convtune.validation.reference import convolve
from tests.solvers.hopper.cases import FEATURES, SOLVER, TARGET, random_case
from tests.support.judging import NUMPY, small_problem

pytest.importorskip("triton")

from convtune.drivers.triton_compiler import compile_launch
from tests.support.gluon_simulator import NUMPY_TYPES, simulate
from tests.support.gluon_simulator_block import ThreadBlock
from tests.support.gluon_simulator_memory import SimulationError

CHANNELS_LAST = {"x_layout": "NHWGC", "w_layout": "GNHWC", "y_layout": "NHWGC"}


def in_simulator(kernel, buffers, seed):
    simulate(kernel, buffers, TARGET.shared_memory, seed)


def on_card(kernel, buffers, seed):
    import torch

    from convtune.drivers.gpu import GpuDriver

    launches = [
        CompiledLaunch(launch.name, compile_launch(launch, TARGET), launch.arguments, launch.grid)
        for launch in kernel.launches
    ]
    # All ones is NaN in every floating type.
    memory = {
        name: torch.full((workspace.nbytes,), 255, dtype=torch.uint8, device="cuda")
        for name, workspace in kernel.workspaces.items()
    } | {role: torch.from_numpy(array.view(np.int16)).cuda() for role, array in buffers.items()}
    GpuDriver().load(Program(launches, kernel.workspaces))(memory)()
    for role, array in buffers.items():
        array.view(np.int16)[:] = memory[role].cpu().numpy()


def check(problem, config, seed=0, run=in_simulator):
    dtype = NUMPY_TYPES[problem.x_type]
    values = np.random.default_rng(seed)
    buffers = {
        role: values.choice([-2, -1, 1, 2], problem.tensor(role).numel).astype(dtype)
        for role in "xwy"
    }
    expected = convolve(problem, buffers, NUMPY).astype(dtype).astype(float)
    buffers[problem.result_role][:] = np.nan
    run(SOLVER.kernel(problem, config, TARGET), buffers, seed)
    got = buffers[problem.result_role].astype(float)
    np.testing.assert_array_equal(got, expected, err_msg=f"{problem!r}\n{config}")


@pytest.mark.parametrize(("direction", "wanted"), FEATURES, ids=str)
def test_random_configs_are_exact_in_the_simulator(direction, wanted):
    for seed in range(4):
        check(*random_case(seed, direction, wanted), seed)


@pytest.mark.hopper
@pytest.mark.parametrize(("direction", "wanted"), FEATURES, ids=str)
def test_random_configs_are_exact_on_the_card(direction, wanted):
    for seed in range(4):
        check(*random_case(seed, direction, wanted), seed, on_card)


SHAPES = {
    "stem": {"in_channels": 3, "axes": (Axis(19, 7, 2, 1, 3, 3),) * 2},
    "patches": {"in_channels": 3, "axes": (Axis(32, 16, 16),) * 2},
    "one pixel": {"batch": 1, "axes": (Axis(1, 1),) * 2},
    "taps that never land": {"axes": (Axis(1, 3, 2, 1, 2, 2), Axis(1, 2, 1, 1, 1, 1))},
    "skipped pixels": {"batch": 70, "in_channels": 16, "axes": (Axis(4, 1, 2),) * 2},
    "skipped padding": {"batch": 128, "in_channels": 16, "axes": (Axis(3, 3, 1, 2, 2, 2),) * 2},
}


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("shape", SHAPES)
def test_default_configs_are_exact_in_the_simulator(shape, direction):
    problem = small_problem(DType.FP16, direction, **CHANNELS_LAST | SHAPES[shape])
    check(problem, SOLVER.default_config(problem, TARGET))


def _lenient(name, extra):
    original = getattr(ThreadBlock, name)
    return lambda block, count, **named: original(block, count + extra(count), **named)


@pytest.mark.parametrize(
    ("name", "fault", "symptom"),
    [
        ("warpgroup_mma_wait", _lenient("warpgroup_mma_wait", bool), "not equal"),
        ("store_wait", _lenient("store_wait", bool), "not equal"),
        ("arrive", lambda *arguments, **named: None, "deadlock"),
        ("gdc_wait", lambda block: None, "previous launch"),
    ],
    ids=["early release", "early reuse of a store buffer", "no release", "no dependency wait"],
)
def test_the_simulator_notices_a_missing_wait(monkeypatch, name, fault, symptom):
    problem = replace(small_problem(**CHANNELS_LAST), batch=32, in_channels=64, out_channels=64)
    config = dict(SOLVER.default_config(problem, TARGET))
    config |= {"slabs": 2, "stages": 2, "store_buffers": 2, "halo": False, "resident": False}
    monkeypatch.setattr(ThreadBlock, name, fault)
    with pytest.raises((SimulationError, AssertionError), match=symptom):
        check(problem, config)
