"""Sets up a problem's plan, from its solvers and from what the database knows of them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from convtune.build.candidate import Candidate
from convtune.core.case import Case
from convtune.core.target import Target
from convtune.core.trial import Status
from convtune.solvers.base import Solver, solver_errors
from convtune.solvers.bundled import BundledSolver
from convtune.solvers.shared.typed import TypedSolver
from convtune.store.history import History
from convtune.store.records import StoredTrial
from convtune.store.related import Measured, fastest_first, related_searches
from convtune.store.resolver import ConfigResolver
from convtune.tuning.context import Context
from convtune.tuning.strategy.explorer import Experience, Explorer
from convtune.tuning.strategy.plan import Plan
from convtune.tuning.strategy.space import Space

_OWN_LEADERS = 3


def plan_search(
    resolver: ConfigResolver,
    case: Case,
    solvers: Sequence[Solver],
    target: Target,
    first: Sequence[Candidate],
    experience: Callable[[Solver], Experience] = lambda solver: Experience(),
) -> Plan:
    """`first` leads, where valid. The built-in solvers share one allowance."""
    explorers, priorities = [], {}
    for solver in solvers:
        space = Space(solver, case.problem, target)
        leading = [each.config for each in first if each.solver.name == solver.name]
        is_built_in = resolver.registry.is_built_in(solver)
        is_reliable = (
            is_built_in and isinstance(solver, TypedSolver) and solver.ranks_reliably(case.problem)
        )
        explorers.append(Explorer(space, case.seed or 0, leading, is_built_in, is_reliable))
        with solver_errors(solver):
            priorities[solver] = solver.priority(case.problem, target)
    built_in = [each for each in explorers if each.has_cost_model]
    groups = [built_in, *([each] for each in explorers if each not in built_in)]
    settings = resolver.settings
    if any(isinstance(each, BundledSolver) and each.held(case.problem, target) for each in solvers):
        settings = replace(settings, search="exhaustive")  # `build` has made the choice.
    return Plan(groups, priorities, settings, experience)


def experience_of(context: Context, history: History, solver: Solver) -> Experience:
    """An earlier build's configs are all tried again, so that two builds can be compared.

    Its leaders and failures come first, and are all that --retune repeats.
    """
    handle = context.resolver.registry.handle(solver)
    former = history.former(handle)
    repeats = []
    for search in history.current(handle).values(), former:
        ranked = [each.config for each in _measured(search)]
        failed = [each.trial.perf_config for each in search if each.trial.status.is_failure]
        repeats += ranked[:_OWN_LEADERS] + failed + ([] if context.settings.retune else ranked)
    related = related_searches(context.database.file, history.result_key, solver.name)
    return Experience(repeats, [_measured(former), *related] if former else related)


def _measured(search: Iterable[StoredTrial]) -> list[Measured]:
    trials = (each.trial for each in search)
    return fastest_first(
        Measured(each.perf_config, (each.status is Status.PASS and each.time_us) or math.inf)
        for each in trials
    )
