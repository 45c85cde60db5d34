"""Shares problems among devices: a thread for each, which compiles ahead of its device."""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import Protocol

from convtune.core.case import Case
from convtune.core.errors import UnavailableError, last_line
from convtune.core.problem import Problem
from convtune.execution.client import DeviceClient
from convtune.execution.device_worker import DeviceWorker
from convtune.execution.limits import require_room
from convtune.execution.worker import DeviceLost, WorkerDied
from convtune.tuning.result import ProblemResult
from convtune.tuning.tasks import Task
from convtune.tuning.trial_runner import Meanwhile

_MAX_CLAIMED = 64
# A kernel that takes its machine down must not work its way through a whole cluster.
_MAX_LOSSES = 3


class Work(Protocol):
    def make_task(self, client: DeviceClient, case: Case) -> Task: ...

    def has_begun(self, client: DeviceClient, case: Case) -> bool:
        """Whether trials are stored that this device could go on from."""

    def finish(self, case: Case, result: ProblemResult) -> None: ...


class Scheduler:
    """A problem stays on one device, so that its configs' timings can be compared."""

    def __init__(
        self,
        cases: Sequence[Case],
        clients: Sequence[DeviceClient],
        work: Work,
        on_loss: Callable[[DeviceClient, DeviceLost], None],
    ) -> None:
        self._waiting = deque(cases)
        self._unfinished = len(cases)
        self._claimed: dict[DeviceClient, deque[Case]] = {client: deque() for client in clients}
        """For each device that is still there; the first is in progress."""
        self._work, self._on_loss = work, on_loss
        self._homes: dict[Problem, list[DeviceClient]] = {}
        """Where each problem should be done, if not just anywhere."""
        self._losses: Counter[Case] = Counter()
        self._changed = threading.Condition()
        self._is_stopping = False
        self._find_homes()

    def run(self) -> None:
        clients = list(self._claimed)
        with ThreadPoolExecutor(len(clients), thread_name_prefix="convtune") as threads:
            try:
                serving = [threads.submit(self._serve, client) for client in clients]
                for future in wait(serving, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                with self._changed:
                    self._is_stopping = True
                    self._changed.notify_all()
                # Killing the workers is what wakes the threads that wait for them.
                for client in clients:
                    client.close()
                raise

    def _serve(self, client: DeviceClient) -> None:
        tasks: deque[Task] = deque()
        try:
            while self._await_work(client):
                self._claim(client, tasks)
                if tasks:
                    self._perform(client, tasks.popleft(), partial(self._claim, client, tasks))
        except DeviceLost as loss:
            self._give_back(client, loss)

    def _await_work(self, client: DeviceClient) -> bool:
        """An idle device stays until the end, since another's problems may yet come back."""
        with self._changed:
            while self._unfinished and not self._is_stopping:
                if self._claimed[client] or self._next_for(client):
                    return True
                self._changed.wait()
            return False

    def _claim(self, client: DeviceClient, tasks: deque[Task]) -> None:
        """Takes problems until the compilers have enough to do, but no more than a fair share."""
        claimed = self._claimed[client]
        while not self._is_stopping:
            ahead = sum(len(task.wanted) for task in list(tasks)[1:])
            with self._changed:
                share = math.ceil((len(self._waiting) + len(claimed)) / len(self._claimed))
                is_enough = len(claimed) >= min(share, _MAX_CLAIMED) or ahead >= client.window
                if is_enough or not (case := self._next_for(client)):
                    return
                self._waiting.remove(case)
                self._homes[case.problem] = [client]
                claimed.append(case)
            try:
                require_room(case.problem, client.target)
                task = self._work.make_task(client, case)
            except UnavailableError as reason:
                self._finish(claimed.pop(), _refusal(case, client, reason))
                continue
            client.expect(task.wanted)
            tasks.append(task)

    def _next_for(self, client: DeviceClient) -> Case | None:
        for case in self._waiting:
            homes = self._homes.get(case.problem)
            if not homes or client in homes:
                return case
        return None

    def _perform(self, client: DeviceClient, task: Task, claim: Meanwhile) -> None:
        claimed = self._claimed[client]
        try:
            result = task.perform(meanwhile=claim)
        except UnavailableError as reason:
            self._require_alive(client)
            result = _refusal(claimed[0], client, reason)
        except RuntimeError:
            self._require_alive(client)
            raise
        case = claimed.popleft()
        self._finish(case, result)
        if all(other.problem != case.problem for other in claimed):
            client.forget(case.problem)

    def _require_alive(self, client: DeviceClient) -> None:
        """A dead card refuses problems so quickly that it would be handed nearly all of them."""
        if len(self._claimed) > 1:
            client.restart()
            try:
                client.call(DeviceWorker.describe)
            except (UnavailableError, RuntimeError, WorkerDied) as error:
                raise DeviceLost(last_line(error)) from None

    def _give_back(self, client: DeviceClient, loss: DeviceLost) -> None:
        self._on_loss(client, loss)
        with self._changed:
            returned = list(self._claimed.pop(client))
            self._losses.update(returned[:1])
            self._waiting.extendleft(reversed(returned))
            for case in list(self._waiting):
                if self._losses[case] >= _MAX_LOSSES:
                    self._give_up(case, client, f"{_MAX_LOSSES} devices were lost while trying it")
                elif not self._claimed:
                    self._give_up(case, client, f"every device was lost, the last since {loss}")
            self._find_homes()
            self._changed.notify_all()

    def _give_up(self, case: Case, client: DeviceClient, reason: str) -> None:
        self._waiting.remove(case)
        self._finish(case, _refusal(case, client, reason))

    def _find_homes(self) -> None:
        """Among unlike devices, a problem goes to the model that holds its earlier trials."""
        clients = list(self._claimed)
        models = {replace(client.target, memory=0) for client in clients}
        for case in self._waiting:
            homes = [each for each in self._homes.get(case.problem, []) if each in clients]
            if not homes and len(models) > 1:
                homes = [each for each in clients if self._work.has_begun(each, case)]
            self._homes[case.problem] = homes

    def _finish(self, case: Case, result: ProblemResult) -> None:
        with self._changed:
            self._work.finish(case, result)
            self._unfinished -= 1
            self._changed.notify_all()


def _refusal(case: Case, client: DeviceClient, reason: object) -> ProblemResult:
    return ProblemResult(case.problem, device=client.target.label, reason=str(reason))
