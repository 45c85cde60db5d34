"""Turns a candidate into a compiled program. It needs no device."""

import functools
import hashlib
from pathlib import Path

from convtune.drivers.devices import compiler_for, require_triton
from convtune.errors import CompileError, ConvtuneError, describe_exception
from convtune.launches import Binary, CompiledLaunch, Kernel, Launch, OpaqueKernel, Program
from convtune.settings import Settings
from convtune.solvers.base import Solver
from convtune.target import Target
from convtune.tuning.cache import KernelCache
from convtune.tuning.candidate import Candidate
from convtune.tuning.worker_main import deadline


def make_kernel(candidate: Candidate, solver: Solver, target: Target) -> Kernel | OpaqueKernel:
    if not candidate.solver.is_opaque:
        require_triton(target)
    try:
        kernel = solver.kernel(candidate.problem, dict(candidate.config), target)
    except ConvtuneError:
        raise
    except Exception as error:
        raise CompileError(f"the solver raised {describe_exception(error)}") from error
    if not isinstance(kernel, Kernel | OpaqueKernel):
        raise CompileError(f"the solver gave a {type(kernel).__name__}, not a convtune.Kernel")
    return kernel


class Builder:
    def __init__(self, target: Target, settings: Settings) -> None:
        self._target = target
        self._settings = settings
        self._cache = KernelCache()

    def build_in_time(self, candidate: Candidate) -> Program | None:
        """`build` for a worker process, which ends if it takes too long. None if it is opaque."""
        with deadline(self._settings.compile_timeout):
            kernel = make_kernel(candidate, candidate.solver.load(), self._target)
            return self.build(candidate, kernel) if isinstance(kernel, Kernel) else None

    def build(self, candidate: Candidate, kernel: Kernel) -> Program:
        launches = [
            CompiledLaunch(launch.name, self._binary(launch), launch.arguments, launch.grid)
            for launch in kernel.launches
        ]
        return Program(launches, kernel.workspaces)

    def _binary(self, launch: Launch) -> Binary:
        compiler = compiler_for(self._target)
        try:
            identity = _digest(str(compiler.__file__)) + compiler.identity(launch, self._target)
            if binary := self._cache.get(identity):
                return binary
            binary = compiler.compile_launch(launch, self._target)
        except ConvtuneError:
            raise
        except Exception as error:
            raise CompileError(f"launch {launch.name}: {describe_exception(error)}") from error
        self._cache.put(identity, binary)
        return binary


@functools.cache
def _digest(compiler_file: str) -> str:
    """Another release of convtune may drive the same compiler differently."""
    return hashlib.sha256(Path(compiler_file).read_bytes()).hexdigest()
