"""Adds sparse grid cells outside the surveyed area, so that tags can be positioned there too."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree

from blepos.core.site import Site
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M, Grid, get_floor_indices
from blepos.training.radio_map.geometry import is_in_hull, is_in_site

_MAX_SITE_DISTANCE_M = 16.0  # few anchors receive from further away through an outer wall
_SPACING_STEPS = 2  # grid steps inside the site; doubled at each of the distances below
_SPACING_THRESHOLDS_M = 1.0, 5.0
_ANCHOR_MARGIN_M = 2.5  # a site without zones extends about this far beyond its anchors
_MAX_CELLS = 2500
# Prior densities relative to the surveyed area: among the anchors, which are installed where tags
# go, and in the rest of the site.
_COVERED_PRIOR, _UNSURVEYED_PRIOR = 1.0, 0.4
# Prior densities at two distances outside the site. The RSSI just outside resembles that inside, so
# a higher prior there would bias estimates at every boundary.
_OUTSIDE_M, _OUTSIDE_PRIORS = (6.0, 12.0), (0.002, 0.05)
# Nearer to the survey, its boundary cells are almost as accurate and more reliable.
_PRIOR_RAMP_M = 4.0
_MIN_PRIOR = 1e-4


class CellDistances(NamedTuple):
    """Each grid cell's distance from the surveyed cells and from the site."""

    survey_m: np.ndarray
    site_m: np.ndarray


def add_surroundings(
    grid: Grid, site: Site, anchors: np.ndarray, survey_points: np.ndarray
) -> tuple[Grid, CellDistances]:
    """Return `grid` extended with sparse cells, and the distances of all its cells.

    Each added cell represents many cells of the full grid, and has the sum of their priors.
    """
    landmarks = np.vstack([anchors, survey_points])
    step_m, corners = grid.step_m, [p for zone in site.zones.values() for p in zone.polygon]
    outline = np.array([*landmarks[:, :2], *corners]) - grid.origin
    floor_count, *size = grid.nearest.shape
    min_index: np.ndarray = np.floor((outline.min(axis=0) - _MAX_SITE_DISTANCE_M) / step_m)
    start_index = np.minimum(min_index, 0).astype(int)
    max_index: np.ndarray = np.ceil((outline.max(axis=0) + _MAX_SITE_DISTANCE_M) / step_m)
    stop_index = np.maximum(max_index, size[::-1]).astype(int)
    origin = grid.origin + start_index * step_m
    shape = floor_count, *(stop_index - start_index + 1)[::-1]
    cells = np.indices(shape, np.int32).reshape(3, -1).T[:, ::-1]
    scale = np.array([step_m, step_m, FLOOR_SEPARATION_M])
    surveyed_cells = np.rint(grid.cells / scale).astype(int) - [*start_index, 0]

    points = cells * scale + np.append(origin, 0)
    inside = is_in_site(site, landmarks, points).reshape(shape)
    covered = np.zeros(len(points), bool)
    for floor in np.unique(get_floor_indices(anchors)):
        on_floor = cells[:, 2] == floor
        floor_anchors = anchors[get_floor_indices(anchors) == floor]
        covered[on_floor] = is_in_hull(floor_anchors, points[on_floor], _ANCHOR_MARGIN_M)
        if any(zone.floor == site.floor_names[floor] for zone in site.zones.values()):
            covered[on_floor] &= inside.ravel()[on_floor]
    inside |= covered.reshape(shape)
    is_surveyed = np.zeros(shape, bool)
    is_surveyed[tuple(surveyed_cells.T[::-1])] = True
    sampling_m = (1e6, step_m, step_m)
    survey_distance_m = distance_transform_edt(~is_surveyed, sampling_m).ravel()
    site_distance_m = distance_transform_edt(~(inside | is_surveyed), sampling_m).ravel()
    outside_prior = np.interp(site_distance_m, _OUTSIDE_M, _OUTSIDE_PRIORS)
    density = np.where(inside.ravel(), _UNSURVEYED_PRIOR, outside_prior)
    density[covered] = _COVERED_PRIOR
    density *= np.minimum(survey_distance_m / _PRIOR_RAMP_M, 1) ** 3

    spacing = _SPACING_STEPS
    while True:
        stride = spacing * 2 ** np.digitize(site_distance_m, _SPACING_THRESHOLDS_M)
        is_eligible = (survey_distance_m > spacing * step_m / 2) & (
            site_distance_m < _MAX_SITE_DISTANCE_M
        )
        is_selected = is_eligible & (cells[:, 0] % stride == 0) & (cells[:, 1] % stride == 0)
        if np.count_nonzero(is_selected) <= _MAX_CELLS:
            break
        spacing += 1
    cell_points = np.vstack([surveyed_cells, cells[is_selected]]) * scale
    nearest = KDTree(cell_points * (1, 1, 1e3)).query(cells * scale * (1, 1, 1e3))[1]
    prior = np.bincount(nearest, density * is_eligible, len(cell_points)).clip(_MIN_PRIOR)
    prior[: len(surveyed_cells)] = grid.prior
    extended_grid = Grid(
        (float(origin[0]), float(origin[1])),
        step_m,
        cell_points,
        prior.astype(np.float32),
        nearest.reshape(shape).astype(np.int32),
        len(surveyed_cells),
    )
    survey_m = KDTree(cell_points[: len(surveyed_cells)]).query(cell_points)[0]
    return extended_grid, CellDistances(
        survey_m, np.append(np.zeros(len(surveyed_cells)), site_distance_m[is_selected])
    )


def compute_unsurveyed_fraction(grid: Grid, site: Site, landmarks: np.ndarray) -> float:
    """Return the fraction of the area of `site` that the survey does not cover."""
    cells = np.indices(grid.nearest.shape).reshape(3, -1).T[:, ::-1]
    points = cells * [grid.step_m, grid.step_m, FLOOR_SEPARATION_M] + np.append(grid.origin, 0)
    unsurveyed_count = is_in_site(
        site, landmarks, points[grid.nearest.ravel() >= grid.surveyed_count]
    ).sum()
    return float(unsurveyed_count / (unsurveyed_count + grid.surveyed_count))
