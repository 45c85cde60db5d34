"""Decides whether a kernel computes a problem correctly. docs/validation.md says how."""

from collections.abc import Callable, Mapping

from convtune.core.arrays import Arrays
from convtune.core.errors import UnavailableError
from convtune.core.launches import Workspace
from convtune.core.problem import Problem
from convtune.core.soak import DEFAULT_SOAK, Soak
from convtune.drivers.base import Buffers
from convtune.validation.check import Check, DataSet
from convtune.validation.checks.catalog import Catalog
from convtune.validation.checks.ingredients import Ingredients
from convtune.validation.checks.shelf import Shelf
from convtune.validation.data_sets import DENSE, EXACT
from convtune.validation.diagnosis import Verdict
from convtune.validation.epilogue.exposure import Exposure
from convtune.validation.epilogue.steps import is_judged_by_sums
from convtune.validation.guarded_launch import (
    Device,
    GuardedLaunch,
    KernelUnderTest,
    guarded_workspaces,
)
from convtune.validation.guards import GuardedBuffer, poison_byte
from convtune.validation.rounds import Rounds

__all__ = ["CHECKS_VERSION", "KernelUnderTest", "Validator", "Verdict"]

CHECKS_VERSION = 2
"""Goes up when a kernel that passed may no longer pass."""


class Validator:
    """Holds a problem's data, reference and buffers, for all of its configs.

    The reference is computed on `reference_arrays` if they are given. `arm_watchdog(n)` comes right
    before n launches and `arm_watchdog(0)` after them, so that a timeout can cover them alone.
    `announce` gets each launch's check, and None once it has ended, so that a crash can be placed.
    It may take `spare_bytes` beyond `memory_needed`, to save time.
    """

    def __init__(
        self,
        problem: Problem,
        seed: int,
        arrays: Arrays,
        reference_arrays: Arrays | None = None,
        synchronize: Callable[[], object] = lambda: None,
        arm_watchdog: Callable[[int], object] = lambda launches: None,
        announce: Callable[[Check | None], object] = lambda check: None,
        spare_bytes: int = 0,
    ) -> None:
        if reason := problem.why_unsupported():
            raise UnavailableError(reason)
        self.problem, self.seed, self.arrays = problem, seed, arrays
        self.last_buffers: Buffers = {}
        """As the first bad launch of a round left them, or else the last launch."""
        self._reference_arrays = reference_arrays or arrays
        self._device = Device(arrays, synchronize, arm_watchdog, announce)
        self._source: Ingredients | None = None
        self._spare_bytes, self._shelf = spare_bytes, Shelf(spare_bytes)
        self._exposures: dict[bool, Exposure] = {}
        self._tensors: dict[str, GuardedBuffer] = {}
        self._spares: dict[str, GuardedBuffer] = {}
        self._timing_sets: list[Buffers] = []
        self._ingredients()

    def validate(self, under_test: KernelUnderTest, soak: Soak | None = DEFAULT_SOAK) -> Verdict:
        """Everything that a config must pass to be used. None leaves out the soak."""
        rounds = self._rounds(under_test)
        is_screened = rounds.basic_sets() and rounds.checks(screened=True)
        # The soak comes first, so that a rare fault is counted and not just met by chance.
        if is_screened and (soak is None or rounds.soak(soak, EXACT)):
            rounds.checks(screened=False)
        return self._verdict(rounds)

    def screen(self, under_test: KernelUnderTest, basic_only: bool = False) -> Verdict:
        """What every config must pass. `basic_only` is for where each launch is slow."""
        rounds = self._rounds(under_test)
        if rounds.basic_sets() and not basic_only:
            rounds.checks(screened=True)
        return self._verdict(rounds)

    def soak(self, under_test: KernelUnderTest, soak: Soak, data_set: str = EXACT) -> Verdict:
        """Looks for a fault on one data set."""
        rounds = self._rounds(under_test)
        rounds.soak(soak, data_set)
        return self._verdict(rounds)

    def timing_buffers(self, workspaces: Mapping[str, Workspace], sets: int) -> list[Buffers]:
        """Copies of the dense set, apart from the checked buffers, that share their workspaces."""
        operands = (self._exposure(exact=True) or self._ingredients()).basic(DENSE).operands
        while len(self._timing_sets) < sets:
            tensors = _poisoned(self._guarded_tensors())
            for role, operand in operands.items():
                tensors[role][...] = operand
            self._timing_sets.append(tensors)
        shared = _poisoned(guarded_workspaces(workspaces, self.arrays))
        return [{**tensors, **shared} for tensors in self._timing_sets[:sets]]

    def data_set(self, under_test: KernelUnderTest, name: str) -> DataSet:
        """Its data, and the bounds that this kernel is held to. Do not write to them."""
        return self._catalog(under_test).data_set(name)

    def prepared(
        self, under_test: KernelUnderTest, data_set: DataSet, launch_earlier: bool = False
    ) -> Buffers:
        """The buffers as a checked launch finds them. They hold until this object is next used."""
        launcher = self._rounds(under_test).launcher
        if launch_earlier and data_set.earlier:
            launcher.prepare(data_set.earlier)
            launcher.launch(data_set.earlier)
        launcher.prepare(data_set)
        return launcher.buffers

    def _ingredients(self) -> Ingredients:
        if not self._source:
            self._tensors = self._guarded_tensors()
            self._source = Ingredients(self.problem, self.seed, self.arrays, self._reference_arrays)
            # Or else the first launch's timeout would cover what is left of the reference.
            self._device.synchronize()
        return self._source

    def _exposure(self, exact: bool) -> Exposure | None:
        if is_judged_by_sums(self.problem) and exact not in self._exposures:
            self._exposures[exact] = Exposure(self._ingredients(), exact)
        return self._exposures.get(exact)

    def _catalog(self, under_test: KernelUnderTest) -> Catalog:
        exposure = self._exposure(under_test.exact)
        return Catalog(self._ingredients(), under_test, exposure, self._shelf)

    def _guarded_tensors(self) -> dict[str, GuardedBuffer]:
        tensors = {role: self.problem.tensor(role) for role in self.problem.operands}
        return {role: GuardedBuffer(t.numel, t.dtype, self.arrays) for role, t in tensors.items()}

    def _rounds(self, under_test: KernelUnderTest) -> Rounds:
        self.last_buffers = {}
        catalog = self._catalog(under_test)
        launcher = GuardedLaunch(
            self.problem, self._tensors, self._spares, under_test, self._device
        )
        return Rounds(launcher, catalog)

    def _verdict(self, rounds: Rounds) -> Verdict:
        failure = rounds.counter.failure
        self.last_buffers = failure.buffers if failure else rounds.launcher.buffers
        verdict = rounds.verdict()
        if rounds.launcher.was_damaged:
            # A write that left its buffer may have gone past the guards too, into anything.
            self._source, self._tensors, self._spares, self._timing_sets = None, {}, {}, []
            self._exposures, self._shelf = {}, Shelf(self._spare_bytes)
        return verdict


def _poisoned(guarded: Mapping[str, GuardedBuffer]) -> Buffers:
    for buffer in guarded.values():
        buffer.fill(poison_byte(buffer.dtype))
        buffer.set_guards(poison_byte(buffer.dtype))
    return {name: buffer.array for name, buffer in guarded.items()}
