"""The area of a floor where a tag can be: its zones, or else a box around its anchors."""

import numpy as np
from numpy.typing import NDArray

from blepos.core.site import Point, Site, Zone

MARGIN_M = 2.0

type Array = NDArray[np.float64]


class WalkableArea:
    """The union of `zones`."""

    def __init__(self, zones: list[Zone]) -> None:
        self._zones = zones
        corners = np.concatenate([zone.polygon for zone in zones])
        self._low: Array = corners.min(axis=0)
        self.size_m: Array = corners.max(axis=0) - self._low

    def build_grid(self, spacing_m: float) -> Array:
        """Return points `spacing_m` apart, centred on the bounding box: columns × rows × 2."""
        counts = np.maximum(np.rint(self.size_m / spacing_m), 1)
        origin = self._low + (self.size_m - (counts - 1) * spacing_m) / 2
        x, y = (origin[axis] + spacing_m * np.arange(counts[axis]) for axis in (0, 1))
        return np.stack(np.meshgrid(x, y, indexing="ij"), axis=-1)

    def contains_points(self, xy: Array) -> NDArray[np.bool_]:
        inside = np.zeros(len(xy), dtype=bool)
        for zone in self._zones:
            low, high = np.min(zone.polygon, axis=0), np.max(zone.polygon, axis=0)
            in_bounds = ((low < xy) & (xy < high)).all(axis=1)
            inside[in_bounds] |= zone.compute_signed_distance_m(xy[in_bounds]) > 0
        return inside


def build_walkable_areas(site: Site) -> dict[int, WalkableArea]:
    """Return the walkable areas by floor index, omitting floors with neither zones nor anchors."""
    zones = [_get_floor_zones(site, floor) for floor in site.floor_names]
    return {
        index: WalkableArea(floor_zones) for index, floor_zones in enumerate(zones) if floor_zones
    }


def compute_site_bounds(site: Site) -> tuple[Point, Point]:
    """Return the least and greatest corners of a box MARGIN_M around the zones and the anchors.

    The box is infinite if `site` has no coordinates.
    """
    points = [point for zone in site.zones.values() for point in zone.polygon]
    points += [(a.x, a.y) for a in site.anchors.values() if a.x is not None and a.y is not None]
    if not points:
        return (-np.inf, -np.inf), (np.inf, np.inf)
    x, y = zip(*points, strict=True)
    return (min(x) - MARGIN_M, min(y) - MARGIN_M), (max(x) + MARGIN_M, max(y) + MARGIN_M)


def _get_floor_zones(site: Site, floor: str | None) -> list[Zone]:
    zones = [zone for zone in site.zones.values() if zone.floor == floor]
    xy = np.array(
        [(a.x, a.y) for a in site.anchors.values() if a.floor == floor and a.x is not None]
    )
    if zones or not len(xy):
        return zones
    (left, low), (right, high) = xy.min(axis=0) - MARGIN_M, xy.max(axis=0) + MARGIN_M
    return [Zone([(left, low), (right, low), (right, high), (left, high)])]
