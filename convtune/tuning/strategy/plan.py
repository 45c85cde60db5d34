"""Shares a search's trials among its solvers, and says whose turn it is."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from convtune.config.settings import Settings
from convtune.core.case import Config
from convtune.core.trial import Status, Trial
from convtune.solvers.base import Solver
from convtune.tuning.strategy.explorer import QUICK_TRIALS, Experience, Explorer

Step = tuple[Solver, Config]

SMALL_SPACE = 30
"""A quick search tries all of a space this small."""
RELIABLE_TRIALS = 10
"""The built-in solvers' allowance where a cost model is reliable. The rest gain under 1%."""

_MOST_DECLINED = 20
"""For each trial, so that a search ends though nearly all of a long list is declined."""
_HOPELESS = 1.3
"""Times the best time."""
_STILL_HOPELESS = 1.1
"""For a finished search. Its leaders were timed again, which must not set it going."""


class Plan:
    """Its choices follow from the seed and the times. Earlier trials count towards each share."""

    def __init__(
        self,
        groups: Sequence[Sequence[Explorer]],
        priorities: Mapping[Solver, int],
        settings: Settings,
        experience: Callable[[Solver], Experience],
    ) -> None:
        """A quick search gives each group its own allowance. Any other has one for all."""
        self._priorities, self._experience = priorities, experience
        self._explorers = {each.space.solver.name: each for group in groups for each in group}
        self._is_quick = settings.search == "quick" and not (
            settings.max_trials or settings.time_budget
        )
        groups = groups if self._is_quick else [list(self._explorers.values())]
        self._groups = sorted(map(list, groups), key=lambda group: not any(e.first for e in group))
        self._planned: dict[Explorer, int] = {}
        for group in self._groups:
            self._share_out(group, settings)
        for explorer, planned in self._planned.items():
            explorer.open_with(experience(explorer.space.solver), planned)
        self.planned = sum(self._planned.values())
        """How many trials it means to make. Under a time budget alone it makes more."""
        self._best_us = math.inf

    @property
    def opening(self) -> list[Step]:
        """What it will ask for whatever the times, so that compiling can start early."""
        return self._in_turns({each: each.opening for each in self._planned})

    @property
    def ranked(self) -> list[Step]:
        """Each solver's share in its own order, for when there are no times to learn from."""
        return self._in_turns({each: each.ranked(count) for each, count in self._planned.items()})

    def catch_up(self) -> None:
        """Takes in the searches that ended since. A cost model's list is compiled by now."""
        for explorer, planned in self._planned.items():
            if not explorer.has_cost_model:
                explorer.open_with(self._experience(explorer.space.solver), planned)

    @property
    def learning(self) -> list[Solver]:
        """The solvers in play whose next configs are in no opening."""
        playing = next(filter(None, map(self._playing, self._groups)), [])
        return [each.space.solver for each in playing if each.learns]

    def ask(self, is_repeat: bool = False) -> Step | None:
        """It may be asked again before it is told. None ends the search."""
        limit_us = self._best_us * (_STILL_HOPELESS if is_repeat else _HOPELESS)
        for group in self._groups:
            while playing := self._playing(group):
                explorer = min(playing, key=lambda each: self._turn(each, len(each.asked)))
                may_stop = self._is_quick and explorer.has_cost_model
                if may_stop and explorer.has_fallen_behind(limit_us):
                    config = None
                else:
                    config = explorer.ask()
                if config is not None:
                    return explorer.space.solver, config
                explorer.share = 0
        return None

    def tell(self, trial: Trial) -> None:
        """Hears of each trial: first those of earlier runs, then each that it asked for."""
        explorer = self._explorers[trial.solver]
        explorer.tell(trial.perf_config, trial.time_us if trial.status is Status.PASS else None)
        if trial.status is Status.INVALID and not explorer.space.solver.has_fixed_space:
            # A generator declines a config only as it builds it. That costs no trial either.
            explorer.share += explorer.share < _MOST_DECLINED * self._planned[explorer]
        if explorer.has_cost_model and trial.status is Status.PASS:
            self._best_us = min(self._best_us, trial.time_us or math.inf)

    def _share_out(self, group: Sequence[Explorer], settings: Settings) -> None:
        if settings.search == "exhaustive" and not (settings.max_trials or settings.time_budget):
            for each in group:
                each.share = math.inf
                self._planned[each] = len(each.ranked(len(each.space.whole()) + len(each.first)))
            return
        limit = settings.max_trials or SMALL_SPACE
        sizes = {each: len(each.ranked(limit + 1)) for each in group}
        turns = [(each, place) for each in group for place in range(sizes[each])]
        if not settings.max_trials and len(turns) > SMALL_SPACE:
            limit = QUICK_TRIALS
        if self._is_quick and any(each.ranks_reliably for each in group):
            limit = RELIABLE_TRIALS
        turns.sort(key=lambda turn: self._turn(*turn))
        shares = Counter(each for each, _ in turns[:limit])
        has_no_end = not (self._is_quick or settings.max_trials)
        for each in group:
            each.learns = shares[each] < sizes[each]
            each.share = shares[each] if each.learns and not has_no_end else math.inf
            if each.has_cost_model and each.share <= QUICK_TRIALS:
                each.learns = False
            self._planned[each] = shares[each]

    def _in_turns(self, configs: Mapping[Explorer, Sequence[Config]]) -> list[Step]:
        steps = []
        for group in self._groups:
            turns = [(each, place) for each in group for place in range(len(configs[each]))]
            turns.sort(key=lambda turn: self._turn(*turn))
            steps += [(each.space.solver, configs[each][place]) for each, place in turns]
        return steps

    def _turn(self, explorer: Explorer, place: int) -> tuple[float, bool]:
        """A higher priority brings turns sooner. A config that should come first does."""
        is_first = place == 0 and bool(explorer.first)
        return place / max(1, self._priorities[explorer.space.solver]), not is_first

    @staticmethod
    def _playing(group: Sequence[Explorer]) -> list[Explorer]:
        return [each for each in group if len(each.asked) < each.share]
