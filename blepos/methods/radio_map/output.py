"""Converts a track to what is published: site coordinates, a radius, a zone and its probability."""

from functools import lru_cache

import numpy as np
from msgspec import Struct

from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M
from blepos.methods.radio_map.model import RadioMapModel
from blepos.methods.radio_map.summary import MapEstimate
from blepos.methods.radio_map.track import Track
from blepos.methods.zone_selection import CoverageSelector, ZoneProbabilities, ZoneState

# The fields of `Estimate` after `step_index`.
type Fix = tuple[float, float, float, str | None, str | None, int, float | None]

_POINT_CACHE_SIZE, _POINT_WIDTH_M = 1024, 0.1


class OutputParameters(Struct, frozen=True):
    """The calibration of the radius and of the zone's probability."""

    reference_point_radius_m: float = 0.2
    # The belief is widened to cover its worst errors, so the zone's odds are raised to this power.
    zone_odds_exponent: float = 1.7
    unknown_gain_outside_factor: float = 0.65  # a tag that appears outside may be a weak tag inside


class FixBuilder:
    """Builds fixes in the coordinates and zones of the site of `model`."""

    def __init__(self, model: RadioMapModel, parameters: OutputParameters) -> None:
        self._model, self._parameters = model, parameters
        self.zone_selector = CoverageSelector(model.locate_anchors())
        transform, (origin_x, origin_y) = model.transform, model.grid.origin
        to_site = transform.matrix @ [[1, 0, origin_x], [0, 1, origin_y], [0, 0, 1]]
        self._to_site, self._scales = (
            to_site[:, :2].reshape(-1, 6).tolist(),
            transform.scale.tolist(),
        )
        self._floors = [model.site.floor_names[floor] for floor in transform.floor]
        self._get_reference_point = lru_cache(_POINT_CACHE_SIZE)(self._locate_reference_point)

    def build_fix(
        self,
        track: Track,
        zone_state: ZoneState,
        estimate: MapEstimate,
        update_weight: float,
        anchor_count: int,
        is_gain_known: bool,
    ) -> Fix:
        """Update `zone_state` with `estimate` at `update_weight`, and return the fix of `track`."""
        parameters, surveyed_probability = self._parameters, estimate.surveyed_probability
        if track.reference_index >= 0:
            x, y, floor, zone_probabilities = self._get_reference_point(track.reference_index)
            radius_m, update_weight = parameters.reference_point_radius_m, 1.0
        else:
            floor, zone_probabilities = track.floor, estimate.zone_probabilities
            x, y = self._model.grid.clamp_position(track.x, track.y, floor)
            radius_m = max(track.std_m * self._model.radius_scale, estimate.tail_radius_m)
            radius_m *= self._scales[floor]
        zone, probability = self.zone_selector.select_zone(
            zone_state, zone_probabilities, update_weight, radius_m
        )
        if probability is not None:
            if zone is None and surveyed_probability < 0.5 and not is_gain_known:
                probability *= parameters.unknown_gain_outside_factor
            else:
                weight = probability**parameters.zone_odds_exponent
                probability = weight / (weight + (1 - probability) ** parameters.zone_odds_exponent)
            probability = round(probability * 100) / 100
        a, b, c, d, e, f = self._to_site[floor]
        # This rounding is three times faster than round(value, 2), and never gives −0.0.
        x, y = round((a * x + b * y + c) * 100) / 100, round((d * x + e * y + f) * 100) / 100
        return (
            x,
            y,
            round(radius_m * 100) / 100,
            self._floors[floor],
            zone,
            anchor_count,
            probability,
        )

    def _locate_reference_point(self, index: int) -> tuple[float, float, int, ZoneProbabilities]:
        """Return x, y, the floor and the zone probabilities of the reference point `index`."""
        model, transform = self._model, self._model.transform
        x, y, z = model.reference_points.points[index].tolist()
        floors = np.array([floor := round(z / FLOOR_SEPARATION_M)])
        xy = transform.transform_points(np.add([(x, y)], model.grid.origin), floors)
        geometry = self.zone_selector.geometry
        zones, coverage = geometry.compute_coverage(xy, transform.floor[floors], _POINT_WIDTH_M)
        return x, y, floor, dict(zip(zones, coverage[0].tolist(), strict=True))
