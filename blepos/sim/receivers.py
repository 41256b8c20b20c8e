"""The anchors' BLE receivers: channel hopping, noise and missed detections."""

import numpy as np

from blepos.sim.propagation import ANTENNAS, CHANNELS, Array, Indices
from firmware_protocol import NOT_HEARD_DBM

HOP_INTERVAL_S = 0.133
NOISE_DB = 0.9  # fitted to the recordings of Polak et al. (2021) by tools/papers/fit_propagation.py
MISS_PROBABILITY = 0.03
SENSITIVITY_DBM, SATURATION_DBM = -97, -20


class BleReceivers:
    def __init__(self, anchor_count: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self._phase = rng.uniform(0, CHANNELS, (anchor_count, ANTENNAS))

    def get_channels(self, time_s: Array, anchor: Indices) -> Indices:
        """Return each antenna's channel, on a new last axis. `time_s` and `anchor` broadcast."""
        return (
            np.asarray(time_s[..., None] / HOP_INTERVAL_S + self._phase[anchor], dtype=np.intp)
            % CHANNELS
        )

    def measure_rssi(self, true_dbm: Array) -> Indices:
        """Return noisy integer readings of `true_dbm`, with the sentinel RSSI for missed
        detections.
        """
        rssi_dbm = np.rint(self._rng.normal(true_dbm, NOISE_DB)).astype(np.intp)
        detected = (rssi_dbm >= SENSITIVITY_DBM) & (
            self._rng.random(rssi_dbm.shape) >= MISS_PROBABILITY
        )
        return np.where(detected, np.minimum(rssi_dbm, SATURATION_DBM), NOT_HEARD_DBM)
