"""What the validator promises to the code that drives it."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from convtune.core.arrays import arrays_for
from convtune.core.dtypes import DType
from convtune.core.errors import InputError, UnavailableError
from convtune.core.launches import Workspace
from convtune.core.problem import Axis, Direction, Problem
from convtune.core.soak import Soak
from convtune.validation import memory, rounds
from convtune.validation.bounds import exact_bounds
from convtune.validation.data_sets import BASIC_SETS
from convtune.validation.memory import memory_needed
from convtune.validation.validator import Validator
from tests.support.fused import Fused, fused_problem
from tests.support.validating import (
    NUMPY,
    right_kernel,
    small_problem,
    typed,
    under_test,
    with_fault,
)

PROBLEM = small_problem(DType.BF16, axes=(Axis(3, 2),) * 2)
WORKSPACES = {"partials": Workspace(DType.FP32, 5), "locks": Workspace(DType.I32, 3)}


def bounds_of(validator, name):
    return validator.data_set(under_test(None), name).bounds


def add_one(buffers):
    buffers["y"][3] += 1


def test_the_timeout_covers_each_launch_and_nothing_else():
    events = []
    validator = Validator(
        PROBLEM, 0, NUMPY, synchronize=lambda: events.append("wait"), arm_watchdog=events.append
    )
    assert events == ["wait"]
    validator.validate(with_fault(PROBLEM, NUMPY, lambda buffers: events.append("launch")), None)
    assert events[1:] == [1, "launch", "wait", 0] * events.count("launch")


@pytest.mark.parametrize(
    ("soak", "made"), [(Soak(), 500), (Soak(30), 30), (Soak(seconds=0), 8), (Soak(1), 8)]
)
def test_a_soak_keeps_to_its_limits_and_says_if_it_was_short(soak, made):
    kernel = under_test(right_kernel(PROBLEM, NUMPY))
    verdict = Validator(PROBLEM, 0, NUMPY).validate(kernel, soak)
    assert (verdict.fault, verdict.launches, verdict.bad_launches) == (None, made, 0)
    assert verdict.detail == ("" if made == 500 else f"short soak: {made} of 500 launches")


@pytest.mark.parametrize(("every", "launches", "detail"), [(10**6, 150, "short"), (50, 50, "1 of")])
def test_a_slow_kernel_is_soaked_for_30_seconds(monkeypatch, every, launches, detail):
    ticks = []
    monkeypatch.setattr(rounds, "time", SimpleNamespace(monotonic=lambda: len(ticks) / 5))
    kernel = with_fault(PROBLEM, NUMPY, add_one, every)
    slow = under_test(lambda buffers: (ticks.append(0), kernel.bind(buffers)()))
    verdict = Validator(PROBLEM, 0, NUMPY).soak(slow, Soak())
    assert launches <= verdict.launches <= launches + 10
    assert verdict.detail.startswith(detail)


@pytest.mark.parametrize("data_set", BASIC_SETS)
def test_a_soak_on_any_set_counts_a_steady_fault(data_set):
    validator = Validator(PROBLEM, 0, NUMPY)
    verdict = validator.soak(with_fault(PROBLEM, NUMPY, add_one), Soak(12), data_set)
    assert (verdict.fault, verdict.bad_launches, verdict.data_set) == ("mismatch", 12, data_set)


def test_last_buffers_are_those_of_the_first_bad_launch(arrays):
    validator = Validator(PROBLEM, 0, arrays)
    verdict = validator.screen(with_fault(PROBLEM, arrays, add_one, every=3))
    assert (verdict.fault, verdict.bad_launches, verdict.launches) == ("flaky", 2, 8)
    errors = validator.last_buffers["y"] - bounds_of(validator, verdict.data_set).expected
    assert np.flatnonzero(arrays.to_numpy(errors)).tolist() == [verdict.first_wrong] == [3]


@pytest.mark.parametrize("data_set", BASIC_SETS)
def test_prepared_buffers_are_aligned_poisoned_and_give_the_expected_result(data_set, arrays):
    validator = Validator(PROBLEM, 0, arrays)
    workspaces = WORKSPACES | {"unused": Workspace(DType.FP16, 0)}
    kernel = under_test(None, workspaces=workspaces)
    buffers = validator.prepared(kernel, validator.data_set(kernel, data_set))
    assert {arrays.address(buffers[name]) % 256 for name in ("x", "w", "y", *WORKSPACES)} == {0}
    assert arrays.xp.isnan(buffers["y"]).all()
    assert arrays.xp.isnan(buffers["partials"]).all()
    assert buffers["locks"].tolist() == [0x7F7F7F7F] * 3
    right_kernel(PROBLEM, arrays)(buffers)
    assert not bounds_of(validator, data_set).any_wrong(buffers["y"], arrays)


def test_an_unknown_data_set_is_an_input_error():
    with pytest.raises(InputError, match="did you mean thin"):
        bounds_of(Validator(PROBLEM, 0, NUMPY), "thinn")


def test_types_that_cannot_be_validated_are_refused():
    with pytest.raises(UnavailableError, match="fp64"):
        Validator(small_problem(DType.FP64), 0, NUMPY)


def test_timing_buffers_are_copies_of_the_dense_set_that_share_a_workspace(arrays):
    validator = Validator(PROBLEM, 0, arrays)
    first, second = validator.timing_buffers(WORKSPACES, 2)
    assert first["partials"] is second["partials"]
    for array in first.values():
        array[...] = 0
    assert validator.screen(under_test(right_kernel(PROBLEM, arrays))).fault is None
    right_kernel(PROBLEM, arrays)(second)
    assert not bounds_of(validator, "dense").any_wrong(second["y"], arrays)
    assert validator.timing_buffers({}, 3)[1]["x"] is second["x"]


def test_the_reference_can_be_computed_on_another_device(arrays):
    pytest.importorskip("torch")
    elsewhere = NUMPY if arrays.torch_device else arrays_for("cpu")
    validator = Validator(PROBLEM, 0, arrays, reference_arrays=elsewhere)
    assert validator.validate(under_test(right_kernel(PROBLEM, arrays)), None).fault is None
    assert validator.screen(with_fault(PROBLEM, arrays, add_one)).fault == "mismatch"


@pytest.mark.parametrize(("direction", "exact"), [("fwd", True), ("bwd", False), ("wrw", True)])
def test_memory_needed_covers_what_is_allocated(direction, exact, monkeypatch):
    axes = (Axis(80, 1),) * 2
    problem = small_problem(DType.FP32, Direction(direction), in_channels=10, axes=axes)
    # With small blocks the tensors' own copies count for most, as they do in a large problem.
    monkeypatch.setattr(memory, "HOST_BLOCK", 2**13)
    monkeypatch.setattr(NUMPY, "block_size", 2**13)
    right = right_kernel(problem, NUMPY)

    def kernel(buffers):
        """It fails late, so that the failure's copies count too."""
        right(buffers)
        result = buffers[problem.result_role]
        result[0] += np.isneginf(buffers[problem.factor_roles[1]][-1]) and np.nan

    tracemalloc.start()
    try:
        validator = Validator(problem, 0, NUMPY)
        validator.timing_buffers({}, 1)
        verdict = validator.validate(under_test(kernel, exact=exact), None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert verdict.fault == "non-finite"
    assert peak <= memory_needed(problem, exact=exact, on_host=True) < 2 * peak


@pytest.mark.parametrize("exact", [True, False])
def test_memory_needed_covers_a_fused_problem(exact, monkeypatch):
    sizes = {"in_channels": 8, "out_channels": 8, "axes": (Axis(50, 1),) * 2}
    problem = fused_problem("bias,add,sigmoid,stats", DType.FP32, **sizes)
    monkeypatch.setattr(memory, "HOST_BLOCK", 2**12)
    monkeypatch.setattr(NUMPY, "block_size", 2**12)
    tracemalloc.start()
    try:
        validator = Validator(problem, 0, NUMPY)
        validator.timing_buffers({}, 1)
        verdict = validator.screen(Fused(problem).on(exact=exact))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert verdict.fault is None
    assert peak <= memory_needed(problem, exact=exact, on_host=True) < 3 * peak


@pytest.mark.parametrize("direction", Direction)
def test_an_input_of_over_2_to_the_31_elements_fits_on_an_80_gb_card(direction):
    problem = Problem(direction, 1, 514, 1, (Axis(2048, 3, 1, 1, 1, 1),) * 2, **typed(DType.FP16))
    assert problem.nbytes < memory_needed(problem) < 80e9


def test_a_queued_kernel_is_waited_for_once_on_each_data_set_and_fails_all_the_same():
    waits = []
    validator = Validator(PROBLEM, 0, NUMPY, synchronize=lambda: waits.append(0))
    waits.clear()
    verdict = validator.soak(with_fault(PROBLEM, NUMPY, add_one, 99, is_queued=True), Soak(20))
    assert (verdict.fault, verdict.launches, len(waits)) == (None, 20, 2)
    verdict = validator.soak(with_fault(PROBLEM, NUMPY, add_one, 10, is_queued=True), Soak(20))
    assert (verdict.fault, verdict.bad_launches) == ("flaky", 2)


@pytest.mark.parametrize("direction", Direction)
def test_a_reference_that_is_amended_is_the_whole_reference(direction, arrays):
    problem = small_problem(direction=direction, batch=5, groups=2, x_layout="NHWGC")
    validator, kernel = Validator(problem, 0, arrays), under_test(None)
    changes = ("stale/{}/middle", "stale/{}/swap", "stale/{}/nudged", "zeros/{}/lone")
    for name in (each.format(role) for each in changes for role in problem.factor_roles):
        data_set = validator.data_set(kernel, name)
        whole = exact_bounds(problem, data_set.operands, arrays).expected
        assert (data_set.bounds.expected == whole).all() and (whole != 0).any()
