"""Plots of one method's errors on the floor plan."""

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M
from blepos.research.evaluation.outcome import Outcome
from blepos.research.report.document import BLUE, GREY, RED
from blepos.research.report.floor_plans import FloorPlans, add_colour_bar

_MIN_CELL_SIZE_M = 0.4
_MAX_MARKERS = 600
_MAX_ARROWS = 50
_NEIGHBOURHOOD_RADIUS_M = 2.0


def group_by_location(
    outcome: Outcome, max_group_count: int, floor: int | None = None
) -> list[np.ndarray]:
    """Return the indices of the estimates in each grid cell, sorted by ascending error.

    The cell size grows until there are at most `max_group_count` groups.
    """
    errors_m, truth = outcome.errors_m, outcome.truth
    rows = np.flatnonzero(np.isfinite(errors_m) & (floor is None or truth[:, 2] == floor))
    size_m = _MIN_CELL_SIZE_M
    while True:
        grid_cells = (truth[rows] - truth.min(axis=0)) // (size_m, size_m, 1)
        keys, group_index = np.unique(grid_cells @ (1, 2**20, 2**40), return_inverse=True)
        if len(keys) <= max_group_count or not grid_cells[:, :2].any():
            order = np.lexsort((errors_m[rows], group_index))
            return list(np.split(rows[order], np.bincount(group_index).cumsum())[:-1])
        size_m *= 1.15


def find_worst_estimates(outcome: Outcome, count: int) -> list[int]:
    """Return the indices of the `count` largest errors, skipping near neighbours as redundant."""
    errors_m, points = outcome.errors_m, outcome.truth * (1, 1, FLOOR_SEPARATION_M)
    worst_indices: list[int] = []
    while len(worst_indices) < count and not np.isnan(errors_m).all():
        worst_indices.append(int(np.nanargmax(errors_m)))
        is_near = (
            np.linalg.norm(points - points[worst_indices[-1]], axis=1) < _NEIGHBOURHOOD_RADIUS_M
        )
        errors_m = np.where(is_near, np.nan, errors_m)
    return worst_indices


def compute_location_errors(
    outcome: Outcome, floor: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates and the mean error of each location."""
    groups, errors_m = group_by_location(outcome, _MAX_MARKERS, floor), outcome.errors_m
    xy = np.array([outcome.truth[rows, :2].mean(axis=0) for rows in groups])
    return xy, np.array([errors_m[rows].mean() for rows in groups])


def find_worst_area(outcome: Outcome) -> tuple[np.ndarray, float]:
    """Return the location whose neighbourhood has the largest mean error, and that error.

    An isolated large error is multipath, which more anchors or survey points would not correct.
    """
    groups, errors_m = group_by_location(outcome, _MAX_MARKERS), outcome.errors_m
    points = outcome.truth[[rows[0] for rows in groups]]
    location_errors_m = np.array([errors_m[rows].mean() for rows in groups])
    is_near = cdist(*[points * (1, 1, 10 * _NEIGHBOURHOOD_RADIUS_M)] * 2) <= _NEIGHBOURHOOD_RADIUS_M
    area_errors_m = is_near @ location_errors_m / is_near.sum(axis=1)
    return points[area_errors_m.argmax()], float(area_errors_m.max())


def plot_error_map(
    plans: FloorPlans, outcome: Outcome, floor: int, scale: ScalarMappable
) -> Figure:
    figure, axes = plans.create_figure(floor)
    xy, errors_m = compute_location_errors(outcome, floor)
    order = errors_m.argsort()  # draws larger errors on top
    colours = scale.to_rgba(errors_m[order])
    size = 45 if len(xy) < 150 else 22
    axes.scatter(
        xy[order, 0], xy[order, 1], size, colours, edgecolors=GREY, linewidths=0.4, zorder=3
    )
    add_colour_bar(axes, scale, "mean error (m)")
    return figure


def plot_error_vectors(
    plans: FloorPlans, outcome: Outcome, floor: int, worst_indices: list[int]
) -> Figure:
    figure, axes = plans.create_figure(floor, show_labels=False)
    typical = [rows[len(rows) // 2] for rows in group_by_location(outcome, _MAX_ARROWS, floor)]
    ranks = {m: n for n, m in enumerate(worst_indices, start=1) if outcome.truth[m, 2] == floor}
    for moments, colour in (typical, BLUE), ([*ranks], RED):
        start, end = outcome.truth[moments, :2], outcome.estimate[moments, :2]
        axes.scatter(start[:, 0], start[:, 1], 10, colour, zorder=4)
        axes.quiver(
            *start.T,
            *(end - start).T,
            color=colour,
            angles="xy",
            scale_units="xy",
            scale=1,
            units="inches",
            width=0.013,
            headwidth=4.5,
            zorder=4,
        )
    for moment, rank in ranks.items():
        plans.draw_label(axes, str(rank), outcome.truth[moment], RED, zorder=6)
    return figure
