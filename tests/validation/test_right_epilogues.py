"""No correct fused kernel fails, however it evaluates its steps."""

import math
from dataclasses import replace

import numpy as np
import pytest

from convtune.core.arrays import arrays_for
from convtune.core.dtypes import DType
from convtune.core.problem import Axis, Direction, Math, Problem
from convtune.core.trial import Relaxation
from tests.support.fused import ACTIVATIONS, Fused, fused_problem
from tests.support.validating import FLOATS, TYPES, checked, typed
from tests.validation.test_bounds import fourier, tiles_problem, winograd
from tests.validation.test_right_kernels import DEGENERATE

EVERY = [*ACTIVATIONS, "leaky_relu:0.1"]
F32 = np.float32


def assert_passes(kernel, arrays=arrays_for(None), **options):  # noqa: B008
    assert checked(kernel.problem, kernel.on(arrays, **options), arrays).detail == ""


@pytest.mark.parametrize("activation", EVERY)
def test_torchs_activations(activation):
    torch = pytest.importorskip("torch")
    name = activation.partition(":")[0]
    options = {"gelu_tanh": {"approximate": "tanh"}, "leaky_relu": {"negative_slope": 0.1}}
    function = getattr(torch.nn.functional, name.removesuffix("_tanh"))

    def by_torch(values):
        return function(torch.from_numpy(values), **options.get(name, {})).numpy()

    assert_passes(Fused(fused_problem(["bias", activation], DType.FP32), **{name: by_torch}))


@pytest.mark.parametrize("activation", [*EVERY, "leaky_relu:-2", "leaky_relu:0"])
def test_steps_in_float64_which_is_as_if_every_one_were_fused(activation):
    problem = fused_problem(["scale", "bias", activation, "add"], DType.FP32)
    assert_passes(Fused(problem, wide=np.float64))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("epilogue", "direction"),
    [("scale,bias,add,relu6,stats", Direction.FWD), ("sigmoid,bias,scale,gelu", Direction.BWD)],
)
def test_every_type_on_every_kind_of_array(epilogue, direction, dtype, arrays):
    layouts = {"x_layout": "NHWCG", "w_layout": "CGHNW", "y_layout": "CHGWN"}
    assert_passes(Fused(fused_problem(epilogue, dtype, direction=direction, **layouts)), arrays)


def test_a_step_that_overflows_before_the_next():
    assert_passes(Fused(fused_problem("leaky_relu:3,silu", DType.FP32)))


def test_integers(arrays):
    assert_passes(Fused(fused_problem("bias,add,relu6", DType.I8)), arrays)


def test_integers_that_hold_the_one_value_with_no_negative(arrays):
    problem = fused_problem("bias,relu", DType.I8, in_channels=32, out_channels=32)
    assert_passes(Fused(problem), arrays)


def test_results_that_take_several_blocks(arrays, monkeypatch):
    monkeypatch.setattr(arrays, "block_size", 40)
    problem = fused_problem("bias,add,relu,stats", batch=1, y_layout="NHWGC")
    assert_passes(Fused(problem), arrays)


@pytest.mark.parametrize("ulps", [-2, 2])
@pytest.mark.parametrize("activation", ["sigmoid", "silu", "gelu", "gelu_tanh"])
def test_the_approximations_of_a_gpu(activation, ulps):
    def off(values):
        return values * F32(1 + ulps * 2.0**-23)

    def exp(values):
        power = off(np.exp2(values * F32(math.log2(math.e))))
        return np.where(power < 2.0**-126, F32(0), power)

    def over(top, bottom):
        return np.where(bottom > 2.0**126, top * F32(0), off(top / bottom))

    def gelu(values):
        """By Abramowitz and Stegun's 7.1.26."""
        z = abs(values) * F32(math.sqrt(0.5))
        t = over(F32(1), 1 + F32(0.3275911) * z)
        series = np.polyval(
            F32([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592]), t
        )
        return values / 2 * (1 + np.copysign(1 - series * t * exp(-z * z), values))

    approximations = {
        "sigmoid": lambda v: over(F32(1), 1 + exp(-v)),
        "silu": lambda v: over(v, 1 + exp(-v)),
        "gelu": gelu,
        "gelu_tanh": lambda v: over(v, 1 + exp(-1.5957691216 * (v + 0.044715 * v * v * v))),
    }
    assert_passes(Fused(fused_problem(activation, DType.FP32), **approximations))


def test_an_accumulator_that_starts_from_the_bias():
    class BiasFirst(Fused):
        def values(self, buffers):
            total, taps = self.operand("bias", buffers), np.arange(len(buffers["w"])) % 12
            for tap in range(12):
                weights = buffers["w"] * (taps == tap)
                term = self.sums(buffers | {"w": weights})
                total = total + term
            is_finite = np.isfinite(total)
            return np.where(is_finite, total, super().values(buffers))

    assert_passes(BiasFirst(fused_problem("bias", DType.FP32)))


@pytest.mark.parametrize("shape", DEGENERATE)
@pytest.mark.parametrize("dtype", TYPES)
def test_degenerate_problems(shape, dtype):
    is_integer = dtype is DType.I8
    direction = Direction.BWD if dtype is DType.BF16 else Direction.FWD
    epilogue = "bias,add,relu6" if is_integer else "scale,bias,add,relu6,stats"
    assert_passes(Fused(Problem(direction, *DEGENERATE[shape], **typed(dtype), epilogue=epilogue)))


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": DType.FP16, "bias_type": DType.FP32},
        {"dtype": DType.FP16, "bias_type": DType.BF16},
        {"dtype": DType.FP32, "bias_type": DType.FP16},
        {"dtype": DType.FP32, "axes": (Axis(3, 2, 2), Axis(3, 3, 1, 1, 1, 1), Axis(4, 2, 1, 2))},
    ],
    ids=str,
)
def test_other_bias_types_and_three_axes(changes):
    layouts = dict.fromkeys(["x_layout", "w_layout", "y_layout"], "NDHWGC")
    problem = fused_problem("bias,hardswish", **changes, **layouts if "axes" in changes else {})
    assert problem.bias_type is changes.get("bias_type")
    assert_passes(Fused(problem))


@pytest.mark.parametrize(
    ("algorithm", "dtype", "epilogue"),
    [
        (winograd, DType.FP16, "scale,bias,relu6,stats"),
        (winograd, DType.BF16, "bias,add,silu"),
        (fourier, DType.FP32, "bias,scale,relu"),
    ],
)
def test_an_inexact_algorithm(algorithm, dtype, epilogue):
    class Transforming(Fused):
        def sums(self, buffers):
            x, w = buffers["x"].reshape(24, 16, 6, 6), buffers["w"].reshape(16, 16, 3, 3)
            return self.rows(algorithm(x, w).astype(F32).ravel())

    problem = replace(tiles_problem(dtype), epilogue=epilogue)
    assert_passes(Transforming(problem), exact=False, relaxed=[Relaxation.NON_FINITE])


class Misreading(Fused):
    def __init__(self, problem, change, names):
        super().__init__(problem)
        self.change, self.names = change, names

    def values(self, buffers):
        return super().values(buffers | {name: self.change(buffers[name]) for name in self.names})


@pytest.mark.parametrize("epilogue", ["scale,bias,silu", "add,stats"])
def test_operands_cut_to_tf32_where_it_was_asked_for(epilogue):
    # Each channel draws a weight, and only a few of those might lose a bit.
    problem = replace(fused_problem(epilogue, DType.FP32, out_channels=400), math=Math.TF32)
    assert_passes(Misreading(problem, lambda v: (v.view(np.int32) & -8192).view(F32), "xw"))


@pytest.mark.parametrize("dtype", [DType.FP16, DType.FP32])
def test_a_relaxed_solver_may_flush_subnormals(dtype):
    def flushed(values):
        return np.where(abs(values) < np.finfo(values.dtype).tiny, 0, values).astype(values.dtype)

    problem = fused_problem("scale,bias,add,relu6,stats", dtype)
    kernel = Misreading(problem, flushed, problem.inputs)
    assert checked(problem, kernel.on()).fault == "subnormals"
    assert_passes(kernel, relaxed=[Relaxation.SUBNORMALS])


def test_a_relaxed_solver_may_spread_nan():
    problem = fused_problem("scale,bias,relu,stats")
    kernel = Misreading(problem, lambda values: values + 0 * values.max(), problem.inputs)
    assert checked(problem, kernel.on()).fault == "non-finite"
    assert_passes(kernel, relaxed=[Relaxation.NON_FINITE])
