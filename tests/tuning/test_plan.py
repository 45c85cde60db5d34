"""What a search asks for, given made-up times and no device."""

import itertools
import math
import statistics
from types import SimpleNamespace

import pytest

import convtune
from convtune.config.settings import Settings
from convtune.core.case import Case
from convtune.core.target import OFFLINE_TARGETS
from convtune.core.trial import Status, Trial
from convtune.formats import read_case
from convtune.solvers.bundled import BundledSolver
from convtune.solvers.registry import Registry
from convtune.store.related import Measured, fastest_first
from convtune.tuning.planning import plan_search
from convtune.tuning.strategy.explorer import QUICK_TRIALS, Experience, Explorer
from convtune.tuning.strategy.plan import RELIABLE_TRIALS, Plan
from convtune.tuning.strategy.space import Space
from tests.support.command import SMALL

PROBLEM, TARGET = read_case(SMALL).problem, OFFLINE_TARGETS["sm_90"]
HUGE = {f"p{number}": range(16) for number in range(16)}


class Grid(convtune.Solver):
    devices = ("gpu",)

    def __init__(self, name, space, share=1, valid=lambda config: True):
        self.name, self.share, self.valid = name, share, valid
        self.space = {"index": range(space)} if isinstance(space, int) else space

    def priority(self, problem, target):
        return self.share

    def why_invalid(self, problem, config, target):
        return None if self.valid(config) else "declined"

    def kernel(self, problem, config, target):
        raise NotImplementedError


class Listing(Grid):
    def configs(self, problem, target):
        ((name, values),) = self.space.items()
        return ({name: value} for value in values)


def search(
    *groups, time=lambda config: 1.0, first=None, related=(), seed=0, ahead=1, most=999, **settings
):
    """A solver whose name starts with `built_in` has a cost model. No time is a failure."""

    def explorer(solver):
        space, leading = Space(solver, PROBLEM, TARGET), (first or {}).get(solver.name, [])
        return Explorer(space, seed, leading, solver.name.startswith("built_in"))

    plan = Plan(
        [list(map(explorer, group)) for group in groups],
        {solver: solver.share for group in groups for solver in group},
        Settings(**settings),
        lambda solver: Experience(related=related),
    )
    asked, tried = [], []
    while len(tried) < most:
        asked += filter(None, (plan.ask() for _ in range(ahead - len(asked))))
        if not asked:
            break
        solver, config = asked.pop(0)
        status = Status.PASS if (time_us := time(config)) else Status.CRASH
        tried.append(Trial(PROBLEM, "", solver.name, config, status, time_us=time_us))
        plan.tell(tried[-1])
    return tried


def indices(*groups, **options):
    return [(each.solver, each.perf_config["index"]) for each in search(*groups, **options)]


def best(trials):
    return min(each.time_us or math.inf for each in trials)


def bowl(optimum):
    """1 at the optimum, and 1 more for each four steps away from it."""
    return lambda config: 1 + math.dist(optimum, config.values()) / 4


CUBE = {name: range(16) for name in "abc"}


def test_quick_tries_all_of_a_small_space_and_part_of_a_large_one():
    assert len(set(indices([Grid("a", 30)]))) == 30
    assert len(set(indices([Grid("a", 31)]))) == QUICK_TRIALS
    assert len(set(indices([Grid("a", 99)], search="exhaustive"))) == 99


def test_a_plug_in_has_an_allowance_of_its_own():
    names = [name for name, _ in indices([Grid("built_in", 500, share=8)], [Grid("mine", 9)])]
    assert (names.count("built_in"), names.count("mine")) == (QUICK_TRIALS, 9)


def test_solvers_share_trials_by_priority_and_start_with_their_defaults():
    steps = indices([Grid("fast", 99, share=4), Grid("slow", 99)], max_trials=15)
    assert steps[:2] == [("fast", 0), ("slow", 0)]
    assert [name for name, _ in steps].count("slow") == 3


def test_a_given_config_leads_unless_it_is_invalid():
    solvers = [Grid("a", 9), Grid("b", 9)]
    assert indices(solvers, first={"b": [{"index": 7}]}, max_trials=1) == [("b", 7)]
    assert ("b", 70) not in indices(solvers, first={"b": [{"index": 70}]})


def test_the_seed_and_the_times_decide_and_a_wider_search_begins_with_a_narrower_one():
    def tried(**options):
        return search([Grid("a", CUBE)], time=bowl([3, 11, 6]), **options)

    assert tried(max_trials=16)[:12] == tried(max_trials=12) != tried(max_trials=12, seed=1)


@pytest.mark.parametrize("ahead", [1, 4])
def test_it_learns_where_the_optimum_is(ahead):
    # Of 4,096 configs, 7 are this near.
    tried = search([Grid("a", CUBE)], time=bowl([3, 11, 6]), max_trials=40, ahead=ahead)
    assert best(tried) <= 1.25
    assert len({tuple(each.perf_config.values()) for each in tried}) == 40


def test_it_learns_from_the_numbers_in_a_text():
    texts = ["v3:{},{},{}".format(*each) for each in itertools.product(*CUBE.values())]
    solver = Listing("a", {"text": texts})

    def time(config):
        return bowl([3, 11, 6])(dict(enumerate(map(int, config["text"][3:].split(",")))))

    assert best(search([solver], time=time, max_trials=40)) <= 1.25


def test_it_keeps_away_from_failures():
    def time(config):
        return None if config["a"] > 3 else bowl([1, 11, 6])(config)

    # By chance, 30 would fail.
    tried = search([Grid("a", CUBE)], time=time, max_trials=40)
    assert sum(each.time_us is None for each in tried) <= 20 and best(tried) <= 1.25


def test_it_follows_a_solvers_order_where_the_trials_bear_it_out():
    scattered = [index * 389 % 1000 for index in range(1000)]
    places = {index: place for place, index in enumerate(scattered)}
    solver = Listing("a", {"index": scattered})
    tried = search([solver], time=lambda config: 1.0 + places[config["index"]])
    assert statistics.median(each.time_us for each in tried[8:]) < 50


def test_related_leaders_come_first_and_the_like_ones_guide_the_rest():
    def measured(optimum):
        tried = search([Grid("a", CUBE)], time=bowl(optimum), max_trials=30)
        return fastest_first(Measured(each.perf_config, each.time_us) for each in tried)

    related = [measured([14, 2, 13]), measured([4, 10, 6])]
    tried = search([Grid("a", CUBE)], time=bowl([3, 11, 6]), related=related)
    assert [each.perf_config for each in tried[1:3]] == [each[0].config for each in related]
    assert best(tried) <= 1.25


def test_a_related_leader_must_be_on_the_solvers_own_list():
    related = [[Measured({"index": 77}, 1), Measured({"index": 40}, 2)]]
    solver = Listing("a", 99, valid=lambda config: config["index"] != 77)
    assert indices([solver], related=related)[:2] == [("a", 0), ("a", 40)]


def test_related_leaders_take_few_places_of_a_cost_models_list():
    related = [[Measured({"index": index}, 1)] for index in range(50, 58)]
    steps = indices([Listing("built_in", 99)], related=related)
    assert [index for _, index in steps] == [0, 50, 51, 52, *range(1, 15)]


def test_only_a_built_in_solvers_default_allowance_ends_early():
    def count(name, slope=1.0, **settings):
        solver = Listing(name, 40)
        return len(search([solver], time=lambda config: 1 + slope * config["index"], **settings))

    assert count("built_in") == 10
    assert count("built_in", slope=0.02) == count("mine") == QUICK_TRIALS
    assert (count("built_in", max_trials=25), count("built_in", search="exhaustive")) == (25, 40)


def test_a_time_budget_alone_sets_no_limit_on_trials():
    assert len(set(indices([Listing("built_in", 35)], [Grid("a", 35)], time_budget=9))) == 70


@pytest.mark.parametrize("one_in", [1, 1000])
def test_a_space_too_large_to_list_is_sampled(one_in):
    def valid(config):
        return (hash(tuple(config.values())) + 1) % one_in == 0

    solver = Grid("a", HUGE, valid=valid)
    tried = [each.perf_config for each in search([solver], time=bowl([5] * 16), max_trials=25)]
    assert tried[0] == solver.default_config(PROBLEM, TARGET)
    assert len({tuple(each.values()) for each in tried}) == 25 and all(map(valid, tried))


def test_a_wide_range_is_not_walked():
    solver = Grid("a", 10**12)
    assert len(set(indices([solver], time=lambda config: 1.0 + config["index"]))) == QUICK_TRIALS


def test_an_exhaustive_search_of_it_is_refused():
    with pytest.raises(convtune.InputError, match="too many for --search exhaustive; set --max"):
        search([Grid("a", HUGE)], search="exhaustive")
    assert len(search([Grid("a", HUGE)], search="exhaustive", max_trials=3)) == 3


def test_a_bundle_is_tried_whole():
    class Bundled(BundledSolver):
        def __init__(self):
            self.name, self.space, self.original = "bundled", {"index": range(40)}, None

        def held(self, problem, target):
            return [{"index": index} for index in range(40)]

        def why_invalid(self, problem, config, target):
            return None

    resolver = SimpleNamespace(settings=Settings(), registry=Registry())
    assert len(plan_search(resolver, Case(PROBLEM), [Bundled()], TARGET, []).opening) == 40


@pytest.mark.parametrize(
    ("layer", "settings", "count"),
    [
        ("-c 128 -I NHWC -f NHWC -O NHWC", {}, RELIABLE_TRIALS),
        ("-c 128 -I NHWC -f NHWC -O NHWC", {"max_trials": 16}, 16),
        ("-c 112 -I NHWC -f NHWC -O NHWC", {}, QUICK_TRIALS),
        ("-c 128 -I NCHW -f NCHW -O NCHW", {}, QUICK_TRIALS),
    ],
)
def test_the_default_allowance_is_shorter_where_a_cost_model_is_reliable(layer, settings, count):
    case = read_case(f"convfp16 -n 8 -H 14 -W 14 -k 64 -y 3 -x 3 -F 1 {layer}")
    registry = Registry()
    resolver = SimpleNamespace(settings=Settings(**settings), registry=registry)
    solvers = [registry.named("hopper"), registry.named("igemm"), Grid("mine", 25)]
    plan = plan_search(resolver, case, solvers, TARGET, [])
    names = [solver.name for solver, _ in plan.ranked]
    assert len(names) == count + (0 if settings else 25) and "igemm" in names
