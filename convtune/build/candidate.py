"""What is tried, how, and what a worker says of it."""

from dataclasses import dataclass, field
from enum import StrEnum

from convtune.core.case import Case, Config
from convtune.core.problem import Problem
from convtune.core.target import Target
from convtune.core.trial import Fault, Relaxation, Status, Trial
from convtune.formats import write_case, write_config
from convtune.solvers.handle import SolverHandle


@dataclass(frozen=True)
class Candidate:
    """One whole config of one solver for one problem. Its string identifies it."""

    conv_config: str
    problem: Problem = field(compare=False)
    solver: SolverHandle = field(compare=False)
    config: Config = field(compare=False)
    seed: int = field(compare=False)
    relaxed: frozenset[Relaxation] = field(compare=False)
    """The checks that it is spared."""

    @classmethod
    def of(
        cls, problem: Problem, solver: SolverHandle, config: Config, seed: int, target: Target
    ) -> "Candidate":
        origin = (target.arch, target.compute_units)
        case = Case(problem, solver.name, write_config(config), seed, *origin)
        return cls(
            write_case(case), problem, solver, config, seed, solver.relaxed | target.relaxations
        )

    @property
    def key(self) -> tuple[str, str]:
        """What tells it from the other configs of its problem, whatever the seed."""
        return self.solver.name, write_config(self.config)

    @property
    def label(self) -> str:
        return f"{self.problem}, {self.solver.name} {write_config(self.config)}"

    def trial(self, outcome: "Outcome", repro: str) -> Trial:
        """The record of a round, without its timings."""
        return Trial(
            self.problem,
            self.conv_config,
            self.solver.name,
            self.config,
            outcome.status,
            outcome.fault,
            outcome.detail,
            repro=repro,
            seed=self.seed,
            launches=outcome.launches,
            error_map=outcome.error_map,
            relaxed=tuple(sorted(each.value for each in self.relaxed)),
            program=outcome.program,
        )


class Phase(StrEnum):
    """One round of launches."""

    SCREEN = "screen"
    """The cheap checks, and a timing."""
    TIME = "time"
    CHECK = "check"
    """Every check, with no soak."""
    SOAK = "soak"
    """Every check, and the soak."""
    STORED = "stored"
    """Every check, for a winner of an earlier run. It has had its soak."""
    UNCHANGED = "unchanged"
    """The cheap checks, for such a winner that can do nothing but what it did then."""
    FULL = "full"
    """Every check, the soak and a timing."""
    CONFIRM = "confirm"
    """Look for an earlier failure again."""


@dataclass(frozen=True)
class Outcome:
    status: Status = Status.PASS
    fault: Fault | None = None
    detail: str = ""
    timings: tuple[float, ...] = ()
    launches: int = 0
    bad_launches: int = 0
    error_map: str = ""
    data_set: str | None = None
    """The data on which it was wrong, or the check on which it crashed or hung."""
    first_wrong: int | None = None
    """The flat, stored index of the first wrong element of the result."""
    program: str = ""
    """The digest of what was loaded."""
    was_launched: bool = False
    spoils_worker: bool = False
    """Whether the process can no longer be trusted with another config."""
