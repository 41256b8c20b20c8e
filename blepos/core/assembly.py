"""Groups the anchors' reports into one record per advertisement."""

import math
from collections import Counter, deque
from collections.abc import Callable

from msgspec.structs import replace

from blepos.core.records import Report
from blepos.core.tag import Tag
from firmware_protocol import NOT_HEARD_DBM

ADVERTISEMENT_WINDOW_S = 0.04  # reports within this time belong to one advertisement
MIN_ADVERTISING_INTERVAL_S = 0.015  # one anchor's reports further apart are of two advertisements
MAX_REPORT_AGE_S = 2.0


class Assembler:
    """Groups reports by advertisement, waiting up to `wait_s` for the expected anchors.

    Deadlines are in input time, so the output does not depend on when `release_until` is called.
    The callback `on_release` receives a tag, the time of its newest report, and the advertisement's
    reports, including late reports of earlier advertisements.
    """

    def __init__(
        self,
        wait_s: float,
        dropped: Counter[str],
        on_release: Callable[[Tag, float, list[Report]], None],
    ) -> None:
        self.wait_s, self._dropped, self._on_release = wait_s, dropped, on_release
        self._deadlines: deque[tuple[float, Tag]] = deque()
        self._completed_tags: list[Tag] = []

    @property
    def deadline(self) -> float:
        """The next release time of an advertisement that will trigger a step."""
        if self._completed_tags:
            return self._completed_tags[0].inactive_since
        for due, tag in self._deadlines:
            if tag.assembly.deadline == due and tag.assembly.newest_time >= tag.due_time:
                return due
        return math.inf

    def add_report(self, tag: Tag, report: Report, anchor_bit: int) -> None:
        """Add `report` to the open advertisement of `tag`, or start a new one.

        `anchor_bit` is a power of two that is unique to the report's anchor.
        """
        time, assembly = report.time, tag.assembly
        previous = assembly.latest_reports.get(report.anchor)
        time_delta_s = time - previous.time if previous is not None else math.inf
        if time_delta_s > -MIN_ADVERTISING_INTERVAL_S:
            assembly.latest_reports[report.anchor] = report
        if MIN_ADVERTISING_INTERVAL_S > time_delta_s > -MIN_ADVERTISING_INTERVAL_S and previous:
            report = _remove_duplicate_readings(report, previous)
            if max(report.rssi_dbm) <= NOT_HEARD_DBM:
                self._dropped["repeated"] += 1
                return
        elif time > assembly.start_time + ADVERTISEMENT_WINDOW_S or (
            assembly.anchor_mask & anchor_bit and time_delta_s > 0.0
        ):
            self._start_advertisement(tag, report)

        assembly.reports.append(report)
        if time > assembly.newest_time:
            assembly.newest_time = time
        if time >= assembly.start_time - ADVERTISEMENT_WINDOW_S:
            assembly.anchor_mask |= anchor_bit
            if assembly.awaited_mask & anchor_bit:
                assembly.awaited_mask ^= anchor_bit
                if not assembly.awaited_mask and assembly.deadline is not None:
                    # Defer the release: other reports with the same arrival time belong to it too.
                    assembly.deadline = report.arrival
                    self._completed_tags.append(tag)

    def release_until(self, time: float) -> None:
        """Release the advertisements due by `time`. Every report up to it must have been added."""
        if self._completed_tags:
            for tag in self._completed_tags:
                # Otherwise it has started another advertisement.
                if not tag.assembly.awaited_mask:
                    self.release_advertisement(tag)
            self._completed_tags.clear()
        while self._deadlines and self._deadlines[0][0] <= time:
            deadline, tag = self._deadlines.popleft()
            if tag.assembly.deadline == deadline:
                self.release_advertisement(tag)

    def release_advertisement(self, tag: Tag) -> None:
        """Release the open advertisement of `tag`, if it has one."""
        if (assembly := tag.assembly).deadline is not None:
            self._on_release(tag, assembly.newest_time, assembly.reports)
            assembly.deadline, assembly.reports = None, []

    def _start_advertisement(self, tag: Tag, report: Report) -> None:
        if (assembly := tag.assembly).deadline is not None:
            self.release_advertisement(tag)
        last_mask, second_last_mask = assembly.anchor_mask, assembly.last_mask
        assembly.awaited_mask = last_mask | second_last_mask | assembly.second_last_mask
        assembly.anchor_mask, assembly.last_mask = 0, last_mask
        assembly.second_last_mask = second_last_mask
        assembly.start_time, assembly.deadline = report.time, report.arrival + self.wait_s
        self._deadlines.append((assembly.deadline, tag))


def _remove_duplicate_readings(report: Report, first_part: Report) -> Report:
    """Return `report`, the second part of a split report, without the readings of `first_part`."""
    first_readings = set(enumerate(zip(first_part.channels, first_part.rssi_dbm, strict=True)))
    readings = enumerate(zip(report.channels, report.rssi_dbm, strict=True))
    return replace(
        report, rssi_dbm=[NOT_HEARD_DBM if r in first_readings else r[1][1] for r in readings]
    )
