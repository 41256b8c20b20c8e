"""Compensates for the lag of a receiver's running mean.

A mean over the last T seconds lags by T/2, so it is extrapolated along its recent slope: current
RSSI = mean + slope × T/2. Only the receiver can declare that its RSSI is a running mean.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from blepos.core.readings import Readings
from blepos.core.records import MAX_VALID_RSSI_DBM

_SLOPE_TIME_CONSTANT_S = 4.0  # about one ESPresense report; a larger value adds its own lag


@dataclass(slots=True)
class _Link:
    time: float
    dbm: float
    slope_db_s: float = 0.0

    def extrapolate_dbm(self, time: float, dbm: float, mean_over_s: float) -> float:
        """Update the slope with the mean `dbm` at `time`, and extrapolate by `mean_over_s` / 2."""
        gap_s, change_db = max(time - self.time, 1e-3), dbm - self.dbm
        self.time, self.dbm = time, dbm
        update_weight = 1 - math.exp(-gap_s / _SLOPE_TIME_CONSTANT_S)
        self.slope_db_s += update_weight * (change_db / gap_s - self.slope_db_s)
        return min(dbm + self.slope_db_s * mean_over_s / 2, MAX_VALID_RSSI_DBM)


@dataclass(slots=True)
class _TagLinks:
    clock_s: float = 0.0
    links: dict[int, _Link] = field(default_factory=dict)


class LagCompensator:
    """Extrapolates running means. It has no state and negligible cost until it receives one."""

    def __init__(self) -> None:
        self._tags: dict[int, _TagLinks] = {}

    def reindex_anchors(self, previous_indices: list[int]) -> None:
        """Reindex the links. `previous_indices` has each anchor's previous index."""
        for tag in self._tags.values():
            tag.links = {
                new: tag.links[old] for new, old in enumerate(previous_indices) if old in tag.links
            }

    def compensate_readings(
        self, slots: Sequence[int], elapsed_s: Sequence[float], readings: Readings
    ) -> Readings:
        """Return `readings` with running means extrapolated. A reading's row indexes `slots`."""
        (mean_indices,) = readings.mean_over_s.nonzero()
        if not (self._tags or len(mean_indices)):
            return readings
        step_states = []
        for slot, since_s in zip(slots, elapsed_s, strict=True):
            if since_s == math.inf or slot not in self._tags:
                self._tags[slot], since_s = _TagLinks(), 0.0
            tag = self._tags[slot]
            tag.clock_s += since_s
            step_states.append((tag.links, tag.clock_s))
        rssi_dbm = readings.rssi_dbm.copy()
        columns = readings.row, readings.anchor, rssi_dbm, readings.mean_over_s
        for row, step, anchor, dbm, mean_over_s in zip(
            mean_indices.tolist(),
            *(column[mean_indices].tolist() for column in columns),
            strict=True,
        ):
            links, time = step_states[step]
            if link := links.get(anchor):
                rssi_dbm[row] = link.extrapolate_dbm(time, dbm, mean_over_s)
            else:
                links[anchor] = _Link(time, dbm)
        return readings._replace(rssi_dbm=rssi_dbm)
