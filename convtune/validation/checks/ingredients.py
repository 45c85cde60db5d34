"""What a problem's checks are made from. Most change the exact set, and derive their reference."""

from collections.abc import Callable, Mapping
from functools import cached_property
from math import frexp

import numpy as np

from convtune.core.arrays import Array, Arrays
from convtune.core.problem import Problem
from convtune.validation import data
from convtune.validation.blocks import flat_blocks
from convtune.validation.bounds import Bounds, exact_bounds, inexact_margin, typical_size
from convtune.validation.check import Data
from convtune.validation.checks.tensors import Change, kept_axis, mapped, narrowed, result_axis
from convtune.validation.data_sets import EXACT, largest_magnitude, make_data_sets, moved_to
from convtune.validation.epilogue.steps import sums_problem

Operands = Mapping[str, Array]
Reference = Callable[[Problem, Operands, Arrays], Bounds]

_SMALL_FLOPS, _SMALL_BYTES = 10**8, 2**22


class Ingredients:
    def __init__(self, problem: Problem, seed: int, arrays: Arrays, reference: Arrays) -> None:
        self.whole, self.problem = problem, sums_problem(problem)
        """The checks are of the second, which may stop at the accumulator."""
        self.seed, self.arrays, self.xp = seed, arrays, arrays.xp
        self.roles: tuple[str, ...] = problem.factor_roles
        self.is_float = not problem.result.dtype.is_integer
        self.is_small = problem.useful_flops <= _SMALL_FLOPS and problem.nbytes <= _SMALL_BYTES
        """Whether a reference, or slow arithmetic on subnormals, costs next to nothing."""
        self._reference_arrays = reference
        self._basic = make_data_sets(problem, seed, arrays, reference)
        self._margins: dict[str, float] = {}
        self._largest_sum = largest_magnitude(problem) ** 2 * problem.reduction_length

    def basic(self, name: str) -> Data:
        """One of `BASIC_SETS`."""
        operands, bounds = self._basic[name]
        if name not in self._margins:
            size = typical_size(self.problem, operands, bounds.expected, self.arrays)
            self._margins[name] = inexact_margin(self.problem, size, self.problem.reduction_length)
        return Data(operands, bounds, self._margins[name])

    @cached_property
    def integers(self) -> Data:
        """The exact set, thinned if fp32 could not hold its sums with every term positive."""
        exact = self.basic(EXACT)
        return exact if self._largest_sum < 2**24 else self.solved(self.thinned(exact.operands))

    @cached_property
    def absolute_sums(self) -> tuple[Array, int]:
        """The result of `integers` without their signs, over 2 ** the number so as to fit fp16."""
        exponent = max(0, min(self._largest_sum, 2**24).bit_length() - 15) * self.is_float
        scales = {self.roles[0]: 2.0**-exponent, self.roles[1]: 1.0}
        operands = self.each(self.integers, lambda role: lambda v, _: abs(v) * scales[role])
        return self.reference(operands).expected, exponent

    @cached_property
    def sum_bits(self) -> int:
        """The largest of the absolute sums is under 2 ** this, and at least half of that."""
        sums, exponent = self.absolute_sums
        peak = max(float(sums[block].max()) for block in flat_blocks(len(sums), self.arrays))
        return frexp(peak)[1] + exponent

    def other(self, role: str) -> str:
        return self.roles[1] if role == self.roles[0] else self.roles[0]

    def mapped(self, role: str, flat: Array, change: Change) -> Array:
        return mapped(self.problem.tensor(role), flat, change, self.arrays)

    def changed(self, source: Data, role: str, change: Change) -> dict[str, Array]:
        return {**source.operands, role: self.mapped(role, source.operands[role], change)}

    def each(self, source: Data, change_of: Callable[[str], Change]) -> dict[str, Array]:
        return {r: self.mapped(r, source.operands[r], change_of(r)) for r in self.roles}

    def result(self, flat: Array, change: Change) -> Bounds:
        """Exactly another result, changed."""
        return Bounds.exactly(self.mapped(self.problem.result_role, flat, change))

    def zeros(self, role: str) -> Array:
        tensor = self.problem.tensor(role)
        return self.arrays.zeros((tensor.numel,), tensor.dtype)

    def thinned(self, operands: Operands) -> dict[str, Array]:
        role = data.thinned_role(self.problem)
        thin = data.thinned(self.problem, operands[role], f"{self.seed}/thinned", self.arrays)
        return {**operands, role: thin}

    def reference(self, operands: Operands, compute: Reference = exact_bounds) -> Bounds:
        return self._reference_of(self.problem, operands, compute)

    def amended(
        self,
        before: Array,
        operands: Operands,
        role: str,
        span: slice,
        compute: Reference = exact_bounds,
    ) -> Bounds:
        """`reference`, if the result was `before` until `role` changed within a `kept_span`."""
        problem, part = self.problem, narrowed(self.problem, role, span)
        letters = {role: kept_axis(problem, role), problem.result_role: result_axis(problem, role)}

        def within(name: str, flat: Array) -> Array:
            tensor = problem.tensor(name)
            earlier_axes = [slice(None)] * tensor.layout.index(letters[name])
            return flat.reshape(tensor.stored_shape)[*earlier_axes, span]

        def cut(name: str) -> Array:
            tensor = part.tensor(name)
            flat = self.arrays.empty(tensor.numel, tensor.dtype)
            flat.reshape(tensor.stored_shape)[...] = within(name, operands[name])
            return flat

        def pasted(flat: Array) -> Array:
            whole = self.arrays.copy(before)
            within(problem.result_role, whole)[...] = flat.reshape(part.result.stored_shape)
            return whole

        parts = {name: cut(name) if name in letters else each for name, each in operands.items()}
        return self._reference_of(part, parts, compute).each(pasted)

    def _reference_of(self, problem: Problem, operands: Operands, compute: Reference) -> Bounds:
        there = moved_to(self._reference_arrays, self.arrays, list(operands.values()))
        bounds = compute(problem, dict(zip(operands, there, strict=True)), self._reference_arrays)
        return Bounds(*moved_to(self.arrays, self._reference_arrays, bounds))

    def solved(self, operands: Operands, bounds: Bounds | None = None) -> Data:
        """For operands whose sums are exact in any order, and no larger than the exact set's."""
        # Zeros can leave an operand with one sign, which a transform concentrates.
        return Data(operands, bounds or self.reference(operands), 2 * self.basic(EXACT).margin)

    def draws(self, stream: str, count: int) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
        """From 0 up to 1, on the host."""
        hashes = data.hashed(np.arange(count), f"{self.seed}/{stream}")
        return np.asarray(hashes % 2**53 / 2**53)
