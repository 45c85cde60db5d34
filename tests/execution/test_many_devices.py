"""Several devices: the scheduler with stand-ins, and whole sessions with CPUs posing as GPUs."""

import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

import convtune
from convtune.core.case import Case
from convtune.core.errors import UnavailableError
from convtune.core.target import DeviceKind, Target
from convtune.drivers.devices import Device
from convtune.execution import device_pool as devices
from convtune.execution.client import DeviceClient
from convtune.execution.worker import DeviceLost
from convtune.tuning import session
from convtune.tuning.result import ProblemResult
from convtune.tuning.scheduler import Scheduler
from convtune.tuning.search import Search
from tests.support.command import FAULTS, SMALL
from tests.support.stored_results import problem

CASES = [Case(problem(channels)) for channels in range(1, 7)]
WORKLOAD = [SMALL.replace("-n 2", f"-n {batch}") for batch in range(1, 5)]
RIGHT = {"plugin": FAULTS, "solver": "right", "max_trials": 2}


class StandIn:
    window = 4

    def __init__(self, name, model="A", perform=lambda case: None, is_dead=False):
        self.name, self.perform, self.is_dead = name, perform, is_dead
        self.target = Target(DeviceKind.GPU, model, "sm_90")

    def call(self, method):
        if self.is_dead:
            raise RuntimeError("Traceback:\nCUDA error")

    def __getattr__(self, method):
        return lambda *arguments: None


def schedule(cases, clients, has_begun=lambda client, case: False):
    """Where each case was done, or why it was not; and the devices that were lost."""
    finished, lost = [], []

    def make_task(client, case):
        def perform(meanwhile):
            meanwhile()
            client.perform(case)
            return ProblemResult(case.problem, reason=client.name)

        return SimpleNamespace(wanted=[case], perform=perform)

    def finish(case, result):
        finished.append((case, result.reason))

    work = SimpleNamespace(make_task=make_task, has_begun=has_begun, finish=finish)
    Scheduler(cases, clients, work, lambda client, loss: lost.append(client.name)).run()
    assert Counter(case for case, _ in finished) == Counter(cases)
    return dict(finished), lost


def raising(error):
    def perform(case):
        raise error

    return perform


def test_an_idle_device_waits_for_the_problems_of_one_that_is_lost():
    has_started, is_idle = threading.Event(), threading.Event()

    def die_last(case):
        has_started.set()
        assert is_idle.wait(60)
        raise DeviceLost("gone")

    def survive(case):
        assert has_started.wait(60)
        is_idle.set()

    clients = [StandIn("doomed", perform=die_last), StandIn("safe", perform=survive)]
    done, lost = schedule(CASES[:2], clients)
    assert set(done.values()) == {"safe"} and lost == ["doomed"]


@pytest.mark.parametrize("error", [UnavailableError("no data"), RuntimeError("CUDA error")])
def test_a_dead_card_is_dropped_rather_than_fed(error):
    has_failed = threading.Event()

    def fail(case):
        has_failed.set()
        raise error

    safe = StandIn("safe", perform=lambda case: has_failed.wait(60))
    done, lost = schedule(CASES, [StandIn("dead", perform=fail, is_dead=True), safe])
    assert set(done.values()) == {"safe"} and lost == ["dead"]


def test_a_living_cards_refusal_stands():
    clients = [StandIn(name, perform=raising(UnavailableError("no data"))) for name in "ab"]
    done, lost = schedule(CASES, clients)
    assert set(done.values()) == {"no data"} and not lost


def test_when_every_device_is_lost_each_problem_says_so():
    done, _ = schedule(CASES, [StandIn(name, perform=raising(DeviceLost("x"))) for name in "ab"])
    assert all(reason.startswith("every device was lost") for reason in done.values())


def test_a_problem_that_kills_its_machines_is_given_up():
    clients = [StandIn(name, perform=raising(DeviceLost("gone"))) for name in "abcde"]
    done, lost = schedule(CASES[:1], clients)
    assert done[CASES[0]] == "3 devices were lost while trying it" and len(lost) == 3


def test_an_error_on_one_device_ends_the_run_though_others_are_idle():
    with pytest.raises(KeyError):
        schedule(CASES[:1], [StandIn(name, perform=raising(KeyError())) for name in "abc"])


def test_rival_configs_share_a_device():
    both = threading.Barrier(2)
    cases = [replace(case, perf_config=f"tile={tile}") for case in CASES[:2] for tile in range(3)]
    done, _ = schedule(cases, [StandIn(name, perform=lambda case: both.wait(60)) for name in "ab"])
    assert len({(case.problem, device) for case, device in done.items()}) == 2


def test_among_unlike_cards_a_problem_returns_to_its_model():
    clients = [StandIn("a", "A"), StandIn("b", "B")]
    done, _ = schedule(CASES, clients, lambda client, case: client.name == "b")
    assert set(done.values()) == {"b"}


@pytest.fixture
def cards(monkeypatch):
    """Three GPUs, of which gpu:1 is taken. Each is a real client on the CPU."""
    opened = {}

    class Card(DeviceClient):
        def __init__(self, device, settings, share_cores):
            if device.index == 1:
                raise RuntimeError("in a worker process:\nCUDA error: device busy")
            super().__init__(Device(DeviceKind.CPU), settings)
            self.device, self.device_count, self.problems = device, 3, set()
            opened[device.index] = self

        def _worker(self):
            card, self.device = self.device, Device(DeviceKind.CPU)
            try:
                return super()._worker()
            finally:
                self.device = card

        def examine(self, candidate, *arguments):
            self.problems.add(candidate.problem)
            return super().examine(candidate, *arguments)

    monkeypatch.setattr(devices, "DeviceClient", Card)
    monkeypatch.setattr(devices, "why_no_gpu", lambda: None)
    monkeypatch.setattr(session, "device_kind", lambda *arguments: DeviceKind.GPU)
    return opened


def test_every_usable_gpu_gets_problems_of_its_own(cards, capsys):
    result = convtune.tune(WORKLOAD, **RIGHT)
    assert (result.exit_code, len(result.trials)) == (0, 8)
    assert cards[0].problems and cards[2].problems and not cards[0].problems & cards[2].problems
    assert "going on without gpu:1: gpu:1 could not start: CUDA error" in capsys.readouterr().err


@pytest.mark.parametrize(("device", "problems", "used"), [("gpu:2", 2, [2]), ("gpu", 1, [0])])
def test_a_named_gpu_or_a_lone_problem_opens_one_card(cards, device, problems, used):
    assert convtune.run(WORKLOAD[:problems], device=device, **RIGHT).exit_code == 0
    assert list(cards) == used


def test_later_problems_are_planned_while_a_winner_is_soaked(monkeypatch):
    events, plan, examine = [], Search.__init__, DeviceClient.examine
    planned = threading.Condition()

    def planning(search, *arguments):
        plan(search, *arguments)
        with planned:
            events.append("planned")
            planned.notify()

    def examining(client, candidate, phase, *arguments):
        if phase == "soak" and "soaked" not in events:
            with planned:
                planned.wait_for(lambda: len(events) > 2, timeout=30)
                events.append("soaked")
        return examine(client, candidate, phase, *arguments)

    monkeypatch.setattr(Search, "__init__", planning)
    monkeypatch.setattr(DeviceClient, "examine", examining)
    assert convtune.tune(WORKLOAD, **RIGHT, jobs=1, soak=8).exit_code == 0
    assert events == ["planned"] * 3 + ["soaked", "planned"]
