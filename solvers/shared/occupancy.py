"""How many thread blocks fit on one multiprocessor."""

from convtune.core.target import Target
from convtune.solvers.shared.arithmetic import round_up

WARPGROUP_WARPS = 4
RESIDENT_LIMITS = {
    "sm_75": (32, 16),
    "sm_80": (64, 32),
    "sm_86": (48, 16),
    "sm_87": (48, 16),
    "sm_89": (48, 24),
    "sm_90": (64, 32),
    "sm_100": (64, 32),
    "gfx90a": (32, 32),
    "gfx942": (32, 32),
}
"""Warps, and blocks. Another card is taken to be like sm_90."""
# On all of these, four schedulers each have 512 registers for a lane, given out eight at a time.
_SCHEDULERS, _REGISTERS_PER_LANE, _REGISTER_STEP = 4, 512, 8
_SHARED_STEP = 128
_RESERVED_SHARED = 1024
"""NVIDIA's driver keeps this much for each block, from Ampere on."""


def resident_blocks(warps: int, registers: int, shared: int, target: Target) -> tuple[int, str]:
    """Their number, and what keeps it from being more."""
    reserved = 0 if target.is_amd or target.arch == "sm_75" else _RESERVED_SHARED
    warps_of_scheduler = _REGISTERS_PER_LANE // round_up(max(registers, 1), _REGISTER_STEP)
    taken = round_up(shared, _SHARED_STEP) + reserved
    by_memory = (target.shared_memory + reserved) // max(taken, 1)
    by_resource = _blocks_by_resource(warps, warps_of_scheduler * _SCHEDULERS, by_memory, target)
    blocks = min(by_resource.values())
    return blocks, " and ".join(name for name, most in by_resource.items() if most == blocks)


def likely_resident_blocks(warps: int, registers: int, shared: int, target: Target) -> int:
    """For estimated needs, which are too rough to be rounded up in the card's steps."""
    warps_in_registers = _REGISTERS_PER_LANE * _SCHEDULERS // registers
    by_memory = target.shared_memory // max(shared, 1)
    return max(min(_blocks_by_resource(warps, warps_in_registers, by_memory, target).values()), 1)


def _blocks_by_resource(
    warps: int, warps_in_registers: int, by_memory: int, target: Target
) -> dict[str, int]:
    max_warps, max_blocks = RESIDENT_LIMITS.get(target.arch, RESIDENT_LIMITS["sm_90"])
    return {
        "warps": max_warps // warps,
        "blocks": max_blocks,
        "registers": warps_in_registers // warps,
        "shared memory": by_memory,
    }


def register_allowance(resident_warps: int) -> int:
    """The most registers that a thread may have, if so many warps are to be resident."""
    return _REGISTERS_PER_LANE * _SCHEDULERS // resident_warps // _REGISTER_STEP * _REGISTER_STEP
