"""A config of the implicit GEMM, with its fields typed."""

from dataclasses import dataclass
from functools import lru_cache

from convtune.case import Config
from convtune.problem import Direction, Problem, Role
from convtune.solvers.igemm.plan import Plan, make_plan


@dataclass(frozen=True)
class Tiling:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split_k: int = 1
    pack_a: int = 0
    """1 copies A (y for backward data, else x) to a channels-last workspace first."""
    pack_b: int = 0
    """Likewise B: y for backward weights, else w."""

    @classmethod
    def of(cls, config: Config) -> "Tiling":
        return cls(**{name: int(value) for name, value in config.items()})

    def packed_roles(self, problem: Problem) -> frozenset[Role]:
        a: Role = "y" if problem.direction is Direction.BWD else "x"
        b: Role = "y" if problem.direction is Direction.WRW else "w"
        return frozenset([a] * self.pack_a + [b] * self.pack_b)

    def plan(self, problem: Problem) -> Plan:
        blocks = (self.block_m, self.block_n, self.block_k)
        return _tiled_plan(problem, self.packed_roles(problem), blocks)


_untiled_plan = lru_cache(maxsize=16)(make_plan)


@lru_cache(maxsize=256)
def _tiled_plan(problem: Problem, packed: frozenset[Role], blocks: tuple[int, int, int]) -> Plan:
    return _untiled_plan(problem, packed).tiled(*blocks)
