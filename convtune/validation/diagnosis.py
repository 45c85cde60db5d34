"""Names the fault behind a failed round, launching again where that tells faults apart."""

from collections.abc import Callable
from dataclasses import dataclass
from math import isfinite, isnan

import numpy as np

from convtune.core.arrays import Array
from convtune.core.trial import Fault
from convtune.validation import explain
from convtune.validation.bounds import typical_size
from convtune.validation.check import DataSet
from convtune.validation.checks.catalog import Catalog
from convtune.validation.data_sets import DENSE, THIN
from convtune.validation.epilogue.causes import EpilogueInquiry
from convtune.validation.epilogue.statistics_causes import WrongStatistics, name_cause
from convtune.validation.failures import Failure, FailureCounter
from convtune.validation.guarded_launch import GuardedLaunch
from convtune.validation.guards import is_poison
from convtune.validation.mismatches import MismatchSummary, find_mismatches

# As shares of the result's typical size. On the thin set, summing in bf16 stays under both and
# one lost term does not.
_ROUNDING_RMS = 1 / 32
_ROUNDING_WORST = 1 / 4
_FLAKY = Fault.FLAKY, "differs from launch to launch"


@dataclass(frozen=True)
class Verdict:
    fault: Fault | None = None
    """None if the kernel passed."""
    detail: str = ""
    """One line. For a pass, it says if the soak was short."""
    launches: int = 0
    """Those of the round that failed, or else of the soak if there was one."""
    bad_launches: int = 0
    error_map: str = ""
    data_set: str = ""
    """The one that failed."""
    first_wrong: int | None = None
    """A flat, stored index into the result."""


def diagnose(
    launcher: GuardedLaunch, counter: FailureCounter, failure: Failure, catalog: Catalog
) -> Verdict:
    problem, role = launcher.problem, launcher.problem.result_role
    found = _find_mismatches(launcher, failure.buffers[role], failure.data_set)
    how_often = f"in {counter.bad_launches} of {counter.launches} launches"
    check, verb = failure.data_set.check, "was seen" if counter.is_intermittent else "is wrong"
    when = check.condition and f"it {verb} when {check.condition} (data set {check.name})"
    if counter.damage:
        fault, clauses = counter.damage.fault, [f"{counter.damage.words} {how_often}", when]
        if found:
            clauses += [explain.describe_count(found), explain.describe_worst(role, found)]
    elif not found:
        wrong = WrongStatistics(problem, failure.buffers, check, launcher.arrays)
        assert wrong, "a launch that did no damage was bad for its outputs"
        fault, cause = _FLAKY if counter.is_intermittent else name_cause(wrong, launcher, failure)
        clauses = [f"{wrong.describe_count()} {how_often}", when, cause, wrong.describe_first()]
    else:
        fault, cause = _Inquiry(launcher, counter, failure, found).name_fault(catalog)
        pattern = explain.describe_pattern(problem, found)
        summary = ", ".join([f"{explain.describe_count(found)} {how_often}", *pattern])
        clauses = [summary, when, cause, explain.describe_worst(role, found)]
    return Verdict(
        fault,
        "; ".join(filter(None, clauses)),
        counter.launches,
        counter.bad_launches,
        explain.draw_map(role, found) if found else "",
        failure.data_set.name,
        found.first if found else None,
    )


def _find_mismatches(
    launcher: GuardedLaunch, result: Array, data_set: DataSet
) -> MismatchSummary | None:
    return find_mismatches(launcher.problem.result, result, data_set.bounds, launcher.arrays)


class _Inquiry:
    """Why a result was wrong."""

    def __init__(
        self,
        launcher: GuardedLaunch,
        counter: FailureCounter,
        failure: Failure,
        found: MismatchSummary,
    ) -> None:
        self.launcher, self.counter, self.failure, self.found = launcher, counter, failure, found
        self.arrays, self.role = launcher.arrays, launcher.problem.result_role
        self.wrong_result = failure.buffers[self.role]

    def name_fault(self, catalog: Catalog) -> tuple[Fault, str]:
        """The fault, and its cause in words if that is known."""
        exposure, fault = catalog.exposure, self.failure.data_set.check.fault
        fused = exposure and EpilogueInquiry(self.launcher, catalog, exposure, self.failure)
        if fault and fault is not Fault.STATS:
            # The kernel has passed the basic sets, so what sets this check apart is the cause.
            if self.counter.is_intermittent:
                return _FLAKY
            if fused and fault is Fault.EPILOGUE:
                return fused.from_result() or (fault, "")
            return fault, self._blame_nan() if exposure and exposure.has_activation else ""
        if self._is_stale():
            fault = Fault.FLAKY if self.failure.had_passed else Fault.MISMATCH
            return fault, "the result is that of the previous launch's inputs"
        is_steady = not (self.counter.is_intermittent or self.counter.results_differ)
        if fused and is_steady:
            cause = fused.from_result() or self._name_poison() or fused.from_launches()
            if cause:
                return cause
        if not self.counter.is_intermittent and self._is_imprecise(catalog.data_set(THIN)):
            return Fault.PRECISION, "the errors are small, as from arithmetic narrower than fp32"
        if not is_steady:
            return _FLAKY
        if not fused and (cause := self._name_poison()):
            return cause
        if self.found.poisoned:
            return Fault.UNWRITTEN, f"{self.found.poisoned:,} hold NaN or poison"
        return Fault.MISMATCH, ""

    def _blame_nan(self) -> str:
        got, expected = self.found.got, self.found.expected
        if isnan(expected) and isfinite(got):
            return "NaN is swallowed, as by an fmax in the activation"
        is_finite = self.failure.data_set.check.fault in (Fault.RANGE, Fault.SIGN)
        return "the activation may overflow to NaN" if is_finite and isnan(got) else ""

    def _is_stale(self) -> bool:
        previous = self.failure.previous
        return previous is not None and not previous.bounds.any_wrong(
            self.wrong_result, self.arrays
        )

    def _looks_like_rounding(self, found: MismatchSummary, data_set: DataSet) -> bool:
        expected = data_set.bounds.expected
        size = typical_size(self.launcher.problem, data_set.operands, expected, self.arrays)
        return (
            not found.tensor.dtype.is_integer
            and found.rms_error <= _ROUNDING_RMS * size
            and abs(found.got - found.expected) <= _ROUNDING_WORST * size
        )

    def _is_imprecise(self, thin: DataSet) -> bool:
        """A lost term and narrow arithmetic look alike in a long sum, but not in a short one."""
        if self.found.poisoned:
            return False
        if self.failure.data_set is thin:
            return self._looks_like_rounding(self.found, thin)
        self.launcher.prepare(thin)
        self.launcher.launch(thin)
        if on_thin := _find_mismatches(self.launcher, self.launcher.result, thin):
            return self._looks_like_rounding(on_thin, thin)
        # With few outputs the thin set can pass by luck. Integers did pass, so no term is lost.
        data_set = self.failure.data_set
        return data_set.name == DENSE and self._looks_like_rounding(self.found, data_set)

    def _name_poison(self) -> tuple[Fault, str] | None:
        """Takes away each source of poison in turn, to see which one the result depends on."""
        launcher = self.launcher
        if self._is_changed_by(launcher.zero_input_guards):
            return Fault.STRAY_READ, "the result depends on memory outside the inputs"
        for name in launcher.under_test.workspaces:
            if self._is_changed_by(self._zeroing(name)):
                return Fault.UNWRITTEN, f"the workspace {name} is read before it is written"
        if self._is_changed_by(self._zeroing(self.role)):
            if self._was_added_to():
                return Fault.UNWRITTEN, "the output was added to, not overwritten"
            return Fault.UNWRITTEN, f"{self.found.poisoned:,} never written"
        return None

    def _zeroing(self, name: str) -> Callable[[], None]:
        return lambda: self.launcher.guarded[name].fill(0)

    def _is_changed_by(self, change: Callable[[], None]) -> bool:
        """Whether the poison leaves the result or, if it held none, the result changes at all."""
        self.launcher.prepare(self.failure.data_set)
        change()
        self.launcher.launch(self.failure.data_set)
        if self.found.poisoned:
            return not is_poison(self.launcher.result, self.found.tensor.dtype, self.arrays).any()
        return self.arrays.any_bit_differs(self.launcher.result, self.wrong_result)

    @np.errstate(invalid="ignore")
    def _was_added_to(self) -> bool:
        """After a launch on a zeroed output, an element that is never written is still zero."""
        result, wrong = map(self.arrays.widened, (self.launcher.result, self.wrong_result))
        return bool(((result != wrong) & (result != 0)).any())
