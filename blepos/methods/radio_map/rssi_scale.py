"""Estimates the RSSI scale of a site's hardware, for a map that was not fitted to any readings.

Both estimates move with the readings, so adding a constant to every RSSI changes no position.
"""

import math

import numpy as np
from msgspec import Struct

from blepos.methods.radio_map.fingerprint import Fingerprints
from blepos.methods.radio_map.model import RadioMapModel


class RssiScaleParameters(Struct, frozen=True):
    """The memory of `RssiScaleEstimator`."""

    window_frames: int = 10_000  # of all tags together; about an hour of one or two tags
    sensitivity_recovery_db: float = 10.0  # per window, so that one outlying reading is forgotten


def compute_typical_strongest_dbm(model: RadioMapModel) -> float:
    """Return the mean over the site of the strongest anchor's RSSI in the map of `model`."""
    cells = slice(model.grid.surveyed_count)
    strongest_dbm = model.radio.rssi_dbm[cells].max(axis=1)
    return float(np.average(strongest_dbm.astype(float), weights=model.grid.prior[cells] + 1e-9))


class RssiScaleEstimator:
    """Tracks the mean strongest RSSI, and the weakest RSSI, over the frames of all tags."""

    def __init__(self, model: RadioMapModel, parameters: RssiScaleParameters) -> None:
        self._map_dbm, self._parameters = compute_typical_strongest_dbm(model), parameters
        self._frame_count, self._strongest_dbm, self._weakest_dbm = 0, 0.0, math.inf

    def adopt_state(self, previous: RssiScaleEstimator) -> None:
        """Continue from the frames that `previous` has seen."""
        self._frame_count = previous._frame_count
        self._strongest_dbm, self._weakest_dbm = previous._strongest_dbm, previous._weakest_dbm

    def update(self, fingerprints: Fingerprints) -> tuple[list[float], list[float]]:
        """Add `fingerprints`, and return the offset from the map and the sensitivity at each row.

        The sensitivity is the weakest RSSI so far, which is an upper bound of the true one.
        """
        window_frames = self._parameters.window_frames
        recovery_db = self._parameters.sensitivity_recovery_db / window_frames
        offsets_db, sensitivities_dbm = [], []
        for row in fingerprints.rssi_dbm.tolist():
            if detected_dbm := [*filter(None, row)]:
                self._frame_count = count = min(self._frame_count + 1, window_frames)
                self._strongest_dbm += (max(detected_dbm) - self._strongest_dbm) / count
                self._weakest_dbm = min(self._weakest_dbm + recovery_db, *detected_dbm)
            offsets_db.append(self._strongest_dbm - self._map_dbm)
            sensitivities_dbm.append(self._weakest_dbm)
        return offsets_db, sensitivities_dbm
