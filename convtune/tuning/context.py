"""What every problem of a run shares."""

from dataclasses import dataclass

from convtune.log import ConfigLog
from convtune.messages import Notes
from convtune.problem import Problem
from convtune.result import ProblemResult
from convtune.results.database import Database
from convtune.settings import Settings
from convtune.target import Target
from convtune.trial import Trial
from convtune.tuning.choosing import Chooser


class Observer:
    """Hears of a run's progress, from one thread for each device. This one does nothing."""

    def run_started(self, problems: int) -> None: ...

    def device_opened(self, name: str, target: Target) -> None: ...

    def problem_started(self, problem: Problem, trials: int) -> None: ...

    def trial_ended(self, trial: Trial) -> None: ...

    def problem_ended(self, result: ProblemResult) -> None: ...


@dataclass(frozen=True)
class Context:
    settings: Settings
    chooser: Chooser
    database: Database
    log: ConfigLog
    notes: Notes
    observer: Observer
