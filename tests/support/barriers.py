"""Triton gives other values the memory of a barrier that it takes to be dead.

A card may write such a barrier back over them, unless it was never set up.
"""

import re

_VALUE = r"%[\w.]+"


def abandoned_barriers(ttgir):
    """The arrays in which barriers are set up, but which none of the kernel's roles holds."""
    before, roles = ttgir.decode().split("ttg.warp_specialize(", 1)
    default = roles.partition("partition0(")[0]
    array_of = dict(re.findall(rf"({_VALUE}) = ttg\.memdesc_index ({_VALUE})", before))
    set_up = {array_of[each] for each in re.findall(rf"init_barrier ({_VALUE})", before)}
    assert set_up
    held = {array_of.get(each, each) for each in re.findall(_VALUE, default)}
    return set_up - held
