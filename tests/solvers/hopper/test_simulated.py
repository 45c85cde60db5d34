"""The kernels' indices and barriers, run in a simulator against a plain convolution."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from convtune.errors import InputError
from convtune.problem import Axis, Direction, DType, Problem
from convtune.solvers.base import why_declined, why_rejected
from convtune.solvers.hopper.solver import HopperSolver
from convtune.target import OFFLINE_TARGETS

pytest.importorskip("triton")

from tests.support.gluon_simulator import NUMPY_TYPES, simulate

SOLVER = HopperSolver()
# Few units, so that each program goes round its rings and takes several jobs.
TARGET = replace(OFFLINE_TARGETS["sm_90"], compute_units=3)


def logical(tensor, flat):
    """A flat buffer as (G, N, C, ...)."""
    order = [tensor.layout.index(letter) for letter in "GNCDHW" if letter in tensor.layout]
    return flat.reshape(tensor.stored_shape).transpose(order)


def convolve(problem, buffers):
    x, w, y = (logical(problem.tensor(role), buffers[role].astype(float)) for role in "xwy")
    result = np.zeros_like({"x": x, "w": w, "y": y}[problem.result_role])
    for tap in itertools.product(*(range(axis.filter) for axis in problem.axes)):
        outputs, inputs = [], []
        for axis, index in zip(problem.axes, tap, strict=True):
            read = np.arange(axis.out) * axis.stride + index * axis.dilation - axis.pad_before
            inside = (read >= 0) & (read < axis.size)
            outputs.append(np.flatnonzero(inside))
            inputs.append(read[inside])
        at_x, at_y, at_w = (..., *np.ix_(*inputs)), (..., *np.ix_(*outputs)), (..., *tap)
        if problem.direction is Direction.FWD:
            result[at_y] += np.einsum("gnc...,gkc->gnk...", x[at_x], w[at_w], optimize=True)
        elif problem.direction is Direction.BWD:
            result[at_x] += np.einsum("gnk...,gkc->gnc...", y[at_y], w[at_w], optimize=True)
        else:
            pixels = problem.spatial.lower()
            result[at_w] = np.einsum(f"gnk{pixels},gnc{pixels}->gkc", y[at_y], x[at_x])
    return result


def check(problem, config, seed=0, edit=lambda kernel: kernel):
    dtype = NUMPY_TYPES[problem.x_type]
    values = np.random.default_rng(seed)
    buffers = {
        role: values.choice([-2, -1, 1, 2], problem.tensor(role).numel).astype(dtype)
        for role in "xwy"
    }
    expected = convolve(problem, buffers).astype(dtype).astype(float)
    result = buffers[problem.result_role]
    result[:] = np.nan
    simulate(edit(SOLVER.kernel(problem, config, TARGET)), buffers, TARGET.shared_memory, seed)
    got = logical(problem.tensor(problem.result_role), result.astype(float))
    np.testing.assert_array_equal(got, expected, err_msg=f"{problem!r}\n{config}")


def random_problem(choose, direction):
    rank = choose([2, 2, 2, 3])
    axes = tuple(
        Axis(
            size=choose([1, 4, 7, 10] if rank == 2 else [1, 3, 4]),
            filter=choose([1, 1, 2, 3, 3]),
            stride=choose([1, 1, 1, 2, 2, 3, 9] if rank == 2 else [1, 1, 2]),
            dilation=choose([1, 1, 1, 2, 3]),
            pad_before=choose([0, 0, 1, 3]),
            pad_after=choose([0, 0, 1, 2]),
        )
        for _ in range(rank)
    )
    spatial = "DHW"[-rank:]
    activations = [f"N{spatial}GC", f"N{spatial}GC", f"NGC{spatial}", f"GC{spatial}N"]
    groups = choose([1, 1, 1, 2])
    dtype = choose([DType.FP16, DType.BF16])
    return Problem(
        direction,
        choose([1, 2, 5, 33]),
        groups * choose([1, 3, 8, 20, 64, 72]),
        groups * choose([3, 16, 20, 72]),
        axes,
        groups,
        *[dtype] * 3,
        x_layout=choose(activations),
        w_layout=choose([f"GN{spatial}C", f"GNC{spatial}", f"{spatial}CGN"]),
        y_layout=choose(activations),
    )


def random_case(seed, direction, wanted):
    """A problem and a valid config that has the wanted values, whether or not it is fast."""
    choose = random.Random(f"{seed} {direction} {wanted}").choice
    while True:
        try:
            problem = random_problem(choose, direction)
        except InputError:
            continue
        for _ in range(20):
            config = {name: choose(values) for name, values in SOLVER.space.items()}
            config |= {"splits": 1, "stages": choose([2, 3]), "block_k": choose([32, 64])} | wanted
            if not why_rejected(SOLVER, problem, config, TARGET):
                if why_declined(SOLVER, problem, TARGET):
                    break
                return problem, config


EVERY_DIRECTION = [{}, {"ping_pong": True}, {"warpgroups": 3}, {"splits": 2}, {"splits": 3}]
DATA = [{"halo": True}, {"resident": True}, {"halo": True, "resident": True}, {"block_k": 16}]
FOLDED = [{"fold": "width"}, {"fold": "rows"}]
FEATURES = [
    *((Direction.FWD, wanted) for wanted in EVERY_DIRECTION + DATA + FOLDED),
    *((Direction.BWD, wanted) for wanted in EVERY_DIRECTION + DATA),
    *((Direction.WRW, wanted) for wanted in EVERY_DIRECTION + FOLDED),
]


@pytest.mark.parametrize(("direction", "wanted"), FEATURES, ids=str)
def test_random_configs_give_the_exact_result(direction, wanted):
    for seed in range(5):
        check(*random_case(seed, direction, wanted), seed)
