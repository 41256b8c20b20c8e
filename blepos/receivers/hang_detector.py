"""Detects an anchor that has stopped reporting although its status is still `online`.

An anchor in an empty room is inactive too. It has hung only if a device that it was receiving well
is still there: the other anchors receive that device as they did before.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from blepos.core.records import Report

_CHECK_INTERVAL_S = 10.0
_TIMEOUT_FACTOR = 2.0  # an anchor must be inactive for this multiple of its away timeout
_MAX_DEVICES, _MAX_LINKS_PER_DEVICE, _MAX_WITNESSES = 1000, 32, 3
_MIN_REPORT_COUNT, _MIN_RSSI_DBM = 5, -82.0  # a weaker link can be lost without any movement
_MAX_CHANGE_DB = 5.0  # at every other anchor; it is halved if there is only one
_RSSI_WEIGHT = 0.2


@dataclass(slots=True)
class _Link:
    """One anchor's reception of one device."""

    time: float
    mean_dbm: float
    report_count: int = 1


@dataclass(slots=True)
class _AnchorActivity:
    """An anchor's last report, and each anchor's RSSI then of the devices that it received best."""

    timeout_s: float
    time: float = -math.inf
    witnesses: dict[str, dict[str, float]] = field(default_factory=dict)


class HangDetector:
    """Compares the anchors' reports. It depends only on them, and reads no clock."""

    def __init__(self) -> None:
        self._links: dict[str, dict[str, _Link]] = {}  # by device and anchor
        self._anchors: dict[str, _AnchorActivity] = {}
        self._check_time = -math.inf

    def watch_anchor(self, anchor: str, away_after_s: float) -> None:
        """Start to watch `anchor`, which has just become online."""
        self._anchors[anchor] = _AnchorActivity(_TIMEOUT_FACTOR * away_after_s)

    def add_reports(self, reports: Iterable[Report], now: float) -> list[str]:
        """Add `reports`, which arrived at `now`, and return the anchors that are newly hung."""
        for report in reports:
            if activity := self._anchors.get(report.anchor):
                activity.time = now
            if (links := self._links.get(report.tag)) is None:
                if len(self._links) >= _MAX_DEVICES:
                    continue
                links = self._links[report.tag] = {}
            if link := links.get(report.anchor):
                link.mean_dbm += _RSSI_WEIGHT * (max(report.rssi_dbm) - link.mean_dbm)
                link.time, link.report_count = now, link.report_count + 1
            elif len(links) < _MAX_LINKS_PER_DEVICE:
                links[report.anchor] = _Link(now, max(report.rssi_dbm))
        return [] if 0 <= now - self._check_time < _CHECK_INTERVAL_S else self._check_anchors(now)

    def _check_anchors(self, now: float) -> list[str]:
        previous_time, self._check_time = self._check_time, now
        timeout_s = max((activity.timeout_s for activity in self._anchors.values()), default=0.0)
        if not 0 <= now - previous_time < timeout_s:  # a clock step, or no anchor was reporting
            for activity in self._anchors.values():
                activity.witnesses = {}
        self._links = {
            device: recent_links
            for device, links in self._links.items()
            if (recent_links := {a: k for a, k in links.items() if 0 <= now - k.time < timeout_s})
        }
        self._update_witnesses(previous_time)
        hung_anchors = [
            anchor
            for anchor, activity in self._anchors.items()
            if now - activity.time > activity.timeout_s and self._is_contradicted(activity)
        ]
        for anchor in hung_anchors:
            self._anchors[anchor].witnesses = {}
        return hung_anchors

    def _update_witnesses(self, start_time: float) -> None:
        """Choose new witnesses for each anchor that has reported since `start_time`."""
        candidates: dict[str, list[tuple[float, str]]] = {
            anchor: [] for anchor, activity in self._anchors.items() if activity.time > start_time
        }
        for device, links in self._links.items():
            for anchor in links.keys() & candidates.keys() if len(links) > 1 else ():
                link = links[anchor]
                if link.report_count >= _MIN_REPORT_COUNT and link.mean_dbm >= _MIN_RSSI_DBM:
                    candidates[anchor].append((link.mean_dbm, device))
        for anchor, devices in candidates.items():
            self._anchors[anchor].witnesses = {
                device: {other: link.mean_dbm for other, link in self._links[device].items()}
                for _, device in sorted(devices)[-_MAX_WITNESSES:]
            }

    def _is_contradicted(self, activity: _AnchorActivity) -> bool:
        """Return whether one of the witnesses in `activity` is still where it was."""
        start_time = activity.time + activity.timeout_s / 2
        for device, previous_dbm in activity.witnesses.items():
            changes_db = [
                abs(link.mean_dbm - previous_dbm.get(anchor, math.inf))
                for anchor, link in self._links.get(device, {}).items()
                if link.time > start_time
                and (anchor in previous_dbm or link.mean_dbm >= _MIN_RSSI_DBM)
            ]
            if changes_db and max(changes_db) <= _MAX_CHANGE_DB * min(len(changes_db) / 2, 1):
                return True
        return False
