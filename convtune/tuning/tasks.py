"""The work that one problem asks of one device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from convtune.build.candidate import Candidate, Phase
from convtune.core.case import Case
from convtune.core.trial import Status, Trial
from convtune.execution.client import DeviceClient
from convtune.store.connection import DatabaseError
from convtune.store.records import ResultKey, StoredTrial
from convtune.tuning.context import Context
from convtune.tuning.result import ProblemResult
from convtune.tuning.search import Search
from convtune.tuning.trial_runner import Meanwhile, TrialRunner, summarize


class Task(Protocol):
    @property
    def wanted(self) -> Sequence[Candidate]:
        """What it expects to try, in order, so that compiling can start early."""

    def perform(self, meanwhile: Meanwhile | None = None) -> ProblemResult:
        """It may call `meanwhile` when the device will be busy for long."""


class Check:
    """`run`: one config, validated as a winner would be, and timed."""

    def __init__(self, context: Context, client: DeviceClient, case: Case) -> None:
        self._context, self._client = context, client
        self._candidate = context.resolver.choose(case, client.target)
        self._why_invalid = context.resolver.why_invalid(self._candidate, client.target)
        self.wanted = [] if self._why_invalid else [self._candidate]
        solver = context.resolver.registry.named(self._candidate.solver.name)
        outside = solver.why_not_offered(case.problem, self._candidate.config, client.target)
        if outside and not self._why_invalid:
            context.notes.note(f"no search tries this config of {solver.name}, since {outside}")
        if case.arch and case.arch != client.target.arch:
            context.notes.note(f"a string from {case.arch} runs here on {client.target.arch}")
        elif case.num_cu and case.num_cu != client.target.compute_units:
            here = client.target.compute_units
            context.notes.note(f"a string from {case.num_cu} compute units runs here on {here}")

    def perform(self, meanwhile: Meanwhile | None = None) -> ProblemResult:
        candidate, observer = self._candidate, self._context.observer
        observer.problem_started(candidate.problem, 1)
        runner = TrialRunner(self._context, self._client, self._save)
        if self._why_invalid:
            trial = runner.decline(candidate, self._why_invalid)
        else:
            trial = runner.run_round(candidate, Phase.FULL)
        if trial.status is Status.PASS and self._context.settings.baseline:
            trial = runner.retime({candidate: trial}, with_baseline=True)[candidate]
        observer.trial_ended(trial)
        reasons = {Status.PASS: "", Status.INVALID: f"the config is invalid: {trial.detail}"}
        return ProblemResult(
            candidate.problem,
            best=trial if trial.status is Status.PASS else None,
            trials=[trial],
            baseline_us=summarize(runner.baseline_timings)[0],
            device=self._client.target.label,
            reason=reasons.get(trial.status, "the config failed"),
        )

    def _save(self, candidate: Candidate, trial: Trial) -> Trial:
        """Only a failure is stored, so that the config wins no longer. Edited IR is not it."""
        if trial.program and trial.status.is_failure and not self._context.settings.ir:
            result_key = ResultKey.of(candidate.problem, self._client.target)
            stored = StoredTrial(result_key, candidate.solver.source, trial, is_from_search=False)
            try:
                self._context.database.save_trial(stored)
            except DatabaseError as error:
                self._context.notes.warn(f"the failure was not stored: {error}")
        return trial


class CompileOnly:
    """MIOPEN_DEBUG_COMPILE_ONLY: fills the kernel cache with another task's configs."""

    def __init__(self, context: Context, client: DeviceClient, case: Case, task: Task) -> None:
        self._context, self._client, self._case = context, client, case
        self.wanted = task.wanted

    def perform(self, meanwhile: Meanwhile | None = None) -> ProblemResult:
        runner = TrialRunner(self._context, self._client, lambda candidate, trial: trial)
        failed = [each for each in self.wanted if self._client.compile(each)]
        compiled = len(self.wanted) - len(failed)
        return ProblemResult(
            self._case.problem,
            trials=[runner.run_round(each, Phase.SCREEN) for each in failed],
            device=self._client.target.label,
            reason=f"MIOPEN_DEBUG_COMPILE_ONLY is on: {compiled} compiled, none run",
        )


class SearchThenCheck:
    """`run`, where MIOPEN_FIND_ENFORCE or `-s 1` asks for tuning first."""

    def __init__(self, context: Context, client: DeviceClient, case: Case) -> None:
        self._context, self._client, self._case = context, client, case
        self._search = Search(context, client, case)
        self.wanted = self._search.wanted

    def perform(self, meanwhile: Meanwhile | None = None) -> ProblemResult:
        searched = self._search.perform(meanwhile)
        if not searched.best or searched.trials:
            return searched  # A new winner has just had all that `run` would give it.
        checked = Check(self._context, self._client, self._case).perform()
        return replace(checked, stored_failures=searched.stored_failures)
