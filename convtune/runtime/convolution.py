"""A loaded kernel, called on a program's own arrays."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from convtune.core.case import Config
from convtune.core.errors import UnavailableError
from convtune.core.problem import Problem
from convtune.core.program import Executable, OpaqueKernel, Program
from convtune.drivers.base import AddressedBind, Bind, Buffers, Call, Driver, TooBigError
from convtune.runtime.operands import Operands

Interceptor = Callable[[Callable[[Buffers], None], Buffers], None]
"""Is handed each call's launch and buffers, and must launch it."""

# A CUDA graph may launch a kernel long after its Convolution is gone, so none is ever unloaded.
_loaded: dict[tuple[Driver, Hashable], Bind] = {}


class Convolution:
    """One config of one problem, compiled. `convtune.load` makes it."""

    def __init__(
        self,
        problem: Problem,
        kernel: Executable,
        driver: Driver,
        identity: Hashable,
        conv_config: str,
        solver: str,
        perf_config: Config,
        interceptor: Interceptor | None = None,
    ) -> None:
        """Kernels of one `identity` are put on a device once."""
        self.problem, self.conv_config = problem, conv_config
        self.solver, self.perf_config = solver, perf_config
        self._operands = Operands(problem, driver.arrays)
        self._bind = _load(driver, kernel, identity)
        self.workspaces = kernel.workspaces
        self._interceptor = interceptor
        self._result = problem.result_role
        self.in_place = self._bind if isinstance(kernel, Program) and not interceptor else None
        """Binds the operands and workspaces unchecked, for a caller that knows them to fit."""
        self.bind_at = self.in_place.bind_at if isinstance(self.in_place, AddressedBind) else None
        """The same by their addresses, on a GPU."""

    def __call__(self, x: Any, w: Any, y: Any, **epilogue: Any) -> Any:
        """Fills and returns y (forward), x (backward data) or w (backward weights).

        The axes are torch's. An array that is not laid out as the problem says is copied, which
        is right but slower. On a GPU the work goes to torch's current stream, and can be captured
        in a CUDA graph.

        An epilogue's operands come as keywords: `scale`, `bias` and `add`, and the outputs `mean`
        and `variance`. `add` may be the result itself.
        """
        arrays = {"x": x, "w": w, "y": y}
        if epilogue or self.problem.epilogue:
            arrays |= self._operands.of_epilogue(epilogue)
        if self.bind_at and (addresses := self._operands.addresses(arrays)):
            scratch = self._operands.allocate(self.workspaces) if self.workspaces else {}
            for name, each in scratch.items():
                addresses[name] = each.data_ptr()
            self.bind_at(addresses)()
            return arrays[self._result]
        misfits = self._operands.misfits(arrays)
        buffers = self._operands.flatten(arrays, misfits)
        if self._interceptor:
            self._interceptor(self._launch, buffers)
        else:
            self._launch(buffers)
        self._operands.write_back(buffers, arrays, misfits)
        return arrays[self._result]

    def _launch(self, buffers: Buffers) -> None:
        if self.workspaces:
            buffers = {**buffers, **self._operands.allocate(self.workspaces)}
        self._bind(buffers)()

    def __repr__(self) -> str:
        return f"<convtune.Convolution {self.solver} for {self.problem}>"


def _load(driver: Driver, kernel: Executable, identity: Hashable) -> Bind:
    if isinstance(kernel, OpaqueKernel):
        return driver.load(kernel)
    if (driver, identity) not in _loaded:
        try:
            bind = driver.load(kernel)
        except TooBigError as error:
            raise UnavailableError(f"the config is invalid: it {error}") from None
        except RuntimeError as error:
            raise UnavailableError(f"the device did not load the kernel: {error}") from error
        is_reentrant = driver.arrays.torch_device is not None
        _loaded.setdefault((driver, identity), bind if is_reentrant else _one_at_a_time(bind))
    return _loaded[driver, identity]


def _one_at_a_time(bind: Bind) -> Bind:
    """Neither an IREE context nor Triton's interpreter may be entered by two threads at once."""
    # A forked child cannot use its parent's lock, which another thread may have been holding.
    locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)

    def bind_locked(buffers: Buffers) -> Call:
        launch = bind(buffers)

        def call() -> None:
            with locks[os.getpid()]:
                launch()

        return call

    return bind_locked
