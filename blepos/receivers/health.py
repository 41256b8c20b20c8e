"""Anchor health (liveness, report rate and loss), measured from traffic without a model."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from blepos.core.assembly import MIN_ADVERTISING_INTERVAL_S
from blepos.core.records import OTHER_ANCHORS, Report, Status
from blepos.core.site import MAX_ANCHORS, Site
from blepos.receivers.inputs import RIG_CODE, DecodedInput

RIG_TIMEOUT_S = 6.5  # three missed heartbeats

_READING_TIMEOUT_S = 180.0  # for receivers without liveness signals; some pause for a minute
_MAX_SAMPLED_REPORTS = 600  # per anchor; 10 s of a saturated UART
_MIN_LOSS_RSSI_DBM = -85  # missed packets of a weaker tag do not count as the anchor's loss


@dataclass(slots=True)
class AnchorState:
    """The liveness and traffic statistics of one anchor."""

    last_seen: float | None = None
    reports_per_s: float = 0.0
    loss: float | None = None
    status_alive: bool | None = None  # from the latest status, as is `status_until`
    status_until: float = math.inf
    is_confirmed: bool = False
    report_count: int = 0  # since the last measurement
    total_report_count: int = 0
    sampled_reports: list[Report] = field(default_factory=list)  # the earliest of those reports

    @property
    def online(self) -> bool | None:
        """The online state; None unless it has a status topic or its input is disconnected."""
        return self.status_alive if self.status_until == math.inf else None

    def is_alive(self, now: float) -> bool:
        """Return whether the anchor is alive at `now`, by its status or else its last report."""
        if self.status_alive is None:
            return self.last_seen is not None and now - self.last_seen < _READING_TIMEOUT_S
        return self.status_alive and now < self.status_until


class AnchorHealthMonitor:
    """Tracks each `AnchorState`. Like the pipeline, it takes liveness from statuses."""

    def __init__(self) -> None:
        self._health: dict[str, AnchorState] = {}

    @property
    def anchors(self) -> dict[str, AnchorState]:
        """The health of the confirmed anchors, by key."""
        return {key: health for key, health in self._health.items() if health.is_confirmed}

    def confirm_anchors(self, anchors: Iterable[str]) -> None:
        """Confirm the expected `anchors`, which are exempt from the limit on anchors."""
        for anchor in anchors:
            self._health.setdefault(anchor, AnchorState()).is_confirmed = True

    def remove_anchor(self, anchor: str) -> None:
        self._health.pop(anchor, None)

    def handle_input(self, decoded: DecodedInput) -> None:
        now, health_by_key = decoded.record.arrival, self._health
        for status in decoded.statuses:
            self._apply_status(status, decoded.traits.status_confirms_anchor)
        is_rig = decoded.record.kind == RIG_CODE  # only the rig reports every advertisement
        for report in decoded.reports:
            if health := health_by_key.get(report.anchor):
                health.last_seen, health.is_confirmed = now, True
                health.report_count += 1
                health.total_report_count += 1
                if is_rig and health.report_count <= _MAX_SAMPLED_REPORTS:
                    health.sampled_reports.append(report)
        for anchor, online in decoded.liveness_signals:
            if online is None:
                self.remove_anchor(anchor)
            elif decoded.traits.lease_s and (health := health_by_key.get(anchor)):
                health.last_seen = now

    def apply_clock_step(self, step_s: float) -> None:
        """Shift all stored times by `step_s` after the system clock has been set."""
        for health in self._health.values():
            health.last_seen = health.last_seen and health.last_seen + step_s
            health.status_until, health.sampled_reports = health.status_until + step_s, []

    def measure_rates(self, elapsed_s: float, now: float) -> None:
        """Compute report rates and losses over the `elapsed_s` since the last call."""
        for health in self._health.values():
            health.reports_per_s, health.report_count = health.report_count / elapsed_s, 0
            health.loss, health.sampled_reports = _estimate_loss(health.sampled_reports), []

    def _apply_status(self, status: Status, confirms_anchor: bool) -> None:
        if status.anchor != OTHER_ANCHORS:
            health = self._get_or_register(status.anchor)
            health.status_alive, health.status_until = status.alive, status.until
            health.is_confirmed = health.is_confirmed or confirms_anchor

    def _get_or_register(self, anchor: str) -> AnchorState:
        if anchor in self._health or len(self._health) < 2 * MAX_ANCHORS:
            return self._health.setdefault(anchor, AnchorState())
        return AnchorState()


def _estimate_loss(reports: list[Report]) -> float | None:
    """Return the fraction of advertisements missing from `reports`, or None if unknown."""
    reports_by_tag: dict[str, list[Report]] = defaultdict(list)
    for report in reports:
        reports_by_tag[report.tag].append(report)
    interval_counts = [
        interval_count
        for tag_reports in reports_by_tag.values()
        for interval_count in _count_advertising_intervals(tag_reports)
    ]
    return 1 - len(interval_counts) / sum(interval_counts) if interval_counts else None


def _count_advertising_intervals(reports: list[Report]) -> list[int]:
    """Return the number of advertising intervals in each gap between one tag's `reports`.

    A tag advertises periodically, so a count above 1 means lost reports.
    """
    times = sorted(report.time for report in reports)
    gaps_s = sorted(b - a for a, b in pairwise(times) if b - a > MIN_ADVERTISING_INTERVAL_S)
    mean_rssi_dbm = math.fsum(max(report.rssi_dbm) for report in reports) / len(reports)
    if len(gaps_s) < 4 or mean_rssi_dbm < _MIN_LOSS_RSSI_DBM:
        return []
    period_s = gaps_s[len(gaps_s) // 4]
    return [max(round(gap_s / period_s), 1) for gap_s in gaps_s]


def get_anchor_labels(key: str, site: Site | None) -> tuple[str, str]:
    """Return the id and name of anchor `key`. An EUI has all 16 digits, as on its label."""
    is_eui = 12 < len(key) <= 16 and not key.strip("0123456789abcdef")
    id = key.upper().zfill(16) if is_eui else key
    name, anchor = site.find_anchor(key) if site else (id, None)
    return id, name if anchor else id
