"""A kernel density estimate of a site's RSSI vectors, which needs no position labels.

An RSSI is −∞ for a missed detection by an active anchor, and NaN if the anchor may have been dead.
"""

from typing import NamedTuple, Self

import numpy as np

from blepos.estimation.likelihood import compute_pairwise_cost
from blepos.training.anchor_change.segments import StationarySegments

_BANDWIDTH_DB = 3.5  # between a segment and the nearest earlier one
_UNDETECTED_STD_DB = 7.0  # uncertainty of an RSSI that is imputed from a missed detection
_DETECTION_TRANSITION_DB = 8.0  # width of the transition from detected to missed
_DETECTION_RELIABILITY = 0.96  # probability that a detection or a miss is not random
_ACTIVE_TIMEOUT_S = 1800.0  # an anchor without readings for longer may be dead


def mark_missed_detections(segments: StationarySegments) -> StationarySegments:
    """Set a missing RSSI to −∞ if its anchor has readings shortly before and after."""
    time = segments.start_time[:, None]
    previous_time = np.maximum.accumulate(np.where(segments.detected, time, -np.inf))
    next_time = np.minimum.accumulate(np.where(segments.detected, time, np.inf)[::-1])[::-1]
    is_missed = ~segments.detected & (next_time - previous_time < _ACTIVE_TIMEOUT_S)
    return segments._replace(rssi_dbm=np.where(is_missed, -np.inf, segments.rssi_dbm))


class RssiDensity:
    """A weighted kernel density with one kernel for each of `segments`."""

    def __init__(self, segments: StationarySegments) -> None:
        self.weight = segments.compute_weights()
        self.raw_dbm = raw_dbm = mark_missed_detections(segments).rssi_dbm.astype(float)
        self.marginals, is_unknown = RssiMarginals.from_rssi(raw_dbm), np.isnan(raw_dbm)
        sensitivity_dbm = np.quantile(raw_dbm[segments.detected], 0.01)
        self.rssi_dbm = np.where(
            is_unknown, self.marginals.mean_dbm, np.maximum(raw_dbm, sensitivity_dbm)
        )
        std_db = np.where(segments.detected, _BANDWIDTH_DB, _UNDETECTED_STD_DB)
        self.precision = np.where(is_unknown, self.marginals.std_db, std_db) ** -2
        # The miss probability falls as the RSSI rises above the sensitivity.
        self.miss_probability = (
            _DETECTION_RELIABILITY
            * (1 - np.tanh((self.rssi_dbm - sensitivity_dbm) / _DETECTION_TRANSITION_DB - 0.5))
            / 2
        )
        self.miss_probability = np.where(
            is_unknown,
            self.marginals.miss_probability,
            self.miss_probability + (1 - _DETECTION_RELIABILITY) / 2,
        )

    def score_samples(
        self, rssi_dbm: np.ndarray, shadowing_std_db: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's log-likelihood, and its residual from the kernels that it matches.

        A common offset with the standard deviation `shadowing_std_db` is marginalised.
        """
        detected = np.isfinite(rssi_dbm).astype(float)
        cost, _ = compute_pairwise_cost(
            np.nan_to_num(rssi_dbm, neginf=0),
            detected,
            self.rssi_dbm,
            shadowing_std_db,
            self.precision,
        )
        cost -= 2 * (
            np.isneginf(rssi_dbm) @ np.log(self.miss_probability).T
            + detected @ np.log1p(-self.miss_probability).T
        )
        min_cost = cost.min(axis=1, keepdims=True)
        kernel_weights = np.exp((min_cost - cost).clip(-60) / 2) * self.weight / self.weight.sum()
        sums = kernel_weights.sum(axis=1, keepdims=True)
        return (np.log(sums) - min_cost / 2)[:, 0], rssi_dbm - kernel_weights @ self.rssi_dbm / sums


class RssiMarginals(NamedTuple):
    """The RSSI distribution of each anchor, independent of the other anchors."""

    mean_dbm: np.ndarray
    std_db: np.ndarray
    miss_probability: np.ndarray

    @classmethod
    def from_rssi(cls, rssi_dbm: np.ndarray) -> Self:
        detected, miss_count = np.isfinite(rssi_dbm), np.isneginf(rssi_dbm).sum(axis=0)
        std_db = np.hypot(rssi_dbm.std(axis=0, where=detected), _BANDWIDTH_DB)
        miss_probability = (miss_count + 1) / (miss_count + detected.sum(axis=0) + 2)
        return cls(rssi_dbm.mean(axis=0, where=detected), std_db, miss_probability)

    def compute_log_likelihood(self, rssi_dbm: np.ndarray) -> np.ndarray:
        """Return the log-likelihood of each row of `rssi_dbm`, ignoring NaN entries."""
        log_detected = np.log((1 - self.miss_probability) / self.std_db)
        log_detected = log_detected - ((rssi_dbm - self.mean_dbm) / self.std_db) ** 2 / 2
        log_density: np.ndarray = np.where(
            np.isneginf(rssi_dbm), np.log(self.miss_probability), log_detected
        )
        return np.asarray(np.nansum(log_density, 1))
