"""The base of the solvers whose planning takes a config as a dataclass."""

import inspect
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from convtune.core.case import Config, Value
from convtune.core.launches import Kernel
from convtune.core.problem import Problem
from convtune.core.target import Target
from convtune.solvers.base import Solver

Typed = TypeVar("Typed")


class InvalidConfigError(Exception):
    """Raised while a config is planned. Its message is the reason."""


def space_of(**values: Sequence[Value]) -> Mapping[str, Sequence[Value]]:
    return MappingProxyType(values)


class TypedSolver(Generic[Typed], Solver):
    config_type: type[Typed]
    """It has a field for each parameter of `space`, and for each of `fixed_fields`."""

    @abstractmethod
    def ranked(self, problem: Problem, target: Target) -> Iterable[Typed]: ...

    @abstractmethod
    def why_unbuildable(self, problem: Problem, config: Typed, target: Target) -> str | None: ...

    @abstractmethod
    def build(self, problem: Problem, config: Typed, target: Target) -> Kernel: ...

    def takes_epilogue(self, epilogue: tuple[str, ...]) -> bool:
        return True

    def ranks_reliably(self, problem: Problem) -> bool:
        """Whether the winner of all solvers is nearly sure to be among its first few configs."""
        return False

    def fixed_fields(self, problem: Problem) -> Mapping[str, Any]:
        return {}

    def typed(self, problem: Problem, config: Config) -> Typed:
        return self.config_type(**config, **self.fixed_fields(problem))

    def configs(self, problem: Problem, target: Target) -> Iterable[Config]:
        types = {name: type(values[0]) for name, values in self.space.items()}
        for config in self.ranked(problem, target):
            yield {name: kind(getattr(config, name)) for name, kind in types.items()}

    def why_invalid(self, problem: Problem, config: Config, target: Target) -> str | None:
        return self.why_unbuildable(problem, self.typed(problem, config), target)

    def kernel(self, problem: Problem, config: Config, target: Target) -> Kernel:
        return self.build(problem, self.typed(problem, config), target)

    def source_files(self) -> Iterable[Path]:
        # Any of them may end with `igemm`'s repair and statistics.
        shared = Path(__file__).parent
        folders = (Path(inspect.getfile(type(self))).parent, shared, shared.with_name("igemm"))
        return [path for folder in folders for path in sorted(folder.rglob("*.py"))]
