"""Gives each warp one role, and ends the warp with it.

Triton would send it back to a loop that hands out roles. That costs three barriers, and ptxas 12.8
can move a value that two roles share out of that loop, and then back into only one of them.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin

from convtune.solvers.hopper.kernels.ptx import end_warp
from convtune.solvers.shared.occupancy import WARPGROUP_WARPS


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
    role(*arguments)
    end_warp()
