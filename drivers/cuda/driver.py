"""The GPU driver: torch owns memory, streams and graphs, and `gpu_launcher` starts the kernels."""

import functools
import importlib.util
import itertools
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from convtune.core.arrays import arrays_for
from convtune.core.errors import CompileError, UnavailableError
from convtune.core.launches import Kernel
from convtune.core.program import CompiledLaunch, Program
from convtune.core.target import DeviceKind, Target
from convtune.drivers import toolchain
from convtune.drivers.base import AddressedBind, Bind, Call, Driver, TooBigError
from convtune.drivers.cuda.gpu_launcher import Filler, Launcher, RejectedError

# Several times any L2 cache, so that no launch finds its tensors there.
_ROTATED_BYTES = 200 << 20
_MIN_SETS, _MAX_SETS = 4, 64
_MIN_CALLS_PER_GRAPH = 16
_TIMINGS = 5
# Past this, launch overhead and the cache are lost in the noise, and a graph only costs time.
_SLOW_CALL_US = 3000


class GpuDriver(Driver):
    def __init__(self, index: int = 0) -> None:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if index >= count:
            wanted = f"there is no gpu:{index}" if count else "there is no GPU"
            raise UnavailableError(f"{wanted}: torch {torch.__version__} sees {count}")
        self.device_count = count
        self.arrays = arrays_for(f"cuda:{index}")
        self.target = _describe(index)
        self._index = index

    def make_current(self) -> None:
        torch.cuda.set_device(self._index)
        self.synchronize()

    def _load(self, program: Program | Kernel) -> Bind:
        assert isinstance(program, Program)
        launchers = [self._launcher(launch) for launch in program.launches]
        current_stream = functools.partial(torch._C._cuda_getCurrentRawStream, self._index)

        def bind_at(addresses: Mapping[str, int]) -> Call:
            launches = [launcher.bind(addresses, current_stream) for launcher in launchers]

            def call() -> None:
                for enqueue in launches:
                    enqueue()

            return launches[0] if len(launches) == 1 else call

        return AddressedBind(bind_at)

    def _launcher(self, launch: CompiledLaunch) -> Launcher | Filler:
        metadata = launch.code.metadata
        if "fill" in metadata:
            return Filler(metadata, launch.parameters, self._index)
        if metadata["shared"] > self.target.shared_memory:
            raise TooBigError(
                f"needs {metadata['shared']:,} bytes of shared memory,"
                f" and the card has {self.target.shared_memory:,}"
            )
        try:
            launcher = Launcher(
                launch.code.image, metadata, launch.parameters, launch.grid, self._index
            )
        except RejectedError as error:
            raise CompileError(f"launch {launch.name} does not load: {error}") from None
        if metadata["threads"] > launcher.max_threads:
            raise TooBigError(
                f"needs {metadata['threads']} threads, and its registers allow"
                f" {launcher.max_threads}"
            )
        return launcher

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def release_memory(self) -> None:
        # Returning memory to the card is slow, so a modest pool is kept for the next problem.
        if torch.cuda.memory_reserved(self._index) > self.target.memory // 8:
            torch.cuda.empty_cache()
        # Newer versions of torch keep 48 KB for every graph ever captured, until this is called.
        if empty_host_cache := getattr(torch._C, "_host_emptyCache", None):
            empty_host_cache()

    def buffer_sets(self, nbytes: int) -> int:
        wanted = min(max(math.ceil(_ROTATED_BYTES / nbytes), _MIN_SETS), _MAX_SETS)
        return max(1, min(wanted, self.target.memory // 16 // nbytes))

    def time(
        self,
        calls: Sequence[Call],
        arm_watchdog: Callable[[int], None],
        cutoff_us: float = math.inf,
    ) -> list[float]:
        arm_watchdog(2)
        if (first := self._time_steps([calls[0]] * 2))[0] > _SLOW_CALL_US:
            arm_watchdog(3)
            more = range(1, 3 if first[0] > cutoff_us else 4)
            return first + self._time_steps([calls[index % len(calls)] for index in more])
        sequence = list(calls) * math.ceil(_MIN_CALLS_PER_GRAPH / len(calls))
        arm_watchdog(len(sequence) * (_TIMINGS + 4))
        replay = self._as_one_step(sequence)
        # A lone call's time includes the host's, so only a graph can confirm a loser.
        if first[0] > cutoff_us:
            rough_us = self._time_steps([replay] * 2)[0] / len(sequence)
            if rough_us > cutoff_us:
                return [rough_us]
        return [step / len(sequence) for step in self._time_steps([replay] * (_TIMINGS + 1))]

    def _time_steps(self, steps: Sequence[Call]) -> list[float]:
        """The microseconds of each step but the first, which warms up and fills the queue."""
        events = [torch.cuda.Event(enable_timing=True) for _ in steps]
        for step, event in zip(steps, events, strict=True):
            step()
            event.record()
        self.synchronize()
        return [start.elapsed_time(end) * 1000 for start, end in itertools.pairwise(events)]

    def _as_one_step(self, sequence: Sequence[Call]) -> Call:
        """The calls as a CUDA graph, or as they are where no graph can hold them."""

        def call_all() -> None:
            for call in sequence:
                call()

        return _capture(call_all) or call_all


def _capture(call: Call) -> Call | None:
    """A graph's replay. None if the call waits for the device or ignores the current stream."""
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(torch.cuda.Stream()):
        warnings.simplefilter("always")
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            try:
                # An operation that waits then raises before it can spoil the capture.
                torch.cuda.set_sync_debug_mode("error")
                call()
            finally:
                torch.cuda.set_sync_debug_mode("default")
                graph.capture_end()
        except RuntimeError:
            return None
    is_empty = any("Graph is empty" in str(warning.message) for warning in caught)
    return None if is_empty else graph.replay


def _describe(index: int) -> Target:
    card = torch.cuda.get_device_properties(index)
    is_amd = torch.version.hip is not None
    versions = {
        "triton": _triton_version(),
        "torch": torch.__version__,
        "hip" if is_amd else "cuda": torch.version.hip or torch.version.cuda,
        **toolchain.custom_version("ptxas", toolchain.custom_ptxas()),
    }
    return Target(
        DeviceKind.GPU,
        card.name,
        card.gcnArchName.split(":")[0] if is_amd else f"sm_{card.major}{card.minor}",
        compute_units=card.multi_processor_count,
        shared_memory=getattr(card, "shared_memory_per_block_optin", 0) or 64 << 10,
        memory=card.total_memory,
        toolchain=" ".join(f"{name}={version}" for name, version in versions.items()),
    )


def _triton_version() -> str:
    """Read from its source, since Triton is slow to import."""
    spec = importlib.util.find_spec("triton")
    if not spec or not spec.origin:
        return "none"
    declared = re.search(r"__version__ = .([^'\"]+)", Path(spec.origin).read_text())
    return declared[1] if declared else "unknown"
