"""An auto-tuner for convolution kernels that validates every config it tries.

The names below are the whole public interface, with `convtune.torch`. Modules are private.
"""

import importlib
from types import ModuleType

from convtune.api import run, trials, tune
from convtune.case import Config
from convtune.errors import CompileError, ConvtuneError, InputError, UnavailableError
from convtune.launches import Kernel, Launch, Pointer, TensorMap, Workspace
from convtune.loading import Convolution, load
from convtune.problem import Axis, Direction, DType, Problem
from convtune.result import ProblemResult, Result
from convtune.solvers.base import Solver
from convtune.solvers.function import kernel
from convtune.target import Target
from convtune.trial import Fault, Status, Trial
from convtune.version import __version__

__all__ = [
    "Axis",
    "CompileError",
    "Config",
    "Convolution",
    "ConvtuneError",
    "DType",
    "Direction",
    "Fault",
    "InputError",
    "Kernel",
    "Launch",
    "Pointer",
    "Problem",
    "ProblemResult",
    "Result",
    "Solver",
    "Status",
    "Target",
    "TensorMap",
    "Trial",
    "UnavailableError",
    "Workspace",
    "__version__",
    "kernel",
    "load",
    "run",
    "trials",
    "tune",
]


def __getattr__(name: str) -> ModuleType:
    """`convtune.torch` loads on first use, since torch is slow to import and may be absent."""
    if name != "torch":
        raise AttributeError(f"module 'convtune' has no attribute {name!r}")
    return importlib.import_module("convtune.torch")
