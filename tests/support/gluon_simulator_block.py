"""One simulated thread block: its roles, barriers and asynchronous units.

Roles run one at a time in a random order. Whatever is asynchronous on a card is as unkind as it
may be: a load spoils its buffer at once and lands at some later time, and products and stores read
shared memory only when they are waited for. So a missing wait gives NaN or a wrong sum.
"""

import threading
from collections import deque

import numpy as np

from convtune.core.dtypes import MAX_NARROW_TERMS
from tests.support.gluon_simulator_cluster import ClusterOperations
from tests.support.gluon_simulator_memory import (
    Block,
    Shared,
    load_matrices,
    poison,
    require,
    store_vectors,
)

_WARPGROUP = 4


class Barrier:
    def __init__(self, arrivals):
        self.arrivals = self.missing = arrivals
        self.bytes_due = self.parity = 0

    def signal(self, arrivals=0, nbytes=0, is_remote=False):
        self.missing -= arrivals
        self.bytes_due += nbytes
        # Only another block's bytes may come before they are expected.
        bytes_fit = self.bytes_due >= 0 or (is_remote and self.missing > 0)
        require(self.missing >= 0 and bytes_fit, "a barrier is signalled too often")
        if self.missing == self.bytes_due == 0:
            self.missing, self.parity = self.arrivals, 1 - self.parity


class Accumulator:
    def __init__(self, total):
        self.total = total
        self.running = 0
        self.narrow_terms = getattr(total, "narrow_terms", 0)

    def finished(self):
        values = self.total.view(Block)
        values.narrow_terms = self.narrow_terms
        return values


class Role:
    def __init__(self, warps=_WARPGROUP):
        self.warps = warps
        self.resume = threading.Semaphore(0)
        self.is_ready = lambda: True
        self.products, self.stores, self.joining = deque(), deque(), []
        self.copies, self.copy_groups = [], deque()
        self.may_touch_memory = False


class ThreadBlock:
    def __init__(self, program, cluster, overlaps_previous_launch):
        self.program, self.cluster = program, cluster
        self.allocations, self.roles, self.landings = [], [], []
        self.warps, self.waited_first, self.joins = 0, True, (1, 0, None)
        self.role = Role()
        self.operations = ClusterOperations(self)
        self._overlaps = overlaps_previous_launch
        self._paused = threading.Semaphore(0)
        self._errors = []
        cluster.blocks.append(self)
        cluster.running = self

    @property
    def shared_bytes(self):
        return sum(each.nbytes for each in self.allocations)

    def allocate_shared_memory(self, dtype, shape, layout, value=None):
        if value is None:
            value = poison(dtype)
        self.allocations.append(np.full(shape, value, object if dtype is np.int64 else dtype))
        return Shared(self.allocations[-1])

    def run_roles(self, functions_and_arguments, warps, registers):
        require(len(warps) == len(registers) == len(functions_and_arguments) - 1, "roles differ")

        def play(role, function, arguments):
            role.resume.acquire()
            try:
                function(*arguments)
                require(not role.stores, "a role ends while its stores still read shared memory")
                is_last = self.roles == [role]
                require(not (is_last and self.landings), "the block ends while loads are in flight")
            except Exception as error:
                self._errors.append(error)
            self.roles.remove(role)
            self._paused.release()

        self.warps = _WARPGROUP + sum(warps)
        for (function, arguments), count in zip(
            functions_and_arguments, [_WARPGROUP, *warps], strict=True
        ):
            self.roles.append(Role(count))
            threading.Thread(
                target=play, args=(self.roles[-1], function, arguments), daemon=True
            ).start()
        self.cluster.run()

    def possible_steps(self):
        return [role for role in self.roles if role.is_ready()] + self.landings

    def take(self, step):
        if isinstance(step, Role):
            self.role = step
            step.resume.release()
            self._paused.acquire()
            if self._errors:
                raise self._errors[0]
        else:
            self.landings.remove(step)
            step()

    def pause_until(self, is_ready):
        role = self.role
        role.is_ready = is_ready
        self._paused.release()
        role.resume.acquire()

    def init(self, barrier, count):
        barrier.array[0] = Barrier(count)

    def expect(self, barrier, nbytes):
        barrier.array[0].signal(1, nbytes)

    def arrive(self, barrier, pred=True):
        if pred:
            barrier.array[0].signal(1)
            self.pause_until(lambda: True)

    def wait(self, barrier, parity, pred=True):
        self.pause_until(lambda: not pred or barrier.array[0].parity != parity)

    def gdc_wait(self):
        self.role.may_touch_memory = True

    def _touch_memory(self):
        self.waited_first &= self.role.may_touch_memory
        allowed = self.waited_first or not self._overlaps
        require(allowed, "memory is touched while the previous launch may still be running")

    def load(self, pointers, mask=True, other=None, cache_modifier=""):
        self._touch_memory()
        return pointers.load(mask, poison(pointers.element_ty) if other is None else other)

    def store(self, pointers, values, mask=(True,)):
        self._touch_memory()
        pointers.store(values, mask)

    def atomic_add(self, pointer, value, sem):
        return self._atomically(pointer, lambda found: found + value)

    def atomic_xchg(self, pointer, value, sem):
        return self._atomically(pointer, lambda found: value)

    def atomic_cas(self, pointer, expected, value, sem):
        return self._atomically(pointer, lambda found: value if found == expected else found)

    def _atomically(self, pointer, change):
        self._touch_memory()
        self.pause_until(lambda: True)
        return pointer.exchange(change)

    def tma_load(self, descriptor, corner, barrier, buffer, shifts=()):
        values = self.load(*descriptor.box_at(corner, shifts), other=0)
        buffer = buffer.stretched(values.shape) if descriptor.view.declared_box else buffer
        buffer.store(poison(buffer.dtype))

        def land():
            buffer.store(values)
            barrier.array[0].signal(nbytes=-values.nbytes)

        self.landings.append(land)

    def tma_store(self, descriptor, corner, buffer):
        self._touch_memory()
        require(min(corner) >= 0, "a store starts before its tensor")
        self.role.stores.append((*descriptor.box_at(corner), buffer))

    def store_wait(self, left_running):
        while len(self.role.stores) > left_running:
            pointers, inside, buffer = self.role.stores.popleft()
            pointers.store(buffer.array, inside)

    def async_load(self, buffer, pointers, mask):
        pending = [each for group in self.role.copy_groups for each, _ in group]
        is_free = not any(np.shares_memory(buffer.array, each.array) for each in pending)
        require(is_free, "two copies race for one buffer")
        self.role.copies.append((buffer, self.load(pointers, mask, other=0)))
        buffer.store(poison(buffer.dtype))

    def commit_group(self):
        self.role.copy_groups.append(self.role.copies)
        self.role.copies = []

    def wait_group(self, left_running):
        while len(self.role.copy_groups) > left_running:
            for buffer, values in self.role.copy_groups.popleft():
                buffer.store(values)

    def mbarrier_arrive(self, barrier):
        """The barrier also waits for the role's copies."""
        copies, self.role.copies = self.role.copies, []
        barrier.array[0].signal(-1)

        def land():
            for buffer, values in copies:
                buffer.store(values)
            barrier.array[0].signal(1)

        self.landings.append(land)

    def inline_assembly(self, text, constraints, operands, *arguments, **named):
        if "prefetch" in text:
            return operands[0].load(operands[1], 0)
        if text.startswith("prmt"):
            values, selectors = operands
            return values[np.arange(len(values)) ^ (selectors[:, 0] == 0x1032)]
        if "global_smem" not in text:
            assert text.startswith("mov")
            return operands[0]
        memory = max(self.allocations, key=lambda each: each.nbytes).reshape(-1)
        if "ldmatrix" in text:
            return load_matrices(memory, *operands, ".trans" in text)
        return store_vectors(memory, *operands)

    def warpgroup_mma_init(self, value):
        return value if isinstance(value, Accumulator) else Accumulator(value)

    def warpgroup_mma(self, left, right, accumulator, is_async, use_acc=True):
        accumulator = self.warpgroup_mma_init(accumulator)
        accumulator.running += 1
        if right.dtype.itemsize == 1:
            strides = left.array.strides[1], right.array.strides[0]
            require(strides == (1, 1), "8-bit operands do not have the summed axis fastest")
        if right.dtype.name.startswith("float8"):
            # Zeros, such as padding, cost a narrow sum nothing.
            terms = np.count_nonzero(right.array.astype(np.float32), axis=0).max()
            accumulator.narrow_terms = terms + (accumulator.narrow_terms if use_acc else 0)
            require(accumulator.narrow_terms <= MAX_NARROW_TERMS, "a narrow sum is too long")
        self.role.products.append((left, right, self._join(left, right), accumulator, use_acc))
        return accumulator

    def _join(self, left, right):
        """How many of its columns a card multiplies. It sees only a run's first operands."""
        count, part_bytes, columns = self.joins
        if columns is None:
            return right.shape[1]
        run = self.role.joining
        run.append((left.address, right.address - len(run) * part_bytes))
        require(run[-1] == run[0], "joined products do not lie end to end")
        self.role.joining = run if len(run) < count else []
        return columns - (len(run) - 1) * right.shape[1]

    @np.errstate(invalid="ignore")
    def warpgroup_mma_wait(self, left_running, deps):
        """An accumulator that is still running stays opaque, so reading it fails."""
        require(not self.role.joining, "a wait comes between joined products")
        while len(self.role.products) > left_running * self.joins[0]:
            left, right, columns, accumulator, use_acc = self.role.products.popleft()
            left = left.array if isinstance(left, Shared) else left
            dtype = accumulator.total.dtype
            product = left.astype(dtype) @ right.array.astype(dtype)
            product[:, columns:] = 0
            accumulator.total = accumulator.total + product if use_acc else product
            accumulator.running -= 1
        results = [each if each.running else each.finished() for each in deps]
        return results[0] if len(results) == 1 else results
