"""Smooths estimates so that a stationary tag stays fixed, at a reference point if one matches."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import exp, hypot

import numpy as np
from msgspec import Struct

from blepos.methods.alignment import align_sites
from blepos.methods.radio_map.model import RadioMapModel
from blepos.methods.radio_map.reference_points import Match
from blepos.methods.radio_map.summary import MapEstimate


class TrackParameters(Struct, frozen=True):
    """The constants of `Track`. A tolerance is in standard deviations of the estimates."""

    moving_time_constant_s: float = 0.1
    time_constant_ratio: float = 0.7  # a stationary tag's, relative to its stationary time
    max_stationary_s: float = 120.0
    # A stationary tag tends to remain so, so the movement threshold grows with the stationary time.
    # Each pair is for a tag that has just stopped, and for one that has been stationary this long.
    settled_s: float = 20.0
    settled_intervals: float = 4.0  # or this many report intervals, if that is longer
    tolerance: tuple[float, float] = 0.15, 1.6
    residual_time_constant_s: tuple[float, float] = 1.0, 5.0
    # Oscillating estimates keep a track from settling. A walking tag never stays within this
    # tolerance for this long, so one that does is treated as settled.
    dwell_s: float = 40.0
    dwell_tolerance: float = 0.8
    jitter_tolerance: float = 0.5  # a stationary tag's deviation from its recent mean
    lag_intervals: float = 3.0  # the lag of the estimates, in report intervals
    floor_delay_s: float = 1.0
    reference_hold_s: float = 1.5  # a passing person disturbs the pattern for about this long
    reference_retention_ratio: float = 1 / 3  # of the score threshold for a new match


@dataclass(slots=True)
class Track:
    """One tag's smoothed position, and the index of its matched reference point or −1."""

    x: float = 0.0
    y: float = 0.0
    floor: int = -1
    reference_index: int = -1
    std_m: float = 0.0
    _stationary_s: float = 0.0
    _mean_residual: complex = 0j
    _dwell_s: float = 0.0
    _recent_mean: complex = 0j  # of the estimates of the last few seconds
    _dwell_mean: complex = 0j  # of all estimates since the dwell began
    _off_floor_s: float = 0.0
    _unmatched_s: float = 0.0

    def update_position(
        self,
        elapsed_s: float,
        report_interval_s: float,
        estimate: MapEstimate,
        parameters: TrackParameters,
    ) -> float:
        """Add `estimate` to the running mean, and return the weight that it received.

        The mean decays at the rate 1 / time constant + (residual / tolerance)⁴ / moving time
        constant, where the residual is the recent mean offset of the estimates from the track.
        """
        x, y, floor, std_m = estimate.x, estimate.y, estimate.floor, estimate.std_m
        position = x + y * 1j
        self._off_floor_s = 0.0 if floor == self.floor else self._off_floor_s + elapsed_s
        if self.floor < 0 or self._off_floor_s >= parameters.floor_delay_s:
            self.x, self.y, self.floor, self.std_m = x, y, floor, std_m
            self._stationary_s = self._off_floor_s = self._dwell_s = 0.0
            self._mean_residual, self._recent_mean = 0j, position
            return 1.0
        min_constant_s, max_constant_s = parameters.residual_time_constant_s
        recent_s = max_constant_s + report_interval_s
        self._recent_mean += (1 - exp(-elapsed_s / recent_s)) * (position - self._recent_mean)
        stationary_s = self._stationary_s
        if self._update_dwell(elapsed_s, std_m, parameters):
            stationary_s = max(stationary_s, parameters.settled_s)

        settled_s = max(parameters.settled_s, parameters.settled_intervals * report_interval_s)
        settled = min(stationary_s / settled_s, 1.0) ** 2
        offset = position - (self.x + self.y * 1j)
        time_constant_s = min_constant_s + (max_constant_s - min_constant_s) * settled
        self._mean_residual += (1 - exp(-elapsed_s / time_constant_s)) * (
            offset - self._mean_residual
        )
        residual_m, (min_tolerance, max_tolerance) = abs(self._mean_residual), parameters.tolerance
        tolerance_m = (min_tolerance + (max_tolerance - min_tolerance) * settled) * std_m
        moving_rate_per_s = (residual_m / tolerance_m) ** 4 / parameters.moving_time_constant_s
        retention = exp(-elapsed_s * moving_rate_per_s)
        self._stationary_s = min(stationary_s * retention + elapsed_s, parameters.max_stationary_s)
        retention *= exp(-elapsed_s / (parameters.time_constant_ratio * self._stationary_s + 1e-9))
        self.x, self.y = x - retention * offset.real, y - retention * offset.imag

        # Add the errors due to smoothing and to the lag behind a moving tag.
        walked_m = max(abs(position - self._recent_mean) - parameters.jitter_tolerance * std_m, 0.0)
        lag_m = walked_m / recent_s * parameters.lag_intervals * report_interval_s
        self.std_m = hypot(std_m, retention * residual_m, lag_m)
        return 1 - retention

    def _update_dwell(self, elapsed_s: float, std_m: float, parameters: TrackParameters) -> bool:
        """Return whether the recent mean has stayed in one area for `parameters.dwell_s`."""
        offset = self._recent_mean - self._dwell_mean
        dwell_s = 0.0 if abs(offset) > parameters.dwell_tolerance * std_m else self._dwell_s
        self._dwell_s = dwell_s = min(dwell_s + elapsed_s, parameters.max_stationary_s)
        self._dwell_mean += offset if elapsed_s >= dwell_s else offset * (elapsed_s / dwell_s)
        return dwell_s > parameters.dwell_s

    def update_reference_match(
        self, elapsed_s: float, match: Match, threshold: float, parameters: TrackParameters
    ) -> None:
        """Adopt `match` if its score exceeds `threshold`. A lower score retains the same match."""
        index, score = match
        if index == self.reference_index:
            threshold *= parameters.reference_retention_ratio
        if score > threshold:
            self.reference_index, self._unmatched_s = index, 0.0
        else:
            self._unmatched_s += elapsed_s
            if self._unmatched_s > parameters.reference_hold_s:
                self.reference_index = -1


def transform_tracks(tracks: Iterable[Track], old: RadioMapModel, new: RadioMapModel) -> bool:
    """Convert `tracks` from the grid of `old` to that of `new`.

    Return False if the two models' sites cannot be aligned.
    """
    if old.grid.origin == new.grid.origin and np.array_equal(old.grid.cells, new.grid.cells):
        return True
    try:
        transform = old.transform.compose_with(align_sites(old.site, new.site, new.anchors)[0])
    except ValueError:
        return False
    model_floors = {floor: index for index, floor in enumerate(new.transform.floor.tolist())}
    for track in (track for track in tracks if track.floor >= 0):
        old_floor = np.array(track.floor)
        xy = transform.transform_points(np.add((track.x, track.y), old.grid.origin), old_floor)
        track.floor = model_floors.get(int(transform.floor[old_floor]), -1)
        xy = new.transform.inverse_transform_points(xy, np.array(track.floor))
        track.x, track.y = (xy - new.grid.origin).tolist()
    return True
