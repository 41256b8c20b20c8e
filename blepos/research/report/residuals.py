"""Each anchor's residual from its radio map, and attribution of large errors to an anchor."""

from typing import NamedTuple

import numpy as np

from blepos.research.evaluation.outcome import Outcome
from blepos.research.report.reference_map import ReferenceMap

_OUTLIER_THRESHOLD = 2.0  # in standard deviations
_MAD_TO_STD = 1.48  # for Gaussian noise
_IN_RANGE_MARGIN_DB = 12  # above the weakest reading; a detection is expected beyond this


class Outlier(NamedTuple):
    anchor: int
    residual_db: float  # NaN for a missed detection


class Residuals:
    """RSSI residuals of an outcome. The arrays are moments × the reference map's anchors."""

    def __init__(self, reference_map: ReferenceMap, outcome: Outcome) -> None:
        self._reference_map, self._estimate = reference_map, outcome.estimate
        self._rssi_dbm = outcome.level_dbm[:, reference_map.columns]
        self._expected_dbm = reference_map.predict_rssi(outcome.truth)
        self.residual_db = _remove_gain(self._rssi_dbm - self._expected_dbm)
        self.detected = ~np.isnan(self._rssi_dbm)
        self.in_range = self._expected_dbm > reference_map.min_rssi_dbm + _IN_RANGE_MARGIN_DB
        absolute_residuals_db = abs(self.residual_db[self.detected])
        # The median is robust to the outliers that are being sought.
        self._residual_std_db = (
            max(_MAD_TO_STD * float(np.median(absolute_residuals_db)), 1.0)
            if len(absolute_residuals_db)
            else 1.0
        )

    def find_outlier(self, moment: int) -> Outlier | None:
        """Return the outlying anchor at `moment` that most favours the estimate over the truth.

        If there is none, return the undetected in-range anchor with the strongest expected RSSI, or
        else None.
        """
        residual_db = self.residual_db[moment]
        estimate_rssi_dbm = self._reference_map.predict_rssi(self._estimate[[moment]])
        [estimate_residual_db] = _remove_gain(self._rssi_dbm[[moment]] - estimate_rssi_dbm)
        preference_db2 = np.where(
            abs(residual_db) > _OUTLIER_THRESHOLD * self._residual_std_db,
            residual_db**2 - estimate_residual_db**2,
            0,
        )
        if preference_db2[anchor := int(preference_db2.argmax())] > 0:
            return Outlier(anchor, float(residual_db[anchor]))
        if (missed := self.in_range[moment] & ~self.detected[moment]).any():
            predicted_dbm: np.ndarray = self._expected_dbm[moment]
            strongest_anchor = np.where(missed, predicted_dbm, -np.inf).argmax()
            return Outlier(int(strongest_anchor), np.nan)
        return None


def _remove_gain(residual_db: np.ndarray) -> np.ndarray:
    """Subtract the tag's gain, the row median, from rows with at least three anchors.

    Fewer anchors cannot identify an outlier.
    """
    residual_db = residual_db.copy()
    has_enough_anchors: np.ndarray = (~np.isnan(residual_db)).sum(axis=1) >= 3
    selected_db: np.ndarray = residual_db[has_enough_anchors]
    median_db: np.ndarray = np.nanmedian(selected_db, axis=1, keepdims=True)
    residual_db[has_enough_anchors] = selected_db - median_db
    return residual_db
