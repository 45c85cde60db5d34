"""What every driver is."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from convtune.core.arrays import Arrays, arrays_for
from convtune.core.launches import Kernel
from convtune.core.problem import ROLES
from convtune.core.program import Executable, OpaqueKernel, Program
from convtune.core.target import Target

Buffers = Mapping[str, Any]
"""Flat, typed, aligned arrays by name: each operand and each workspace."""

Call = Callable[[], object]
"""Starts every launch of a kernel once, on buffers fixed beforehand."""

Bind = Callable[[Buffers], Call]


BindAt = Callable[[Mapping[str, int]], Call]
"""Binds a kernel to the buffers at these addresses. It keeps none of them alive."""


class AddressedBind:
    """The `Bind` of a program that needs only addresses. A caller in a hurry passes those."""

    def __init__(self, bind_at: BindAt) -> None:
        self.bind_at = bind_at

    def __call__(self, buffers: Buffers) -> Call:
        return lambda: self.bind_at({name: each.data_ptr() for name, each in buffers.items()})()


class TooBigError(Exception):
    """A kernel asks for more than the device has. The config is `invalid`, not failed."""


class Driver(ABC):
    """Launches and times kernels on one device."""

    target: Target
    arrays: Arrays = arrays_for(None)
    """Where buffers live."""
    device_count: int = 1
    """How many devices of this kind the machine has."""

    def make_current(self) -> None:  # noqa: B027
        """Gives the process over to this device. Workers call it; `convtune.load` does not."""

    def release_memory(self) -> None:  # noqa: B027
        """Called between problems, once the last one's buffers have been dropped."""

    def load(self, kernel: Executable) -> Bind:
        """Puts a kernel on the device, and returns the function that binds it to buffers."""
        if isinstance(kernel, OpaqueKernel):
            return functools.partial(bind_function, kernel, self.arrays)
        return self._load(kernel)

    @abstractmethod
    def _load(self, kernel: Program | Kernel) -> Bind: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for every call started so far, and raises if the device reports an error."""

    def buffer_sets(self, nbytes: int) -> int:
        """How many copies of a problem's tensors `time` should rotate through."""
        return 1

    @abstractmethod
    def time(
        self,
        calls: Sequence[Call],
        arm_watchdog: Callable[[int], None],
        cutoff_us: float = math.inf,
    ) -> list[float]:
        """Several timings of one call, in microseconds. `calls` has one for each buffer set.

        `arm_watchdog(n)` comes before each stretch of n calls, so that a hang can be told from a
        long measurement. A call that clearly takes over `cutoff_us` gets fewer timings.
        """


def bind_function(kernel: OpaqueKernel, arrays: Arrays, buffers: Buffers) -> Call:
    """x, w and y are passed in that order, and an epilogue's operands as keywords."""
    views = {name: kernel.problem.torch_view(name) for name in kernel.problem.operands}
    operands = {name: arrays.view(buffers[name], view) for name, view in views.items() if view}
    positional = [operands.pop(role) for role in ROLES]
    return lambda: kernel.function(*positional, **operands)
