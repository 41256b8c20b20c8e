"""Detects from RSSI alone, with no model, since when a tag has been stationary.

A stationary tag's position estimate varies by metres, but each anchor's mean RSSI is stable, and
changes when the tag moves by even a few centimetres.
"""

import math
from dataclasses import dataclass, field

from msgspec import Struct

from blepos.core.records import MAX_VALID_RSSI_DBM, Report
from firmware_protocol import NOT_HEARD_DBM

MIN_STATIONARY_S = 30.0  # a shorter pause counts as movement

_WINDOW_S = 5.0
_SAMPLE_INTERVAL_S = 0.3  # a higher rate only costs CPU time
_MEAN_DRIFT_STD_DB = 1.0  # of a stationary tag's mean RSSI between windows
_READING_STD_DB, _RUNNING_MEAN_STD_DB = 3.5, 1.0  # priors, until the noise is measured
# With a weaker prior, a slow receiver's few readings of a moving tag would be taken for noise.
_PRIOR_SAMPLE_COUNT = 30
_NOISE_WINDOW_COUNT = 24  # windows per measurement of the noise
_MAX_NOISE_CORRELATION = 0.15  # movement makes consecutive windows more alike than distant ones
_MAX_SAMPLE_COUNT = 600  # per anchor, so that the baseline tracks slow changes over a day
_CUSUM_SLACK = 1.2  # a stationary tag's z² averages 1
_MAX_Z_SQUARED = 6.0  # per anchor, to limit the effect of body shadowing
_CUSUM_THRESHOLD = 6.0
_THRESHOLD_PER_DOUBLING = 1.0  # of the stationary time, to bound false alarms over hours
_MAX_SHADOWING_S = 60.0  # RSSI that returns to the baseline within this was only shadowed


class _RssiStatistics(Struct, array_like=True, gc=False):
    """The count, sum and sum of squares of one anchor's readings."""

    prior_std_db: float
    count: float = 0.0
    total: float = 0.0
    sum_of_squares: float = 0.0


class Baseline(Struct):
    """The RSSI statistics of each anchor over one stationary segment."""

    since: float
    statistics: dict[str, _RssiStatistics]

    def compute_deviation(self, window: dict[str, _RssiStatistics], noise_variance: float) -> float:
        """Return the CUSUM increment of `window`, which is negative while the tag is stationary.

            increment = Σ (min(z², max) − slack) / √anchor_count
            z² = (window mean − baseline mean)² / (drift² + s² (1/n_window + 1/n_baseline))

        s² is the variance of one reading, with a prior that is at least `noise_variance`.
        """
        total, anchor_count = 0.0, 0
        for anchor, observed in window.items():
            if reference := self.statistics.get(anchor):
                mean = reference.total / reference.count
                variance = (
                    reference.sum_of_squares
                    - mean * reference.total
                    + _PRIOR_SAMPLE_COUNT * max(reference.prior_std_db**2, noise_variance)
                ) / (reference.count + _PRIOR_SAMPLE_COUNT - 1)
                difference_variance = _MEAN_DRIFT_STD_DB**2 + variance * (
                    1 / observed.count + 1 / reference.count
                )
                total += (
                    min(
                        (observed.total / observed.count - mean) ** 2 / difference_variance,
                        _MAX_Z_SQUARED,
                    )
                    - _CUSUM_SLACK
                )
                anchor_count += 1
        # No anchor in common.
        return total / math.sqrt(anchor_count) if anchor_count else _CUSUM_SLACK

    def add_window(self, window: dict[str, _RssiStatistics]) -> None:
        """Merge `window` into the baseline, decaying counts above _MAX_SAMPLE_COUNT."""
        for anchor, observed in window.items():
            reference = self.statistics.setdefault(anchor, _RssiStatistics(observed.prior_std_db))
            decay = _MAX_SAMPLE_COUNT / max(reference.count, _MAX_SAMPLE_COUNT)
            reference.count = reference.count * decay + observed.count
            reference.total = reference.total * decay + observed.total
            reference.sum_of_squares = reference.sum_of_squares * decay + observed.sum_of_squares


@dataclass(slots=True)
class _NoiseEstimator:
    """Measures the variance of a tag's readings over periods in which they are white noise."""

    variance: float = 0.0
    _readings: Baseline = field(default_factory=lambda: Baseline(0.0, {}))
    _means: dict[str, list[float]] = field(default_factory=dict)  # of each window, by anchor
    _window_count: int = 0

    def add_window(self, window: dict[str, _RssiStatistics]) -> None:
        """Add `window`, and at the end of a period update `variance` unless the tag was moving.

        By von Neumann's ratio, the serial correlation is 1 − Σ (xᵢ₊₁ − xᵢ)² / (2 Σ (xᵢ − x̄)²).
        """
        self._readings.add_window(window)
        for anchor, statistics in window.items():
            self._means.setdefault(anchor, []).append(statistics.total / statistics.count)
        self._window_count += 1
        if self._window_count < _NOISE_WINDOW_COUNT:
            return
        series, readings = self._means.values(), self._readings.statistics.values()
        squared_steps = sum(math.dist(x[1:], x[:-1]) ** 2 for x in series)
        squared_deviations = sum(math.sumprod(x, x) - sum(x) ** 2 / len(x) for x in series)
        if squared_steps > 2 * (1 - _MAX_NOISE_CORRELATION) * max(squared_deviations, 0):
            squared_errors = sum(s.sum_of_squares - s.total**2 / s.count for s in readings)
            self.variance = squared_errors / sum(s.count - 1 for s in readings)
        self._readings, self._means, self._window_count = Baseline(0.0, {}), {}, 0


@dataclass(slots=True)
class StationarityDetector:
    """A CUSUM test: g ← max(g + deviation, 0) per window, and g > threshold is a movement."""

    since: float | None = None
    baseline: Baseline | None = None
    _previous_baseline: Baseline | None = None  # of the last stationary segment
    _previous_end_time: float = -math.inf
    _cusum: float = 0.0
    # Since g was 0.
    _pending_windows: list[dict[str, _RssiStatistics]] = field(default_factory=list)
    _window: dict[str, _RssiStatistics] = field(default_factory=dict)
    _window_end: float = -math.inf
    _next_sample: float = -math.inf
    _noise: _NoiseEstimator = field(default_factory=_NoiseEstimator)

    def shift_times(self, clock_step_s: float) -> StationarityDetector:
        """Return a detector that continues this one's stationary segment after a clock step."""
        if self.since is None or not self.baseline or not clock_step_s:
            return StationarityDetector()
        return self.from_baseline(Baseline(self.since + clock_step_s, self.baseline.statistics))

    @classmethod
    def from_baseline(cls, baseline: Baseline | None) -> StationarityDetector:
        """Return a detector whose tag has been stationary at `baseline`, unless that is None."""
        return cls(round(baseline.since, 3), baseline) if baseline else cls()

    def update(self, time: float, reports: list[Report]) -> float | None:
        """Add the `reports` at `time`. Return since when the tag is stationary, or None."""
        if time >= self._next_sample:
            self._next_sample = time + _SAMPLE_INTERVAL_S
            for anchor, report in {report.anchor: report for report in reports}.items():
                total, valid_count = 0.0, 0
                for dbm in report.rssi_dbm:
                    if NOT_HEARD_DBM < dbm <= MAX_VALID_RSSI_DBM:
                        total, valid_count = total + dbm, valid_count + 1
                if valid_count:
                    if not (statistics := self._window.get(anchor)):
                        prior_std_db = (
                            _RUNNING_MEAN_STD_DB if report.mean_over_s else _READING_STD_DB
                        )
                        statistics = self._window[anchor] = _RssiStatistics(prior_std_db)
                    dbm = total / valid_count
                    statistics.count += 1
                    statistics.total += dbm
                    statistics.sum_of_squares += dbm * dbm
            if time >= (window_end := self._window_end):
                self._window_end = time + _WINDOW_S
                if window_end > -math.inf:
                    self._evaluate_window(time, self._window)
                    self._window = {}
        return self.since

    def _evaluate_window(self, time: float, window: dict[str, _RssiStatistics]) -> None:
        """Update the CUSUM statistic, the baseline and `since` with `window`, up to `time`."""
        if not (baseline := self.baseline) or baseline.since > time:  # or the clock was set back
            self.baseline, self.since = Baseline(time, window), None
            return
        self._noise.add_window(window)
        deviation = baseline.compute_deviation(window, self._noise.variance)
        self._cusum = max(self._cusum + deviation, 0.0)
        self._pending_windows.append(window)
        doublings = math.log2(max((time - baseline.since) / MIN_STATIONARY_S, 1))
        if self._cusum > _CUSUM_THRESHOLD + _THRESHOLD_PER_DOUBLING * doublings:
            if self.since is not None:
                self._previous_baseline, self._previous_end_time = baseline, time
            baseline, self._cusum, self._pending_windows = Baseline(time, window), 0.0, []
        elif not self._cusum:
            while self._pending_windows:  # omitting them would underestimate the variance
                baseline.add_window(self._pending_windows.pop())
            previous_baseline = self._previous_baseline
            if (
                previous_baseline
                and time - self._previous_end_time < _MAX_SHADOWING_S
                and previous_baseline.compute_deviation(baseline.statistics, self._noise.variance)
                < 0
            ):
                baseline, self._previous_baseline = previous_baseline, None
        self.baseline = baseline
        self.since = round(baseline.since, 3) if time - baseline.since >= MIN_STATIONARY_S else None
