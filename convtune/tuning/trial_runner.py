"""Makes trials of one problem's rounds of launches: logs, saves and confirms each."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from math import inf

from convtune.build.candidate import Candidate, Outcome, Phase
from convtune.build.repro import repro_command
from convtune.config import messages
from convtune.core.errors import UnavailableError
from convtune.core.trial import Fault, Status, Trial
from convtune.execution.client import DeviceClient
from convtune.tuning.capturing import TrialCapturer
from convtune.tuning.context import Context
from convtune.validation.validator import CHECKS_VERSION

_CONFIRMED_PER_FAULT = 3
_TIMING_ROUNDS = 3
_WITHOUT_ALL_CHECKS = (Phase.SCREEN, Phase.TIME, Phase.UNCHANGED)
_REPEATS = (Phase.TIME, Phase.STORED, Phase.UNCHANGED)
"""A pass in these adds nothing to the verdict."""

Save = Callable[[Candidate, Trial], Trial]
"""Stores a trial, and returns it as it now stands."""
Meanwhile = Callable[[], object]
"""Work that needs no device, and may disturb a timing."""


class TrialRunner:
    def __init__(self, context: Context, client: DeviceClient, save: Save) -> None:
        self._context = context
        self._client = client
        self._save = save
        self._failures: Counter[tuple[Status, Fault | None]] = Counter()
        self._capturer = TrialCapturer(context, client, self._repro)
        self.baseline_timings: list[float] = []

    def run_round(
        self,
        candidate: Candidate,
        phase: Phase,
        earlier: Trial | None = None,
        meanwhile: Meanwhile | None = None,
    ) -> Trial:
        """One round. A pass keeps the time of `earlier`, the candidate's trial so far."""
        return self._round(candidate, phase, earlier, inf, meanwhile)[0]

    def screen(self, candidate: Candidate, cutoff_us: float) -> Trial:
        """Its timing is cut short if it takes longer than `cutoff_us`."""
        return self._round(candidate, Phase.SCREEN, None, cutoff_us)[0]

    def decline(self, candidate: Candidate, reason: str) -> Trial:
        return self._trial(candidate, Outcome(Status.INVALID, detail=reason))

    def retime(self, trials: dict[Candidate, Trial], with_baseline: bool) -> dict[Candidate, Trial]:
        """Times passing candidates in turns, so that a drift in the device's speed favours none."""
        trials = dict(trials)
        timings: dict[Candidate, list[float]] = defaultdict(list)
        self.baseline_timings = [] if with_baseline else self.baseline_timings
        for turn in range(_TIMING_ROUNDS):
            if with_baseline:
                with_baseline = self._time_baseline(next(iter(trials)))
            order = [each for each, trial in trials.items() if trial.status is Status.PASS]
            for candidate in order[::-1] if turn % 2 else order:
                trials[candidate], outcome = self._round(candidate, Phase.TIME, trials[candidate])
                timings[candidate] += outcome.timings
        for candidate, trial in trials.items():
            if trial.status is Status.PASS:
                time_us, noise_us = summarize(timings[candidate])
                retimed = replace(trial, time_us=time_us, noise_us=noise_us)
                trials[candidate] = self._save(candidate, retimed)
        return trials

    def restate(self, candidate: Candidate, stored: Trial) -> Trial:
        """A stored trial with this run's string and flags."""
        return replace(
            stored,
            conv_config=candidate.conv_config,
            repro=self._repro(candidate),
            seed=candidate.seed,
        )

    def _round(
        self,
        candidate: Candidate,
        phase: Phase,
        earlier: Trial | None,
        cutoff_us: float = inf,
        meanwhile: Meanwhile | None = None,
    ) -> tuple[Trial, Outcome]:
        self._capturer.count(candidate, phase)
        launched = self._launch(candidate, phase, None, cutoff_us, meanwhile)
        program = launched.program
        outcome = replace(self._capturer.after_launch(candidate, launched), program=program)
        trial = self._trial(candidate, outcome)
        is_news = True
        if trial.status is Status.PASS and phase not in _WITHOUT_ALL_CHECKS:
            trial = replace(trial, checks=CHECKS_VERSION)
        if earlier and trial.status is Status.PASS:
            time_us, noise_us = trial.time_us or earlier.time_us, trial.noise_us or earlier.noise_us
            if phase in _REPEATS and program == earlier.program:
                trial, is_news = self.restate(candidate, earlier), False
            trial = replace(trial, time_us=time_us, noise_us=noise_us)
        if is_news:
            trial = self._save(candidate, trial)
        if trial.status is not Status.INVALID or outcome.was_launched:
            self._context.log.result(trial, self._client.target, phase)
        if trial.status.is_failure:
            trial = self._report(candidate, trial, outcome)
        self._capturer.record(candidate, trial)
        return trial, outcome

    def _launch(
        self,
        candidate: Candidate,
        phase: Phase,
        data_set: str | None,
        cutoff_us: float = inf,
        meanwhile: Meanwhile | None = None,
    ) -> Outcome:
        refusal = self._client.load(candidate) or self._capturer.before_launch(candidate)
        # Only now, since loading may have started a new process, which read the solver anew.
        program = self._client.identify(candidate)
        if not refusal or refusal.status is not Status.INVALID:
            self._context.log.starting(candidate.conv_config, self._client.target)
        examine = partial(self._client.examine, candidate, phase, data_set, cutoff_us)
        outcome = refusal or _beside(examine, meanwhile)
        return replace(outcome, program=program, was_launched=not refusal)

    def _report(self, candidate: Candidate, trial: Trial, outcome: Outcome) -> Trial:
        self._failures[trial.status, trial.fault] += 1
        is_early = self._failures[trial.status, trial.fault] <= _CONFIRMED_PER_FAULT
        try:
            self._capturer.after_failure(candidate, outcome)
            if is_early and outcome.was_launched and outcome.status.is_failure:
                trial = self._confirm(candidate, trial, outcome)
        finally:
            # Even if the run is interrupted meanwhile, the failure must not go unsaid.
            messages.write_failure(trial, with_map=is_early)
        return trial

    def _confirm(self, candidate: Candidate, trial: Trial, first: Outcome) -> Trial:
        self._client.restart()
        again = self._launch(candidate, Phase.CONFIRM, first.data_set)
        fault = trial.fault
        if again.status is Status.WRONG:
            finding = f"wrong in {again.bad_launches} of {again.launches} launches"
        elif again.status is Status.PASS:
            finding = f"did not recur in {again.launches} launches"
            fault = fault and Fault.FLAKY
        else:
            finding = "recurred" if again.status is trial.status else f"{again.status}"
        detail = f"{trial.detail}; {finding} in a fresh process"
        trial = self._save(candidate, replace(trial, fault=fault, detail=detail))
        if again.was_launched or again.status is not Status.INVALID:
            self._context.log.result(trial, self._client.target, Phase.CONFIRM)
        return trial

    def _time_baseline(self, candidate: Candidate) -> bool:
        try:
            self.baseline_timings += self._client.time_baseline(candidate.problem, candidate.seed)
        except UnavailableError as reason:
            self._context.notes.note(f"no baseline: {reason}")
            return False
        return True

    def _trial(self, candidate: Candidate, outcome: Outcome) -> Trial:
        time_us, noise_us = summarize(outcome.timings)
        trial = candidate.trial(outcome, self._repro(candidate))
        return replace(trial, time_us=time_us, noise_us=noise_us)

    def _repro(self, candidate: Candidate) -> str:
        solver = self._context.resolver.registry.named(candidate.solver.name)
        return repro_command(candidate, solver, self._client.target.kind, self._context.settings)


def _beside(examine: Callable[[], Outcome], meanwhile: Meanwhile | None) -> Outcome:
    if not meanwhile:
        return examine()
    with ThreadPoolExecutor(1, thread_name_prefix="convtune-device") as thread:
        outcome = thread.submit(examine)
        meanwhile()
        return outcome.result()


def summarize(timings: Sequence[float]) -> tuple[float | None, float | None]:
    """The median, and the interquartile range as its noise."""
    if len(timings) < 2:
        return (round(timings[0], 3) if timings else None), None
    low, median, high = statistics.quantiles(timings, method="inclusive")
    return round(median, 3), round(high - low, 3)
