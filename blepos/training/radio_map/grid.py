"""Builds the position grid: its extent, its resolution and its search patches."""

from collections.abc import Callable

import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree

from blepos.core.site import Site
from blepos.errors import InputError
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M, Grid, Patches
from blepos.training.radio_map.geometry import is_in_zone

MAX_SPAN_M = 2000.0
PATCH_CELL_COUNT = 256
_PATCH_NEIGHBOURHOOD_CELLS = 2500
_DENSE_RADIUS_STEPS = 7
_MAX_WALKABLE_CELLS = 20_000
_MAX_GRID_CELLS = 60_000
_SUPERSAMPLING_FACTOR = 5
_GAP_PRIOR = 0.1
_MARGIN_M, _WALK_MARGIN_M = 0.4, 0.7  # walks stay further from walls than stationary points
_ANCHOR_MARGIN_M = 2.0


def compute_spacing_m(points: np.ndarray) -> float:
    """Return the median nearest-neighbour distance between the distinct `points`."""
    unique_points = np.unique(points.round(2), axis=0)
    return (
        float(np.median(KDTree(unique_points).query(unique_points, 2)[0][:, 1]))
        if len(unique_points) > 1
        else 1.0
    )


def build_surveyed_grid(
    points: np.ndarray, floor_count: int, step_m: float, is_walking_survey: bool = False
) -> Grid:
    """Return a grid that covers the survey `points`, a margin and the gaps between them."""
    spacing = compute_spacing_m(points)
    gap_m, margin_m = (
        max(2.0, 1.5 * spacing),
        max(_WALK_MARGIN_M if is_walking_survey else _MARGIN_M, 0.3 * spacing),
    )
    survey_tree = KDTree(points * (1, 1, 1e3))

    def compute_prior(grid: np.ndarray, fine_m: float) -> np.ndarray:
        distance_m = np.array(
            [
                survey_tree.query(floor * (1, 1, 1e3), distance_upper_bound=2 * gap_m)[0]
                for floor in grid
            ]
        )
        # Morphological closing fills the gaps and preserves the outline.
        depth_m = (
            np.array([distance_transform_edt(floor <= gap_m) for floor in distance_m]) * fine_m
        )
        inside = (depth_m > gap_m - margin_m) | (distance_m <= max(margin_m, fine_m))
        # Gaps in a survey are mostly furniture and walls.
        return np.asarray(inside * np.where(distance_m < max(spacing, 0.6), 1, _GAP_PRIOR))

    return _build_grid(points, floor_count, gap_m, step_m, compute_prior)


def build_unsurveyed_grid(site: Site, anchors: np.ndarray, step_m: float) -> Grid:
    """Return a grid that covers each floor's zones, or else the bounding box of its `anchors`."""
    floor_names = site.floor_names

    def compute_prior(grid: np.ndarray, _: float) -> np.ndarray:
        inside, xy = np.zeros(grid.shape[:3]), grid[0, ..., :2]
        for zone in site.zones.values():
            floor = floor_names.index(zone.floor)
            inside[floor, is_in_zone(site, zone, grid[floor])] = 1
        for floor in range(len(floor_names)):
            floor_anchors = anchors[anchors[:, 2] == floor * FLOOR_SEPARATION_M, :2]
            if len(floor_anchors) and not inside[floor].any():
                box_distance_m = np.maximum(
                    floor_anchors.min(axis=0) - xy, xy - floor_anchors.max(axis=0)
                ).max(axis=2)
                inside[floor, box_distance_m <= _ANCHOR_MARGIN_M] = _GAP_PRIOR
                inside[floor, box_distance_m <= 0] = 1
        return inside

    corners = [(*point, 0.0) for zone in site.zones.values() for point in zone.polygon]
    return _build_grid(
        np.array([*anchors, *corners]), len(floor_names), _ANCHOR_MARGIN_M, step_m, compute_prior
    )


def build_patches(grid: Grid) -> Patches:
    """Return patches that overlap so that every cell is near a centre. They have no anchors yet."""
    cell_count, tree = len(grid.cells), KDTree(grid.cells)

    def find_nearest(cell: int, neighbour_count: int) -> np.ndarray:
        return np.array(tree.query(grid.cells[cell], min(neighbour_count, cell_count))[1], ndmin=1)

    centres, covered = [], np.zeros(cell_count, bool)
    for cell in range(cell_count):
        if not covered[cell]:
            centres.append(cell)
            covered[
                find_nearest(
                    cell, PATCH_CELL_COUNT // 4 if cell_count > PATCH_CELL_COUNT else cell_count
                )
            ] = True
    neighbourhoods = np.array(
        [find_nearest(centre, _PATCH_NEIGHBOURHOOD_CELLS) for centre in centres]
    )
    patch_cells = np.take_along_axis(
        neighbourhoods, np.array([_subsample_cells(grid, row) for row in neighbourhoods]), axis=1
    )
    # Each cell's prior goes to the nearest selected cell of the same kind: surveyed or surrounding.
    keyed_points = np.column_stack([grid.cells, grid.surveyed_mask * FLOOR_SEPARATION_M])
    prior = [
        np.bincount(
            KDTree(keyed_points[selected]).query(keyed_points[neighbourhood])[1],
            grid.prior[neighbourhood],
        )
        for selected, neighbourhood in zip(patch_cells, neighbourhoods, strict=True)
    ]
    return Patches(
        patch_cells.astype(np.int32),
        np.array(prior, np.float32),
        np.zeros((len(centres), 0), np.int32),
        KDTree(grid.cells[centres]).query(grid.cells)[1].astype(np.int32),
    )


def _subsample_cells(grid: Grid, cells: np.ndarray) -> np.ndarray:
    """Return indices into `cells` that are dense near the first cell and sparser further out.

    The sparse cells let the map override a wrong forest prediction, and show the width of the
    posterior. Selection is farthest-point sampling, with distances weighted down away from the
    first cell.
    """
    points = (grid.cells[cells] - grid.cells[cells[0]]).astype(np.float32)
    radius_m2 = np.vecdot(points, points)
    weight = np.maximum(radius_m2 / np.float32(_DENSE_RADIUS_STEPS * grid.step_m) ** 2, 1) ** -2
    weight *= np.where(grid.surveyed_mask[cells], 1, np.minimum(grid.prior[cells], 1) ** 0.5)
    # |p − q|² = (p, |p|², 1) · (−2q, 1, |q|²)
    rows = np.column_stack([points, radius_m2, np.ones_like(radius_m2)])
    columns = np.vstack([-2 * points.T, np.ones_like(radius_m2), radius_m2]) * weight
    selected, priority = [0], radius_m2 * weight
    while len(selected) < min(PATCH_CELL_COUNT, len(cells)):
        priority[selected[-1]] = -1
        selected.append(int(priority.argmax()))
        np.minimum(priority, rows[selected[-1]] @ columns, out=priority)
    return np.array(selected)


def _build_grid(
    points: np.ndarray,
    floor_count: int,
    border_m: float,
    step_m: float,
    compute_prior: Callable[[np.ndarray, float], np.ndarray],
) -> Grid:
    """Return a grid around `points`, with `step_m` increased until the cell limits are met.

    `compute_prior` is evaluated on a supersampled grid, so that a boundary cell counts in part.
    """
    low, high = points[:, :2].min(axis=0), points[:, :2].max(axis=0)
    if (span_m := (high - low).max()) > MAX_SPAN_M:
        raise InputError(
            f"the site spans {span_m:.0f} m, over the limit of {MAX_SPAN_M:.0f} m; "
            "look for a mistyped coordinate, and check that all are in metres"
        )
    step_m = max(
        step_m, float(np.sqrt(np.prod(high - low + 2 * border_m) * floor_count / _MAX_GRID_CELLS))
    )
    while True:
        column_count, row_count = (
            2 * np.ceil(((high - low) / 2 + border_m) / step_m).astype(int) + 3
        )
        x, y = (
            centre
            + (np.arange(_SUPERSAMPLING_FACTOR * count) - (_SUPERSAMPLING_FACTOR * count - 1) / 2)
            * step_m
            / _SUPERSAMPLING_FACTOR
            for centre, count in zip((low + high) / 2, (column_count, row_count), strict=True)
        )
        axes = np.meshgrid(
            np.arange(floor_count) * FLOOR_SEPARATION_M, y, x, indexing="ij", copy=False
        )
        fine_grid = np.stack(axes[::-1], axis=-1)
        shape = floor_count, row_count, _SUPERSAMPLING_FACTOR, column_count, _SUPERSAMPLING_FACTOR
        prior = (
            compute_prior(fine_grid, step_m / _SUPERSAMPLING_FACTOR)
            .reshape(shape)
            .mean(axis=(2, 4))
        )
        walkable = prior > 0
        if walkable.sum() <= _MAX_WALKABLE_CELLS:
            break
        step_m *= max(np.sqrt(walkable.sum() / _MAX_WALKABLE_CELLS), 1.05)
    grid = fine_grid[
        :,
        _SUPERSAMPLING_FACTOR // 2 :: _SUPERSAMPLING_FACTOR,
        _SUPERSAMPLING_FACTOR // 2 :: _SUPERSAMPLING_FACTOR,
    ]
    origin = grid[0, 0, 0]
    cell_index = (walkable.cumsum() - 1).reshape(walkable.shape).astype(np.int32)
    # The nearest cell is on the same floor, unless that floor has no walkable cell.
    nearest = cell_index[tuple(distance_transform_edt(~walkable, (1e6, 1, 1), False, True))]
    cells, prior = grid[walkable] - origin, prior[walkable].astype(np.float32)
    return Grid(
        (float(origin[0]), float(origin[1])), float(step_m), cells, prior, nearest, len(prior)
    )
