"""Maps positions to the zones of a site."""

import math

import numpy as np

from blepos.core.records import ZoneInfo
from blepos.core.site import Site, ZoneBoundaries

_OTHER_FLOOR_DISTANCE_M = -1e3
_MAX_PAIRS_PER_BATCH = 1 << 18  # points × vertices
_MIN_ANCHOR_REACH_M = 5.0  # the diagonal of an ordinary room


def list_anchor_zones(site: Site) -> list[ZoneInfo]:
    """Return the zones of `site` that have no outline, but an anchor with coordinates."""
    outlined = {name.casefold() for name in site.zones}
    zones: dict[str, ZoneInfo] = {}
    for anchor in site.anchors.values():
        if anchor.zone and anchor.x is not None and anchor.zone.casefold() not in outlined:
            zones.setdefault(anchor.zone.casefold(), ZoneInfo(anchor.zone, anchor.floor))
    return [*zones.values()]


class ZoneOutlines:
    """The outlines of the zones of `site`. `names` lists them, and ends with None, the outside."""

    def __init__(self, site: Site) -> None:
        # Smallest first, so that a nested zone takes precedence over the zone that contains it.
        zones = sorted(site.zones.items(), key=lambda item: item[1].area_m2)
        self.names = [*(name for name, _ in zones), None]
        self._floors = []  # for each floor with zones: its index, their columns and their edges
        for index, floor in enumerate(site.floor_names):
            if columns := [column for column, (_, zone) in enumerate(zones) if zone.floor == floor]:
                self._floors.append(
                    (index, columns, ZoneBoundaries([zones[c][1] for c in columns]))
                )
        vertex_count = sum(len(zone.polygon) for _, zone in zones)
        self._batch_size = _MAX_PAIRS_PER_BATCH // (vertex_count or 1) + 1

    def find_zones(self, xy: np.ndarray, floors: np.ndarray) -> tuple[list[int], np.ndarray]:
        """Return the zone index of each point of `xy`, and its signed distance to each zone.

        The last column stands for the area outside every zone.
        """
        distance_m = np.full((len(xy), len(self.names)), _OTHER_FLOOR_DISTANCE_M)
        for floor, columns, boundaries in self._floors:
            (floor_rows,) = (floors == floor).nonzero()
            for start in range(0, len(floor_rows), self._batch_size):
                rows = floor_rows[start : start + self._batch_size]
                distance_m[rows[:, None], columns] = boundaries.compute_signed_distance_m(xy[rows])
        distance_m[:, -1] = -distance_m.max(axis=1) if self._floors else 0
        return (distance_m >= 0).argmax(axis=1).tolist(), distance_m


class ZoneGeometry:
    """The extent of every zone of `site`. `diagonals_m` has each by name, in order of precedence.

    A zone with no outline covers what is outside all outlines, nearer to one of its anchors than to
    any other zone's, and within that anchor's reach: the distance to the next zoned anchor.
    """

    def __init__(self, site: Site) -> None:
        self._outlines = ZoneOutlines(site)
        anchor_zones = {info.zone.casefold(): info.zone for info in list_anchor_zones(site)}
        self.diagonals_m = {
            name: math.hypot(*np.ptp(site.zones[name].polygon, axis=0))
            for name in filter(None, self._outlines.names)
        } | dict.fromkeys(anchor_zones.values(), math.inf)
        anchors = [anchor for anchor in site.anchors.values() if anchor.x is not None]
        self._is_zoned = np.array([bool(anchor.zone) for anchor in anchors], bool)
        self._anchor_xy = np.array([complex(a.x or 0, a.y or 0) for a in anchors])
        self._anchor_floors = np.array([site.floor_names.index(a.floor) for a in anchors])
        # Anchors × zones with no outline.
        self._membership = np.array(
            [[(a.zone or "").casefold() == key for key in anchor_zones] for a in anchors]
        )
        gaps_m = self._compute_anchor_distances_m(self._anchor_xy, self._anchor_floors)
        gaps_m = gaps_m.min(axis=1, where=(gaps_m > 0) & self._is_zoned, initial=np.inf)
        self._reach_m = np.maximum(gaps_m, _MIN_ANCHOR_REACH_M)

    def compute_coverage(
        self, xy: np.ndarray, floors: np.ndarray, width_m: float
    ) -> tuple[list[str | None], np.ndarray]:
        """Return the zones that cells of `width_m` at `xy` overlap, and cells × zones fractions.

        The zone None is the outside.
        """
        depth_m = self._outlines.find_zones(xy, floors)[1][:, :-1]
        coverage = (0.5 + depth_m / width_m).clip(0, 1)
        outside = (1 - coverage.sum(axis=1, keepdims=True)).clip(0)
        if self._membership.size:
            distances_m = self._compute_anchor_distances_m(xy @ [1, 1j], floors)
            distances_m[:, ~self._is_zoned] = np.inf
            nearest = distances_m.argmin(axis=1)
            is_in_reach = distances_m.min(axis=1) < self._reach_m[nearest]
            by_anchor = self._membership[nearest] * is_in_reach[:, None] * outside
            coverage = np.hstack([coverage, by_anchor])
            outside -= by_anchor.sum(axis=1, keepdims=True)
        coverage, names = np.hstack([coverage, outside]), [*self.diagonals_m, None]
        columns = np.flatnonzero(coverage.any(axis=0))
        return [names[column] for column in columns], coverage[:, columns].astype(np.float32)

    def is_near_anchor(self, xy: np.ndarray, floors: np.ndarray) -> np.ndarray:
        """Return whether each point of `xy` could be in the same room as an anchor."""
        distances_m = self._compute_anchor_distances_m(xy @ [1, 1j], floors)
        is_near: np.ndarray = (distances_m < _MIN_ANCHOR_REACH_M).any(axis=1)
        return is_near

    def _compute_anchor_distances_m(self, points: np.ndarray, floors: np.ndarray) -> np.ndarray:
        """Return the distance from each of `points` (x + iy) to each anchor on its floor."""
        distances_m: np.ndarray = np.abs(points[:, None] - self._anchor_xy)
        distances_m[floors[:, None] != self._anchor_floors] = np.inf
        return distances_m
