"""Finds the anchor that receives a tag most strongly."""

import math
from typing import NamedTuple

TIME_CONSTANT_S = 10.0
MAX_AGE_S = 60.0  # relative to the tag's newest reading
HYSTERESIS_DB = 3.0


class _Mean(NamedTuple):
    rssi_dbm: float
    time: float


class AnchorSignals:
    """The exponentially weighted mean of one tag's RSSI at each anchor."""

    def __init__(self) -> None:
        self._means: dict[str, _Mean] = {}  # by anchor name

    def add_reading(self, anchor: str, rssi_dbm: float, time: float) -> None:
        """Update the mean of `anchor`: m ← r + (m − r) exp(−Δt / TIME_CONSTANT_S)."""
        mean = self._means.get(anchor) or _Mean(rssi_dbm, time)
        decay = math.exp(-abs(time - mean.time) / TIME_CONSTANT_S)
        self._means[anchor] = _Mean(rssi_dbm + (mean.rssi_dbm - rssi_dbm) * decay, time)

    def find_strongest(self, current_anchor: str | None) -> tuple[str, int] | None:
        """Return the strongest recent anchor and its RSSI in dBm, or None if there is no reading.

        Another anchor must exceed `current_anchor` by HYSTERESIS_DB.
        """
        if not self._means:
            return None
        min_time = max(mean.time for mean in self._means.values()) - MAX_AGE_S
        self._means = means = {a: mean for a, mean in self._means.items() if mean.time >= min_time}
        anchor = max(means, key=lambda a: means[a].rssi_dbm + HYSTERESIS_DB * (a == current_anchor))
        return anchor, round(means[anchor].rssi_dbm)
