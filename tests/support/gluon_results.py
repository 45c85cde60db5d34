"""Checks a Gluon solver's result on integer data: in the simulator, or on a card."""

import numpy as np

from convtune.core.arrays import numpy_dtype
from convtune.core.program import CompiledLaunch, Program
from convtune.drivers.compilers.triton_compiler import compile_launch, parameters
from convtune.validation.reference import convolve
from tests.solvers.hopper.cases import TARGET
from tests.support.gluon_simulator import simulate
from tests.support.validating import NUMPY


def in_simulator(kernel, buffers, seed):
    simulate(kernel, buffers, TARGET.shared_memory, seed)


def on_card(kernel, buffers, seed):
    import torch

    from convtune.drivers.cuda.driver import GpuDriver

    codes = [compile_launch(launch, TARGET) for launch in kernel.launches]
    launches = [
        CompiledLaunch(launch.name, code, parameters(launch, code), launch.grid)
        for launch, code in zip(kernel.launches, codes, strict=True)
    ]
    # All ones is NaN in every floating type.
    memory = {
        name: torch.full((workspace.nbytes,), 255, dtype=torch.uint8, device="cuda")
        for name, workspace in kernel.workspaces.items()
    } | {role: torch.from_numpy(array.view(np.int16)).cuda() for role, array in buffers.items()}
    GpuDriver().load(Program(launches, kernel.workspaces))(memory)()
    for role, array in buffers.items():
        array.view(np.int16)[:] = memory[role].cpu().numpy()


def check_exact(solver, problem, config, seed=0, run=in_simulator, target=TARGET):
    dtype = numpy_dtype(problem.x_type)
    values = np.random.default_rng(seed)
    buffers = {
        role: values.choice([-2, -1, 1, 2], problem.tensor(role).numel).astype(dtype)
        for role in "xwy"
    }
    expected = convolve(problem, buffers, NUMPY).astype(dtype).astype(float)
    buffers[problem.result_role][:] = np.nan
    run(solver.kernel(problem, config, target), buffers, seed)
    got = buffers[problem.result_role].astype(float)
    np.testing.assert_array_equal(got, expected, err_msg=f"{problem!r}\n{config}")
