"""The zone probabilities that follow from the anchors' zones alone.

    p(zone) ∝ (Σ 10^((strength_dbm(a) − offset_db(a)) / 20) over the zone's anchors a) ^ exponent

Only differences of RSSI matter, so this needs no knowledge of the hardware.
"""

import math

import numpy as np
from msgspec import Struct

from blepos.estimation.tag_state import ArrayTable


class ProximityParameters(Struct, frozen=True):
    """The constants of `ProximityModel`."""

    exponent: float = 5.5
    # A tag is outside all zones if its strongest link is below both the anchors' floor and the
    # tag's own typical strength less `outside_loss_db`.
    outside_loss_db: float = 20.0
    typical_window_s: float = 1800.0


class ProximityState(ArrayTable):
    """Tags × 1."""

    typical_strength_dbm: np.ndarray  # the mean of the strongest link's, while inside
    averaged_s: np.ndarray


class ProximityModel:
    """Scores each zone by the links of the anchors that stand in it."""

    def __init__(
        self, anchor_zone: np.ndarray, zone_count: int, parameters: ProximityParameters
    ) -> None:
        """`anchor_zone` has each anchor's zone index, or `zone_count` if it has no zone."""
        self._parameters = parameters
        self._membership = (anchor_zone[:, None] == np.arange(zone_count + 1)).astype(float)

    def create_state(self) -> ProximityState:
        """Return the state of one tag that has no readings yet."""
        return ProximityState(np.zeros((1, 1)), np.zeros((1, 1)))

    def update(
        self, state: ProximityState, step_s: np.ndarray, strength_dbm: np.ndarray, floor_dbm: float
    ) -> np.ndarray:
        """Advance `state` in place, and return tags × (zones, then outside) probabilities."""
        parameters = self._parameters
        max_dbm = strength_dbm.max(axis=1, keepdims=True)
        typical_dbm = np.where(state.averaged_s, state.typical_strength_dbm, max_dbm)
        outside_dbm = np.minimum(typical_dbm - parameters.outside_loss_db, floor_dbm)
        inside_s = step_s * (max_dbm > outside_dbm)
        state.averaged_s += inside_s
        window_s = np.minimum(state.averaged_s, parameters.typical_window_s) + 1e-9
        state.typical_strength_dbm[:] = typical_dbm + (max_dbm - typical_dbm) * inside_s / window_s

        nepers_per_db = math.log(10) / 20
        amplitude = np.exp((strength_dbm - max_dbm) * nepers_per_db)
        # One product per tag, because the rounding of a single product depends on the batch size.
        score = (amplitude[:, None] @ self._membership)[:, 0]
        # The constant term puts a tag outside if only anchors without a zone receive it.
        score[:, -1:] = np.exp(np.minimum(outside_dbm - max_dbm, 100.0) * nepers_per_db) + 1e-3
        score **= parameters.exponent
        score += 1e-30
        return np.asarray(score / score.sum(axis=1, keepdims=True))
