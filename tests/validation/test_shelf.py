"""Data that is kept for the next config is the data that it would have been given anyway."""

from dataclasses import replace

import pytest

from convtune.core.target import OFFLINE_TARGETS
from convtune.execution.limits import spare_bytes
from convtune.validation.checks.catalog import Catalog
from convtune.validation.memory import memory_needed
from convtune.validation.validator import Validator
from tests.support.fused import Fused, fused_problem
from tests.support.validating import NUMPY, right_kernel, small_problem, under_test, with_fault

PROBLEM = small_problem()
AMPLE = 2**30


@pytest.fixture
def made(monkeypatch):
    """The names of the data sets that are made, other than the basic ones."""
    names, make = [], Catalog.made

    def counting(catalog, check, earlier=None):
        names.extend([check.name] if check.fault else [])
        return make(catalog, check, earlier)

    monkeypatch.setattr(Catalog, "made", counting)
    return names


def test_only_what_has_no_room_is_made_again(made):
    def made_again(room):
        validator = Validator(PROBLEM, 0, NUMPY, spare_bytes=room)
        for _ in range(2):
            made.clear()
            assert not validator.screen(under_test(right_kernel(PROBLEM, NUMPY))).fault
        return len(made)

    assert 0 == made_again(AMPLE) < made_again(4 * PROBLEM.nbytes) < made_again(0)


@pytest.mark.parametrize("declared", [{}, {"exact": False}, {"relaxed": ["non-finite"]}])
def test_a_config_meets_the_same_launches_whatever_came_before(declared):
    def launches(room):
        seen = []
        validator = Validator(PROBLEM, 0, NUMPY, spare_bytes=room)
        validator.screen(under_test(right_kernel(PROBLEM, NUMPY)))

        def record(buffers):
            seen.append([each.tobytes() for each in buffers.values()])
            right_kernel(PROBLEM, NUMPY)(buffers)

        assert not validator.screen(under_test(record, **declared)).fault
        return seen

    assert launches(AMPLE) == launches(0)


def test_a_relaxed_solvers_bounds_do_not_serve_a_strict_one():
    def swallow_nan(buffers):
        buffers["y"][buffers["y"] != buffers["y"]] = 0

    validator = Validator(PROBLEM, 0, NUMPY, spare_bytes=AMPLE)
    kernel = with_fault(PROBLEM, NUMPY, swallow_nan)
    assert not validator.screen(replace(kernel, relaxed=["non-finite"])).fault
    assert validator.screen(kernel).fault == "non-finite"


def test_a_fused_winner_passes_every_check_after_its_screen():
    problem = fused_problem("bias,add,relu")
    validator, kernel = Validator(problem, 0, NUMPY, spare_bytes=AMPLE), Fused(problem).on()
    assert not validator.screen(kernel).fault
    assert not validator.validate(kernel, soak=None).fault


def test_a_problem_that_needs_much_of_the_device_keeps_nothing():
    def spare(times_needed):
        memory = times_needed * memory_needed(PROBLEM)
        return spare_bytes(PROBLEM, replace(OFFLINE_TARGETS["sm_90"], memory=memory)) / memory

    assert (spare(3), spare(16)) == (0, 1 / 16)
