"""Estimates how long a tag can go undetected without having left.

A tag that leaves fades out: its last RSSI is well below its earlier RSSI. A device that goes to
sleep stops at full strength, and usually does so often. Only differences of RSSI are used, so the
result does not depend on the hardware.
"""

import math

from msgspec import Struct

from blepos.core.liveness import DEFAULT_AWAY_AFTER_S
from blepos.core.records import MAX_VALID_RSSI_DBM, Report

SLEEP_ALLOWANCE_S = 90.0  # added to the timeout of a tag that stops at full strength
MAX_TIMEOUT_S = 3600.0

_FADE_DB = 8.0  # for a stationary tag it is doubled, since a body can shadow it by this much
_FINAL_TIME_CONSTANT_S, _RECENT_TIME_CONSTANT_S, _MEAN_TIME_CONSTANT_S = 3.0, 60.0, 3600.0
_MIN_OBSERVED_S = 4 * _FINAL_TIME_CONSTANT_S  # in less time, fading cannot be ruled out
_MIN_WINDOW_S = 6.0  # an anchor's latest report counts for this long, or for _WINDOW_GAPS
_WINDOW_GAPS = 4
_SAMPLE_INTERVAL_S = 1.0
_GAP_WEIGHT = 0.1  # of each gap in `mean_gap_s`
_GAP_TIME_CONSTANT_S = 7 * 86_400.0
_SLEEP_MARGIN = 2.0  # the timeout as a multiple of `longest_gap_s`
_MEAN_GAP_MARGIN = 5.0  # a Poisson process exceeds this multiple of its mean gap in 0.7% of gaps


class ReceptionGaps(Struct):
    """One tag's gaps between detections, and exponential moving averages of its strongest RSSI."""

    mean_gap_s: float = 0.0
    longest_gap_s: float = 0.0  # of those that were sleep; it decays
    final_dbm: float = 0.0
    recent_dbm: float = 0.0
    mean_dbm: float = 0.0
    sample_count: int = 0
    observed_s: float = 0.0  # the sum of the gaps between those samples
    sample_time: float | None = None  # None if the next gap is not the tag's own
    was_stationary: bool = False

    @property
    def has_faded(self) -> bool:
        """Whether the tag's last RSSI indicates that it was leaving."""
        if self.was_stationary:
            return self.final_dbm < self.recent_dbm - 2 * _FADE_DB
        return self.final_dbm < max(self.recent_dbm, self.mean_dbm) - _FADE_DB

    def compute_timeout_s(self, base_timeout_s: float) -> float:
        """Return the away timeout, given the `base_timeout_s` that suits the tag's anchors."""
        timeout_s = max(base_timeout_s, _MEAN_GAP_MARGIN * self.mean_gap_s)
        if self.observed_s >= _MIN_OBSERVED_S and not self.has_faded:
            sleep_timeout_s = _SLEEP_MARGIN * self.longest_gap_s
            timeout_s = max(timeout_s, base_timeout_s + SLEEP_ALLOWANCE_S, sleep_timeout_s)
        return min(timeout_s, max(MAX_TIMEOUT_S, base_timeout_s))

    def is_sleep(self, gap_s: float) -> bool:
        """Return whether a gap of `gap_s` after the last sample may be sleep, not an absence."""
        max_gap_s = (
            MAX_TIMEOUT_S if self.was_stationary else self.compute_timeout_s(DEFAULT_AWAY_AFTER_S)
        )
        return 0 < gap_s <= max_gap_s and not self.has_faded

    def update(self, time: float, latest_reports: dict[str, Report], is_stationary: bool) -> None:
        """Add a detection at `time`. `latest_reports` has each anchor's latest report."""
        gap_s = math.inf if self.sample_time is None else time - self.sample_time
        if 0 <= gap_s < _SAMPLE_INTERVAL_S:
            return
        start_time = time - max(_MIN_WINDOW_S, _WINDOW_GAPS * self.mean_gap_s)
        readings_dbm = [
            dbm
            for report in latest_reports.values()
            if report.time >= start_time
            for dbm in report.rssi_dbm
            if dbm <= MAX_VALID_RSSI_DBM
        ]
        if not readings_dbm:
            return
        if self.is_sleep(gap_s):
            decay = math.exp(-gap_s / _GAP_TIME_CONSTANT_S)
            self.longest_gap_s = max(self.longest_gap_s * decay, gap_s)
        if 0 < gap_s <= self.compute_timeout_s(DEFAULT_AWAY_AFTER_S):
            # One long gap is sleep, and says little about the report interval.
            bounded_gap_s = min(gap_s, max(2 * self.mean_gap_s, _MIN_WINDOW_S))
            self.mean_gap_s += _GAP_WEIGHT * (bounded_gap_s - self.mean_gap_s)
        self.sample_count += 1
        self.observed_s += gap_s if 0 < gap_s < math.inf else 0.0
        self._update_averages(max(readings_dbm), abs(gap_s))
        self.sample_time, self.was_stationary = time, is_stationary

    def _update_averages(self, rssi_dbm: float, gap_s: float) -> None:
        """Apply mean ← mean + max(1 − exp(−`gap_s`/τ), 1/n) (`rssi_dbm` − mean) for each τ."""

        def get_weight(time_constant_s: float, max_weight: float) -> float:
            weight = min(-math.expm1(-gap_s / time_constant_s), max_weight)
            return max(weight, 1 / self.sample_count)

        self.final_dbm += get_weight(_FINAL_TIME_CONSTANT_S, 0.5) * (rssi_dbm - self.final_dbm)
        self.recent_dbm += get_weight(_RECENT_TIME_CONSTANT_S, 0.1) * (rssi_dbm - self.recent_dbm)
        self.mean_dbm += get_weight(_MEAN_TIME_CONSTANT_S, 0.01) * (rssi_dbm - self.mean_dbm)
