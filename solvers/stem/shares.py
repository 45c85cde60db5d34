"""Which steps a program takes, and where their elements lie in y."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from convtune.solvers.shared.gluon import across, down
from convtune.solvers.stem.layouts import COLUMNS, y_layout


class Share(NamedTuple):
    """A run of steps, which may pass from one strip into the next, for one block of filters."""

    number: gl.tensor
    first_filter: gl.tensor
    first_step: gl.tensor
    end_step: gl.tensor
    first_strip: gl.tensor
    end_strip: gl.tensor


@gluon.jit
def find_share(plan: gl.constexpr) -> Share:
    number = gl.program_id(0) // plan.filter_blocks
    first = (number.to(gl.int64) * plan.steps // plan.shares).to(gl.int32)
    end = ((number + 1).to(gl.int64) * plan.steps // plan.shares).to(gl.int32)
    return Share(
        number,
        gl.program_id(0) % plan.filter_blocks * plan.block_n,
        first,
        end,
        first // plan.height.out,
        gl.cdiv(end, plan.height.out),
    )


@gluon.jit
def rows_of_strip(share: Share, strip: gl.tensor, plan: gl.constexpr) -> Any:
    """The first and the end of those that belong to the share."""
    top = strip * plan.height.out
    return gl.maximum(share.first_step - top, 0), gl.minimum(share.end_step - top, plan.height.out)


@gluon.jit
def locate_y(share: Share, strip: gl.tensor, plan: gl.constexpr) -> Any:
    """The offsets of a strip's row 0, columns by filters, and which of them exist."""
    layout: gl.constexpr = y_layout(plan)
    column = strip * COLUMNS + down(COLUMNS, layout)
    filter = share.first_filter + across(plan.block_n, layout)
    pixel = column // plan.width.out * plan.y.outer + column % plan.width.out * plan.y.column
    return pixel + filter * plan.y.channel, (column < plan.columns) & (filter < plan.filters)
