"""Infinities reach the results that have them as terms, and no others. No card is needed."""

import numpy as np
import pytest

from convtune.core.arrays import numpy_dtype
from convtune.core.problem import Axis
from convtune.validation.reference import convolve
from tests.solvers.hopper.cases import TARGET
from tests.support.gpu_solvers import (
    BANDED,
    BF16X6,
    DEPTHWISE,
    HOPPER,
    IGEMM,
    PLAIN_HOPPER,
    PLANAR,
    SMALL_GROUPS,
    STEM,
    STRIPS,
    TILE,
    UNPACKED,
    launch,
    strided_gradient,
)
from tests.support.interpreting import layer
from tests.support.validating import NUMPY


def computed(solver, problem, fields, operands):
    return launch(solver, problem, fields, operands)[problem.result_role]


def check_infinities(solver, problem, fields, role, places):
    """With positive operands, a result is infinite if it has such a term, and else unchanged."""
    draws = np.random.default_rng(0)
    operands = {r: draws.choice([1.0, 2.0], problem.tensor(r).numel) for r in problem.factor_roles}
    is_infinite = np.zeros_like(operands[role])
    is_infinite[places] = 1
    expected = convolve(problem, operands, NUMPY).astype(numpy_dtype(problem.x_type)).astype(float)
    expected[convolve(problem, operands | {role: is_infinite}, NUMPY) > 0] = np.inf
    assert 0 < np.isinf(expected).sum() < len(expected)
    operands[role][places] = np.inf
    np.testing.assert_array_equal(computed(solver, problem, fields, operands), expected)


CASES = {
    "stem, beside and below the window": (STEM, layer("fwd", 1, (3, 16), 12, 3, 2), {}),
    "stem, channels first": (STEM, layer("fwd", 1, (3, 16), 16, 7, 2, layout="NCHW"), {}),
    "stem, weights": (STEM, layer("wrw", 1, (3, 16), 7, 3, 2), {}),
    "hopper, folded width": (
        HOPPER,
        layer("fwd", 1, (3, 16), 9, 3, 2),
        PLAIN_HOPPER | {"fold": "width"},
    ),
    "hopper, folded rows": (
        HOPPER,
        layer("fwd", 1, (3, 16), 9, 3, 2),
        PLAIN_HOPPER | {"fold": "rows"},
    ),
    "hopper, a box past y's edge": (HOPPER, layer("wrw", 1, (16, 16), 7, 3), PLAIN_HOPPER),
    "hopper, a halo past y's edge": (
        HOPPER,
        layer("wrw", 1, (16, 16), 1, 1, axes=(Axis(13, 3), Axis(64, 1))),
        PLAIN_HOPPER | {"halo": True, "slabs": 3, "splits": 2},
    ),
    "hopper, phases": (HOPPER, strided_gradient((16, 16)), PLAIN_HOPPER),
    "planar, beside the rows' ends": (PLANAR, layer("fwd", 2, (16, 16), 6, 3, layout="NCHW"), {}),
    "planar, past y's last pixel": (
        PLANAR,
        layer("wrw", 1, (16, 16), 1, 1, layout="NCHW", axes=(Axis(3, 1), Axis(7, 3))),
        {},
    ),
    "igemm, phases in one tile": (IGEMM, strided_gradient((3, 4)), UNPACKED),
    "igemm, phases that skip no tap": (IGEMM, strided_gradient((9, 4)), UNPACKED),
    "igemm, phases between dilated taps": (
        IGEMM,
        strided_gradient((9, 16), axes=(Axis(7, 2, 2, 2), Axis(3, 1))),
        UNPACKED,
    ),
    "igemm, a padded row of y": (
        IGEMM,
        layer("wrw", 1, (2, 2), 1, 1, axes=(Axis(2, 1), Axis(17, 3))),
        UNPACKED,
    ),
    "bf16x6": (BF16X6, layer("fwd", 1, (4, 4), 5, 3, dtype="fp32"), TILE | {"split_k": 2}),
    "depthwise, rolling weights": (
        DEPTHWISE,
        layer("wrw", 1, (4, 4), 4, 3, groups=4),
        STRIPS | {"rolling": 1},
    ),
    "depthwise, weights that skip the rows outside a band": (
        DEPTHWISE,
        layer("wrw", 1, (4, 4), 4, 3, groups=4, axes=(Axis(4, 5, 1, 1, 2, 2), Axis(2, 1))),
        STRIPS | {"rolling": 1},
    ),
    "depthwise, a strip past y's edge": (
        DEPTHWISE,
        layer("wrw", 1, (4, 4), 5, 3, groups=4),
        STRIPS | {"rolling": 0},
    ),
    "banded, toeplitz": (BANDED, layer("fwd", 2, (8, 8), 7, 5, groups=8), {}),
    "banded, toeplitz weights": (BANDED, layer("wrw", 2, (8, 8), 4, 5, groups=8), {"rows": 4}),
    "banded, block-diagonal": (BANDED, strided_gradient((16, 16), groups=4), {}),
    "banded, few targets": (BANDED, layer("fwd", 2, (24, 3), 5, 3), {}),
    "small_groups": (SMALL_GROUPS, layer("fwd", 1, (8, 8), 4, 3, groups=4), STRIPS),
    "small_groups, data": (SMALL_GROUPS, strided_gradient((8, 8), groups=4), STRIPS),
    "small_groups, weights": (
        SMALL_GROUPS,
        layer("wrw", 1, (8, 8), 4, 3, groups=4),
        STRIPS | {"rolling": 1},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_infinities_in_the_image_reach_only_their_own_results(name):
    solver, problem, fields = CASES[name]
    role = "y" if problem.direction == "bwd" else "x"
    count = problem.tensor(role).numel
    check_infinities(solver, problem, fields, role, [0, count // 2 + 1, count - 1])


@pytest.mark.parametrize(
    ("solver", "groups", "fields"),
    [(DEPTHWISE, 4, STRIPS | {"rolling": 0}), (IGEMM, 1, UNPACKED), (HOPPER, 1, PLAIN_HOPPER)],
)
def test_an_infinite_weight_stays_in_its_own_phase(solver, groups, fields):
    problem = strided_gradient((4, 4), filter_size=1, groups=groups)
    check_infinities(solver, problem, fields, "w", [0])


@pytest.mark.parametrize(
    ("x", "w"),
    [
        (2.0**-149, 3),
        ((2**23 - 1) * 2.0**-149, 2.0**100),
        ((2**24 - 1) * 2.0**-140, 2.0**120),
        ((2**24 - 1) * 2.0**104, 0.25),
        (2.0**60, -(2.0**60)),
        (2.0**100, 2.0**100),
        (-np.inf, 2.0**-149),
    ],
)
def test_bf16x6_is_exact_at_both_ends_of_the_range(x, w):
    problem = layer("fwd", 1, (2, 1), 1, 1, dtype="fp32")
    with np.errstate(over="ignore"):
        expected = np.float32(2 * x * w)
    assert computed(BF16X6, problem, TILE, {"x": np.full(2, x), "w": np.full(2, w)}) == [expected]


@pytest.mark.parametrize(
    ("solver", "problem"),
    [
        (HOPPER, layer("wrw", 128, (64, 64), 7, 3)),
        (IGEMM, layer("bwd", 8, (64, 64), 28, 3, 2)),
        (SMALL_GROUPS, layer("fwd", 8, (256, 256), 28, 3, groups=8)),
    ],
)
def test_a_kernel_that_makes_no_false_nan_pays_for_no_repair(solver, problem):
    kernel = solver.kernel(problem, solver.default_config(problem, TARGET), TARGET)
    assert "repair" not in [launch.name for launch in kernel.launches]
