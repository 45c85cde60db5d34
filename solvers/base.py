"""What every solver is: MIOpen's solver interface, in Python's words."""

import hashlib
import inspect
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from convtune.case import Config, Value
from convtune.launches import Kernel, OpaqueKernel
from convtune.problem import Problem
from convtune.target import DeviceKind, Target

_MOST_ENUMERATED = 100_000


class Solver(ABC):
    """A family of kernels. A subclass needs `name`, `devices`, `space` and `kernel`.

    Only `kernel` runs in a process of its own. The other methods run in the coordinator, so they
    should be quick and import no compiler.
    """

    name: str
    devices: Sequence[str]
    """Where the kernels run: `cpu`, `gpu`, and `interpreter` for plain Triton."""
    space: Mapping[str, Sequence[Value]]
    """Each parameter's values, which fix its type too. A `range` suits a wide integer."""
    exact: bool = True
    """False for an algorithm that rounds even on small integers, such as Winograd's."""
    is_implicit_gemm: bool = False
    """Whether MIOpen's `ConvMlirIgemm*` names and switches cover this solver."""

    def why_not_applicable(self, problem: Problem, target: Target) -> str | None:
        """Why no config suits the problem, or None. Device and types are already checked."""
        return None

    def priority(self, problem: Problem, target: Target) -> int:
        """This solver's share of a limited search. The highest one gives the problem's default."""
        return 1

    def default_config(self, problem: Problem, target: Target) -> Config:
        """A valid config, chosen without running anything."""
        first = {name: values[0] for name, values in self.space.items()}
        ranked = self.configs(problem, target)
        return next((c for c in ranked if not self.why_invalid(problem, c, target)), first)

    def configs(self, problem: Problem, target: Target) -> Iterable[Config]:
        """The configs to search, most promising first. Invalid ones are passed over.

        Unless overridden: the first values, then the rest of the space in a fixed, scattered
        order, so that a search cut short has still varied every parameter.
        """
        size = math.prod(map(len, self.space.values()))
        others = random.Random(0).sample(range(1, size), min(size - 1, _MOST_ENUMERATED))
        for index in itertools.chain([0], others):
            config = {}
            for name, values in self.space.items():
                index, position = divmod(index, len(values))
                config[name] = values[position]
            yield config

    def why_invalid(self, problem: Problem, config: Config, target: Target) -> str | None:
        """Why this config cannot be built, or None. Its values are known to lie in `space`."""
        return None

    @abstractmethod
    def kernel(self, problem: Problem, config: Config, target: Target) -> Kernel | OpaqueKernel:
        """The kernel for a valid config."""

    def source_files(self) -> Iterable[Path]:
        """The files whose change makes this solver's stored results stale."""
        for ancestor in type(self).__mro__:
            if issubclass(ancestor, Solver) and ancestor is not Solver:
                yield Path(inspect.getfile(ancestor))

    @cached_property
    def source_digest(self) -> str:
        digest = hashlib.sha256()
        for path in sorted({path.resolve() for path in self.source_files()}, key=lambda p: p.name):
            digest.update(path.read_bytes())
        return digest.hexdigest()[:16]

    def runs_on(self, kind: DeviceKind) -> bool:
        return kind in self.devices


def why_declined(solver: Solver, problem: Problem, target: Target) -> str | None:
    """Why a solver does not take a problem, its own reasons and the general ones."""
    if not solver.runs_on(target.kind):
        return f"it needs --device {' or '.join(solver.devices)}"
    return problem.why_unsupported() or solver.why_not_applicable(problem, target)


def why_rejected(solver: Solver, problem: Problem, config: Config, target: Target) -> str | None:
    """Why a config is invalid, the solver's own reasons and the general one."""
    for name, value in config.items():
        if value not in solver.space[name]:
            return f"{name}={value} is not among {describe_values(solver.space[name])}"
    return solver.why_invalid(problem, config, target)


def describe_values(values: Sequence[Value]) -> str:
    if isinstance(values, range) and values.step == 1:
        return f"{values[0]} to {values[-1]}"
    return ", ".join(str(int(value) if isinstance(value, bool) else value) for value in values)
