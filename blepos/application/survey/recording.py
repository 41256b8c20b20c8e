"""Records one point, zone or walk of a survey, for the web UI and `blepos survey`."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from statistics import median_high

import numpy as np
from msgspec.structs import replace

from blepos.application.survey.walk_progress import MAX_SPEED_M_S, infer_progress
from blepos.core.records import Location, Report, ZoneInfo
from blepos.receivers.health import AnchorHealthMonitor, AnchorState
from blepos.receivers.inputs import DecodedInput
from blepos.storage.survey.directory import EntryKind, SurveyDirectory

POINT_DURATION_S, ZONE_DURATION_S = 5.0, 60.0
_MIN_POINT_REPORTS, _MIN_ZONE_REPORTS = 5, 20  # median per anchor; limits only slow receivers
_MAX_SEGMENT_S = 600.0
_MIN_SPEED_M_S = 0.3  # a slower segment may include a detour
_TAP_ERROR_M, _WAYPOINT_DELAY_S = 1.0, 5.0  # the delay is for finding the next waypoint
_MAX_LABEL_STD_M = 1.5  # the typical positioning error; a less certain label would add to it
_RIG_ANCHOR_TIMEOUT_S = 2.5  # an idle anchor still sends a heartbeat every 2 s
_TAG_INACTIVE_S = {True: 2.0, False: 20.0}  # keyed by `on_rig`
_TAG_LOST_S = {True: 12.0, False: 150.0}  # exceeds one rig pause, or two gateway pauses


class SurveyRecording(ABC):
    """The base class of a recording of `tag`. Pass it all input until it is closed.

    Times are on the clock of the input records.
    """

    def __init__(
        self, directory: SurveyDirectory, kind: EntryKind, tag: str, now: float, on_rig: bool
    ) -> None:
        self.tag = tag
        self.report_counts = Counter[str]()  # by anchor
        self._start_time = self._last_report_time = now
        self._on_rig = on_rig
        self._writers = [directory.create_entry(kind)]

    def handle_input(self, decoded: DecodedInput) -> None:
        """Record the tag's reports in `decoded`. Raise OSError if the write fails."""
        if reports := [report for report in decoded.reports if report.tag == self.tag]:
            self._last_report_time = decoded.record.arrival
            # A mean whose window begins before the start includes RSSI from another position.
            valid_reports = [r for r in reports if abs(r.time - self._start_time) >= r.mean_over_s]
            self.report_counts.update(report.anchor for report in valid_reports)
            self._store_reports(valid_reports)

    def is_tag_inactive(self, now: float) -> bool:
        return now - self._last_report_time > _TAG_INACTIVE_S[self._on_rig]

    def is_tag_lost(self, now: float) -> bool:
        """Return whether the tag has been undetected for long enough to abort the recording."""
        return now - self._last_report_time > _TAG_LOST_S[self._on_rig]

    def get_inactive_anchors(
        self, anchor_tracker: AnchorHealthMonitor, expected: Iterable[str], now: float
    ) -> list[str]:
        """Return the keys of the inactive anchors among `expected` and those in
        `anchor_tracker`.
        """
        anchor_states = dict.fromkeys(expected, AnchorState()) | anchor_tracker.anchors
        return [
            key
            for key, anchor_state in anchor_states.items()
            if self._is_anchor_inactive(anchor_state, now)
        ]

    def close(self, end_time: float | None = None) -> None:
        """Close the recording at `end_time`. With None, it counts as interrupted unless it is
        complete.
        """
        self._writers[-1].close(self.is_complete, end_time or math.inf)

    @property
    def entry_numbers(self) -> list[int]:
        """The numbers of this recording's entries in the survey directory."""
        return [writer.number for writer in self._writers if writer.has_file]

    @property
    def is_complete(self) -> bool:
        """Whether enough data has been recorded."""
        return False

    @abstractmethod
    def _store_reports(self, reports: list[Report]) -> None: ...

    def _is_anchor_inactive(self, anchor_state: AnchorState, now: float) -> bool:
        if anchor_state.online is not None:
            return not anchor_state.online
        timeout_s = _RIG_ANCHOR_TIMEOUT_S if self._on_rig else _TAG_LOST_S[False]
        return now - (anchor_state.last_seen or self._start_time) > timeout_s


class FixedLabelRecording(SurveyRecording):
    """Records a tag at one point, or carried around one zone, until there are enough readings."""

    def __init__(
        self,
        directory: SurveyDirectory,
        tag: str,
        label: Location | ZoneInfo,
        now: float,
        on_rig: bool,
        seconds: float | None = None,
    ) -> None:
        is_zone = isinstance(label, ZoneInfo)
        super().__init__(directory, "zone" if is_zone else "point", tag, now, on_rig)
        self.label = label
        self._required_duration_s = seconds or (ZONE_DURATION_S if is_zone else POINT_DURATION_S)
        self._required_report_count = _MIN_ZONE_REPORTS if is_zone else _MIN_POINT_REPORTS
        self._recorded_s, self._previous_report_time = 0.0, math.inf

    @property
    def progress(self) -> float:
        """The completed fraction, from 0 to 1."""
        counts = list(self.report_counts.values()) or [0]
        # Anchors at the limit of the tag's range must not delay completion for long.
        report_count = max(median_high(counts), max(counts) / 3)
        return min(
            self._recorded_s / self._required_duration_s,
            report_count / self._required_report_count,
            1.0,
        )

    @property
    def is_complete(self) -> bool:
        return self.progress == 1

    def _store_reports(self, reports: list[Report]) -> None:
        self._writers[-1].write(replace(report, ground_truth=self.label) for report in reports)
        if reports:  # time without reports counts only up to `_TAG_INACTIVE_S`
            self._recorded_s += min(
                max(self._last_report_time - self._previous_report_time, 0),
                _TAG_INACTIVE_S[self._on_rig],
            )
            self._previous_report_time = self._last_report_time


class WalkRecording(SurveyRecording):
    """Records a tag that moves between waypoints in straight lines, and may stop on the way.

    An implausible segment is discarded. The walk then continues as a new path, in a new entry.
    """

    def __init__(
        self, directory: SurveyDirectory, tag: str, start: Location, now: float, on_rig: bool
    ) -> None:
        super().__init__(directory, "walk", tag, now, on_rig)
        self.paths, self._waypoint_time = [[start]], now
        self._track = [(now, start.x, start.y, 0.0)]  # of the last path: time, x, y, std in metres
        self.discarded_s = 0.0
        self._directory, self._unlabelled_reports = directory, list[Report]()

    def add_waypoint(
        self, position: Location, time: float, is_contiguous: bool = True
    ) -> str | None:
        """Add `position` at `time`, and label the reports since the last waypoint.

        Returns the rejection reason if the segment is discarded, which it always is unless
        `is_contiguous`. A report whose position is uncertain is discarded by itself.
        """
        pending_reports = self._unlabelled_reports[:]  # another thread may append meanwhile
        segment_reports = [report for report in pending_reports if report.time <= time]
        self._unlabelled_reports[: len(pending_reports)] = [
            r for r in pending_reports if r.time > time
        ]
        if (
            rejection_reason := self._get_rejection_reason(position, time)
            if is_contiguous
            else "the map was out of sight"
        ):
            self.discarded_s += max(time - self._waypoint_time, 0)
            self._writers[-1].close(finished=True)
            self._writers.append(self._directory.create_entry("walk"))
            self.paths.append([position])
            self._waypoint_time, self._track = time, [(time, position.x, position.y, 0.0)]
            return rejection_reason
        self._extend_track(segment_reports, position, time)
        track_times, *track_columns = np.array(self._track).T
        segment_reports = [r for r in segment_reports if r.time - r.mean_over_s >= track_times[0]]
        window_midpoints = [report.time - report.mean_over_s / 2 for report in segment_reports]
        xs, ys, stds_m = (
            np.interp(window_midpoints, track_times, column).round(2).tolist()
            for column in track_columns
        )
        self._writers[-1].write(
            replace(report, ground_truth=Location(x, y, position.floor))
            for report, x, y, std_m in zip(segment_reports, xs, ys, stds_m, strict=True)
            if std_m <= _MAX_LABEL_STD_M
        )
        return None

    def _extend_track(self, reports: list[Report], end: Location, end_time: float) -> None:
        """Add the segment to `end`, with the stops that its `reports` show."""
        start = self.paths[-1][-1]
        length_m = math.dist(start[:2], end[:2])
        times, fraction, fraction_std = infer_progress(
            reports, self._waypoint_time, end_time, length_m
        )
        xs, ys = start.x + fraction * (end.x - start.x), start.y + fraction * (end.y - start.y)
        stds_m = fraction_std * length_m
        self._track += [*zip(times, xs, ys, stds_m, strict=True)][1:]
        self.discarded_s += float(np.diff(times) @ (stds_m[1:] > _MAX_LABEL_STD_M))
        self.paths[-1].append(end)
        self._waypoint_time = end_time

    def is_abandoned(self, now: float) -> bool:
        return now - self._waypoint_time > _MAX_SEGMENT_S

    def close(self, end_time: float | None = None) -> None:
        self.discarded_s += max((end_time or self._last_report_time) - self._waypoint_time, 0)
        self._writers[-1].close(finished=end_time is not None)

    def _get_rejection_reason(self, position: Location, time: float) -> str | None:
        length_m, duration_s = (
            math.dist(position[:2], self.paths[-1][-1][:2]),
            time - self._waypoint_time,
        )
        if duration_s <= 0 or length_m > _TAP_ERROR_M + MAX_SPEED_M_S * duration_s:
            return "it was too quick for a walk"
        if length_m > _TAP_ERROR_M and duration_s > _WAYPOINT_DELAY_S + length_m / _MIN_SPEED_M_S:
            return "it took too long for an even pace"
        return None

    def _store_reports(self, reports: list[Report]) -> None:
        self._unlabelled_reports += reports
