"""Tunes one problem: screens what its strategy asks for, times the leaders, soaks the winner."""

import functools
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from convtune.build.candidate import Candidate, Phase
from convtune.config import messages
from convtune.config.settings import Enforce
from convtune.core.case import Case
from convtune.core.target import DeviceKind
from convtune.core.trial import Status, Trial
from convtune.execution.client import DeviceClient
from convtune.formats import write_config
from convtune.store.records import ResultKey, Winner
from convtune.store.resolver import default_config
from convtune.tuning.context import Context
from convtune.tuning.planning import experience_of, plan_search
from convtune.tuning.result import ProblemResult
from convtune.tuning.standings import Key, Standings, key_of, time_of
from convtune.tuning.strategy.plan import Plan, Step
from convtune.tuning.trial_runner import Meanwhile, TrialRunner, summarize
from convtune.validation.validator import CHECKS_VERSION

_MAX_LEADERS = 4
_LEADERS_MARGIN = 1.1
_MAX_TWINS_NAMED = 4
_CLEAR_LOSS = 2.0
"""Times the best time so far. Such a config is timed only roughly."""


class Search:
    def __init__(self, context: Context, client: DeviceClient, case: Case) -> None:
        self._context, self._client, self._case = context, client, case
        self._resolver, self._settings = context.resolver, context.settings
        self._target = target = client.target
        self._solvers = solvers = self._resolver.solvers(case, target)
        self._default = self._resolver.default(case, solvers, target)
        if self._settings.enforce is Enforce.DB_CLEAN:
            context.database.clean(ResultKey.of(case.problem, target), [s.name for s in solvers])
        self._history = self._resolver.history(case.problem, target)
        defaults = [
            (s.name, write_config(default_config(s, case.problem, target))) for s in solvers
        ]
        self._standings = Standings(context.database, self._history, defaults)
        self._runner = TrialRunner(context, client, self._standings.save)
        self._winners = {} if self._settings.retune else self._stored_winners()
        self._earlier = [] if self._settings.retune else self._earlier_candidates()
        self._own = self._resolver.own_candidate(case, solvers, target)
        self._plan = self._make_plan()
        self._fastest_us = math.inf
        self.wanted = [*self._earlier, *self._opening_after({each.key for each in self._earlier})]

    def perform(self, meanwhile: Meanwhile | None = None) -> ProblemResult:
        standings = self._standings
        for candidate in self._earlier:
            if trial := self._recall(candidate):
                self._plan.tell(trial)
        changed = [each for each in self._winners if standings.has_changed.get(each.key, True)]
        for candidate in changed[:1]:
            self._warn_stale(candidate, "its program has changed")
        remaining = max(0, self._plan.planned - len(standings.all))
        self._context.observer.problem_started(self._case.problem, remaining)
        self._screen()
        best = self._confirm_stored_winner() or self._choose_winner(changed, meanwhile)
        if not standings.all:
            reason = self._resolver.why_invalid(self._default, self._target) or ""
            standings.tried[self._default.key] = self._runner.decline(self._default, reason)
        baseline_us, noise_us = summarize(self._runner.baseline_timings)
        if baseline_us:
            self._context.database.save_baseline(self._history.result_key, baseline_us, noise_us)
        default = standings.all.get(self._default.key)
        return ProblemResult(
            self._case.problem,
            best,
            list(standings.tried.values()),
            [self._restated(t) for t in standings.recalled.values() if t.status.is_failure],
            baseline_us,
            default.time_us if default else None,
            self._target.label,
            "" if best else self._why_no_winner(),
            rebuilt=len(standings.has_changed),
            changed=sum(standings.has_changed.values()),
            same_program=self._tell_of_twins(),
        )

    def _tell_of_twins(self) -> list[list[str]]:
        """Those of the user's own solvers: a compiler that ignores its config has a bug."""
        registry, groups = self._resolver.registry, []
        for twins in self._standings.twins():
            solver = registry.named(twins[0].solver.name)
            if not registry.is_built_in(solver):
                groups.append([each.conv_config for each in twins])
                if len(groups) <= _MAX_TWINS_NAMED:
                    named = "; ".join(each.key[1] for each in twins[:_MAX_TWINS_NAMED])
                    more = "; ..." if len(twins) > _MAX_TWINS_NAMED else ""
                    self._context.notes.warn(
                        f"{len(twins):,} configs of {solver.name} give the same program for"
                        f" {self._case.problem}, and share one verdict: {named}{more}"
                    )
        return groups

    def _stored_winners(self) -> dict[Candidate, Winner]:
        winners = self._resolver.winners(self._case, self._solvers, self._history, self._target)
        return dict(winners)

    def _earlier_candidates(self) -> list[Candidate]:
        """They are built again, since only its program says whether a verdict still holds."""
        handles = map(self._resolver.registry.handle, self._solvers)
        stored = (each for handle in handles for each in self._history.current(handle).values())
        in_order = sorted(stored, key=lambda each: each.tried_at)
        searched = (self._resolver.revived(self._case, each, self._target) for each in in_order)
        return list(dict.fromkeys(filter(None, [*searched, *self._winners])))

    def _make_plan(self) -> Plan:
        case, resolver, solvers = self._case, self._resolver, self._solvers
        first = [*filter(None, [self._own]), *list(self._winners)[:1]]
        for stored in (
            [] if self._winners or self._earlier else self._history.winners_elsewhere(solvers)[:1]
        ):
            if candidate := resolver.revived(case, stored, self._target):
                self._warn_stale(candidate, f"it was tuned on {stored.result_key.device_name}")
                first.append(candidate)
        experience = functools.partial(experience_of, self._context, self._history)
        return plan_search(resolver, case, solvers, self._target, first, experience)

    def _opening_after(self, earlier: Collection[Key]) -> list[Candidate]:
        """As much of the plan's opening as those trials leave room for."""
        new = [each for each in self._of(self._plan.opening) if each.key not in earlier]
        return new[: max(0, self._plan.planned - len(earlier))]

    def _warn_stale(self, winner: Candidate, cause: str) -> None:
        self._resolver.warn_stale(winner.problem, cause, "tuning again, with that config first")

    def _recall(self, candidate: Candidate) -> Trial | None:
        if self._settings.retune or not self._history.last_searched(candidate):
            return None
        built = self._client.identify(candidate) or self._client.load(candidate) or ""
        trial = self._standings.recall(candidate, built)
        if trial and trial.status.is_failure:
            detail = f"{trial.detail}; from an earlier run, and tried again only by --retune"
            messages.write_failure(replace(self._restated(trial), detail=detail))
        return trial

    def _screen(self) -> None:
        budget = self._settings.time_budget
        deadline = time.monotonic() + (math.inf if budget is None else budget)
        since_fastest = 0
        # Earlier trials count towards patience, so a repeated command stops where the first did.
        for trial in itertools.chain(list(self._standings.all.values()), self._asked_trials()):
            since_fastest += 1
            is_faster = trial.time_us is not None and trial.time_us < self._fastest_us
            if is_faster and self._may_win(trial):
                self._fastest_us, since_fastest = time_of(trial), 0
            is_tired = since_fastest >= (self._settings.patience or math.inf)
            may_end = self._fastest_us < math.inf or len(self._standings.all) >= self._plan.planned
            if may_end and (is_tired or time.monotonic() >= deadline):
                return

    def _asked_trials(self) -> Iterator[Trial]:
        standings, own = self._standings, self._own
        self._plan.catch_up()
        self._client.expect(self._opening_after(standings.all))
        # The string's own config is tried even where earlier runs have spent the budget.
        is_owed = own and own in self._of(self._plan.opening)
        asked = deque([own] if own and is_owed else [])
        while self._ask_ahead(asked):
            candidate = asked.popleft()
            if candidate.key in standings.all:
                continue
            if not (trial := self._recall(candidate)):
                trial = self._try(candidate)
            self._plan.tell(trial)
            yield trial

    def _ask_ahead(self, asked: deque[Candidate]) -> bool:
        """Enough to keep every compiler busy, and no more: a later choice is a better one."""
        handles = map(self._resolver.registry.handle, self._plan.learning)
        compiles = self._target.kind is not DeviceKind.INTERPRETER and not all(
            each.is_opaque for each in handles
        )
        ahead = min(self._settings.compile_jobs, self._client.window) if compiles else 1
        is_repeat = bool(self._winners) and not self._standings.tried
        while len(asked) < ahead and (step := self._plan.ask(is_repeat)):
            asked += self._of([step])
            self._client.expect([asked[-1]])
        return bool(asked)

    def _try(self, candidate: Candidate) -> Trial:
        # A trial that is captured by its number needs a launch of its own.
        program = "" if self._settings.capture_trial else self._client.identify(candidate)
        if trial := self._standings.share(candidate, program):
            self._context.log.result(trial, self._target, "shared")
            if trial.status.is_failure:
                detail = f"{trial.detail}; the same program as an earlier config's"
                messages.write_failure(replace(trial, detail=detail))
        else:
            trial = self._runner.screen(candidate, self._fastest_us * _CLEAR_LOSS)
        self._context.observer.trial_ended(trial)
        return trial

    def _confirm_stored_winner(self) -> Trial | None:
        """The stored winner, if it was ranked against every config that passes, and is still right.

        It is launched, since a variable or a file may have changed what the same code does.
        """
        rivals = self._rivals()
        for candidate, winner in self._winners.items():
            trial = self._standings.recalled.get(candidate.key)
            is_ranked = all(winner.rivals.get(name, 0) >= count for name, count in rivals.items())
            has_news = self._standings.tried or any(self._standings.has_changed.values())
            if has_news or not (trial and trial.status is Status.PASS and is_ranked):
                continue
            if self._settings.baseline:
                trial = self._runner.retime({candidate: trial}, with_baseline=True)[candidate]
            if trial.status is Status.PASS:
                phase = self._phase_of_stored(candidate, trial)
                trial = self._runner.run_round(candidate, phase, trial)
            if trial.status is Status.PASS:
                if not self._history.is_current(winner.stored, candidate.solver):
                    self._save_winner(candidate, trial, beaten=[])
                return trial
        return None

    def _phase_of_stored(self, candidate: Candidate, trial: Trial) -> Phase:
        """A built-in solver's GPU binary reads no variable or file, and has met this data."""
        if trial.checks < CHECKS_VERSION:
            return Phase.SOAK
        registry = self._resolver.registry
        is_built_in = registry.is_built_in(registry.named(trial.solver))
        is_sealed = is_built_in and self._target.kind is DeviceKind.GPU
        is_repeat = trial.seed == candidate.seed and not self._settings.soak
        return Phase.UNCHANGED if is_sealed and is_repeat else Phase.STORED

    def _choose_winner(self, changed: list[Candidate], meanwhile: Meanwhile | None) -> Trial | None:
        """The `changed` winners go, whatever times they once had. Under --retune all do."""
        retimed: set[Key] = set()
        while passing := list(filter(self._may_win, self._standings.passing())):
            leader = passing[0]
            if key_of(leader) not in retimed:
                finalists = self._finalists(passing, retimed)
                if len(finalists) > 1 or self._settings.baseline:
                    self._runner.retime(
                        {self._candidate(each): each for each in finalists}, self._settings.baseline
                    )
                retimed.update(map(key_of, finalists))
                continue
            candidate = self._candidate(leader)
            trial = self._runner.run_round(candidate, Phase.SOAK, leader, meanwhile)
            if trial.status is Status.PASS:
                beaten = self._solvers if self._settings.retune else [c.solver for c in changed]
                self._save_winner(candidate, trial, [each.name for each in beaten])
                return trial
        return None

    def _finalists(self, passing: list[Trial], retimed: set[Key]) -> list[Trial]:
        """The new leaders, with the best so far or else the configs that they must beat."""
        limit = time_of(passing[0]) * _LEADERS_MARGIN
        leaders = [t for t in passing if key_of(t) not in retimed and time_of(t) <= limit]
        if retimed:
            others = [each for each in passing if key_of(each) in retimed][:1]
        else:
            keys = {each.key for each in (self._default, *self._winners)}
            others = [each for each in passing if key_of(each) in keys]
        return list({key_of(each): each for each in leaders[:_MAX_LEADERS] + others}.values())

    def _save_winner(self, candidate: Candidate, trial: Trial, beaten: list[str]) -> None:
        stored = self._standings.stored(candidate, trial)
        winner = Winner(stored, self._rivals(), self._default.solver.name)
        self._context.database.save_winner(winner, replaces=beaten)

    def _rivals(self) -> dict[str, int]:
        return Counter(each.solver for each in self._standings.passing() if self._may_win(each))

    def _may_win(self, trial: Trial) -> bool:
        return not self._resolver.why_barred(self._case, trial.solver, self._target)

    def _of(self, steps: Iterable[Step]) -> list[Candidate]:
        return [self._resolver.candidate(self._case, *step, self._target) for step in steps]

    def _candidate(self, trial: Trial, seed: int | None = None) -> Candidate:
        case = self._case if seed is None else replace(self._case, seed=seed)
        solver = self._resolver.registry.named(trial.solver)
        return self._resolver.candidate(case, solver, trial.perf_config, self._target)

    def _restated(self, failure: Trial) -> Trial:
        return self._runner.restate(self._candidate(failure, failure.seed), failure)

    def _why_no_winner(self) -> str:
        trials = list((self._standings.all or self._standings.tried).values())
        for trial in self._standings.passing()[:1]:
            return self._resolver.why_barred(self._case, trial.solver, self._target) or ""
        if any(trial.status.is_failure for trial in trials):
            return "no config passed"
        return f"every config is invalid: {trials[0].detail}"
