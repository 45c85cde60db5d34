"""The workspace of the `stats` step. Its functions work element by element, for Gluon's sake too.

A channel's pixels are dealt into *shares*. Each has three moments: its pixels, their mean, and the
sum of their squared deviations from that. The workspace is blocks of channels, by moments, by
shares, by the channels of a block. So writers fill whole sectors, and the reader takes whole lines.
"""

from typing import Any

import triton
import triton.language as tl

from convtune.solvers.shared.arithmetic import round_up

BLOCK_CHANNELS = 8
_BLOCK = tl.constexpr(BLOCK_CHANNELS)


def workspace_elements(count: int, channels: int) -> int:
    return 3 * count * round_up(channels, BLOCK_CHANNELS)


@triton.jit
def locate_share(
    shares: tl.tensor, count: tl.constexpr, share: tl.tensor, channels: tl.tensor
) -> Any:
    """The pointers to its three moments. Each channel has `count` shares."""
    block = (channels // _BLOCK).to(tl.int64)
    pixels = shares + (block * (3 * count) + share) * _BLOCK + channels % _BLOCK
    return pixels, pixels + count * _BLOCK, pixels + 2 * count * _BLOCK


@triton.jit
def store_share(pointers: tl.tuple, moments: tl.tuple, exists: tl.tensor) -> None:
    pixels, mean, squares = moments
    tl.store(pointers[0], tl.cast(pixels, mean.dtype), exists)
    tl.store(pointers[1], mean, exists)
    tl.store(pointers[2], squares, exists)
