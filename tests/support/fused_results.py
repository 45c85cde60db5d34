"""Holds a GPU solver's outputs on integer data against torch's own steps, in float64."""

from dataclasses import replace

import numpy as np
import pytest

from convtune.core.arrays import numpy_dtype
from convtune.core.epilogue import steps_before_rounding
from convtune.validation.reference import convolve
from tests.support.gluon_simulator_memory import saturated
from tests.support.gpu_solvers import launch
from tests.support.validating import NUMPY

torch = pytest.importorskip("torch")
F = torch.nn.functional


def by_channel(problem, flat):
    """Channels by pixels, whatever the layout."""
    result = problem.result
    moved = np.moveaxis(
        flat.reshape(result.stored_shape), [*map(result.layout.index, "GC")], [0, 1]
    )
    return moved.reshape(problem.groups * result.size("C"), -1)


def expected_result(problem, operands):
    plain = replace(problem, epilogue=())
    values = torch.tensor(by_channel(problem, convolve(plain, operands, NUMPY)))
    for name, slope in steps_before_rounding(problem.epilogue):
        if name == "add":
            values = values + torch.tensor(by_channel(problem, operands[name]))
        elif name in operands:
            operand = torch.tensor(operands[name])[:, None]
            values = values * operand if name == "scale" else values + operand
        elif name == "gelu_tanh":
            values = F.gelu(values, approximate="tanh")
        else:
            values = getattr(F, name)(values, *([slope] if slope else []))
    return values.numpy()


def drawn(problem):
    draws = np.random.default_rng(0)
    choices = [-3.0, -2.0, -1.0, 1.0, 2.0, 3.0]
    return {name: draws.choice(choices, each.numel) for name, each in problem.inputs.items()}


def check(solver, problem, fields, operands=None, tolerance=0):
    """With `add` apart from the result, and with it as the result itself."""
    operands = operands or drawn(problem)
    expected = expected_result(problem, operands)
    if not tolerance:
        dtype = numpy_dtype(problem.result.dtype)
        expected = saturated(expected, dtype).astype(dtype).astype(float)
    for in_place in {False, "add" in operands}:
        got = launch(solver, problem, fields, operands, in_place)
        result = by_channel(problem, got[problem.result_role])
        np.testing.assert_allclose(result, expected, tolerance, tolerance, err_msg=repr(problem))
        if "mean" in got and np.isfinite(result).all():
            np.testing.assert_allclose(got["mean"], result.mean(1), 1e-6, 1e-7 * result.std())
            # A constant channel deviates from its rounded mean by up to an ulp.
            ulp = np.spacing(np.float32(abs(result.mean(1)).max()))
            np.testing.assert_allclose(got["variance"], result.var(1), 4e-6, ulp**2)
