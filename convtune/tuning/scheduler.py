"""Shares problems among devices: a thread for each, which compiles ahead of its device."""

import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Protocol

from convtune.case import Case
from convtune.errors import UnavailableError
from convtune.problem import Problem
from convtune.result import ProblemResult
from convtune.tuning.bench import Bench
from convtune.tuning.limits import require_room
from convtune.tuning.station import Station
from convtune.tuning.tasks import Task
from convtune.tuning.worker import WorkerDied

_MOST_CLAIMED = 64
# A kernel that takes its machine down must not work its way through a whole cluster.
_MOST_LOSSES = 3


class DeviceLost(Exception):
    """A device has gone. That says nothing of the config that it was trying."""


class Work(Protocol):
    def make_task(self, bench: Bench, case: Case) -> Task: ...

    def has_begun(self, bench: Bench, case: Case) -> bool:
        """Whether trials are stored that this device could go on from."""

    def finish(self, case: Case, result: ProblemResult) -> None: ...


class Scheduler:
    """A problem stays on one device, so that its configs' timings can be compared."""

    def __init__(
        self,
        cases: Sequence[Case],
        benches: Sequence[Bench],
        work: Work,
        on_loss: Callable[[Bench, DeviceLost], None],
    ) -> None:
        self._waiting = deque(cases)
        self._unfinished = len(cases)
        self._claimed: dict[Bench, deque[Case]] = {bench: deque() for bench in benches}
        """For each device that is still there; the first is in progress."""
        self._work, self._on_loss = work, on_loss
        self._homes: dict[Problem, list[Bench]] = {}
        """Where each problem should be done, if not just anywhere."""
        self._losses: Counter[Case] = Counter()
        self._changed = threading.Condition()
        self._is_stopping = False
        self._find_homes()

    def run(self) -> None:
        benches = list(self._claimed)
        with ThreadPoolExecutor(len(benches), thread_name_prefix="convtune") as threads:
            try:
                serving = [threads.submit(self._serve, bench) for bench in benches]
                for future in wait(serving, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                with self._changed:
                    self._is_stopping = True
                    self._changed.notify_all()
                # Killing the workers is what wakes the threads that wait for them.
                for bench in benches:
                    bench.close()
                raise

    def _serve(self, bench: Bench) -> None:
        tasks: deque[Task] = deque()
        try:
            while self._await_work(bench):
                self._claim(bench, tasks)
                if tasks:
                    self._perform(bench, tasks.popleft())
        except DeviceLost as loss:
            self._give_back(bench, loss)

    def _await_work(self, bench: Bench) -> bool:
        """An idle device stays until the end, since another's problems may yet come back."""
        with self._changed:
            while self._unfinished and not self._is_stopping:
                if self._claimed[bench] or self._next_for(bench):
                    return True
                self._changed.wait()
            return False

    def _claim(self, bench: Bench, tasks: deque[Task]) -> None:
        """Takes problems until the compilers have enough to do, but no more than a fair share."""
        claimed = self._claimed[bench]
        while not self._is_stopping:
            ahead = sum(len(task.wanted) for task in list(tasks)[1:])
            with self._changed:
                share = math.ceil((len(self._waiting) + len(claimed)) / len(self._claimed))
                is_enough = len(claimed) >= min(share, _MOST_CLAIMED) or ahead >= bench.window
                if is_enough or not (case := self._next_for(bench)):
                    return
                self._waiting.remove(case)
                self._homes[case.problem] = [bench]
                claimed.append(case)
            try:
                require_room(case.problem, bench.target)
                task = self._work.make_task(bench, case)
            except UnavailableError as reason:
                self._finish(claimed.pop(), _refusal(case, bench, reason))
                continue
            bench.expect(task.wanted)
            tasks.append(task)

    def _next_for(self, bench: Bench) -> Case | None:
        for case in self._waiting:
            homes = self._homes.get(case.problem)
            if not homes or bench in homes:
                return case
        return None

    def _perform(self, bench: Bench, task: Task) -> None:
        claimed = self._claimed[bench]
        try:
            result = task.perform()
        except UnavailableError as reason:
            self._require_alive(bench)
            result = _refusal(claimed[0], bench, reason)
        except RuntimeError:
            self._require_alive(bench)
            raise
        case = claimed.popleft()
        self._finish(case, result)
        if all(other.problem != case.problem for other in claimed):
            bench.forget(case.problem)

    def _require_alive(self, bench: Bench) -> None:
        """A dead card refuses problems so quickly that it would be handed nearly all of them."""
        if len(self._claimed) > 1:
            bench.restart()
            try:
                bench.call(Station.describe)
            except (UnavailableError, RuntimeError, WorkerDied) as error:
                raise DeviceLost(last_line(error)) from None

    def _give_back(self, bench: Bench, loss: DeviceLost) -> None:
        self._on_loss(bench, loss)
        with self._changed:
            returned = list(self._claimed.pop(bench))
            self._losses.update(returned[:1])
            self._waiting.extendleft(reversed(returned))
            for case in list(self._waiting):
                if self._losses[case] >= _MOST_LOSSES:
                    self._give_up(case, bench, f"{_MOST_LOSSES} devices were lost while trying it")
                elif not self._claimed:
                    self._give_up(case, bench, f"every device was lost, the last since {loss}")
            self._find_homes()
            self._changed.notify_all()

    def _give_up(self, case: Case, bench: Bench, reason: str) -> None:
        self._waiting.remove(case)
        self._finish(case, _refusal(case, bench, reason))

    def _find_homes(self) -> None:
        """Among unlike devices, a problem goes to the model that holds its earlier trials."""
        benches = list(self._claimed)
        models = {(bench.target.label, bench.target.toolchain) for bench in benches}
        for case in self._waiting:
            homes = [each for each in self._homes.get(case.problem, []) if each in benches]
            if not homes and len(models) > 1:
                homes = [each for each in benches if self._work.has_begun(each, case)]
            self._homes[case.problem] = homes

    def _finish(self, case: Case, result: ProblemResult) -> None:
        with self._changed:
            self._work.finish(case, result)
            self._unfinished -= 1
            self._changed.notify_all()


def last_line(error: BaseException) -> str:
    """An error from another process ends with its cause, after the traceback."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__


def _refusal(case: Case, bench: Bench, reason: object) -> ProblemResult:
    return ProblemResult(case.problem, device=bench.target.label, reason=str(reason))
