"""Estimates each anchor's RSSI offset from the RSSI at which it loses tags.

Receivers have similar sensitivity but disagree, by up to 20 dB, about the RSSI that they report for
it. An anchor's *floor*, the RSSI that it reports at the limit of its range, therefore shows its
offset, wherever the tags are and whatever their power.
"""

import numpy as np
from msgspec import Struct

from blepos.methods.zones.links import StepReadings

_BIN_RSSI_DBM = np.arange(-128, 0)
_MAX_PENDING_BATCHES = 64


class OffsetParameters(Struct, frozen=True):
    """The thresholds of `OffsetEstimator`."""

    # A reading is marginal if its link's detection rate was below this fraction of the best link's.
    marginal_rate_fraction: float = 0.3
    min_marginal_count: int = 5
    max_marginal_count: int = 1000  # beyond this an anchor's counts are halved, to forget old ones
    outlier_fraction: float = 0.01  # the readings below the floor, per marginal reading
    # Marginal readings must be weaker than the others by this / √count, or an outage explains them.
    significance_db: float = 10.0
    tolerance_db: float = 3.0  # a smaller offset is ignored; one twice as large applies in full


class OffsetEstimator:
    """Accumulates a histogram of all tags' readings for each anchor.

    The counts are integers, so they do not depend on the order of the readings. `offset_db` and
    `floor_dbm` change only in `update_offsets`.
    """

    def __init__(self, prior_offset_db: np.ndarray, parameters: OffsetParameters) -> None:
        self._prior_offset_db, self._parameters = prior_offset_db, parameters
        # Anchors × (other, marginal) × RSSI bins.
        self.counts = np.zeros((len(prior_offset_db), 2, len(_BIN_RSSI_DBM)), np.int64)
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.offset_db = prior_offset_db  # to subtract from each anchor's RSSI
        self.floor_dbm = -np.inf  # of the median anchor

    def adopt_counts(self, previous: OffsetEstimator, previous_indices: list[int]) -> None:
        """Copy the counts of `previous`, given each anchor's index there, or −1 if it is new."""
        previous._count_pending()
        is_kept = np.greater_equal(previous_indices, 0)
        self.counts[is_kept] = previous.counts[previous_indices][is_kept]

    def add_readings(self, readings: StepReadings, detection_rate: np.ndarray) -> None:
        """Count `readings`, given each link's `detection_rate` before the step."""
        self._pending.append((readings.is_received, readings.rssi_dbm, detection_rate.copy()))
        if len(self._pending) >= _MAX_PENDING_BATCHES:
            self._count_pending()

    def _count_pending(self) -> None:
        """Add the pending readings to `counts`, which is much faster for many at once."""
        if not self._pending:
            return
        is_received, rssi_dbm, rate = map(np.concatenate, zip(*self._pending, strict=True))
        self._pending.clear()
        max_rate = rate.max(axis=1, keepdims=True)
        is_marginal = rate < self._parameters.marginal_rate_fraction * max_rate
        bins = _BIN_RSSI_DBM[:-1].searchsorted(np.floor(rssi_dbm[is_received]))
        cells = is_received.nonzero()[1], is_marginal[is_received].astype(np.intp), bins
        np.add.at(self.counts, cells, 1)

    def update_offsets(self) -> None:
        """Recompute `offset_db` and `floor_dbm` from the readings so far."""
        self._count_pending()
        parameters, totals = self._parameters, self.counts.sum(axis=2)
        other_dbm, marginal_dbm = (self.counts @ _BIN_RSSI_DBM / np.maximum(totals, 1)).T
        min_count = totals.min(axis=1)
        is_measured = (min_count >= parameters.min_marginal_count) & (
            (other_dbm - marginal_dbm) * np.sqrt(min_count) >= parameters.significance_db
        )
        if is_measured.any():
            cumulative = self.counts.sum(axis=1).cumsum(axis=1)
            is_above = cumulative > parameters.outlier_fraction * totals[:, 1:]
            floor_dbm = _BIN_RSSI_DBM[is_above.argmax(axis=1)]
            # An anchor's floor is at or below its weakest reading, even if it never loses a tag.
            is_measured |= totals.any(axis=1) & (floor_dbm < np.median(floor_dbm[is_measured]))
            self.floor_dbm = float(np.median(floor_dbm[is_measured]))
            excess_db = floor_dbm - self.floor_dbm
            excess_db *= (abs(excess_db) / parameters.tolerance_db - 1).clip(0, 1)
            self.offset_db = np.where(is_measured, excess_db, self._prior_offset_db)
        self.counts[totals[:, 1] > parameters.max_marginal_count] //= 2
