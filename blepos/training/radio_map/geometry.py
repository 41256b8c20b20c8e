"""Tests of which points are in a zone, a convex hull or the site."""

import numpy as np
import shapely

from blepos.core.site import Site, Zone
from blepos.methods.radio_map.grid import get_floor_indices

_HULL_PADDING_M = 0.01  # gives an area to the hull of one point, or of collinear points


def is_in_zone(site: Site, zone: Zone, points: np.ndarray) -> np.ndarray:
    """Return whether each of the grid `points` is in or on the outline of `zone` of `site`."""
    is_inside = get_floor_indices(points) == site.floor_names.index(zone.floor)
    is_inside[is_inside] = shapely.intersects_xy(
        shapely.Polygon(zone.polygon), points[is_inside, :2]
    )
    return is_inside


def is_in_hull(corners: np.ndarray, points: np.ndarray, margin_m: float = 0.0) -> np.ndarray:
    """Return whether each of `points` is in the convex hull of `corners`, grown by `margin_m`.

    Floors are ignored. A negative `margin_m` shrinks the hull.
    """
    hull = shapely.MultiPoint(corners[:, :2]).convex_hull
    hull = hull.buffer(margin_m + _HULL_PADDING_M, cap_style="square", join_style="mitre")
    return shapely.intersects_xy(hull, points[:, :2])


def is_in_site(site: Site, landmarks: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return which `points` are in a zone or, on a floor without zones, the hull of `landmarks`."""
    zoned_floors = [site.floor_names.index(zone.floor) for zone in site.zones.values()]
    is_inside = ~np.isin(get_floor_indices(points), zoned_floors) & is_in_hull(landmarks, points)
    for zone in site.zones.values():
        is_inside |= is_in_zone(site, zone, points)
    return is_inside
