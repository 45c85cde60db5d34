"""Thread blocks that run together and reach into each other's shared memory.

A block is a cluster of one until it declares a larger one. What it sends lands at some later time.
"""

import numpy as np

from tests.support.gluon_simulator_memory import Block, PatchTile, Scalar, poison, require

_VALUE_BYTES, _BARRIER_BYTES = 4, 8


class Cluster:
    def __init__(self, random):
        self.size, self.blocks, self.running = 1, [], None
        self._random = random

    @property
    def is_complete(self):
        return len(self.blocks) == self.size

    def run(self):
        """Until every role has ended, or waits for a block that has yet to start."""
        while steps := [(block, step) for block in self.blocks for step in block.possible_steps()]:
            self.running, step = self._random.choice(steps)
            self.running.take(step)
        require(not self.is_complete or not any(each.roles for each in self.blocks), "deadlock")


class ClusterOperations:
    """Stand-ins for those of `hopper/kernels/ptx.py`, as one block sees them."""

    NAMES = (
        "prefetch",
        "pause",
        "join_cluster",
        "declare_cluster",
        "declare_joins",
        "address_of",
        "load_windows",
        "view_patch",
        "send_fragments",
        "load_fragments",
    )

    def __init__(self, block):
        self._block, self._cluster = block, block.cluster
        self.joined_warps = 0
        self._addressed, self._received = None, {}

    def prefetch(self, memory, start, nbytes):
        require(start % 16 == nbytes % 16 == 0, "a prefetch is not 16-byte aligned")
        require(0 <= start < start + nbytes <= memory.memory.nbytes, "a prefetch leaves its buffer")

    def pause(self, cycles):
        self._block.pause_until(lambda: True)

    def declare_cluster(self, size):
        self._cluster.size = size

    def declare_joins(self, count, part_bytes, columns):
        self._block.joins = count, part_bytes, columns

    def view_patch(self, stage, start, pitch, row_bytes, is_right):
        return PatchTile(stage, start, pitch)

    def load_windows(self, source, corner, shifts, channel, barrier, buffer):
        self._block.tma_load(source, [*corner, channel], barrier, buffer, shifts)

    def join_cluster(self):
        self.joined_warps += self._block.role.warps
        self._block.pause_until(self._all_have_joined)

    def address_of(self, barrier):
        """Addresses count from the start of its allocation."""
        self._addressed = barrier.array.base
        return Scalar(barrier.array.ctypes.data - self._addressed.ctypes.data)

    def send_fragments(self, values, addresses, barrier, rank):
        require(addresses.max() < self._addressed.nbytes, "an address lies outside its buffer")
        require(self._all_have_joined(), "a block reaches beyond itself before it has joined")
        block = self._cluster.blocks[rank]
        require(block.roles, "a block is reached after its end")
        nth = next(n for n, each in enumerate(self._block.allocations) if each is self._addressed)
        (counter,) = block.allocations[nth][barrier // _BARRIER_BYTES]

        def land():
            received = block.operations._received
            require(not received.keys() & set(addresses.flat), "two sums are sent to one place")
            received.update(zip(addresses.flat, values.flat, strict=True))
            counter.signal(nbytes=-values.size * _VALUE_BYTES, is_remote=True)

        block.landings.append(land)

    def load_fragments(self, addresses, dtype):
        values = [self._received.get(address, poison(dtype)) for address in addresses.flat]
        return np.array(values, dtype).reshape(addresses.shape).view(Block)

    def _all_have_joined(self):
        blocks = self._cluster.blocks
        has_all = self._cluster.is_complete
        return has_all and all(each.operations.joined_warps == each.warps for each in blocks)
