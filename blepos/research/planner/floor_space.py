"""The area where tags can be, as points (x, y, floor index × FLOOR_M)."""

import math
from functools import reduce
from operator import or_

import numpy as np
from scipy.spatial import ConvexHull, KDTree

from blepos.core.area import build_walkable_areas
from blepos.core.site import Site, Wall
from blepos.errors import InputError
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M, get_floor_indices
from blepos.training.radio_map.grid import MAX_SPAN_M

MAX_POINTS = 10_000
_MIN_STEP_M = 0.5  # half the scale of the shadowing
_MAX_GRID_CELLS = 1_000_000
_PROBE_COUNT = 100
_MIN_INDOOR_FRACTION = 0.15
_RAY_COUNT, _MAX_OPEN_RAYS = 16, 2  # the concave corner of an L has four open rays


class FloorSpace:
    """The site's zones or, on a floor with none, the anchors' bounding box within any outer wall.

    Anchors added later do not change it.
    """

    def __init__(self, site: Site) -> None:
        self._areas = build_walkable_areas(site)
        if not self._areas:
            raise InputError(
                f"the site {site.name!r} has nothing to plan from; give it zones, "
                "or anchors with x and y"
            )
        if (span_m := max(area.size_m.max() for area in self._areas.values())) > MAX_SPAN_M:
            raise InputError(
                f"the site {site.name!r} spans {span_m:,.0f} m, over the limit of "
                f"{MAX_SPAN_M:,.0f}; check that every x and y is in metres"
            )
        self._site = site
        self._outer_walls = {floor: self._find_outer_walls(floor) for floor in self._areas}
        self.step_m = _MIN_STEP_M
        while (grid_cells := self.build_grid(self.step_m)) is None:
            self.step_m *= 1.15
        self.grid_cells = grid_cells
        if len(grid_cells) < 2:
            raise InputError(
                f"the zones of the site {site.name!r} are too small for a {self.step_m:.1f} m "
                "grid; check that their corners are in metres"
            )
        indoors = self._compute_indoor_mask()
        self.has_margin = not indoors.all()
        # A mask of `grid_cells`. One or two anchors, or collinear ones, enclose too little area.
        self.indoors = indoors if indoors.mean() > _MIN_INDOOR_FRACTION else np.ones_like(indoors)

    def is_indoors(self, points: np.ndarray) -> np.ndarray:
        """Return whether the grid cell nearest to each of `points` is in `indoors`."""
        is_indoors: np.ndarray = self.indoors[KDTree(self.grid_cells).query(points)[1]]
        return is_indoors

    def build_grid(self, spacing_m: float) -> np.ndarray | None:
        """Return the points that `blepos simulate --survey` would visit, or None if too many."""
        box_m2 = sum(area.size_m.prod() for area in self._areas.values())
        if math.sqrt(box_m2 / _MAX_GRID_CELLS) > spacing_m:
            return None
        floors = []
        for floor, area in self._areas.items():
            xy = area.build_grid(spacing_m).reshape(-1, 2)
            xy = xy[area.contains_points(xy)]
            if walls := self._outer_walls[floor]:
                xy = xy[_is_enclosed(xy, walls)]
            floors.append(np.c_[xy, np.full(len(xy), floor * FLOOR_SEPARATION_M)])
        points = np.concatenate(floors)
        return points if len(points) <= MAX_POINTS else None

    def sample_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` random points, distributed equally over the grid cells."""
        grid_cells = self.grid_cells[np.resize(rng.permutation(len(self.grid_cells)), count)]
        return np.asarray(grid_cells + rng.uniform(-0.5, 0.5, (count, 3)) * (1, 1, 0) * self.step_m)

    def _has_zones(self, floor: int) -> bool:
        return any(z.floor == self._site.floor_names[floor] for z in self._site.zones.values())

    def _get_anchor_positions(self, floor: int) -> np.ndarray:
        name, anchors = self._site.floor_names[floor], self._site.anchors.values()
        return np.array([(a.x, a.y) for a in anchors if a.floor == name and a.x is not None])

    def _find_outer_walls(self, floor: int) -> list[Wall]:
        """Return the walls of `floor` if they enclose most of the area between its anchors."""
        walls = [wall for wall in self._site.walls if wall.floor == self._site.floor_names[floor]]
        if self._has_zones(floor) or not walls:
            return []
        xy = self._get_anchor_positions(floor)
        probe_points = np.random.default_rng(0).dirichlet(np.ones(len(xy)), _PROBE_COUNT) @ xy
        return walls if _is_enclosed(probe_points, walls).mean() > 0.5 else []

    def _compute_indoor_mask(self) -> np.ndarray:
        """Return a mask of the grid cells known to be indoors.

        On a floor with neither zones nor an outer wall, these are the cells in the anchors' convex
        hull.
        """
        indoors = np.ones(len(self.grid_cells), bool)
        for floor in self._areas:
            on_floor = get_floor_indices(self.grid_cells) == floor
            if on_floor.any() and not (self._has_zones(floor) or self._outer_walls[floor]):
                outside_m = _compute_hull_distance_m(
                    self.grid_cells[on_floor, :2], self._get_anchor_positions(floor)
                )
                indoors[on_floor] = outside_m <= max(outside_m.min(), 0)
        return indoors


def _is_enclosed(xy: np.ndarray, walls: list[Wall]) -> np.ndarray:
    """Return whether nearly every ray from each of `xy` hits a wall. A doorway passes a few."""
    angles = (np.arange(_RAY_COUNT) + 0.5) * 2 * np.pi / _RAY_COUNT
    ends = xy[:, None] + 2 * MAX_SPAN_M * np.c_[np.cos(angles), np.sin(angles)]
    hits_wall = reduce(or_, (wall.intersects_segments(xy[:, None], ends) for wall in walls))
    return np.asarray(hits_wall.sum(axis=1) >= _RAY_COUNT - _MAX_OPEN_RAYS)


def _compute_hull_distance_m(xy: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return the signed distance of `xy` from the convex hull of `corners`, negative inside.

    Each corner is expanded to a small square, because the corners may be collinear.
    """
    padded = corners[:, None] + 0.001 * np.array([(1, 1), (1, -1), (-1, 1), (-1, -1)])
    edges = ConvexHull(padded.reshape(-1, 2) - corners[0]).equations
    return np.asarray(((xy - corners[0]) @ edges[:, :2].T + edges[:, 2]).max(axis=1))
