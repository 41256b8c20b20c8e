"""Splits a stream of reports into segments, each a few minutes of one tag's readings."""

import math
import struct
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec import Struct

from blepos.core.liveness import AnchorLiveness
from blepos.core.records import CLOCK_RESET_S, MAX_VALID_RSSI_DBM, Input, Report, Status
from blepos.core.site import MAX_ANCHORS
from firmware_protocol import NOT_HEARD_DBM

SEGMENT_DURATION_S = 120.0  # long enough for a zone transition and some time in both zones
MAX_OPEN_READINGS = 200_000  # bounds memory use: with many tags, segments are shorter
_MIN_SEGMENT_DURATION_S = 5.0  # excludes transient devices

READING_DTYPE = np.dtype(
    [("after_s", "<f4"), ("anchor", "<u2"), ("antenna", "u1"), ("channel", "u1"), ("dbm", "<f2")]
)
_pack_reading = struct.Struct("<fHBBe").pack


class Segment(Struct, frozen=True):
    """One tag's readings over a few minutes. The fields are serialised."""

    tag: str
    start: float
    anchors: list[str]  # the keys of the anchors that detected the tag
    mean_over_s: list[float]  # per anchor: the RSSI averaging window, as in `Report`
    alive: dict[str, bool]  # by anchor: True if online throughout, False if ever offline
    packed: bytes  # an array of READING_DTYPE, in time order
    offsets_db: dict[str, float] = {}  # by anchor: the latest nonzero `Report.offset_db`

    @property
    def readings(self) -> np.ndarray:
        return np.frombuffer(self.packed, READING_DTYPE)

    @property
    def end(self) -> float:
        return self.start + float(self.readings["after_s"][-1])

    @property
    def reading_count(self) -> int:
        return len(self.packed) // int(READING_DTYPE.itemsize)


class _SegmentBuffer:
    """The readings of a segment that is still open."""

    def __init__(self, start: float) -> None:
        self.start = start
        self.anchor_indices: dict[str, int] = {}
        self.mean_over_s: list[float] = []
        self.packed = bytearray()
        self.offsets_db: dict[str, float] = {}


class Segmenter:
    """Splits inputs into segments.

    All tags are split at the same times, so one tag's readings show which anchors were online for
    the others.
    """

    def __init__(
        self, dropped: Counter[str], min_duration_s: float = _MIN_SEGMENT_DURATION_S
    ) -> None:
        self._min_duration_s = min_duration_s
        self._dropped, self._liveness = dropped, AnchorLiveness()
        self._buffers: dict[str, _SegmentBuffer] = {}
        self._start_time = self._now = -math.inf
        self._reading_count = 0
        self._offline_anchors: set[str] = set()  # offline at any time since the last flush

    @property
    def open_duration_s(self) -> float:
        """The total duration of the open segments."""
        return sum(max(self._now - buffer.start, 0) for buffer in self._buffers.values())

    def push_inputs(self, inputs: Iterable[Input]) -> Iterator[Segment]:
        """Consume `inputs`, and yield the segments that they complete."""
        for input in inputs:
            if (
                not self._now - CLOCK_RESET_S
                <= input.arrival
                < self._start_time + SEGMENT_DURATION_S
                or self._reading_count >= MAX_OPEN_READINGS
            ):
                yield from self.flush_segments()
                self._start_time = input.arrival
            self._now = input.arrival
            if isinstance(input, Status):
                self._liveness.update_status(input)
                if input.alive is False:
                    self._offline_anchors.add(input.anchor)
            elif not input.rotates:
                self._add_report(input)

    def flush_segments(self) -> list[Segment]:
        """Close all open segments, and return those that reach the minimum duration."""
        self._liveness.expire_heartbeats(self._now)
        offline_anchors = {anchor for anchor, alive in self._liveness.alive.items() if not alive}
        reporting_anchors = {
            anchor: True for buffer in self._buffers.values() for anchor in buffer.anchor_indices
        }
        alive = (
            reporting_anchors
            | {**self._liveness.alive}
            | dict.fromkeys(self._offline_anchors, False)
        )
        segments = [_build_segment(tag, buffer, alive) for tag, buffer in self._buffers.items()]
        self._buffers, self._reading_count, self._offline_anchors, self._start_time = (
            {},
            0,
            offline_anchors,
            -math.inf,
        )
        return [
            s
            for s in segments
            if s.reading_count and s.readings["after_s"][-1] >= self._min_duration_s
        ]

    def discard_tag(self, tag: str) -> None:
        self._buffers.pop(tag, None)

    def _add_report(self, report: Report) -> None:
        if not (buffer := self._buffers.get(report.tag)):
            buffer = self._buffers[report.tag] = _SegmentBuffer(report.time)
        self._reading_count += len(report.rssi_dbm)
        if (anchor := buffer.anchor_indices.get(report.anchor)) is None:
            if len(buffer.anchor_indices) == MAX_ANCHORS:
                return
            anchor = buffer.anchor_indices[report.anchor] = len(buffer.anchor_indices)
            buffer.mean_over_s.append(report.mean_over_s)
        buffer.offsets_db[report.anchor] = report.offset_db
        after_s = min(max(report.time - buffer.start, -SEGMENT_DURATION_S), 2 * SEGMENT_DURATION_S)
        for antenna, dbm in enumerate(report.rssi_dbm):
            if dbm > MAX_VALID_RSSI_DBM:
                self._dropped["impossible_level"] += 1
            elif dbm > NOT_HEARD_DBM:
                channel = report.channels[antenna]
                buffer.packed += _pack_reading(after_s, anchor, antenna, channel, dbm)


def _build_segment(tag: str, buffer: _SegmentBuffer, alive: dict[str, bool]) -> Segment:
    readings = np.frombuffer(buffer.packed, READING_DTYPE)
    readings = readings[readings["after_s"].argsort(kind="stable")]
    min_offset_s = float(readings["after_s"].min(initial=0))
    readings["after_s"] -= min_offset_s
    anchors, start = [*buffer.anchor_indices], buffer.start + min_offset_s
    offsets_db = {anchor: db for anchor, db in buffer.offsets_db.items() if db}
    return Segment(tag, start, anchors, buffer.mean_over_s, alive, readings.tobytes(), offsets_db)
