"""Per-tag state as named arrays with one row per `Tag.slot`, and batching over those rows."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Self

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple


class ArrayTable(Struct, gc=False):
    """Named arrays, or nested tables, that share their first axis."""

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Return the rows of all `tables`, in order."""
        return cls(*map(np.concatenate, zip(*map(astuple, tables), strict=True)))

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        """Return `rows` of every field: views for a slice, and copies otherwise."""
        return type(self)(*[column[rows] for column in astuple(self)])

    def __setitem__(self, rows: np.ndarray | slice, source: Self) -> None:
        for column, values in zip(astuple(self), astuple(source), strict=True):
            column[rows] = values


class TagStateTable[T: ArrayTable]:
    """The state of every tag. `rows` has one row per slot, and grows on demand."""

    def __init__(self, initial: T) -> None:
        """`initial` has one row: the state of a new tag."""
        self._initial, self._capacity = initial, 1
        self.rows = initial[np.zeros(1, np.intp)]

    def reserve(self, slot_count: int) -> None:
        """Grow `rows` to at least `slot_count` rows. New rows have the initial state."""
        if slot_count > self._capacity:
            capacity = slot_count + slot_count // 4
            rows = self._initial[np.zeros(capacity, np.intp)]
            rows[: self._capacity] = self.rows
            self.rows, self._capacity = rows, capacity

    def reset(self, slot: int) -> None:
        """Give `slot` the initial state."""
        self.reserve(slot + 1)
        self.rows[slot : slot + 1] = self._initial

    def reindex_anchors(self, previous: Self, previous_indices: list[int]) -> None:
        """Copy the rows of `previous`, in which every field is tags × anchors × ….

        `previous_indices` has each anchor's index in `previous`. An anchor with −1 is new, and
        keeps the initial state.
        """
        self.reserve(previous._capacity)
        indices = np.array(previous_indices, np.intp)
        for column, source in zip(astuple(self.rows), astuple(previous.rows), strict=True):
            column[: len(source), indices >= 0] = source[:, indices[indices >= 0]]


def find_previous_indices[K: Hashable](keys: Sequence[K], previous_keys: Sequence[K]) -> list[int]:
    """Return the index of each of `keys` in `previous_keys`, or −1 if it is new."""
    indices = {key: index for index, key in enumerate(previous_keys)}
    return [indices.get(key, -1) for key in keys]


def split_by_unique_slot(slots: np.ndarray, max_batch_size: int) -> Iterator[np.ndarray]:
    """Yield batches of up to `max_batch_size` row indices, with no slot repeated in a batch.

    The rows of each of `slots` are yielded in their original order.
    """
    if len(slots) == 1:
        yield np.zeros(1, np.intp)
        return
    order = np.argsort(slots, kind="stable")
    occurrence = np.arange(len(slots)) - np.searchsorted(slots[order], slots[order])
    order, start = order[np.argsort(occurrence, kind="stable")], 0
    for end in np.bincount(occurrence).cumsum().tolist():
        yield from (
            order[offset : min(offset + max_batch_size, end)]
            for offset in range(start, end, max_batch_size)
        )
        start = end


def stack_rows(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Return `rows` as one array with a new first axis. A single row is not copied."""
    return rows[0][None] if len(rows) == 1 else np.array(rows)


def split_at_repeats(tags: Sequence[Hashable]) -> Iterator[slice]:
    """Yield the longest consecutive runs of rows in which none of `tags` repeats.

    Unlike `split_by_unique_slot`, this keeps the rows in order, so each run is a view.
    """
    start = 0
    seen: set[Hashable] = set()
    for row, tag in enumerate(tags):
        if tag in seen:
            yield slice(start, row)
            start, seen = row, set()
        seen.add(tag)
    yield slice(start, len(tags))
