"""Shares problems among devices: a thread for each, which compiles ahead of its device."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from convtune.case import Case
from convtune.errors import UnavailableError
from convtune.result import ProblemResult
from convtune.tuning.bench import Bench
from convtune.tuning.limits import require_room
from convtune.tuning.tasks import Task

_MOST_CLAIMED = 64


class Scheduler:
    """A problem stays on one device, so that its configs' timings can be compared."""

    def __init__(
        self,
        cases: Sequence[Case],
        benches: Sequence[Bench],
        make_task: Callable[[Bench, Case], Task],
        finish: Callable[[Case, ProblemResult], None],
    ) -> None:
        self._waiting = deque(cases)
        self._benches = benches
        self._make_task = make_task
        self._finish = finish
        self._lock = threading.Lock()
        self._is_stopping = False

    def run(self) -> None:
        with ThreadPoolExecutor(len(self._benches), thread_name_prefix="convtune") as threads:
            try:
                serving = [threads.submit(self._serve, bench) for bench in self._benches]
                for future in wait(serving, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                # Killing the workers is what wakes the threads that wait for them.
                self._is_stopping = True
                for bench in self._benches:
                    bench.close()
                raise

    def _serve(self, bench: Bench) -> None:
        claimed: deque[tuple[Case, Task]] = deque()
        while not self._is_stopping:
            self._claim(bench, claimed)
            if not claimed:
                return
            case, task = claimed.popleft()
            try:
                result = task.perform()
            except UnavailableError as reason:
                result = _refusal(case, bench, reason)
            if all(other.problem != case.problem for other, _ in claimed):
                bench.forget(case.problem)
            self._finish(case, result)

    def _claim(self, bench: Bench, claimed: deque[tuple[Case, Task]]) -> None:
        """Takes problems until the compilers have enough to do, but no more than a fair share."""
        while not self._is_stopping:
            ahead = sum(len(task.wanted) for _, task in list(claimed)[1:])
            with self._lock:
                share = math.ceil((len(self._waiting) + len(claimed)) / len(self._benches))
                is_enough = len(claimed) >= min(share, _MOST_CLAIMED) or ahead >= bench.window
                if not self._waiting or is_enough:
                    return
                case = self._waiting.popleft()
            try:
                require_room(case.problem, bench.target)
                task = self._make_task(bench, case)
            except UnavailableError as reason:
                self._finish(case, _refusal(case, bench, reason))
                continue
            bench.expect(task.wanted)
            claimed.append((case, task))


def _refusal(case: Case, bench: Bench, reason: UnavailableError) -> ProblemResult:
    return ProblemResult(case.problem, device=bench.target.label, reason=str(reason))
