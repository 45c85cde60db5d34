"""The devices that a session can use. Each opens when first needed, and closes with the fleet."""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from convtune.drivers.devices import why_no_gpu
from convtune.errors import UnavailableError
from convtune.target import DeviceKind
from convtune.tuning.bench import Bench
from convtune.tuning.context import Context
from convtune.tuning.placement import first_device
from convtune.tuning.scheduler import DeviceLost, last_line

Openers = Mapping[str, Callable[[], Bench]]
"""What opens each device, under the name that messages give it."""

_OPENING_ERRORS = (UnavailableError, RuntimeError, DeviceLost)


class Fleet(ABC):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._names: dict[Bench, str] = {}
        self._tried: set[str] = set()
        self._refusals: dict[DeviceKind, str] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    @abstractmethod
    def why_no_gpu(self, problems: int) -> str | None: ...

    @abstractmethod
    def _open_more(self, kind: DeviceKind, problems: int) -> None:
        """Opens, through `_open`, as many devices as there is work for."""

    def benches(self, kind: DeviceKind, problems: int) -> list[Bench]:
        """There is at least one."""
        self._open_more(kind, problems)
        if not (benches := self.opened(kind)):
            raise UnavailableError(self._refusals[kind])
        return benches

    def opened(self, kind: DeviceKind) -> list[Bench]:
        return [bench for bench in self._names if bench.device.kind is kind]

    def drop(self, bench: Bench, loss: DeviceLost) -> None:
        with self._lock:
            name = self._names.pop(bench, bench.device)
            self._refusals[bench.device.kind] = f"{name} was lost: {loss}"
        self._context.notes.warn(f"lost {name}, since {loss}: its problems go to the other devices")
        bench.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for bench in list(self._names):
            bench.close()

    def _open(self, kind: DeviceKind, openers: Openers) -> None:
        """Side by side, since each takes seconds. A device that fails is not tried again."""
        names = [name for name in openers if name not in self._tried]
        self._tried.update(names)
        threads = ThreadPoolExecutor(len(names) or 1, thread_name_prefix="convtune-open")
        opening = {name: threads.submit(self._adopt, name, openers[name]) for name in names}
        threads.shutdown(wait=False)
        failures = {name: why for name in names if (why := self._announce(name, opening[name]))}
        for name, reason in failures.items():
            self._refusals[kind] = reason
            if self.opened(kind):
                self._context.notes.warn(f"going on without {name}: {reason}")

    def _adopt(self, name: str, open_bench: Callable[[], Bench]) -> Bench:
        bench = open_bench()
        with self._lock:
            self._names[bench] = name
            if self._is_closed:  # The run was interrupted meanwhile.
                bench.close()
        return bench

    def _announce(self, name: str, opening: Future[Bench]) -> str | None:
        """Says why the device did not open, or None."""
        try:
            target = opening.result().target
        except _OPENING_ERRORS as error:
            is_worded = isinstance(error, UnavailableError)
            return str(error) if is_worded else f"{name} could not start: {last_line(error)}"
        self._context.log.toolchain(target)
        self._context.observer.device_opened(name, target)
        return None


class LocalFleet(Fleet):
    """This machine's CPU, its interpreter, and all its GPUs unless `--device` names one."""

    def why_no_gpu(self, problems: int) -> str | None:
        if reason := why_no_gpu():
            return reason
        self._open_first(DeviceKind.GPU, problems)
        return None if self.opened(DeviceKind.GPU) else self._refusals[DeviceKind.GPU]

    def _open_more(self, kind: DeviceKind, problems: int) -> None:
        self._open_first(kind, problems)
        if self._spreads(kind, problems) and (opened := self.opened(kind)):
            count = min(opened[0].device_count, problems)
            devices = [replace(opened[0].device, index=index) for index in range(count)]
            settings = self._context.settings
            self._open(kind, {str(d): functools.partial(Bench, d, settings, True) for d in devices})

    def _open_first(self, kind: DeviceKind, problems: int) -> None:
        """Only its worker can tell how many more there are."""
        settings = self._context.settings
        if settings.reference == "gpu" and (reason := why_no_gpu()):
            raise UnavailableError(f"-pv_with_gpu asks for a GPU, but {reason}")
        device, shares_cores = first_device(kind, settings), self._spreads(kind, problems)
        self._open(kind, {str(device): functools.partial(Bench, device, settings, shares_cores)})

    def _spreads(self, kind: DeviceKind, problems: int) -> bool:
        return kind is DeviceKind.GPU and problems > 1 and ":" not in self._context.settings.device
