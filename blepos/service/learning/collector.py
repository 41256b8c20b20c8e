"""Collects the sample of unlabelled data. Only data since the last write is held in memory."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from blepos.core.ids import normalize_anchor_id
from blepos.core.records import Input, MotionEvent
from blepos.core.site import Anchor, Site
from blepos.estimation.anchor_change import AnchorChange
from blepos.receivers.inputs import DecodedInput
from blepos.service.learning.anchor_links import AnchorLinkMonitor
from blepos.storage.dataset import LabelInterval
from blepos.storage.retention import RetentionClock
from blepos.storage.sample.motion import MAX_MOTION_EVENTS, select_motion_events
from blepos.storage.sample.reservoir import SegmentReservoir
from blepos.storage.sample.schema import CorruptSampleError, StoredSample, edit_sample, read_sample
from blepos.storage.sample.segment import Segment, Segmenter

RETENTION_S = 30 * 86_400.0
MAX_CHANGES = 50
_MIN_ANCHOR_EDIT_M = 1.0

log = structlog.get_logger()


class SampleSummary(NamedTuple):
    duration_s: float = 0.0
    last_training_time: float = 0.0


class SampleCollector:
    """Segments the reports of `tags`, and merges them and motion events into the file at `path`."""

    def __init__(self, path: Path) -> None:
        self.path, self.stored_summary = path, SampleSummary()
        self.tags: Collection[str] = ()
        self.pending_changes: list[AnchorChange] = []
        self._segmenter, self._pending_sample = Segmenter(Counter()), SegmentReservoir()
        self._pending_motion = deque[MotionEvent](maxlen=MAX_MOTION_EVENTS)
        self._link_monitor, self._retention_clock = AnchorLinkMonitor({}), RetentionClock()
        self._write_lock = asyncio.Lock()

    def compute_recorded_s(self) -> float:
        """Return the total duration of the stored, pending and open segments."""
        pending_s = _sum_durations(self._pending_sample.segments) + self._segmenter.open_duration_s
        return self.stored_summary.duration_s + pending_s

    async def load_sample(self) -> None:
        stored_sample = await asyncio.to_thread(self._read_or_reset)
        self.stored_summary = _summarise_sample(stored_sample)
        self._link_monitor = AnchorLinkMonitor(stored_sample.links_dbm)

    def handle_input(self, decoded: DecodedInput) -> list[AnchorChange]:
        """Add `decoded` to the sample, and return the changes newly detected on anchor links."""
        if decoded.motion:
            self._pending_motion.append(decoded.motion)
        inputs: list[Input] = [
            *decoded.statuses,
            *(r for r in decoded.reports if r.tag in self.tags),
        ]
        self._pending_sample.add_segments(self._segmenter.push_inputs(inputs))
        changes = self._link_monitor.process_reports(decoded.anchor_reports)
        self.pending_changes += changes
        return changes

    def shift_pending_data(self, step_s: float) -> None:
        """Add `step_s` to the times of the unwritten data, after the clock was set by that much."""
        segments = [replace(s, start=s.start + step_s) for s in self._take_segments()]
        self._pending_sample.add_segments(segments)
        shifted_motion = (e._replace(time=e.time + step_s) for e in self._pending_motion)
        self._pending_motion = deque(shifted_motion, MAX_MOTION_EVENTS)

    def discard_pending_tags(self, tag_ids: Collection[str]) -> None:
        """Discard the unwritten segments of `tag_ids`."""
        segments = [segment for segment in self._take_segments() if segment.tag not in tag_ids]
        self._pending_sample.add_segments(segments)

    async def read_segments(self, interval: LabelInterval) -> list[Segment]:
        """Return the stored, pending and open segments that overlap `interval`, in time order."""
        async with self._write_lock:
            stored_sample = await asyncio.to_thread(self._read_or_reset)
            pending_segments = self._take_segments()
            self._pending_sample.add_segments(pending_segments)
        return [
            s
            for s in sorted([*stored_sample.segments, *pending_segments], key=lambda s: s.start)
            if s.tag == interval.tag and s.start <= interval.end and interval.start <= s.end
        ]

    async def write_sample(self, site: Site | None, now: float, for_training: bool = False) -> None:
        """Merge the pending data into the file, without expired segments or unlisted tags.

        If `for_training` is true, `now` is stored as the time of the last training.
        """
        async with self._write_lock:
            pending = StoredSample(
                self._take_segments(),
                self.pending_changes,
                links_dbm=self._link_monitor.baseline_dbm,
                last_training_time=now if for_training else 0.0,
                motion=[*self._pending_motion],
            )
            self.pending_changes = []
            self._pending_motion.clear()
            try:
                self.stored_summary = await asyncio.to_thread(self._merge_data, pending, site, now)
            except OSError:  # keep the data for the next attempt
                self._pending_sample.add_segments(pending.segments)
                self._pending_motion.extend(pending.motion)
                self.pending_changes[:0] = pending.changes
                raise

    async def delete_sample(self) -> None:
        async with self._write_lock:
            self._take_segments()
            self._pending_motion.clear()
            self.pending_changes, self.stored_summary = [], SampleSummary()
            self.path.unlink(missing_ok=True)

    def _take_segments(self) -> list[Segment]:
        """Remove and return the pending and the open segments."""
        segments = [*self._pending_sample.segments, *self._segmenter.flush_segments()]
        self._pending_sample = SegmentReservoir()
        return segments

    def _merge_data(self, pending: StoredSample, site: Site | None, now: float) -> SampleSummary:
        """Merge `pending` into the file, and return the file's new summary."""
        self._read_or_reset()
        with edit_sample(self.path) as sample:
            stored_times = [segment.start for segment in sample.segments]
            sample.confirmed_time, cutoff, _ = self._retention_clock.compute_expiry(
                sample.confirmed_time, now, RETENTION_S, stored_times
            )
            # The deletion times are not compared, because the clock may have stepped since.
            segments = [
                *(segment for segment in sample.segments if segment.start > cutoff),
                *(s for s in pending.segments if s.tag not in sample.deletion_times),
            ]
            sample.segments = SegmentReservoir(s for s in segments if s.tag in self.tags).segments
            sample.motion = select_motion_events(sample.motion + pending.motion, sample.segments)
            changes = dict.fromkeys(sample.changes + pending.changes)
            sample.changes = [change for change in changes if change.is_correctable][-MAX_CHANGES:]
            sample.links_dbm, sample.deletion_times = pending.links_dbm, {}
            sample.last_training_time = pending.last_training_time or sample.last_training_time
            _record_anchor_edits(sample, site, now)
        return _summarise_sample(sample)

    def _read_or_reset(self) -> StoredSample:
        """Return the stored sample, or an empty one if it is missing. A corrupt file is deleted."""
        try:
            return read_sample(self.path)
        except CorruptSampleError as error:
            log.warning("discarding a corrupt sample file", cause=str(error).partition(";")[0])
            self.path.unlink()
        except FileNotFoundError:
            pass
        return StoredSample()


def _summarise_sample(sample: StoredSample) -> SampleSummary:
    return SampleSummary(_sum_durations(sample.segments), sample.last_training_time)


def _sum_durations(segments: list[Segment]) -> float:
    return sum(segment.end - segment.start for segment in segments)


def _record_anchor_edits(stored_sample: StoredSample, site: Site | None, now: float) -> None:
    """Record which anchors were edited in `site`, so that training does not repeat a user's
    swap.
    """
    anchors = (
        {normalize_anchor_id(id): anchor for id, anchor in site.anchors.items()} if site else {}
    )
    for key in anchors.keys() & stored_sample.anchors.keys():
        if not _is_same_placement(anchors[key], stored_sample.anchors[key]):
            stored_sample.relocation_times[key] = now
    stored_sample.relocation_times = {
        key: time for key, time in stored_sample.relocation_times.items() if key in anchors
    }
    stored_sample.anchors = anchors


def _is_same_placement(a: Anchor, b: Anchor) -> bool:
    distance_m = math.dist((a.x or 0, a.y or 0), (b.x or 0, b.y or 0))
    return a.zone == b.zone and a.floor == b.floor and distance_m < _MIN_ANCHOR_EDIT_M
