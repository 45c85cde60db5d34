"""Keeps the data that every config meets, since making it costs more than launching on it."""

from collections.abc import Hashable

from convtune.validation.check import DataSet


class Shelf:
    def __init__(self, nbytes: int = 0) -> None:
        self.data_sets: dict[Hashable, DataSet] = {}
        self._room = nbytes
        self._held: set[int] = set()

    def offer(self, label: Hashable, data_set: DataSet) -> None:
        """Takes it if there is room. An array that several sets share counts once."""
        arrays = [*data_set.operands.values(), *data_set.bounds, *(data_set.sums or ())]
        arrays += [] if data_set.leftovers is None else [data_set.leftovers]
        new = {id(each): each.nbytes for each in arrays if id(each) not in self._held}
        if sum(new.values()) <= self._room:
            self._room -= sum(new.values())
            self._held.update(new)
            self.data_sets[label] = data_set
