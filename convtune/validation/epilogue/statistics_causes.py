"""Describes a wrong `mean` or `variance` beside a right result."""

from dataclasses import replace

import numpy as np

from convtune.core.arrays import Arrays
from convtune.core.problem import Problem
from convtune.core.trial import Fault
from convtune.drivers.base import Buffers
from convtune.validation.check import Check
from convtune.validation.epilogue.moments import STATISTICS
from convtune.validation.epilogue.statistics import moments_of
from convtune.validation.epilogue.steps import result_bounds, sums_problem
from convtune.validation.failures import Failure
from convtune.validation.guarded_launch import GuardedLaunch


class WrongStatistics:
    """A copy on the host of what a launch left. It is false if every channel is right."""

    @np.errstate(all="ignore")
    def __init__(self, problem: Problem, buffers: Buffers, check: Check, arrays: Arrays) -> None:
        result = buffers[problem.result_role]
        self.moments = moments_of(problem.result, result, check.max_chain, arrays)
        self.got = {name: arrays.to_numpy(buffers[name]).astype(float) for name in STATISTICS}
        self.wrong = {name: self.moments.wrong(name, self.got[name]) for name in STATISTICS}

    def __bool__(self) -> bool:
        return any(each.any() for each in self.wrong.values())

    def describe_count(self) -> str:
        names = " and ".join(name for name, each in self.wrong.items() if each.any())
        either = self.wrong["mean"] | self.wrong["variance"]
        return f"{names} wrong for {either.sum():,} of {len(either):,} channels"

    @property
    def first(self) -> tuple[str, int]:
        """The output, and the channel."""
        name = next(name for name, each in self.wrong.items() if each.any())
        return name, int(self.wrong[name].argmax())

    def describe_first(self) -> str:
        name, channel = self.first
        got, expected = self.got[name][channel], getattr(self.moments, name)[channel]
        return f"first at {name}[{channel}]: got {got:.9g}, expected {expected:.9g}"


@np.errstate(all="ignore")
def name_cause(
    found: WrongStatistics, launcher: GuardedLaunch, failure: Failure
) -> tuple[Fault, str]:
    moments, got, data_set = found.moments, found.got, failure.data_set
    if not np.isfinite(moments.mean).all():
        return Fault.STATS, ""
    if any(np.isnan(got[name][found.wrong[name]]).any() for name in STATISTICS):
        words = _source_of_poison(found, launcher, failure)
        return (Fault.UNWRITTEN, words) if words else (Fault.STATS, "")
    is_mean_right = not found.wrong["mean"].any()
    biased = got["variance"] * (moments.pixels - 1) / moments.pixels
    if is_mean_right and not moments.wrong("variance", biased).any():
        return Fault.STATS, "the variance is the unbiased one"
    assert data_set.sums
    wide = replace(sums_problem(launcher.problem), epilogue=launcher.problem.epilogue)
    values = result_bounds(wide, data_set.sums, data_set.operands, launcher.arrays).expected
    unrounded = moments_of(wide.result, values, data_set.check.max_chain, launcher.arrays)
    if not any(unrounded.wrong(name, got[name]).any() for name in STATISTICS):
        return Fault.STATS, "they are those of the result before it is rounded"
    if data_set.check.fault not in (None, Fault.STATS):
        return Fault.STATS, ""
    if not is_mean_right:
        return Fault.STATS, "as when a pixel is missed, or padding is counted"
    # A variance about a right mean has no error that grows with the mean.
    is_small = abs(got["variance"] - moments.variance) < 2.0**-12 * moments.mean**2
    is_cancelled = is_small[found.wrong["variance"]].all()
    return Fault.STATS, "digits cancel, as in E[x^2] - E[x]^2 in fp32" if is_cancelled else ""


def _source_of_poison(found: WrongStatistics, launcher: GuardedLaunch, failure: Failure) -> str:
    def after_zeroing(*names: str) -> WrongStatistics:
        launcher.prepare(failure.data_set)
        for name in names:
            launcher.guarded[name].fill(0)
        launcher.launch(failure.data_set)
        return WrongStatistics(
            launcher.problem, launcher.buffers, failure.data_set.check, launcher.arrays
        )

    again = after_zeroing(*STATISTICS)
    if not any(again.got[name][found.wrong[name]].any() for name in STATISTICS):
        return "they are never written"
    if not again:
        return "they were added to, not overwritten"
    for name in launcher.under_test.workspaces:
        if not after_zeroing(name):
            return f"the workspace {name} is read before it is written"
    return ""
