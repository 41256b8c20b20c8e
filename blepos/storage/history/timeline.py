"""Assigns the service's entries their times in the history, when the wall clock may be wrong."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from blepos.storage.history.journal import JournalEntry
from blepos.storage.history.writer import HistoryWriter

MIN_PLAUSIBLE_TIME = 1_700_000_000  # 2023; a clock that reads less has not been set
CONFIRMATION_S = 86_400.0  # a clock that has run this long is assumed to have been right
SLEW_RATE = 0.1  # seconds of offset removed per second, once the clock is confirmed


class ClockStep(NamedTuple):
    """The wall clock was set forward by `step_s`, after which it read `time`."""

    time: float
    step_s: float


class Timeline:
    """Writes entries with `writer`, in segments that each use one setting of the wall clock.

    A step before the clock is confirmed is a correction, and moves the segment with it. A later
    step starts a new segment. If the clock is not set, or reads a time that is already recorded,
    the segment is offset to follow the stored visits, so that no visit is dropped.
    """

    def __init__(self, writer: HistoryWriter) -> None:
        self._writer = writer
        self._start_time: float | None = None  # of the segment, on the wall clock
        self._offset_s, self._free_until = 0.0, math.inf

    def to_history_time(self, time: float) -> float:
        """Return the time in the history for the wall clock's `time`."""
        if self._start_time is None:
            return time
        confirmed_s = max(time - self._start_time - CONFIRMATION_S, 0) * (time > MIN_PLAUSIBLE_TIME)
        return time + max(self._offset_s - SLEW_RATE * confirmed_s, 0)

    def write_entries(self, entries: Sequence[JournalEntry]) -> None:
        times = [time for entry in entries for span in entry.spans for time in span[1:3]]
        if self._start_time is None or self.to_history_time(max(times)) > self._free_until:
            start_time = min(times)
            self._start_segment(start_time, self._find_free_range(start_time))
        self._writer.write(list(map(self._offset_entry, entries)) if self._offset_s else entries)

    def apply_clock_step(self, step: ClockStep) -> None:
        """Move or end the segment. Every visit must have ended before `step`."""
        if self._start_time is None:
            return
        end_time = step.time - step.step_s
        duration_s = end_time - self._start_time
        if duration_s > CONFIRMATION_S and end_time > MIN_PLAUSIBLE_TIME:
            self._start_time = None
            return
        own_range = self._start_time + self._offset_s, self.to_history_time(end_time)
        start_time = self._start_time + step.step_s
        free_range = self._find_free_range(start_time, duration_s, own_range)
        self._writer.move_range(*own_range, free_range[0])
        self._start_segment(start_time, free_range)

    def _start_segment(self, start_time: float, free_range: tuple[float, float]) -> None:
        self._start_time, self._free_until = start_time, free_range[1]
        self._offset_s = free_range[0] - start_time

    def _find_free_range(
        self, start_time: float, duration_s: float = 0.0, own_range: tuple[float, float] = (1, 0)
    ) -> tuple[float, float]:
        """Return the range for a segment from `start_time` that now occupies `own_range`."""
        if start_time < MIN_PLAUSIBLE_TIME:
            is_placed = own_range[0] <= own_range[1]
            later_times = own_range[:1] if is_placed else self._writer.get_time_range()
            start_time = max([start_time, *later_times])
        return self._writer.find_free_range(start_time, duration_s, own_range)

    def _offset_entry(self, entry: JournalEntry) -> JournalEntry:
        convert = self.to_history_time
        return entry._replace(
            spans=[s._replace(start=convert(s.start), end=convert(s.end)) for s in entry.spans],
            points=[replace(point, time=convert(point.time)) for point in entry.points],
        )
