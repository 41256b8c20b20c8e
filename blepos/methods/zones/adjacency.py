"""Which zones a tag can pass between directly, by the site's outlines, walls and doors."""

from itertools import pairwise

import numpy as np

from blepos.core.records import ZoneInfo
from blepos.core.site import Site, Zone

_PROBE_OFFSET_M = 0.5  # allows for wall thickness and imprecise boundaries
_PROBE_SPACING_M = 0.2  # well under the width of a door
_MAX_PROBES = 400  # per zone


def compute_zone_adjacency(site: Site, zone_infos: list[ZoneInfo]) -> np.ndarray:
    """Return zones × zones: whether `site` shows a direct passage between two of `zone_infos`.

    A zone with no polygon or no exit is adjacent to every zone.
    """
    adjacency = np.zeros((len(zone_infos), len(zone_infos)), bool)
    hubs = []
    for floor in site.floor_names:
        zones = {
            zone_index: zone
            for zone_index, zone_info in enumerate(zone_infos)
            if (zone := site.zones.get(zone_info.zone)) and zone.floor == floor
        }
        if zones:
            zone_indices, (owner, exits) = np.array([*zones]), _find_exit_points(site, floor, zones)
            for zone_index, zone in zones.items():
                low, high = np.min(zone.polygon, axis=0), np.max(zone.polygon, axis=0)
                in_bounds = (owner != zone_index) & ((low <= exits) & (exits <= high)).all(axis=1)
                adjacency[
                    zone_index,
                    owner[in_bounds][zone.compute_signed_distance_m(exits[in_bounds]) >= 0],
                ] = True
            adjacency |= adjacency.T
            neighbour_counts = adjacency[zone_indices].sum(axis=1)
            hubs.append(zone_indices[neighbour_counts == neighbour_counts.max()])
    isolated = adjacency.sum(axis=1) == 0
    # A site has no stairs, so connect the most connected zones of consecutive floors.
    for below, above in pairwise(hubs):
        adjacency[np.ix_(below, above)] = adjacency[np.ix_(above, below)] = True
    return np.asarray(adjacency | isolated | isolated[:, None])


def _find_exit_points(
    site: Site, floor: str | None, zones: dict[int, Zone]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the zone indices and positions of the probes that cross a boundary unobstructed."""
    probes = [_sample_boundary(zone) for zone in zones.values()]
    owner = np.repeat([*zones], [probe.shape[1] for probe in probes])
    points, across = np.concatenate(probes, axis=1)
    left, right = (np.c_[side.real, side.imag] for side in (points + across, points - across))
    blocked = np.zeros(len(points), bool)
    for wall in site.walls:
        if wall.floor == floor:
            blocked |= wall.intersects_segments(left, right)
    for door in site.doors:
        if door.floor == floor:
            blocked &= abs(points - complex(*door.at)) > door.width_m / 2
    return np.tile(owner[~blocked], 2), np.concatenate([left[~blocked], right[~blocked]])


def _sample_boundary(zone: Zone) -> np.ndarray:
    """Return points along the boundary of `zone`, and a normal offset at each, as x + iy."""
    vertices = np.array([*zone.polygon, zone.polygon[0]], np.float64) @ [1, 1j]
    along_m = np.append(0, abs(np.diff(vertices)).cumsum())
    spacing_m = max(_PROBE_SPACING_M, along_m[-1] / _MAX_PROBES)
    at_m = np.arange(spacing_m / 2, along_m[-1], spacing_m)
    edge = np.searchsorted(along_m, at_m) - 1
    across = np.diff(vertices)[edge] / np.diff(along_m)[edge] * 1j * _PROBE_OFFSET_M
    return np.array([np.interp(at_m, along_m, vertices), across])
