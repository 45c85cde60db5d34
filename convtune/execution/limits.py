"""How long a launch may take, and how big a problem may be."""

from convtune.config.settings import Settings
from convtune.core.errors import UnavailableError
from convtune.core.problem import Problem
from convtune.core.target import DeviceKind, Target
from convtune.validation.memory import memory_needed

_MIN_TIMEOUT = 30.0
# FLOPs each second that even a poor kernel manages.
_SLOWEST = {DeviceKind.GPU: 1e10, DeviceKind.CPU: 1e8, DeviceKind.INTERPRETER: 1e5}


def launch_timeout(problem: Problem, target: Target, settings: Settings) -> float:
    work = max(problem.useful_flops, problem.nbytes)
    return settings.timeout or min(_MIN_TIMEOUT + round(work / _SLOWEST[target.kind]), 1e6)


def spare_bytes(problem: Problem, target: Target) -> int:
    """What validation may take to save time. It leaves most of the device to others."""
    return max(0, min(target.memory // 16, target.memory // 4 - _needed(problem, target)))


def require_room(problem: Problem, target: Target) -> None:
    needed = _needed(problem, target)
    if target.memory and needed > target.memory:
        tensors = ", ".join(f"{r} {_size(problem.tensor(r).nbytes)}" for r in ("x", "w", "y"))
        raise UnavailableError(
            f"too big for the device's memory: its tensors ({tensors}) and their validation need"
            f" {_size(needed)}, and {target.name} has {_size(target.memory)}"
        )


def _needed(problem: Problem, target: Target) -> int:
    return memory_needed(problem, on_host=target.kind is not DeviceKind.GPU)


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"
