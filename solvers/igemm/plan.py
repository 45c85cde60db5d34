"""Fits a contraction to tensors and a tile: the order of its digits, and their padding."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from convtune.core.problem import Direction, Problem, Role, Tensor
from convtune.solvers.igemm.contraction import GROUP, IMAGE, Contraction, Operand, contraction_of
from convtune.solvers.igemm.indexing import (
    VECTOR_BYTES,
    Access,
    Affine,
    Digits,
    Formula,
    Index,
    Matrices,
    vector_length,
)
from convtune.solvers.shared.arithmetic import next_power_of_2, round_up
from convtune.solvers.shared.card import NARROWEST_ASYNC_COPY

# How much longer the reduction may grow in return for a main loop without divisions.
_PADDING_ALLOWANCE = 1.1
_USUAL_BLOCK_K = 32


def packed(problem: Problem, role: Role) -> Tensor:
    """A tensor's copy with channels last, padded with zeros so that vector loads can read it."""
    tensor = problem.tensor(role)
    itemsize = tensor.dtype.itemsize
    nbytes = max(tensor.size("C") * itemsize, NARROWEST_ASYNC_COPY)
    channels = min(next_power_of_2(nbytes), round_up(nbytes, VECTOR_BYTES)) // itemsize
    layout = f"GN{problem.spatial}C" if role == "w" else f"N{problem.spatial}GC"
    return Tensor(tensor.dtype, layout, {**tensor.sizes, "C": channels})


@dataclass(frozen=True)
class Plan:
    contraction: Contraction
    tensors: Mapping[Role, Tensor]
    """As the main kernel sees them, so packed ones in place of their originals."""
    batch: Index
    m: Index
    n: Index
    k: Index

    @cached_property
    def a(self) -> Access:
        """Zero wherever B is zero for want of a term, or an infinity in A would make a NaN."""
        a, landing = self.contraction.a, self.contraction.landing
        if self.skips_taps:
            landing = tuple(
                each for each in landing if each[0].steps.keys().isdisjoint(self.k.digits)
            )
        padding = [
            (Affine({name: 1}), radix)
            for name, radix in self.contraction.k.items()
            if name not in a.coordinates["C"].steps
        ]
        return self._access(replace(a, conditions=(*landing, *padding)), self.m, self.k)

    @cached_property
    def b(self) -> Access:
        return self._access(self.contraction.b, self.k, self.n)

    @cached_property
    def c(self) -> Access:
        return self._access(self.contraction.c, self.m, self.n)

    @property
    def channel(self) -> Formula:
        """Which of the result's channels, counted over all groups, an element of C belongs to."""
        c = self.contraction.c
        steps = {GROUP: self.tensors[c.role].size("C"), **c.coordinates["C"].steps}
        return Matrices(self.batch, self.m, self.n).formula(Affine(steps))

    def _access(self, operand: Operand, rows: Index, columns: Index) -> Access:
        matrices = Matrices(self.batch, rows, columns)
        return matrices.access(self.tensors[operand.role], operand.coordinates, operand.conditions)

    @cached_property
    def vector_lengths(self) -> tuple[int, int]:
        """The elements that one instruction loads of A, and of B."""
        itemsize = self.tensors[self.contraction.a.role].dtype.itemsize
        of_a, of_b = (
            max(vector_length(access, side, itemsize) for side in ("rows", "columns"))
            for access in (self.a, self.b)
        )
        return of_a, of_b

    @property
    def tiles(self) -> int:
        return self.batch.size * self.m.blocks * self.n.blocks

    @property
    def skips_taps(self) -> bool:
        """Whether each block of `k` lies under one tap, so that a phase can pass over it."""
        *_, channels = self.k.digits.values()
        in_order = list(self.k.digits) == list(self.contraction.k)
        return bool(self.contraction.phase_taps) and in_order and channels % self.k.block == 0

    @property
    def mean_steps(self) -> float:
        return self.k.blocks * (self.contraction.live_share if self.skips_taps else 1)

    def tiled(self, block_m: int, block_n: int, block_k: int) -> "Plan":
        m, n = Index(self.m.digits, block_m), Index(self.n.digits, block_n)
        flat = replace(self, m=m, n=n, k=Index(self.k.digits, block_k))
        *_, (innermost, radix) = self.k.digits.items()
        if radix % block_k == 0:
            return flat
        padded_digits = {**self.k.digits, innermost: round_up(radix, block_k)}
        padded = replace(flat, k=Index(padded_digits, block_k))
        if padded.mean_steps > flat.mean_steps * _PADDING_ALLOWANCE:
            return flat
        # Padding can cut a run of memory that spanned several digits.
        return padded if prod(padded.vector_lengths) >= prod(flat.vector_lengths) else flat


def make_plan(problem: Problem, packed_roles: frozenset[Role], may_pad_phases: bool = True) -> Plan:
    """A plan whose blocks are single elements, to be `tiled`."""
    contraction = contraction_of(problem, may_pad_phases)
    tensors = {
        role: packed(problem, role) if role in packed_roles else problem.tensor(role)
        for role in (*problem.factor_roles, problem.result_role)
    }
    # A channel digit runs on through the zeros that pad a packed operand.
    radices: dict[str, int] = {}
    for operand in (contraction.a, contraction.b):
        (channel,) = operand.coordinates["C"].steps
        radices[channel] = max(radices.get(channel, 0), tensors[operand.role].size("C"))
    batch, m, n, k = (
        Index({name: radices.get(name, radix) for name, radix in digits.items()})
        for digits in (contraction.batch, contraction.m, contraction.n, contraction.k)
    )
    natural = Plan(contraction, tensors, batch, m, n, k)
    # The first of equals wins.
    return max(_orders(problem, natural), key=lambda plan: prod(plan.vector_lengths))


def _orders(problem: Problem, plan: Plan) -> list[Plan]:
    a = plan.contraction.a
    m, k = (Index(_as_stored(index.digits, a, plan.tensors[a.role])) for index in (plan.m, plan.k))
    orders = [plan, replace(plan, m=m), replace(plan, k=k), replace(plan, m=m, k=k)]
    channels_last = all(
        plan.tensors[role].stride("C") == 1 and plan.tensors[role].size("C") > 1
        for role in problem.factor_roles
    )
    formulas = (plan.a.offset, *(bound.formula for bound in plan.a.bounds))
    divides = any(term.divisor > 1 or term.modulus for f in formulas for term in f.columns)
    if (
        problem.direction is Direction.WRW
        and channels_last
        and divides
        and problem.batch % _USUAL_BLOCK_K == 0
    ):
        # A block of images at one pixel needs no division, and one bounds check.
        pixels = {name: radix for name, radix in plan.k.digits.items() if name != IMAGE}
        orders.insert(0, replace(plan, k=Index(pixels | {IMAGE: problem.batch})))
    return orders


def _as_stored(digits: Digits, operand: Operand, tensor: Tensor) -> Digits:
    def place(name: str) -> int:
        letters = [letter for letter, value in operand.coordinates.items() if name in value.steps]
        return tensor.layout.index(letters[0])

    return {name: digits[name] for name in sorted(digits, key=place)}
