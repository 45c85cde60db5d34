"""Which pixel meets which tap, worked out on the host so that a kernel is straight-line code.

A thread computes a strip of neighbouring columns, and walks down a band of rows. The *source* is
the image that it reads, and the *target* the image at the filter's other end: x and y, except in
backward data, where they change places.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from convtune.core.problem import Axis
from convtune.solvers.shared.phases import outputs_by_tap


class Link(NamedTuple):
    target: int
    source: int
    tap: int


@dataclass(frozen=True)
class Strip:
    """Neighbouring target pixels on one axis, and the source pixels that they need."""

    targets: int
    advance: int
    """Source pixels from one strip to the next. A link counts its source from the strip's start."""
    links: tuple[Link, ...]
    stands_alone: bool = False
    """Walking down rows, whether a step loads all that its targets need, and leaves none live."""

    @cached_property
    def sources(self) -> tuple[int, ...]:
        return tuple(sorted({link.source for link in self.links}))

    @property
    def span(self) -> int:
        return self.sources[-1] - self.sources[0] + 1

    @property
    def _step_span(self) -> int:
        return self.span if self.stands_alone else self.advance

    @property
    def lifetime(self) -> int:
        """Walking down rows, the number of steps whose sources reach any one target."""
        return (self.span - 1) // self._step_span + 1

    def age(self, link: Link) -> int:
        """Walking down rows, which of its target's steps a link belongs to."""
        return (link.source - self.sources[0]) // self._step_span

    def step_source(self, link: Link) -> int:
        """Walking down rows, which of its step's rows a link reads."""
        return (link.source - self.sources[0]) % self._step_span

    @cached_property
    def step_sources(self) -> tuple[int, ...]:
        return tuple(sorted({self.step_source(link) for link in self.links}))

    def slot(self, link: Link) -> int:
        """Walking down rows, a link's place among the live target rows, the oldest first."""
        return (self.lifetime - 1 - self.age(link)) * self.targets + link.target


@lru_cache(maxsize=256)
def strip_of(axis: Axis, length: int, is_backward: bool) -> Strip:
    """The strip that covers `length` pixels of y."""
    if is_backward:
        targets = length * axis.stride
        links = [
            Link(target, source, tap)
            for target in range(targets)
            for tap, source in outputs_by_tap(axis, target).items()
        ]
        return Strip(targets, length, tuple(links))
    links = [
        Link(target, target * axis.stride + tap * axis.dilation - axis.pad_before, tap)
        for target in range(length)
        for tap in range(axis.filter)
    ]
    return Strip(length, length * axis.stride, tuple(links))


@lru_cache(maxsize=256)
def lone_strip_of(axis: Axis, length: int, is_backward: bool) -> Strip:
    """Likewise, standing alone. If it covers the axis, it leaves out the products of padding."""
    strip = strip_of(axis, length, is_backward)
    sources, targets = (axis.out, axis.size) if is_backward else (axis.size, axis.out)
    real = tuple(
        link for link in strip.links if 0 <= link.source < sources and link.target < targets
    )
    links = real if real and strip.targets >= targets else strip.links
    return replace(strip, links=links, stands_alone=True)


def step_links(rows: Strip, columns: Strip, filter_width: int) -> list[Link]:
    """One step's products. Live targets, loaded sources and taps are each numbered row by row."""
    column_places = {source: place for place, source in enumerate(columns.sources)}
    return [
        Link(
            rows.slot(row) * columns.targets + column.target,
            rows.step_sources.index(rows.step_source(row)) * len(column_places)
            + column_places[column.source],
            row.tap * filter_width + column.tap,
        )
        for row in rows.links
        for column in columns.links
    ]
