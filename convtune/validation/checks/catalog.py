"""All the checks that one kernel must pass. Their data is made when it is needed."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from convtune.core.errors import InputError, suggestion
from convtune.core.trial import Fault, Relaxation
from convtune.validation.bounds import allowing_flushes, loosened
from convtune.validation.check import Check, Data, DataSet
from convtune.validation.checks.epilogue import in_place_checks, operand_checks, step_checks
from convtune.validation.checks.history import leftover_checks, placement_checks, stale_checks
from convtune.validation.checks.ingredients import Ingredients
from convtune.validation.checks.magnitudes import overflow_checks, range_checks, sign_checks
from convtune.validation.checks.non_finite import non_finite_checks
from convtune.validation.checks.shelf import Shelf
from convtune.validation.checks.statistics import statistics_checks
from convtune.validation.checks.subnormals import subnormal_checks
from convtune.validation.checks.terms import term_checks
from convtune.validation.checks.zeros import zero_checks
from convtune.validation.data_sets import BASIC_SETS, DENSE, EXACT, NEGATED, THIN
from convtune.validation.epilogue.exposure import Exposure
from convtune.validation.epilogue.statistics import moments_of
from convtune.validation.guarded_launch import KernelUnderTest

_MIRRORED = (Fault.LEFTOVERS, Fault.MOVED, Fault.ALIGNMENT, Fault.LOST_TERM, Fault.STALE)


class Catalog:
    def __init__(
        self,
        source: Ingredients,
        under_test: KernelUnderTest,
        exposure: Exposure | None = None,
        shelf: Shelf | None = None,
    ) -> None:
        """`exposure` is for a problem that `is_judged_by_sums`."""
        self._source, self._under_test, self.exposure = source, under_test, exposure
        self._has_mirrors = bool(exposure and exposure.has_activation)
        self.screened_sets = BASIC_SETS if self._has_mirrors else (EXACT, DENSE, THIN)
        self._arranged: tuple[str, Data] | None = None
        self._may_flush = Relaxation.SUBNORMALS in under_test.relaxed
        self._basic: dict[str, DataSet] = {}
        self._latest: DataSet | None = None
        self._shelf = shelf or Shelf()

    @cached_property
    def checks(self) -> dict[str, Check]:
        """All but the basic sets, in the order of their launches."""
        with np.errstate(all="ignore"):
            checks = _with_mirrors(self._all_checks()) if self._has_mirrors else self._all_checks()
            return {check.name: check for check in checks}

    def data_set(self, name: str) -> DataSet:
        if name in BASIC_SETS:
            if name not in self._basic:
                self._basic[name] = self.made(Check(name, partial(self._source.basic, name)))
            return self._basic[name]
        if name not in self.checks:
            names = [*BASIC_SETS, *self.checks]
            raise InputError(f"there is no data set {name!r}; {suggestion(name, names)}")
        if not self._latest or self._latest.name != name:
            after = self.checks[name].after
            earlier = self.data_set(after) if after else None
            if earlier and earlier.earlier:
                earlier = replace(earlier, earlier=None)
            self._latest = None  # Its memory is needed for the next one.
            self._latest = self._shelved_or_made(self.checks[name], earlier)
        return self._latest

    def _shelved_or_made(self, check: Check, earlier: DataSet | None) -> DataSet:
        label = check.name, self._under_test.exact, frozenset(self._under_test.relaxed)
        if shelved := self._shelf.data_sets.get(label):
            return replace(shelved, check=check, earlier=earlier)
        made = self.made(check, earlier)
        if check.is_screened:
            self._shelf.offer(label, replace(made, earlier=None))
        return made

    def _all_checks(self) -> Iterator[Check]:
        """The first to fail names the fault, so those lead whose faults could fail any other."""
        source, exact = self._source, self._under_test.exact
        workspaces = list(self._under_test.workspaces)
        may_spread = Relaxation.NON_FINITE in self._under_test.relaxed
        if exposure := self.exposure:
            for name in (DENSE, THIN) if self._has_mirrors else ():
                yield _mirror_of(Check(name, partial(exposure.arranged_basic, name)))
            yield from step_checks(exposure)
            yield from statistics_checks(exposure)
        yield from leftover_checks(source, bool(workspaces))
        yield from placement_checks(source, workspaces)
        if exposure:
            yield from in_place_checks(exposure)
            yield from operand_checks(exposure, self._may_flush, may_spread)
        yield from term_checks(source, exact)
        yield from stale_checks(source, exact)
        yield from zero_checks(source)
        yield from sign_checks(source, exact)
        if not source.is_float:
            return
        yield from range_checks(source, exact)
        yield from non_finite_checks(source, may_spread)
        if exact:
            yield from subnormal_checks(source, self._may_flush)
            yield from overflow_checks(source)

    @np.errstate(all="ignore")
    def made(self, check: Check, earlier: DataSet | None = None) -> DataSet:
        """The check need not be one of the catalog's."""
        problem, arrays = self._source.whole, self._source.arrays
        made = self._fused(check, self.exposure) if self.exposure else check.make()
        bounds, leftovers, moments = made.bounds, None, None
        if not (self._under_test.exact or self.exposure):
            bounds = loosened(problem, bounds, made.margin, arrays)
        if self._may_flush:
            bounds = allowing_flushes(problem, bounds, arrays)
        if check.is_in_place:
            leftovers = made.operands["add"]
        elif made.leftovers:
            exact = self.data_set(NEGATED if check.mirrors else EXACT)
            leftovers = made.leftovers(exact.bounds.expected)
        if "stats" in problem.epilogue and bounds.is_exact:
            moments = moments_of(problem.result, bounds.expected, check.max_chain, arrays)
        return DataSet(check, made.operands, bounds, leftovers, earlier, made.sums, moments)

    def _fused(self, check: Check, exposure: Exposure) -> Data:
        if check.name in BASIC_SETS:
            return exposure.basic(check.name)
        # A mirror comes right after its original, whose reference it can use again.
        name = check.mirrors or check.name
        if not (check.mirrors and self._arranged and self._arranged[0] == name):
            self._arranged = None
            made = check.make()
            if made.operands is self._source.basic(EXACT).operands and made.epilogue is None:
                exact = exposure.basic(NEGATED if check.mirrors else EXACT)
                return exact._replace(leftovers=made.leftovers)
            self._arranged = name, exposure.arranged(check, made)
        arranged = self._arranged[1]
        return exposure.finished(exposure.mirrored(arranged) if check.mirrors else arranged)


def _mirror_of(check: Check) -> Check:
    after = check.after and (NEGATED if check.after == EXACT else f"{check.after}/mirrored")
    name = f"{check.name}/mirrored"
    return replace(check, name=name, is_screened=False, after=after, mirrors=check.name)


def _with_mirrors(checks: Iterable[Check]) -> Iterator[Check]:
    """A fault that may lie in a single output must not hide on an activation's flat side."""
    for check in checks:
        yield check
        if check.fault in _MIRRORED or check.needs_mirror:
            yield _mirror_of(check)
