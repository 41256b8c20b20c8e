"""Plans survey points and measures a survey's coverage."""

from collections.abc import Sequence

import numpy as np

from blepos.core.area import WalkableArea, build_walkable_areas
from blepos.core.records import Location
from blepos.core.site import Site
from blepos.errors import InputError

SPACING_M = 2.0
_MAX_GRID_POINTS = 20_000
_CANDIDATE_COUNT = 2500


def plan_grid(site: Site, spacing_m: float = SPACING_M) -> list[Location]:
    """Return grid points in the zones, or else around the anchors, in a short walking order."""
    survey_points = []
    for floor, area in build_walkable_areas(site).items():
        if area.size_m.prod() > _MAX_GRID_POINTS * spacing_m**2:
            raise InputError(f"a grid of {spacing_m:g} m has too many places; use a larger spacing")
        floor_name = site.floor_names[floor]
        survey_points += [
            Location(x, y, floor_name) for x, y in _build_serpentine_grid(area, spacing_m).tolist()
        ]
    return survey_points


def compute_gaps_m(
    survey_points: Sequence[Location], surveyed_points: Sequence[Location]
) -> np.ndarray:
    """Return the distance from each of `survey_points` to the nearest surveyed point on its
    floor.
    """
    nearest_m = np.full(len(survey_points), np.inf)
    xy = np.array([survey_point[:2] for survey_point in survey_points]).reshape(-1, 2)
    floors = np.array([survey_point.floor or "" for survey_point in survey_points])
    for x, y, floor in surveyed_points:
        distance_m = np.where(floors == (floor or ""), np.hypot(*(xy - (x, y)).T), np.inf)
        np.minimum(nearest_m, distance_m, out=nearest_m)
    return nearest_m


def suggest_next_point(
    site: Site, floor: str | None, surveyed_points: Sequence[Location]
) -> Location | None:
    """Return the point of `floor` that most reduces the total squared distance to the survey.

    The positioning error is smaller near survey points. Returns None if the floor has no walkable
    area.
    """
    if not (area := build_walkable_areas(site).get(site.floor_names.index(floor))):
        return None
    xy = _build_serpentine_grid(
        area, max(float(np.sqrt(area.size_m.prod() / _CANDIDATE_COUNT)), 0.5)
    )
    if not len(xy):
        return None
    gap_m = compute_gaps_m([Location(x, y, floor) for x, y in xy.tolist()], surveyed_points)
    gap_m = np.minimum(gap_m, np.hypot(*area.size_m))
    gains = [np.maximum(gap_m**2 - ((xy - point) ** 2).sum(axis=1), 0).sum() for point in xy]
    x, y = xy[np.argmax(gains)].tolist()
    return Location(x, y, floor)


def _build_serpentine_grid(area: WalkableArea, spacing_m: float) -> np.ndarray:
    points = area.build_grid(spacing_m).round(2)
    points[1::2] = points[1::2, ::-1]
    points = points.reshape(-1, 2)
    return np.asarray(points[area.contains_points(points)])
