"""Reporting policies of slow receivers: ESPresense, OpenMQTTGateway and Theengs."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from random import Random
from statistics import fmean, quantiles

from blepos.core.records import MAX_VALID_RSSI_DBM, Report
from blepos.receivers.espresense import FAST_SKIP_MS, MEAN_OVER_S
from firmware_protocol import NOT_HEARD_DBM

# ESPresense's defaults.
REPORT_INTERVAL_S = 5.0
MOVEMENT_THRESHOLD_M, MAX_DISTANCE_M = 0.5, 16.0
_AT_1_M_DBM, _ABSORPTION = -65, 2.7


@dataclass(slots=True)
class _LinkState:
    """The state of one tag at one receiver."""

    last_period_index: float = -math.inf  # the period of the last message
    distance_m: float = 0.0  # in the last message
    packets: deque[tuple[float, float]] = field(default_factory=deque)


class ReportingPolicy(ABC):
    """Receivers with one antenna and no timestamps, each reporting at its own random phase."""

    mean_over_s = 0.0

    def __init__(self, seed: int, period_s: float) -> None:
        self._seed, self._period_s = seed, period_s
        self._phases_s: dict[str, float] = {}
        self._links: dict[tuple[str, str], _LinkState] = {}

    def process_reports(self, reports: Iterable[Report]) -> list[Report]:
        """Return the messages sent for `reports`, given in arrival order. Uses only antenna 0."""
        messages = []
        for report in reports:
            now, tag, anchor, dbm = report.arrival, report.tag, report.anchor, report.rssi_dbm[0]
            if not NOT_HEARD_DBM < dbm <= MAX_VALID_RSSI_DBM:
                continue
            if anchor not in self._phases_s:
                self._phases_s[anchor] = Random(f"{self._seed} {anchor}").random() * self._period_s
            link = self._links.setdefault((tag, anchor), _LinkState())
            if (
                sent_dbm := self._process_packet(link, now + self._phases_s[anchor], dbm)
            ) is not None:
                rssi = [sent_dbm]
                messages.append(
                    Report(now, now, tag, anchor, [0], rssi, report.ground_truth, self.mean_over_s)
                )
        return messages

    @abstractmethod
    def _process_packet(self, link: _LinkState, clock_s: float, dbm: float) -> float | None:
        """Return the RSSI that the receiver sends in response to this packet, or None."""


class EspresensePolicy(ReportingPolicy):
    """Version 4 sends its running mean, and version 3 the last packet."""

    def __init__(
        self,
        seed: int,
        version: int = 4,
        report_interval_s: float = REPORT_INTERVAL_S,
        max_distance_m: float = MAX_DISTANCE_M,
    ) -> None:
        """`report_interval_s` corresponds to a node's `skip_ms`. A `max_distance_m` of 0 is no
        limit.
        """
        super().__init__(seed, report_interval_s)
        self._max_distance_m = max_distance_m or math.inf
        self.mean_over_s = MEAN_OVER_S if version >= 4 else 0.0

    def _process_packet(self, link: _LinkState, clock_s: float, dbm: float) -> float | None:
        link.packets.append((clock_s, dbm))
        while link.packets[0][0] < clock_s - MEAN_OVER_S:
            link.packets.popleft()
        period_index, period_offset_s = divmod(clock_s, report_interval_s := self._period_s)
        if period_index == link.last_period_index and period_offset_s < report_interval_s / 2:
            return None
        mean_dbm = _compute_inlier_mean([rssi for _, rssi in link.packets])
        distance_m = 10 ** ((_AT_1_M_DBM - mean_dbm) / (10 * _ABSORPTION))
        # The larger the apparent movement, the earlier in the period it is reported.
        movement_steps = abs(distance_m - link.distance_m) // MOVEMENT_THRESHOLD_M
        send_early = (
            movement_steps >= 1
            and report_interval_s - period_offset_s
            <= report_interval_s / max(10 - movement_steps, 2)
        )
        if distance_m > self._max_distance_m or not (
            period_index > link.last_period_index or send_early
        ):
            return None
        link.last_period_index, link.distance_m = period_index, distance_m
        return round(mean_dbm, 2) if self.mean_over_s else round(dbm)


class ScanPolicy(ReportingPolicy):
    """Alternates scanning and pausing. Sends a tag's first packet per scan, or all if `repeats`."""

    def __init__(self, seed: int, scan_s: float, pause_s: float, repeats: bool = False) -> None:
        super().__init__(seed, scan_s + pause_s)
        self._scan_s, self._repeats = scan_s, repeats

    def _process_packet(self, link: _LinkState, clock_s: float, dbm: float) -> float | None:
        scan_index, period_offset_s = divmod(clock_s, self._period_s)
        if period_offset_s >= self._scan_s or (
            scan_index == link.last_period_index and not self._repeats
        ):
            return None
        link.last_period_index = scan_index
        return round(dbm)


def _compute_inlier_mean(rssi_values: list[float]) -> float:
    """Return the mean of the `rssi_values` inside Tukey's fences."""
    if len(rssi_values) < 2:
        return rssi_values[0]
    low, _, high = quantiles(rssi_values, method="inclusive")
    margin = 1.5 * (high - low)
    return fmean(rssi for rssi in rssi_values if low - margin <= rssi <= high + margin)


REPORTING_POLICIES: dict[str, Callable[[int], ReportingPolicy]] = {
    "espresense": EspresensePolicy,
    "espresense-fast": partial(
        EspresensePolicy, report_interval_s=FAST_SKIP_MS / 1000, max_distance_m=0
    ),
    "espresense-v3": partial(EspresensePolicy, version=3),
    "openmqttgateway": partial(ScanPolicy, scan_s=10.0, pause_s=55.0),
    "openmqttgateway-fast": partial(ScanPolicy, scan_s=1.0, pause_s=0.1),
    "theengs": partial(ScanPolicy, scan_s=7.0, pause_s=5.0, repeats=True),
}
