"""One launch of any GPU solver's kernel with no card: in the interpreter, or in the simulator."""

import numpy as np
import pytest

from convtune.core.arrays import numpy_dtype
from convtune.solvers.base import why_rejected
from convtune.solvers.depthwise.solver import Depthwise, SmallGroups
from convtune.solvers.igemm.emulated import EmulatedFp32
from convtune.solvers.igemm.solver import ImplicitGemm
from convtune.solvers.stem.solver import StemSolver
from tests.solvers.banded.cases import SOLVER as BANDED
from tests.solvers.hopper.cases import SOLVER as HOPPER
from tests.solvers.hopper.cases import TARGET
from tests.solvers.planar.cases import SOLVER as PLANAR
from tests.support.interpreting import layer

pytest.importorskip("triton")

from convtune.drivers.interpreter.driver import InterpreterDriver
from tests.support.gluon_results import in_simulator

IGEMM, BF16X6, STEM = ImplicitGemm(), EmulatedFp32(), StemSolver()
DEPTHWISE, SMALL_GROUPS = Depthwise(), SmallGroups()
TILE = {"block_m": 64, "block_n": 16, "block_k": 16, "warps": 4, "split_k": 1}
UNPACKED = TILE | {"pack_a": 0, "pack_b": 0}
STRIPS = {"block_p": 16, "block_c": 16, "strip": 2, "rows": 2, "warps": 1, "stages": 2, "unroll": 0}
PLAIN_HOPPER = {"warpgroups": 1, "ping_pong": False, "slabs": 1, "stages": 2, "splits": 1} | {
    "resident": False,
    "halo": False,
    "fold": "none",
    "cluster": False,
    "im2col": False,
    "patch": False,
    "stream_k": False,
}


def strided_gradient(channels, filter_size=3, **changes):
    return layer("bwd", 1, channels, 6, filter_size, 2, **changes)


def launch(solver, problem, fields, operands, in_place=False):
    """The outputs, by name. `fields` change the default config. In place, `add` is the result."""
    driver = InterpreterDriver()
    target = TARGET if solver in (HOPPER, STEM, PLANAR, BANDED) else driver.target
    config = {**solver.default_config(problem, target), **fields}
    assert why_rejected(solver, problem, config, target) is None
    kernel = solver.kernel(problem, config, target)
    buffers = {
        name: operands.get(name, np.full(tensor.numel, 77)).astype(numpy_dtype(tensor.dtype))
        for name, tensor in problem.operands.items()
    }
    if in_place:
        buffers[problem.result_role] = buffers["add"]
    if target is TARGET:
        in_simulator(kernel, buffers, seed=0)
    else:
        scratch = {n: np.ones(w.count, numpy_dtype(w.dtype)) for n, w in kernel.workspaces.items()}
        driver.load(kernel)(buffers | scratch)()
    return {name: buffers[name].astype(np.float64) for name in problem.outputs}
