"""Gives each warp one role, and ends the warp with it.

Triton would send it back to a loop that hands out roles, which costs three barriers.
"""

import re
from collections import Counter
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin

from convtune.solvers.hopper.kernels.ptx import ROLE_MARK, begin_role, end_warp
from convtune.solvers.shared.occupancy import WARPGROUP_WARPS

_WRITTEN = re.compile(r"^\s*(?:@\S+ )?[a-z][\w.:]*\s+(%rd?\d+),", re.MULTILINE)
_ARITHMETIC = re.compile(
    r"^\t(?:mov|add|and|or|shr|bfe|cvt)\.\S+\s+"
    r"(?P<target>%rd?\d+), (?P<source>%?\w+)(?:, -?\d+)*;\n",
    re.MULTILINE,
)
"""Of one value and numbers."""


@builtin
def run_roles(
    roles: Any, warps: Any, registers: Any, _semantic: Any = None, _generator: Any = None
) -> None:
    """As `gl.warp_specialize`. The warps with which Triton fills a warpgroup would never end."""
    spare = -sum(int(count) for count in warps) % WARPGROUP_WARPS
    idle_warps = [count for count in (1, 2) if count & spare]
    gl.warp_specialize(
        [(_play, (gl.constexpr(function), arguments)) for function, arguments in roles]
        + [(end_warp, ())] * len(idle_warps),
        [*warps, *idle_warps],
        [*registers, *[registers[-1]] * len(idle_warps)],
        _semantic=_semantic,
        _generator=_generator,
    )


@gluon.jit
def _play(role: gl.constexpr, arguments: gl.tuple) -> None:
    begin_role()
    role(*arguments)
    end_warp()


def separate_roles(ptx: str) -> str:
    """Has each role work out its own constant addresses in shared memory.

    LLVM works out once those that several roles need. If such a one is a matrix descriptor,
    ptxas 12.8 can then give it to only the first role, and garbage to the others.
    """
    writes = Counter(_WRITTEN.findall(ptx))
    addresses = {"global_smem": ""}
    for step in _ARITHMETIC.finditer(ptx):
        if step["source"] in addresses and writes[step["target"]] == 1:
            addresses[step["target"]] = step[0]
    return ptx.replace(ROLE_MARK.value, "".join(addresses.values()))
