"""Counts the bad launches of a round, and keeps what later launches would overwrite."""

from dataclasses import dataclass, replace

from convtune.core.trial import Fault
from convtune.drivers.base import Buffers
from convtune.validation.bounds import Bounds
from convtune.validation.check import DataSet
from convtune.validation.explain import describe_modified_input
from convtune.validation.guarded_launch import Findings, GuardedLaunch
from convtune.validation.mismatches import find_mismatches


@dataclass(frozen=True)
class Failure:
    """The first bad launch of a round."""

    data_set: DataSet
    buffers: Buffers
    """Copies, as the launch left them."""
    previous: DataSet | None
    """The data of the launch before, if that was other data."""
    had_passed: bool
    """Whether an earlier launch of the round was right on the same data."""


@dataclass(frozen=True)
class Damage:
    fault: Fault
    words: str


class FailureCounter:
    def __init__(self, launcher: GuardedLaunch, previous: DataSet | None = None) -> None:
        self.launches = 0
        self.bad_launches = 0
        self.failure: Failure | None = None
        self.damage: Damage | None = None
        self.results_differ = False
        """Whether two bad launches left different results."""
        self._launcher = launcher
        self._previous = previous
        self._passed: set[DataSet] = set()

    @property
    def is_intermittent(self) -> bool:
        """Whether the same data gave both good launches and bad."""
        return self.failure is not None and self.failure.data_set in self._passed

    def launch(self, data_set: DataSet) -> None:
        """After a failure it stays with the data that failed, so that launches can be compared."""
        if self.failure:
            data_set = self.failure.data_set
        earlier, latest = data_set.earlier, self._launcher.latest
        if earlier and earlier.check is not latest:
            findings = self._run(earlier)
            # Once the data set has failed, its earlier launch only sets the scene.
            if findings.is_bad and not self.failure:
                self._count(findings, earlier)
                return
        self._count(self._run(data_set), data_set)

    def _run(self, data_set: DataSet) -> Findings:
        self._launcher.prepare(data_set)
        return self._launcher.launch(data_set)

    def _count(self, findings: Findings, data_set: DataSet) -> None:
        self.launches += 1
        if findings.is_bad:
            self._record(findings, data_set)
        else:
            self._passed.add(data_set)
        self._previous = data_set

    def _record(self, findings: Findings, data_set: DataSet) -> None:
        launcher, arrays = self._launcher, self._launcher.arrays
        self.bad_launches += 1
        if findings.did_damage and not self.damage:
            self.damage = _describe_damage(launcher, findings, data_set)
        if not self.failure:
            self.failure = Failure(
                data_set,
                {name: arrays.copy(array) for name, array in launcher.buffers.items()},
                previous=None if self._previous is data_set else self._previous,
                had_passed=data_set in self._passed,
            )
        elif not self.results_differ:
            first = self.failure.buffers[launcher.problem.result_role]
            self.results_differ = arrays.any_bit_differs(launcher.result, first)


def _describe_damage(launcher: GuardedLaunch, findings: Findings, data_set: DataSet) -> Damage:
    if findings.overrun:
        places = (launcher.guarded[name].describe_changed_guards(name) for name in findings.overrun)
        return Damage(Fault.STRAY_WRITE, f"wrote {' and '.join(places)},")
    if findings.revisited:
        return Damage(Fault.MOVED, f"wrote to where {' and '.join(findings.revisited)} used to be")
    role = findings.modified[0]
    original, tensor = Bounds.exactly(data_set.operands[role]), launcher.problem.tensor(role)
    if tensor.layout == "C":
        tensor = replace(tensor, layout="CW", sizes={"C": tensor.numel, "W": 1})
    changes = find_mismatches(tensor, launcher.buffers[role], original, launcher.arrays)
    return Damage(Fault.INPUT_MODIFIED, describe_modified_input(launcher.problem, role, changes))
