"""Per-link statistics: report interval, smoothed RSSI, detections and missed detections.

A link is one tag at one anchor. Links report at anything from 10 Hz to once a minute, so every time
scale is derived from the link's own estimated report interval. No RSSI is compared with a constant.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Self

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from blepos.core.method import STEP_S, Step
from blepos.core.readings import Readings
from blepos.core.records import MAX_VALID_RSSI_DBM
from blepos.estimation.report_interval import MAX_REPORT_INTERVAL_S
from blepos.estimation.tag_state import ArrayTable
from firmware_protocol import NOT_HEARD_DBM


class LinkParameters(Struct, frozen=True):
    """The time scales of `LinkTracker`."""

    prior_interval_s: float = 2.0  # until a link has reported twice, if the model gives none
    # A tag's smoothing time constant is time_constant_s · (interval / STEP_S) ^ interval_exponent.
    time_constant_s: float = 3.0
    interval_exponent: float = 0.75
    min_window_intervals: float = 2.5  # a slow link is smoothed over this many of its intervals
    interval_window: float = 30.0  # the interval is averaged over this many time constants
    amplitude_scale_db: float = 60.0  # RSSI is averaged as 10^(rssi / scale), to discount fades
    detection_weight_db: float = 10.0  # of strength, per tenfold change of the detection rate
    # Readings, or detections, that are closer together than this share their errors.
    rssi_coherence_s: float = 1.5
    detection_coherence_s: float = 1.1
    max_misses: float = 2.0  # per step: a tag that no anchor receives may not be transmitting
    # An anchor's running mean is extrapolated by this fraction of its length. A half would remove
    # all the lag, but amplify the noise.
    lag_fraction: float = 0.3


class StepReadings(ArrayTable):
    """Steps × anchors: the means over each step's readings, or 0 where there are none."""

    is_received: np.ndarray
    rssi_dbm: np.ndarray
    mean_over_s: np.ndarray  # the length of the anchor's running mean, if it reports one

    @classmethod
    def from_readings(cls, readings: Readings, step_count: int, anchor_count: int) -> Self:
        """Return the means of `readings`, whose `row` is the step index."""
        link = readings.row * anchor_count + readings.anchor
        shape = step_count, anchor_count
        return cls._average_readings(link, readings.rssi_dbm, readings.mean_over_s, shape)

    @classmethod
    def from_steps(
        cls, steps: Sequence[Step], anchors: Mapping[str, int], dropped: Counter[str]
    ) -> Self:
        """Return the means of the valid readings of `steps`, and count the others in `dropped`.

        `anchors` maps keys to indices. For a few steps this is much faster than `Readings`.
        """
        links, rssi_dbm, mean_over_s = list[int](), list[float](), list[float]()
        for first_link, step in zip(count(0, len(anchors)), steps):
            for report in step.reports:
                link = first_link + anchors[report.anchor]
                for dbm in report.rssi_dbm:
                    if NOT_HEARD_DBM < dbm <= MAX_VALID_RSSI_DBM:
                        links.append(link)
                        rssi_dbm.append(dbm)
                        mean_over_s.append(report.mean_over_s)
                    else:
                        dropped["not_heard" if dbm <= NOT_HEARD_DBM else "impossible_level"] += 1
        shape = len(steps), len(anchors)
        return cls._average_readings(np.array(links, np.intp), rssi_dbm, mean_over_s, shape)

    @classmethod
    def _average_readings(
        cls, link: np.ndarray, rssi_dbm: ArrayLike, mean_over_s: ArrayLike, shape: tuple[int, int]
    ) -> Self:
        """Return the means by `link`, which is each reading's flat index in an array of `shape`."""
        size = shape[0] * shape[1]
        reading_count = np.bincount(link, None, size).reshape(shape)
        divisor = np.maximum(reading_count, 1.0)
        return cls(
            reading_count.astype(bool),
            np.bincount(link, rssi_dbm, size).reshape(shape) / divisor,
            np.bincount(link, mean_over_s, size).reshape(shape) / divisor,
        )


class LinkState(ArrayTable):
    """Tags × anchors. The sums decay exponentially."""

    silence_s: np.ndarray  # since the link's last reading, or else the tag's first step
    has_reported: np.ndarray
    last_rssi_dbm: np.ndarray  # of a link that reports a running mean
    log_gap_sum: np.ndarray  # of the gaps between the link's readings
    gap_count: np.ndarray
    time_constant_s: np.ndarray
    mean_amplitude: np.ndarray
    reception_sum: np.ndarray  # tends to `window_sum` for a link that misses no report
    window_sum: np.ndarray  # tends to 1
    detection_rate: np.ndarray  # their ratio


class LinkObservations(ArrayTable):
    """Steps × anchors."""

    rssi_dbm: np.ndarray  # the mean of the step's readings; 0 if there are none
    rssi_weight: np.ndarray  # the number of independent readings that this represents, 0 to 1
    hits: np.ndarray  # independent detections
    misses: np.ndarray  # independent missed detections
    smoothed_dbm: np.ndarray  # far below every reading until the link has reported
    detection_rate: np.ndarray  # the fraction of the recently expected reports that arrived
    interval_s: np.ndarray
    strength_dbm: np.ndarray  # smoothed_dbm + detection_weight_db · log₁₀ detection_rate


class LinkTracker:
    """Converts each step's readings to `LinkObservations`."""

    def __init__(self, anchor_count: int, parameters: LinkParameters) -> None:
        self._anchor_count, self._parameters = anchor_count, parameters

    def create_state(self) -> LinkState:
        """Return the state of one tag that has no readings yet."""
        shape = 1, self._anchor_count
        state = LinkState(*(np.zeros(shape) for _ in LinkState.__struct_fields__))
        state.has_reported = np.zeros(shape, bool)
        state.time_constant_s += self._parameters.time_constant_s
        state.mean_amplitude += 1e-30
        return state

    def update(
        self, state: LinkState, step_s: np.ndarray, readings: StepReadings
    ) -> LinkObservations:
        """Advance `state` in place by `step_s` (tags × 1), and return the step's observations."""
        parameters, rssi_dbm, is_received = (
            self._parameters,
            readings.rssi_dbm,
            readings.is_received,
        )
        received = is_received.astype(float)
        silence_s = state.silence_s
        silence_s += step_s
        gap_s = np.where(state.has_reported, silence_s, np.inf)
        interval_s = self._estimate_intervals(state, step_s, gap_s, received)

        if np.count_nonzero(readings.mean_over_s):
            change_db = np.where(state.last_rssi_dbm, rssi_dbm - state.last_rssi_dbm, 0)
            slope_db_per_s = change_db / np.maximum(gap_s, parameters.time_constant_s)
            np.copyto(state.last_rssi_dbm, rssi_dbm, where=readings.mean_over_s > 0)
            rssi_dbm = rssi_dbm + slope_db_per_s * readings.mean_over_s * parameters.lag_fraction
        rssi_weight = np.minimum(gap_s / parameters.rssi_coherence_s, received)
        independent_s = np.maximum(interval_s, parameters.detection_coherence_s)
        hits = np.minimum(gap_s, interval_s) / independent_s * received
        state.has_reported |= is_received
        silence_s[is_received] = 0
        # A step includes the readings since the previous one, which are STEP_S / 2 old on average.
        overdue_s = np.minimum(np.maximum(silence_s - interval_s + STEP_S / 2, 0.0), step_s)
        misses = np.minimum(overdue_s / independent_s, parameters.max_misses)

        rate_per_s = -1.0 / state.time_constant_s
        decay, reading_weight = np.exp(step_s * rate_per_s), -np.expm1(interval_s * rate_per_s)
        np.maximum(1.0 - decay + state.window_sum * decay, reading_weight, out=state.window_sum)
        reading_weight *= received
        reception_sum = state.reception_sum * decay + reading_weight + 1e-30
        state.reception_sum[:] = reception_sum
        nepers_per_db = math.log(10) / parameters.amplitude_scale_db
        change = np.exp(rssi_dbm * nepers_per_db) - state.mean_amplitude
        state.mean_amplitude += change * reading_weight / reception_sum
        smoothed_dbm = np.log(state.mean_amplitude) / nepers_per_db
        state.detection_rate[:] = detection_rate = reception_sum / state.window_sum
        strength_dbm = smoothed_dbm + parameters.detection_weight_db * np.log10(detection_rate)
        return LinkObservations(
            rssi_dbm,
            rssi_weight,
            hits,
            misses,
            smoothed_dbm,
            detection_rate,
            interval_s,
            strength_dbm,
        )

    def _estimate_intervals(
        self, state: LinkState, step_s: np.ndarray, gap_s: np.ndarray, received: np.ndarray
    ) -> np.ndarray:
        """Return each link's report interval, and update its time constant in `state`.

        The interval is the geometric mean of the link's recent gaps and one pseudo-gap, which is
        the geometric mean over all the tag's links. So a link that is seldom received counts as
        having missed reports, and one that keeps to a slow schedule does not.
        """
        parameters = self._parameters
        has_gap = received * (gap_s < MAX_REPORT_INTERVAL_S)
        decay = np.exp(step_s / (-parameters.interval_window * state.time_constant_s))
        state.log_gap_sum *= decay
        state.log_gap_sum += np.log(np.maximum(state.silence_s / STEP_S, 1.0)) * has_gap
        state.gap_count *= decay
        state.gap_count += has_gap
        prior_sum = 1e-6 * math.log(parameters.prior_interval_s / STEP_S)
        tag_log_gap = (state.log_gap_sum.sum(axis=1, keepdims=True) + prior_sum) / (
            state.gap_count.sum(axis=1, keepdims=True) + 1e-6
        )
        interval_s = STEP_S * np.exp((state.log_gap_sum + tag_log_gap) / (state.gap_count + 1.0))
        np.maximum(
            parameters.time_constant_s * np.exp(parameters.interval_exponent * tag_log_gap),
            parameters.min_window_intervals * interval_s,
            out=state.time_constant_s,
        )
        return np.asarray(interval_s)
