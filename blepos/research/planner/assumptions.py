"""Planner inputs that the site file lacks: the anchor kind and the survey parameters."""

import math
from dataclasses import dataclass

from blepos.sim.propagation import ANTENNAS, CHANNELS, FADING_DB
from blepos.sim.receivers import NOISE_DB

ANTENNA_COUNT_BY_KIND = {"rig": ANTENNAS, "plain": 1}
LIVE_READING_COUNT = 10  # about a second of a tag's advertisements


@dataclass(frozen=True)
class Assumptions:
    anchors: str = "rig"
    spacing_m: float = 2.0
    readings: int = 10  # per antenna and survey point

    def compute_rssi_std_db(self, reading_count: int) -> float:
        """Return the standard deviation of an anchor's mean RSSI at a point about the local mean.

        Fading is constant at a point, so only another antenna or channel averages it out. With n =
        `reading_count` over C channels, c = C (1 − (1 − 1/C)ⁿ) channels are sampled on average, and

            std² = (fading² / c + noise² / n) / antennas
        """
        effective_channel_count = CHANNELS * (1 - (1 - 1 / CHANNELS) ** reading_count)
        variance_db2 = FADING_DB**2 / effective_channel_count + NOISE_DB**2 / reading_count
        return math.sqrt(variance_db2 / ANTENNA_COUNT_BY_KIND[self.anchors])
