"""One solver's part of a search: an opening that depends on no timing, then what it learns."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from convtune.core.case import Config
from convtune.formats import write_config
from convtune.store.related import Measured
from convtune.tuning.strategy.features import powers_of_two
from convtune.tuning.strategy.learner import Learner
from convtune.tuning.strategy.space import Space

QUICK_TRIALS = 18
"""A quick search's allowance. So few trials teach less than a cost model knows."""

_OPENING_TRIALS = 8
_DRAWS_FOR_EACH = 4
"""Of so many configs drawn by chance, that with the most powers of two is tried."""
_MIN_TO_LEARN_FROM = 4
_MAX_DISPLACED = 3
"""How many places of a cost model's list other searches' leaders may take."""
_MIN_BEFORE_STOPPING = 10
_LOSERS_IN_A_ROW = 5


@dataclass(frozen=True)
class Experience:
    """What the database knows of a solver. It gives candidates, and vouches for none."""

    repeats: Sequence[Config] = ()
    """Configs that were tried on this very problem and device, and should be again."""
    related: Sequence[Sequence[Measured]] = ()
    """Other searches, the nearest first, each with its fastest config first."""


class Explorer:
    def __init__(
        self,
        space: Space,
        seed: int = 0,
        first: Sequence[Config] = (),
        has_cost_model: bool = False,
        ranks_reliably: bool = False,
    ) -> None:
        self.space, self.has_cost_model, self.ranks_reliably = space, has_cost_model, ranks_reliably
        self.first = list(filter(space.is_valid, first))
        self.share: float = 0
        """How many trials it is due, those of earlier runs included."""
        self.learns = False
        self.opening: list[Config] = []
        self.asked: dict[str, Config] = {}
        self.times: dict[str, float] = {}
        """Infinite for a config that did not pass."""
        self._seed = seed
        self._unasked: Iterator[Config] = iter(())
        self._related: Sequence[Sequence[Measured]] = ()
        self._learner: Learner | None = None

    def ranked(self, count: int) -> list[Config]:
        return _distinct([*self.first, *self.space.head(count)])[:count]

    def open_with(self, experience: Experience, planned: int) -> None:
        """`planned` is its share, or where that has no end, what it should have ready."""
        self._related = experience.related
        leaders = self._leaders(experience)
        if self.has_cost_model:
            rest = self.ranked(min(planned, QUICK_TRIALS) if self.learns else planned)
            leaders = _displacing_few(leaders, rest)
        elif self.learns:
            # Other searches' leaders say more than chance does, so they take its places.
            rest = self._varied(_OPENING_TRIALS - 1 - 2 * len(self._related))
        else:
            rest = self.ranked(planned)
        opening = _distinct([*self.first, *self.space.head(1), *leaders, *rest])
        self.opening = opening if self.share == math.inf else opening[:planned]
        self._unasked = iter(self.opening)

    def ask(self) -> Config | None:
        """None once there is nothing left to try."""
        config = next(filter(self._is_new, self._unasked), None)
        if config is None and self.learns:
            config = self._learned()
        if config is not None:
            self.asked[write_config(config)] = config
        return config

    def tell(self, config: Config, time_us: float | None) -> None:
        text = write_config(config)
        self.asked[text], self.times[text] = config, math.inf if time_us is None else time_us

    def has_fallen_behind(self, limit_us: float) -> bool:
        """Whether the cost model's latest choices all took longer. It expects less of the rest."""
        tried = list(itertools.takewhile(self.times.__contains__, self.space.listed))
        latest = [self.times[text] for text in tried[-_LOSERS_IN_A_ROW:]]
        are_slow = all(limit_us < time_us < math.inf for time_us in latest)
        return len(tried) >= _MIN_BEFORE_STOPPING and are_slow

    def _learned(self) -> Config | None:
        if len(self.times) >= _MIN_TO_LEARN_FROM:
            self._learner = self._learner or Learner(self.space, self._related, self._seed)
            config = self._learner.choose(self.asked, self.times)
        else:
            config = next(filter(self._is_new, self._varied(2 * len(self.asked))), None)
        # The learner sees only a sample, which a long search may use up.
        return config or next(filter(self._is_new, self.space.head(len(self.asked) + 1)), None)

    def _leaders(self, experience: Experience) -> list[Config]:
        """The repeats, then from each related search its best that none before it gave."""
        admitted = map(self.space.admitted, experience.repeats)
        leaders = [each for each in admitted if each is not None]
        for search in experience.related:
            passed = (self.space.admitted(each.config) for each in search if each.has_passed)
            new = (each for each in passed if each is not None and each not in leaders)
            leaders += itertools.islice(new, 1)
        return leaders

    def _varied(self, count: int) -> list[Config]:
        """A solver's own order may be an estimate or may be none, so it gets every other place."""
        sample, chance = self.space.sample(), random.Random(self._seed)
        drawn = [
            max(chance.choices(sample, k=_DRAWS_FOR_EACH), key=powers_of_two)
            for _ in range(count if sample else 0)
        ]
        if self.space.is_grid:
            return drawn
        pairs = zip(sample[1:], drawn, strict=False)
        return list(itertools.chain.from_iterable(pairs))[: len(drawn)]

    def _is_new(self, config: Config) -> bool:
        return write_config(config) not in self.asked


def _distinct(configs: Iterable[Config]) -> list[Config]:
    return list({write_config(config): config for config in configs}.values())


def _displacing_few(leaders: Sequence[Config], ranked: Sequence[Config]) -> list[Config]:
    texts = set(map(write_config, ranked))
    strangers = [each for each in leaders if write_config(each) not in texts]
    texts.update(map(write_config, strangers[: min(_MAX_DISPLACED, len(ranked) // 2)]))
    return [each for each in leaders if write_config(each) in texts]
