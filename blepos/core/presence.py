"""Presence detection: turns reports and statuses into ordered advertisements and timeouts."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol, cast

from blepos.core.assembly import MAX_REPORT_AGE_S, Assembler
from blepos.core.liveness import DEFAULT_AWAY_AFTER_S, AnchorLiveness
from blepos.core.records import MAX_VALID_RSSI_DBM, Input, Report, Status
from blepos.core.settings import Settings
from blepos.core.tag import Assembly, Tag
from firmware_protocol import NOT_HEARD_DBM

MAX_TAGS = 20_000

_MAX_UNKNOWN_ANCHORS = 10
_ARRIVAL_FRACTION = 0.3  # of the away timeout: the wait for a new tag's first modelled report
_RECENT_FRACTION = 0.5  # of the away timeout: an anchor with a report this recent is in range
_UNLISTED_RETENTION_S = 3600.0  # bounds how long unlisted tags are retained during an outage
_CHECK_INTERVAL_S = 10.0  # a tag may have moved to anchors with a shorter away timeout


class PresenceListener(Protocol):
    """Receives the output of a `PresenceTracker`, in order."""

    def handle_advertisement(self, tag: Tag, time: float, reports: list[Report]) -> None:
        """Handle the assembled `reports` of one advertisement. `time` is that of the newest."""

    def handle_unmodelled_report(self, tag: Tag, report: Report) -> None:
        """Handle a `report` of a tag that only anchors outside the model detect."""

    def handle_availability(self, tag: Tag, time: float) -> None:
        """Handle a change of `tag.available`."""

    def handle_expiry(self, tag: Tag, time: float) -> None:
        """Handle the expiry of the timeout of `tag`. If `tag.available`, it has left."""


class PresenceTracker:
    """Tracks which tags are present.

    Timeouts are evaluated on whole seconds of input time, regardless of when `advance` is called.
    """

    def __init__(
        self,
        anchors: Collection[str],
        settings: Settings,
        dropped: Counter[str],
        listener: PresenceListener,
    ) -> None:
        self.tags: dict[str, Tag] = {}
        self.unknown_anchors: set[str] = set()
        self.now = -math.inf
        self._settings, self._dropped = settings, dropped
        self._anchor_bits: dict[str, int] = {}  # of every anchor so far, so that masks stay valid
        self._anchors = self._assign_bits(anchors)
        self.liveness = AnchorLiveness(self._anchors)
        self._assembler = Assembler(settings.wait_s, dropped, listener.handle_advertisement)
        self._listener = listener
        self._has_liveness_changed = False  # since the last check of the timeouts
        self._next_second = -math.inf

    @property
    def deadline(self) -> float:
        return self._assembler.deadline

    def reconfigure(self, anchors: Collection[str], settings: Settings) -> list[Tag]:
        """Apply new `anchors` and `settings`, and return the tags that are no longer tracked."""
        self._anchors, self._settings = self._assign_bits(anchors), settings
        self._assembler.wait_s = settings.wait_s
        self.liveness.set_known_anchors(self._anchors)
        self.unknown_anchors -= self._anchors.keys()
        untracked_tags = [tag for tag in self.tags.values() if not self._is_tracked(tag)]
        for tag in untracked_tags:
            self.tags.pop(tag.id).assembly = Assembly()
        for tag in self.tags.values():
            tag.next_check_time = -math.inf
            latest_reports = tag.assembly.latest_reports
            for anchor in latest_reports.keys() - self._anchors.keys():
                tag.unmodelled_reports[anchor] = latest_reports.pop(anchor)
            for reports in (tag.reports, tag.assembly.reports):
                reports[:] = [report for report in reports if report.anchor in self._anchors]
        return untracked_tags

    def register_tags(self, ids: Iterable[str]) -> None:
        """Register the listed tags `ids`, so they become away or unavailable if never detected."""
        for id in ids:
            self.tags.setdefault(id, Tag(id, self._settings.names[id]))

    def push(self, inputs: Iterable[Input]) -> None:
        """Process `inputs` in order, counting the reports that are dropped."""
        add_report, tags, anchors = self._assembler.add_report, self.tags, self._anchors
        has_valid_rssi = self._has_valid_rssi
        for report in inputs:
            if type(report) is not Report:
                self._handle_status(cast(Status, report))
            elif (anchor_bit := anchors.get(report.anchor)) is None:
                self._handle_unmodelled_report(report)
            elif (tag := tags.get(report.tag)) is None and not self._settings.is_tracked(report):
                self._dropped["unlisted_tag"] += 1
            elif (arrival := report.arrival) - report.time > MAX_REPORT_AGE_S:
                self._dropped["stale"] += 1
            elif NOT_HEARD_DBM < report.rssi_dbm[0] <= MAX_VALID_RSSI_DBM or has_valid_rssi(report):
                if arrival != self.now:
                    self.advance(arrival)  # if the tag expires in this, it is no longer present
                if (tag is not None and tag.available and tag.present) or (
                    tag := self._admit_tag(report.tag)
                ):
                    tag.inactive_since = arrival
                    add_report(tag, report, anchor_bit)

    def advance(self, now: float) -> None:
        """Advance the time to `now`. Every input that arrived up to `now` must have been pushed."""
        if now < self.now:  # the clock was set back, so all stored times are invalid
            self.advance(math.inf)
            self.reset_timers(now)
        if now >= self._next_second:
            self._run_timeout_checks(now)
        self.now = now
        self._assembler.release_until(now)

    def finish(self) -> None:
        """Release every pending advertisement."""
        self._assembler.release_until(math.inf)

    def reset_timers(self, now: float, clock_step_s: float = 0.0) -> None:
        """Restart the away timeouts from `now`, after a clock step of `clock_step_s`."""
        self.finish()
        self.liveness.shift_times(clock_step_s)
        self.now, self._next_second = now, -math.inf
        for tag in self.tags.values():
            tag.assembly, tag.inactive_since, tag.next_check_time = Assembly(), now, -math.inf
            tag.unmodelled_reports, tag.admission_time, tag.gaps.sample_time = {}, now, None
            tag.stationarity = tag.stationarity.shift_times(clock_step_s)

    def _assign_bits(self, anchors: Iterable[str]) -> dict[str, int]:
        """Return a distinct power of two for each of `anchors`."""
        bits = self._anchor_bits
        return {anchor: bits.setdefault(anchor, 1 << len(bits)) for anchor in anchors}

    def _is_tracked(self, tag: Tag) -> bool:
        report = next(iter((tag.assembly.latest_reports or tag.unmodelled_reports).values()), None)
        return tag.id in self._settings.names or bool(report and self._settings.is_tracked(report))

    def _has_valid_rssi(self, report: Report) -> bool:
        """Return whether `report` has a valid RSSI. If not, count its readings as dropped."""
        for dbm in report.rssi_dbm:
            if NOT_HEARD_DBM < dbm <= MAX_VALID_RSSI_DBM:
                return True
        for dbm in report.rssi_dbm:
            self._dropped["not_heard" if dbm <= NOT_HEARD_DBM else "impossible_level"] += 1
        return False

    def _admit_tag(self, id: str) -> Tag | None:
        """Mark the tag `id` present, creating it if needed. Return None if MAX_TAGS is reached."""
        names = self._settings.names
        if not (tag := self.tags.get(id)):
            if len(self.tags) >= MAX_TAGS and id not in names:
                self._dropped["too_many_tags"] += 1
                return None
            tag = self.tags[id] = Tag(id, names.get(id, id), available=True)
            tag.is_hidden = self._settings.require_entry and id not in names
        tag.present, tag.next_check_time = True, -math.inf
        self._set_available(tag, True, self.now)
        return tag

    def _handle_unmodelled_report(self, report: Report) -> None:
        """Handle a `report` from an anchor that the model lacks, which still proves presence."""
        self._dropped["unknown_anchor"] += bool(self._anchors)  # no anchors means no model
        if len(self.unknown_anchors) < _MAX_UNKNOWN_ANCHORS:
            self.unknown_anchors.add(report.anchor)
        if not (
            self._anchors
            and (report.tag in self.tags or report.tag in self._settings.names)
            and report.arrival - report.time <= MAX_REPORT_AGE_S
            and any(NOT_HEARD_DBM < dbm <= MAX_VALID_RSSI_DBM for dbm in report.rssi_dbm)
        ):
            return
        if (now := report.arrival) != self.now:
            self.advance(now)
        is_retained = report.tag in self.tags or report.tag in self._settings.names
        if not (is_retained and (tag := self._admit_tag(report.tag))):
            return
        if not (reports := tag.unmodelled_reports):
            tag.admission_time = now
        reports.pop(report.anchor, None)
        reports[report.anchor], tag.inactive_since = report, now
        if len(reports) > _MAX_UNKNOWN_ANCHORS:
            del reports[next(iter(reports))]
        # While the model's anchors are down, the tag may not have moved, so its zone is held.
        modelled_anchors = self._get_recent_anchors(tag.assembly.latest_reports)
        timeout_s = self._get_base_timeout_s(tag, modelled_anchors or reports)
        if (
            now - tag.assembly.newest_time > timeout_s
            and now - tag.admission_time >= _ARRIVAL_FRACTION * timeout_s
            and (not modelled_anchors or self.liveness.can_any_receive(modelled_anchors))
        ):
            self._listener.handle_unmodelled_report(tag, report)

    def _handle_status(self, status: Status) -> None:
        if status.arrival != self.now:
            self.advance(status.arrival)
        self._has_liveness_changed |= self.liveness.update_status(status)

    def _run_timeout_checks(self, now: float) -> None:
        """Check heartbeats and away timeouts at each whole second up to `now`."""
        last_second = now if now == math.inf else math.floor(now)
        second = last_second if self._next_second == -math.inf else self._next_second
        while second <= last_second and second < math.inf:
            self._assembler.release_until(second)
            changed = self.liveness.expire_heartbeats(second) or self._has_liveness_changed
            self._has_liveness_changed = False
            for tag in [t for t in self.tags.values() if changed or t.next_check_time < second]:
                self._check_tag_timeout(tag, second)
            if (second := second + 1) < last_second:  # skip over a gap in a recording
                next_due = min(
                    [
                        self.liveness.next_expiry,
                        last_second,
                        *(t.next_check_time for t in self.tags.values()),
                    ]
                )
                second = max(second, next_due if math.isinf(next_due) else math.floor(next_due))
        self._next_second = second

    def _check_tag_timeout(self, tag: Tag, now: float) -> None:
        """Update the availability of `tag`, and expire it if its timeout has passed at `now`.

        The timeout runs only while one of the tag's recent anchors is able to detect it.
        """
        liveness, latest_reports = self.liveness, tag.assembly.latest_reports
        anchors: Collection[str] = (
            self._get_recent_anchors(latest_reports | tag.unmodelled_reports) or self._anchors
        )
        self._set_available(tag, bool(anchors) and liveness.can_any_receive(anchors), now)
        if not (tag.available and tag.present):
            is_listed = tag.id in self._settings.names
            tag.next_check_time = (
                math.inf if is_listed else tag.assembly.newest_time + _UNLISTED_RETENTION_S
            )
            if tag.next_check_time < now:
                self._expire_tag(tag, now)
            return
        timeout_s = self._get_base_timeout_s(tag, anchors)
        next_check_time = tag.inactive_since + timeout_s
        if not self._get_configured_timeout_s(tag):
            timeout_s = tag.gaps.compute_timeout_s(timeout_s)
        away_deadline = tag.inactive_since + timeout_s
        # A later report can shorten the timeout, but not below the base timeout.
        next_check_time = away_deadline if next_check_time < now else next_check_time
        tag.next_check_time = min(next_check_time, now + _CHECK_INTERVAL_S)
        if away_deadline < now and liveness.was_any_alive_until(anchors, away_deadline):
            self._expire_tag(tag, now)

    def _get_configured_timeout_s(self, tag: Tag) -> float | None:
        return self._settings.away_after_s_by_tag.get(tag.id) or self._settings.away_after_s

    def _get_base_timeout_s(self, tag: Tag, anchors: Iterable[str]) -> float:
        """Return the configured away timeout of `tag`, or else that of the slowest of `anchors`."""
        return self._get_configured_timeout_s(tag) or max(
            map(self.liveness.get_away_timeout_s, anchors), default=DEFAULT_AWAY_AFTER_S
        )

    def _expire_tag(self, tag: Tag, now: float) -> None:
        self._assembler.release_advertisement(tag)
        self._listener.handle_expiry(tag, now)
        tag.unmodelled_reports = {}
        tag.assembly, tag.present, tag.next_check_time = Assembly(), False, math.inf
        if tag.id not in self._settings.names:
            del self.tags[tag.id]

    def _get_recent_anchors(self, reports_by_anchor: Mapping[str, Report]) -> list[str]:
        """Return the anchors whose report arrived shortly before the last of all the reports."""
        latest_reports = reports_by_anchor.values()
        last_arrival = max((report.arrival for report in latest_reports), default=0.0)
        return [
            report.anchor
            for report in latest_reports
            if last_arrival - report.arrival
            <= _RECENT_FRACTION * self.liveness.get_away_timeout_s(report.anchor)
        ]

    def _set_available(self, tag: Tag, available: bool, now: float) -> None:
        if available != tag.available:
            tag.available, tag.inactive_since = available, now
            tag.gaps.sample_time = None
            self._listener.handle_availability(tag, now)
