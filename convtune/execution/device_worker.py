"""What runs in a device's worker process: it holds one problem's data, and checks and times."""

import gc
import time
from collections.abc import Sequence
from dataclasses import replace
from math import inf

from convtune.build.builder import make_kernel
from convtune.build.candidate import Candidate, Outcome, Phase
from convtune.build.digest import program_digest
from convtune.config.settings import Settings
from convtune.core.arrays import arrays_for
from convtune.core.errors import CompileError, ConvtuneError, UnavailableError, describe_exception
from convtune.core.problem import Problem
from convtune.core.program import Program
from convtune.core.soak import DEFAULT_SOAK, Soak
from convtune.core.target import DeviceKind, Target
from convtune.core.trial import Fault, Status
from convtune.drivers.base import Buffers, Call, TooBigError
from convtune.drivers.devices import Device, open_driver, require_torch
from convtune.execution.compile_pool import BuildOnDevice
from convtune.execution.limits import launch_timeout, spare_bytes
from convtune.execution.worker_main import deadline, leave_note, set_deadline
from convtune.validation.check import Check
from convtune.validation.validator import KernelUnderTest, Validator, Verdict

_MAX_LOADED = 64
_QUICK_FLOPS = {DeviceKind.GPU: inf, DeviceKind.CPU: 1e9, DeviceKind.INTERPRETER: -inf}
"""The largest problems on which a few more launches for each config cost next to nothing."""
_INTERPRETERS_SOAK = Soak(launches=0)
"""The shortest there is: programs run one after another there, so none can race."""
# By name, since torch and Triton may not be installed. A @convtune.kernel compiles as it runs.
_STATUS_OF_ERROR = {
    "MemoryError": Status.INVALID,
    "OutOfMemoryError": Status.INVALID,
    "DescriptorError": Status.INVALID,
    "OutOfResources": Status.INVALID,
    TooBigError.__name__: Status.INVALID,
    "CompilationError": Status.COMPILE_ERROR,
    CompileError.__name__: Status.COMPILE_ERROR,
}


class Watchdog:
    """Turns a limit on one launch into a deadline for a stretch of launches."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._slowest = 0.0
        self._launches, self._since = 0, 0.0

    def arm_watchdog(self, launches: int) -> None:
        now = time.monotonic()
        if self._launches:
            self._slowest = max(self._slowest, (now - self._since) / self._launches)
        self._launches, self._since = launches, now
        # A hang in a long stretch should not be granted a whole timeout for every launch.
        usual = min(self._timeout, 10 * self._slowest or self._timeout)
        set_deadline(self._timeout + (launches - 1) * usual if launches else 0)


class DeviceWorker:
    def __init__(self, device: Device, settings: Settings) -> None:
        self.driver = open_driver(device)
        self.driver.make_current()
        self.arrays = self.driver.arrays
        self._settings = settings
        self._reference_arrays = self.arrays
        if settings.reference == "cpu":
            self._reference_arrays = arrays_for(None)
        elif settings.reference == "gpu" and device.kind is not DeviceKind.GPU:
            self._reference_arrays = open_driver(Device(DeviceKind.GPU)).arrays
        self._validator: Validator | None = None
        self._loaded: dict[Candidate, tuple[Program | BuildOnDevice, KernelUnderTest]] = {}
        self._baseline: list[Call] = []
        self._watchdog = Watchdog(0)
        self._note = ""
        # Collections between problems need not walk all of torch again.
        gc.freeze()

    def describe(self) -> tuple[Target, int]:
        return self.driver.target, self.driver.device_count

    @property
    def validator(self) -> Validator:
        assert self._validator, "prepare comes first"
        return self._validator

    def prepare(self, problem: Problem, seed: int) -> None:
        """Makes a problem's data and reference, in place of the last problem's."""
        self._validator, self._loaded, self._baseline = None, {}, []
        gc.collect()
        self.driver.release_memory()
        try:
            self._validator = Validator(
                problem,
                seed,
                self.arrays,
                self._reference_arrays,
                self.driver.synchronize,
                self._arm_watchdog,
                self._announce,
                spare_bytes(problem, self.driver.target),
            )
        except (MemoryError, RuntimeError) as error:
            raise UnavailableError(f"cannot make its data: {describe_exception(error)}") from None

    def identify(self, candidate: Candidate) -> str | Outcome:
        """For a kernel that is made here, so that it is this process's code that is digested."""
        try:
            with deadline(self._settings.compile_timeout):
                kernel = make_kernel(candidate, candidate.solver.load(), self.driver.target)
                return program_digest(kernel, candidate)
        except UnavailableError:
            raise
        except Exception as error:
            return self._failure(error)

    def load(self, candidate: Candidate, built: Program | BuildOnDevice) -> Outcome | None:
        """Makes a candidate ready to launch, or says why it cannot be."""
        # A second build may differ from the first, and it is the second that gets the verdict.
        if candidate in self._loaded and self._loaded[candidate][0] == built:
            return None
        if len(self._loaded) >= _MAX_LOADED:
            del self._loaded[next(iter(self._loaded))]
        try:
            with deadline(self._settings.compile_timeout):
                solver = candidate.solver.load()
                target = self.driver.target
                kernel = (
                    built if isinstance(built, Program) else make_kernel(candidate, solver, target)
                )
                bind = self.driver.load(kernel)
                is_queued = isinstance(built, Program) and target.kind is DeviceKind.GPU
                declared = candidate.solver.exact, candidate.relaxed, is_queued
                self._loaded[candidate] = built, KernelUnderTest(bind, kernel.workspaces, *declared)
        except UnavailableError:
            raise
        except Exception as error:
            return self._failure(error)
        return None

    def under_test(self, candidate: Candidate) -> KernelUnderTest:
        return self._loaded[candidate][1]

    def examine(
        self,
        candidate: Candidate,
        phase: Phase,
        data_set: str | None = None,
        cutoff_us: float = inf,
    ) -> Outcome:
        """One round of launches of a loaded candidate. `data_set` is where it failed before."""
        under_test = self.under_test(candidate)
        if phase is Phase.STORED:
            # A function may do other things now than its digest can show, so it is soaked again.
            phase = Phase.SOAK if candidate.solver.is_opaque or self._settings.soak else Phase.CHECK
        self._restart_watchdog()
        try:
            verdict = self._check(under_test, phase, data_set)
            if verdict.fault or phase not in (Phase.SCREEN, Phase.TIME, Phase.FULL):
                return _outcome(verdict, ())
            sets = self._timing_buffers(under_test)
            calls = [under_test.bind(buffers) for buffers in sets]
            return _outcome(verdict, self._time(calls, cutoff_us))
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            return during(self._note, self._failure(error))
        finally:
            self._announce(None)
            set_deadline(0)

    def time_wall_clock(self, candidate: Candidate, launches: int) -> Outcome:
        """The host's time for each of so many launches in a row of a loaded candidate."""
        under_test = self.under_test(candidate)
        self._restart_watchdog()
        try:
            call = under_test.bind(self._timing_buffers(under_test)[0])
            for count in 1, launches:  # The first is to warm up.
                self._arm_watchdog(count)
                start = time.perf_counter()
                for _ in range(count):
                    call()
                self.driver.synchronize()
            return Outcome(timings=((time.perf_counter() - start) / launches * 1e6,))
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            return self._failure(error)
        finally:
            set_deadline(0)

    def time_baseline(self) -> Sequence[float]:
        self._restart_watchdog()
        try:
            self._baseline = self._baseline or self._bind_baseline()
            return self._time(self._baseline)
        except UnavailableError:
            raise
        except Exception as error:
            raise UnavailableError(f"torch raised {describe_exception(error)}") from None
        finally:
            set_deadline(0)

    def _check(self, under_test: KernelUnderTest, phase: Phase, data_set: str | None) -> Verdict:
        if phase is Phase.TIME:
            return Verdict()
        validator, kind = self.validator, self.driver.target.kind
        if phase in (Phase.SCREEN, Phase.UNCHANGED):
            is_slow = validator.problem.useful_flops > _QUICK_FLOPS[kind]
            return validator.screen(under_test, basic_only=is_slow)
        if phase is Phase.CHECK:
            return validator.validate(under_test, soak=None)
        usual = _INTERPRETERS_SOAK if kind is DeviceKind.INTERPRETER else DEFAULT_SOAK
        soak = self._settings.soak or usual
        if not data_set:
            return validator.validate(under_test, soak)
        soaked = validator.soak(under_test, soak, data_set)
        if soaked.fault:
            return soaked
        # The fault may need more of what came before than one launch.
        checked = validator.validate(under_test, soak=None)
        return checked if checked.fault else soaked

    def _announce(self, check: Check | None) -> None:
        note = f"{check.name} {check.condition}" if check and check.condition else ""
        if note != self._note:
            self._note = note
            leave_note(note)

    def _timing_buffers(self, under_test: KernelUnderTest | None) -> list[Buffers]:
        sets = self.driver.buffer_sets(self.validator.problem.nbytes)
        return self.validator.timing_buffers(under_test.workspaces if under_test else {}, sets)

    def _time(self, calls: Sequence[Call], cutoff_us: float = inf) -> Sequence[float]:
        return self.driver.time(calls, self._arm_watchdog, cutoff_us)

    def _bind_baseline(self) -> list[Call]:
        require_torch()
        from convtune.drivers import baseline

        problem, target = self.validator.problem, self.driver.target
        baseline.configure(problem, target.compute_units if target.kind is DeviceKind.CPU else None)
        tensors = arrays_for(self.driver.arrays.torch_device or "cpu")
        sets = [
            {name: tensors.adopt(buffers[name], self.arrays) for name in problem.operands}
            for buffers in self._timing_buffers(None)
        ]

        def warm_up(call: Call) -> None:
            # The first call searches for the library's best algorithm.
            with deadline(self._settings.compile_timeout):
                call()
                self.driver.synchronize()
            self._restart_watchdog()

        return baseline.fastest(problem, sets, warm_up, self._time)

    def _restart_watchdog(self) -> None:
        timeout = launch_timeout(self.validator.problem, self.driver.target, self._settings)
        self._watchdog = Watchdog(timeout)

    def _arm_watchdog(self, launches: int) -> None:
        self._watchdog.arm_watchdog(launches)

    def _failure(self, error: BaseException) -> Outcome:
        names = [kind.__name__ for kind in type(error).__mro__]
        status = next((_STATUS_OF_ERROR[n] for n in names if n in _STATUS_OF_ERROR), Status.CRASH)
        is_worded = isinstance(error, ConvtuneError | TooBigError)
        detail = str(error) if is_worded else describe_exception(error)
        try:
            with deadline(self._settings.compile_timeout):
                self.driver.synchronize()
        except RuntimeError:
            # Errors such as an illegal access stay with the process.
            return Outcome(Status.CRASH, detail=detail, spoils_worker=True)
        return Outcome(status, detail=detail)


def during(note: str, ending: Outcome) -> Outcome:
    """Adds the check on which a launch crashed or hung, from the note that the worker left."""
    data_set, _, condition = note.partition(" ")
    if not note or not ending.status.is_failure:
        return ending
    message, newline, rest = ending.detail.partition("\n")
    return replace(ending, detail=f"{message}, when {condition}{newline}{rest}", data_set=data_set)


def _outcome(verdict: Verdict, timings: Sequence[float]) -> Outcome:
    if not verdict.fault:
        return Outcome(detail=verdict.detail, timings=tuple(timings), launches=verdict.launches)
    return Outcome(
        Status.WRONG,
        verdict.fault,
        verdict.detail,
        launches=verdict.launches,
        bad_launches=verdict.bad_launches,
        error_map=verdict.error_map,
        data_set=verdict.data_set,
        first_wrong=verdict.first_wrong,
        # A write that left its buffer may have hit anything in the process.
        spoils_worker=verdict.fault is Fault.STRAY_WRITE,
    )
