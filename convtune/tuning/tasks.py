"""The work that one problem asks of one device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from convtune.case import Case
from convtune.result import ProblemResult
from convtune.results.connection import DatabaseError
from convtune.results.records import Place, StoredTrial
from convtune.trial import Status, Trial
from convtune.tuning.bench import Bench
from convtune.tuning.candidate import Candidate, Phase
from convtune.tuning.context import Context
from convtune.tuning.referee import Referee, summarize
from convtune.tuning.search import Search


class Task(Protocol):
    @property
    def wanted(self) -> Sequence[Candidate]:
        """What it expects to try, in order, so that compiling can start early."""

    def perform(self) -> ProblemResult: ...


class Check:
    """`run`: one config, validated as a winner would be, and timed."""

    def __init__(self, context: Context, bench: Bench, case: Case) -> None:
        self._context, self._bench = context, bench
        self._candidate = context.chooser.choose(case, bench.target)
        self._why_invalid = context.chooser.why_invalid(self._candidate, bench.target)
        self.wanted = [] if self._why_invalid else [self._candidate]
        if case.arch and case.arch != bench.target.arch:
            context.notes.note(f"a string from {case.arch} runs here on {bench.target.arch}")
        elif case.num_cu and case.num_cu != bench.target.compute_units:
            here = bench.target.compute_units
            context.notes.note(f"a string from {case.num_cu} compute units runs here on {here}")

    def perform(self) -> ProblemResult:
        candidate, observer = self._candidate, self._context.observer
        observer.problem_started(candidate.problem, 1)
        referee = Referee(self._context, self._bench, self._save)
        if self._why_invalid:
            trial = referee.decline(candidate, self._why_invalid)
        else:
            trial = referee.judge(candidate, Phase.FULL)
        if trial.status is Status.PASS and self._context.settings.baseline:
            trial = referee.retime({candidate: trial}, with_baseline=True)[candidate]
        observer.trial_ended(trial)
        reasons = {Status.PASS: "", Status.INVALID: f"the config is invalid: {trial.detail}"}
        return ProblemResult(
            candidate.problem,
            best=trial if trial.status is Status.PASS else None,
            trials=[trial],
            baseline_us=summarize(referee.baseline_timings)[0],
            device=self._bench.target.label,
            reason=reasons.get(trial.status, "the config failed"),
        )

    def _save(self, candidate: Candidate, trial: Trial) -> Trial:
        """Only a wrong result is stored: it bars the config from winning. Edited IR is not it."""
        if trial.status is Status.WRONG and not self._context.settings.ir:
            place = Place.of(candidate.problem, self._bench.target)
            stored = StoredTrial(place, candidate.solver.source, trial, is_from_search=False)
            try:
                self._context.database.save_trial(stored)
            except DatabaseError as error:
                self._context.notes.warn(f"the failure was not stored: {error}")
        return trial


class CompileOnly:
    """MIOPEN_DEBUG_COMPILE_ONLY: fills the kernel cache with another task's configs."""

    def __init__(self, context: Context, bench: Bench, case: Case, task: Task) -> None:
        self._context, self._bench, self._case = context, bench, case
        self.wanted = task.wanted

    def perform(self) -> ProblemResult:
        referee = Referee(self._context, self._bench, lambda candidate, trial: trial)
        failed = [each for each in self.wanted if self._bench.compile(each)]
        compiled = len(self.wanted) - len(failed)
        return ProblemResult(
            self._case.problem,
            trials=[referee.judge(each, Phase.SCREEN) for each in failed],
            device=self._bench.target.label,
            reason=f"MIOPEN_DEBUG_COMPILE_ONLY is on: {compiled} compiled, none run",
        )


class SearchThenCheck:
    """`run`, where MIOPEN_FIND_ENFORCE or `-s 1` asks for tuning first."""

    def __init__(self, context: Context, bench: Bench, case: Case) -> None:
        self._context, self._bench, self._case = context, bench, case
        self._search = Search(context, bench, case)
        self.wanted = self._search.wanted

    def perform(self) -> ProblemResult:
        searched = self._search.perform()
        if not searched.best or searched.trials:
            return searched  # A new winner has just had all that `run` would give it.
        checked = Check(self._context, self._bench, self._case).perform()
        return replace(checked, stored_failures=searched.stored_failures)
