"""Whether a problem gets our kernel or torch's. What is decided holds for the whole process."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from convtune.case import Case
from convtune.drivers.base import Driver
from convtune.drivers.devices import Device
from convtune.errors import ConvtuneError, UnavailableError
from convtune.launches import Kernel
from convtune.loading import Convolution, shared_driver
from convtune.messages import Notes
from convtune.problem import Problem
from convtune.results.database import Database
from convtune.results.records import Place
from convtune.settings import Settings
from convtune.solvers.base import Solver
from convtune.solvers.registry import Registry
from convtune.target import DeviceKind, Target
from convtune.torch.background import BackgroundBuilder
from convtune.tuning.builder import Builder, make_kernel
from convtune.tuning.candidate import Candidate
from convtune.tuning.choosing import Chooser

NOT_TUNED = "it has no stored winner"


@dataclass(frozen=True)
class Winner:
    """A fresh stored winner, with all that loading it takes."""

    candidate: Candidate
    solver: Solver
    driver: Driver
    settings: Settings
    time_us: float | None
    baseline_us: float | None


@dataclass
class Selection:
    winner: Winner | None
    why_torch: str = ""
    """Empty if the winner is to be used."""
    convolution: Convolution | None = None


def device_of(torch_device: torch.device) -> Device:
    if torch_device.type == "cuda":
        return Device(DeviceKind.GPU, torch_device.index)
    return Device(DeviceKind.CPU, threads=torch.get_num_threads())


class Store:
    """The winners and baselines of one database."""

    def __init__(self, settings: Settings, notes: Notes, given: Sequence[Solver] = ()) -> None:
        self._settings, self._notes, self._given = settings, notes, given
        self._database = Database(settings.database_path)
        self._chooser: Chooser | None = None

    def close(self) -> None:
        self._database.file.close()

    def winner(self, problem: Problem, devices: Sequence[Device]) -> Winner | None:
        """The fresh winner on the first of the devices that has one."""
        drivers = [shared_driver(device) for device in devices]
        if not self._database.winners(Place.of(problem, drivers[0].target).problem):
            return None
        chooser, case = self._ready_chooser(), Case(problem, self._settings.solver)
        solvers = self._solvers(case, drivers[0].target)
        for driver in drivers:
            if found := chooser.winner(problem, solvers, driver.target):
                trial = found.stored.trial
                solver = chooser.registry.named(trial.solver)
                candidate = chooser.candidate(case, solver, trial.perf_config, driver.target)
                baseline_us = self._database.baseline_us(found.stored.place)
                times = (trial.time_us, baseline_us)
                return Winner(candidate, solver, driver, self._settings, *times)
        for stale in chooser.stale_winners(problem, solvers, drivers[0].target)[:1]:
            chooser.warn_stale(stale, drivers[0].target, "torch's kernel serves until it is tuned")
        return None

    def is_settled(self, problem: Problem, device: Device) -> bool:
        """Whether the problem has a winner and a baseline, from a search as wide as is asked."""
        settings = self._settings
        if settings.retune or (settings.search == "exhaustive" and not settings.max_trials):
            return False
        winner = self.winner(problem, [device])
        if not (winner and winner.baseline_us):
            return False
        target, registry = winner.driver.target, self._ready_chooser().registry
        trials = self._database.trials(Place.of(problem, target))
        tried = {(each.trial.solver, each.source) for each in trials}
        return len(trials) >= (settings.max_trials or 0) and all(
            registry.is_built_in(each) or (each.name, each.source_digest) in tried
            for each in self._solvers(Case(problem, settings.solver), target)
        )

    def _solvers(self, case: Case, target: Target) -> list[Solver]:
        try:
            return self._ready_chooser().solvers(case, target)
        except UnavailableError:
            return []

    def _ready_chooser(self) -> Chooser:
        """Made only once there is a winner, since finding the installed solvers is slow."""
        if not self._chooser:
            registry = Registry(self._settings.plugin, self._given, self._notes.warn)
            self._chooser = Chooser(self._settings, registry, self._database, self._notes)
        return self._chooser


class Selector:
    """Remembers the problems that have a winner. `changed` is called when an answer may differ."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._selections: dict[tuple[Problem, Device], Selection] = {}
        self._background = BackgroundBuilder()
        self._warned: set[str] = set()

    def selection(self, problem: Problem, device: Device) -> Selection:
        if known := self._selections.get((problem, device)):
            return known
        try:
            winner = self._stored_winner(problem, device)
        except ConvtuneError as error:
            self._warn(f"using torch's convolutions: {error}")
            return Selection(None, str(error))
        if not winner:
            return Selection(None, NOT_TUNED)
        selection = Selection(winner, _why_slower(winner))
        return self._selections.setdefault((problem, device), selection)

    def load_if_compiled(self, selection: Selection) -> None:
        """Loads a winner that is to be used. One that needs compiling is left to the background."""
        winner = selection.winner
        if not winner or selection.why_torch or selection.convolution:
            return
        target = winner.driver.target
        try:
            kernel = make_kernel(winner.candidate, winner.solver, target)
            if isinstance(kernel, Kernel) and not Builder(target, winner.settings).is_cached(
                kernel
            ):
                self._build_later(selection, winner)
            else:
                selection.convolution = _load(winner)
        except ConvtuneError as error:
            self._give_up(selection, winner, str(error))

    def adopt(self, problem: Problem, device: Device, winner: Winner | None, reason: str) -> None:
        """Takes the outcome of tuning, where a winner must have beaten a baseline, and loads it."""
        selection = Selection(winner, reason or NOT_TUNED)
        if winner:
            unmeasured = "torch's kernel could not be timed"
            selection.why_torch = _why_slower(winner) if winner.baseline_us else unmeasured
            try:
                selection.convolution = None if selection.why_torch else _load(winner)
            except ConvtuneError as error:
                self._give_up(selection, winner, str(error))
        self._selections[problem, device] = selection
        self._changed()

    def forget(self, problem: Problem | None = None) -> None:
        """Forgets one problem, or all."""
        for key in list(self._selections):
            if problem in (None, key[0]):
                self._selections.pop(key, None)
        self._changed()

    def _stored_winner(self, problem: Problem, device: Device) -> Winner | None:
        settings = _without_kept_stages(Settings.resolve())
        devices = [device]
        if device.kind is DeviceKind.CPU:
            # What `convtune tune` stored counts too, though it does not ask torch for its threads.
            devices.append(dataclasses.replace(device, threads=settings.threads))
        store = Store(settings, Notes(settings))
        try:
            return store.winner(problem, devices)
        finally:
            store.close()

    def _build_later(self, selection: Selection, winner: Winner) -> None:
        def finish(failure: str | None) -> None:
            if failure:
                self._give_up(selection, winner, failure)
            else:
                selection.why_torch = ""
                self._changed()

        selection.why_torch = "its winner is being compiled"
        self._background.submit(winner.candidate, winner.driver.target, winner.settings, finish)

    def _give_up(self, selection: Selection, winner: Winner, cause: str) -> None:
        selection.why_torch = f"its winner cannot be loaded: {cause}"
        self._warn(f"using torch's kernel for {winner.candidate.problem}: {selection.why_torch}")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            Notes(Settings()).warn(text)


def _why_slower(winner: Winner) -> str:
    if winner.baseline_us and winner.time_us and winner.time_us >= winner.baseline_us:
        return "torch's kernel measured faster"
    return ""


def _load(winner: Winner) -> Convolution:
    return Convolution(winner.candidate, winner.solver, winner.driver, winner.settings)


def _without_kept_stages(settings: Settings) -> Settings:
    """Keeping a compiler's stages means running it, even for a kernel that is in the cache."""
    return dataclasses.replace(settings, keep_temps=None)
