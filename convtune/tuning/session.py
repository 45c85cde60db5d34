"""One call of `run` or `tune`, from cases to a result. It owns every process and file of it."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from convtune.case import Case
from convtune.drivers.devices import why_no_gpu
from convtune.errors import InputError, UnavailableError
from convtune.log import ConfigLog
from convtune.messages import Notes
from convtune.result import ProblemResult, Result
from convtune.results.database import Database
from convtune.settings import Enforce, Settings
from convtune.solvers.base import Solver
from convtune.solvers.registry import Registry
from convtune.target import DeviceKind
from convtune.tuning.bench import Bench
from convtune.tuning.choosing import Chooser
from convtune.tuning.context import Context, Observer
from convtune.tuning.placement import device_kind, first_device
from convtune.tuning.scheduler import Scheduler
from convtune.tuning.search import Search
from convtune.tuning.tasks import Check, CompileOnly, SearchThenCheck, Task

TaskKind = Callable[[Context, Bench, Case], Task]


class Session:
    """A context manager. Devices open when first needed, and stay open for later calls."""

    def __init__(
        self, settings: Settings, observer: Observer | None = None, given: Sequence[Solver] = ()
    ) -> None:
        self.settings = settings
        self._cleanup = ExitStack()
        notes = Notes(settings)
        registry = Registry(settings.plugin, given, notes.warn)
        database = Database(settings.database_path)
        self.chooser = Chooser(settings, registry, database, notes)
        log = ConfigLog(settings)
        self._cleanup.callback(database.file.close)
        self._cleanup.callback(log.close)
        self.context = Context(settings, self.chooser, database, log, notes, observer or Observer())
        self._benches: dict[DeviceKind, list[Bench]] = {}
        self._uses_all_gpus = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def run(self, cases: Sequence[Case]) -> Result:
        cases = [self.chooser.with_flags(case) for case in cases]
        if any(self._tunes_first(case) for case in cases):
            self.context.database.file.require_writable()
        return self._perform(cases, self._check_or_search)

    def tune(self, cases: Sequence[Case]) -> Result:
        if self.settings.ir:
            raise InputError("--ir is for run: an edited kernel is never stored as a winner")
        # A log names a problem once for each config. It is tuned once, its last config first.
        amended = (self.chooser.with_flags(case, is_tuning=True) for case in cases)
        distinct = {(case.problem, case.solver): case for case in amended}
        self.context.database.file.require_writable()
        return self._perform(list(distinct.values()), Search)

    def bench(self, case: Case) -> Bench:
        """The device that a case, already amended by the flags, would run on."""
        return self._open(self._device_kind(case))[0]

    def _tunes_first(self, case: Case) -> bool:
        is_enforced = self.settings.enforce in (Enforce.SEARCH, Enforce.SEARCH_DB_UPDATE)
        return (case.search or is_enforced) and not case.perf_config and not self.settings.ir

    def _check_or_search(self, context: Context, bench: Bench, case: Case) -> Task:
        return (SearchThenCheck if self._tunes_first(case) else Check)(context, bench, case)

    def _perform(self, cases: Sequence[Case], task_kind: TaskKind) -> Result:
        cases = self._own_shard(list(dict.fromkeys(cases)))
        self._uses_all_gpus = len(cases) > 1 and ":" not in self.settings.device
        results: dict[Case, ProblemResult] = {}

        def finish(case: Case, result: ProblemResult) -> None:
            results[case] = result
            self.context.observer.problem_ended(result)

        def make_task(bench: Bench, case: Case) -> Task:
            task = task_kind(self.context, bench, case)
            return (
                CompileOnly(self.context, bench, case, task) if self.settings.compile_only else task
            )

        self.context.observer.run_started(len(cases))
        by_kind: dict[DeviceKind, list[Case]] = {}
        for case in cases:
            try:
                kind = self._device_kind(case)
                self._open(kind)
                by_kind.setdefault(kind, []).append(case)
            except UnavailableError as reason:
                finish(case, ProblemResult(case.problem, reason=str(reason)))
        for kind, theirs in by_kind.items():
            benches = self._with_other_gpus() if kind is DeviceKind.GPU else self._open(kind)
            Scheduler(theirs, benches, make_task, finish).run()
        return Result([results[case] for case in cases], self.settings.allow_failures)

    def _own_shard(self, cases: list[Case]) -> list[Case]:
        if not self.settings.shard:
            return cases
        part, parts = self.settings.shard
        if part > len(cases):
            self.context.notes.warn(f"shard {part}/{parts} of {len(cases)} problems is empty")
        return cases[part - 1 :: parts]

    def _device_kind(self, case: Case) -> DeviceKind:
        solver = self.chooser.named_solver(case)
        return device_kind(solver, self.settings, lambda: self._why_no_gpu, self.context.notes)

    @functools.cached_property
    def _why_no_gpu(self) -> str | None:
        if reason := why_no_gpu():
            return reason
        try:
            self._open(DeviceKind.GPU)
        except UnavailableError as error:
            return str(error)
        return None

    def _open(self, kind: DeviceKind) -> list[Bench]:
        if kind not in self._benches:
            if self.settings.reference == "gpu" and (reason := why_no_gpu()):
                raise UnavailableError(f"-pv_with_gpu asks for a GPU, but {reason}")
            device = first_device(kind, self.settings)
            self._benches[kind] = [self._adopt(Bench(device, self.settings, self._uses_all_gpus))]
        return self._benches[kind]

    def _with_other_gpus(self) -> list[Bench]:
        benches = self._open(DeviceKind.GPU)
        count = benches[0].device_count if self._uses_all_gpus else 1

        def open_gpu(index: int) -> Bench:
            return Bench(replace(benches[0].device, index=index), self.settings, share_cores=True)

        with ThreadPoolExecutor(count) as threads:
            opening = [threads.submit(open_gpu, index) for index in range(len(benches), count)]
        for future in opening:
            try:
                benches.append(self._adopt(future.result()))
            except UnavailableError as reason:
                self.context.notes.warn(f"going on without a GPU: {reason}")
        return benches

    def _adopt(self, bench: Bench) -> Bench:
        self._cleanup.callback(bench.close)
        self.context.log.toolchain(bench.target)
        self.context.observer.device_opened(str(bench.device), bench.target)
        return bench
