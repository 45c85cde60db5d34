"""One kernel bound to guarded buffers: loads data, launches, and checks what a launch left."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from convtune.core.arrays import Array, Arrays, Pair
from convtune.core.launches import Workspace
from convtune.core.problem import Problem
from convtune.core.trial import Relaxation
from convtune.drivers.base import Buffers, Call
from convtune.validation.check import Check, DataSet
from convtune.validation.epilogue.moments import STATISTICS
from convtune.validation.epilogue.statistics import any_wrong_statistic, moments_of
from convtune.validation.guards import FINITE_BYTE, GuardedBuffer, poison_byte


@dataclass(frozen=True)
class KernelUnderTest:
    """A kernel on trial."""

    bind: Callable[[Buffers], Call]
    workspaces: Mapping[str, Workspace] = field(default_factory=dict)
    exact: bool = True
    """False for an algorithm that rounds even on small integers."""
    relaxed: Collection[Relaxation] = ()
    is_queued: bool = False
    """Whether all that a call does is queued on the stream on which its result is checked."""


@dataclass(frozen=True)
class Device:
    """Where launches run, and how to wait for them."""

    arrays: Arrays
    synchronize: Callable[[], object]
    arm_watchdog: Callable[[int], object]
    announce: Callable[[Check | None], object]


@dataclass(frozen=True)
class Findings:
    """What one launch did wrong."""

    is_result_wrong: bool
    """Or the statistics of it."""
    overrun: Sequence[str] = ()
    """The buffers whose guards changed."""
    modified: Sequence[str] = ()
    revisited: Sequence[str] = ()
    """The buffers that moved, and whose usual places were written to."""

    @property
    def did_damage(self) -> bool:
        return bool(self.overrun or self.modified or self.revisited)

    @property
    def is_bad(self) -> bool:
        return self.is_result_wrong or self.did_damage


def guarded_workspaces(
    workspaces: Mapping[str, Workspace], arrays: Arrays
) -> dict[str, GuardedBuffer]:
    return {name: GuardedBuffer(w.count, w.dtype, arrays) for name, w in workspaces.items()}


class GuardedLaunch:
    """Every data set goes into the same buffers, so that a result kept from earlier shows.

    A buffer that a check moves goes into its twin among `spares`, which are added as needed. They
    outlive the launch, in case the kernel comes back to one.
    """

    def __init__(
        self,
        problem: Problem,
        tensors: Mapping[str, GuardedBuffer],
        spares: dict[str, GuardedBuffer],
        under_test: KernelUnderTest,
        device: Device,
    ) -> None:
        self.problem, self.under_test, self.arrays = problem, under_test, device.arrays
        self._usual = {**tensors, **guarded_workspaces(under_test.workspaces, device.arrays)}
        self._spares, self._spare_workspaces = spares, dict[str, GuardedBuffer]()
        self.guarded = self._usual
        self.was_damaged = False
        self.latest: Check | None = None
        """That of the last launch."""
        self._device = device
        self._placement: tuple[tuple[str, ...], int, bool] = ((), 0, False)
        self._call: Call | None = None
        self._loaded: dict[str, Array] = {}
        self._needs_guards = True
        self._checked: set[str] = set()

    @property
    def buffers(self) -> Buffers:
        buffers = {name: buffer.array for name, buffer in self.guarded.items()}
        return buffers | {"add": self.result} if self._placement[2] else buffers

    @property
    def result(self) -> Array:
        return self.guarded[self.problem.result_role].array

    @property
    def _inputs(self) -> list[str]:
        """Those with a buffer of their own."""
        return [name for name in self.problem.inputs if name in self.guarded]

    def prepare(self, data_set: DataSet) -> None:
        """Places the buffers, repairs any damage, loads the inputs, and fills the others."""
        check = data_set.check
        if self._placement != (check.moved, check.misalignment, check.is_in_place):
            self._move(check)
        for name in check.moved:
            self._usual[name].fill(poison_byte(self._usual[name].dtype))
        if self._needs_guards:
            for name, buffer in self.guarded.items():
                is_input = name in data_set.operands
                buffer.set_guards(poison_byte(buffer.dtype) if is_input else FINITE_BYTE)
            self._needs_guards = False
        for name, buffer in self.guarded.items():
            if name in data_set.operands:
                if self._loaded.get(name) is not data_set.operands[name]:
                    buffer.array[...] = self._loaded[name] = data_set.operands[name]
            elif name in self.under_test.workspaces:
                if not check.keeps_workspaces:
                    byte = check.workspace_byte
                    buffer.fill(poison_byte(buffer.dtype) if byte is None else byte)
            elif data_set.leftovers is None:
                buffer.fill(poison_byte(buffer.dtype))
            elif name in STATISTICS:
                buffer.fill(FINITE_BYTE)
            else:
                buffer.array[...] = data_set.leftovers

    def zero_input_guards(self) -> None:
        """Holds for one launch, in place of the guards that `prepare` set."""
        for role in self._inputs:
            self.guarded[role].set_guards(0)
        self._needs_guards = True

    def launch(self, data_set: DataSet) -> Findings:
        """Launches once on prepared buffers.

        A queued kernel's check is queued right behind it, and so falls under its timeout. That
        waits for a data set's second launch, since the first check may be slow to load.
        """
        is_quick = self.under_test.is_queued and data_set.name in self._checked
        self._checked.add(data_set.name)
        self.latest = data_set.check
        self._device.announce(data_set.check)
        self._call = self._call or self.under_test.bind(self.buffers)
        self._device.arm_watchdog(1)
        try:
            # A NumPy kernel would warn of the overflows and NaN that it is asked for.
            with np.errstate(all="ignore"):
                self._call()
            findings = self._check(data_set) if is_quick else None
            if not findings:
                self._device.synchronize()
        finally:
            self._device.arm_watchdog(0)
        self._device.announce(None)
        findings = findings or self._check(data_set)
        if findings.did_damage:
            self.was_damaged = self._needs_guards = True
            self._loaded.clear()
        return findings

    def _move(self, check: Check) -> None:
        self.guarded = dict(self._usual)
        if check.is_in_place:
            del self.guarded["add"]
        for name in check.moved:
            usual = self._usual[name]
            spares = self._spare_workspaces if name in self.under_test.workspaces else self._spares
            if name not in spares:
                spares[name] = GuardedBuffer(len(usual.array), usual.dtype, self.arrays)
            spares[name].place(check.misalignment)
            self.guarded[name] = spares[name]
        self._placement = (check.moved, check.misalignment, check.is_in_place)
        self._call, self._loaded, self._needs_guards = None, {}, True

    def _check(self, data_set: DataSet) -> Findings:
        differ, bounds, guarded = self.arrays.any_pair_differs, data_set.bounds, self.guarded
        guards = {name: buffer.guards_against_set() for name, buffer in guarded.items()}
        inputs = {role: guarded[role].against(data_set.operands[role]) for role in self._inputs}
        vacated = {name: self._usual[name].against_poison() for name in data_set.check.moved}
        intact = [*inputs.values(), *vacated.values(), *guards.values()]
        # Most launches leave exactly the expected bits, which one look at everything shows.
        result = guarded[self.problem.result_role]
        is_perfect = bounds.is_exact and not differ([result.against(bounds.expected), *intact])
        is_wrong = not is_perfect and bounds.any_wrong(self.result, self.arrays)
        is_wrong = is_wrong or self._is_any_statistic_wrong(data_set)
        if is_perfect or not differ(intact):
            return Findings(is_wrong)

        def changed(pairs: Mapping[str, Pair]) -> list[str]:
            return [name for name, pair in pairs.items() if differ([pair])]

        return Findings(is_wrong, changed(guards), changed(inputs), changed(vacated))

    def _is_any_statistic_wrong(self, data_set: DataSet) -> bool:
        if "stats" not in self.problem.epilogue:
            return False
        moments = data_set.moments or moments_of(
            self.problem.result, self.result, data_set.check.max_chain, self.arrays
        )
        return any_wrong_statistic(moments, self.buffers, self.arrays)
