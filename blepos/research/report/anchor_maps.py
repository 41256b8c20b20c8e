"""Plots of one anchor's radio map and of its RSSI against distance."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from blepos.core.site import TAG_HEIGHT_M
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M, get_floor_indices
from blepos.research.report.document import BLUE, GREY, RED, WIDTH_IN, Document
from blepos.research.report.floor_plans import FloorPlans, add_colour_bar, draw_heatmap
from blepos.research.report.reference_map import ReferenceMap

_MIN_DISTANCE_M = 0.3


def add_anchor_plots(
    document: Document, plans: FloorPlans, reference_map: ReferenceMap, anchor_index: int
) -> None:
    """Add the plots of the anchor at `anchor_index`, on the floor where its RSSI is strongest.

    All anchors share one colour scale.
    """
    anchor, grid_cells = reference_map.anchors[anchor_index], reference_map.grid_cells
    rssi_dbm, fingerprints = (
        reference_map.rssi_dbm[:, anchor_index],
        reference_map.samples.fingerprints,
    )
    floor_height_m = grid_cells[rssi_dbm.argmax(), 2]
    floor, on_floor = round(floor_height_m / FLOOR_SEPARATION_M), grid_cells[:, 2] == floor_height_m
    measured_dbm = fingerprints.rssi_dbm[fingerprints.weight > 0]
    low_dbm, high_dbm = measured_dbm.min() - 1, measured_dbm.max() + 1
    scale = ScalarMappable(Normalize(low_dbm, high_dbm), "viridis")

    figure, axes = plans.create_background_figure(floor)
    draw_heatmap(axes, grid_cells[on_floor, :2], reference_map.step_m, rssi_dbm[on_floor], scale)
    marker = "^" if anchor.has_coordinates else "X"
    axes.plot(
        *anchor.path_loss.anchor_position[:2],
        marker,
        color=RED,
        markeredgecolor="white",
        ms=10,
        zorder=5,
    )
    add_colour_bar(axes, scale, "level (dBm)")
    caption_suffix = " (no coordinates: the cross is where its levels peak)" * (
        not anchor.has_coordinates
    )
    document.add_figure(plans.format_caption(anchor.name, floor) + caption_suffix, figure)

    figure = Figure((WIDTH_IN, 2.4))
    _plot_rssi_against_distance(
        axes := figure.add_subplot(), reference_map, anchor_index, floor_height_m
    )
    axes.set_ylim(low_dbm, high_dbm)
    document.add_figure(f"{anchor.name}: level against distance", figure)


def _plot_rssi_against_distance(
    axes: Axes, reference_map: ReferenceMap, anchor_index: int, floor_height_m: float
) -> None:
    samples, path_loss = reference_map.samples, reference_map.anchors[anchor_index].path_loss
    detected = samples.fingerprints.weight[:, anchor_index] > 0
    points, rssi_dbm = (
        samples.points[detected],
        samples.fingerprints.rssi_dbm[detected, anchor_index],
    )
    floor_z = np.array([path_loss.site.get_floor_z(name) for name in path_loss.site.floor_names])
    height_difference_m = floor_z[get_floor_indices(points)] + TAG_HEIGHT_M
    height_difference_m -= (
        floor_z[round(path_loss.anchor_position[2] / FLOOR_SEPARATION_M)] + path_loss.height_m
    )
    distance_m = np.linalg.norm(
        np.c_[points[:, :2] - path_loss.anchor_position[:2], height_difference_m], axis=1
    )
    distance_m = distance_m.clip(_MIN_DISTANCE_M)
    on_floor = points[:, 2] == floor_height_m
    axes.scatter(distance_m[on_floor], rssi_dbm[on_floor], 8, BLUE, alpha=0.6, linewidths=0)
    if not on_floor.all():
        axes.scatter(
            distance_m[~on_floor], rssi_dbm[~on_floor], 8, GREY, lw=0, label="other floors"
        )
    if on_floor.sum() > 2 and np.ptp(log_distance := np.log10(distance_m[on_floor])) > 0.1:
        slope_db, at_1_m_dbm = np.polyfit(log_distance, rssi_dbm[on_floor], 1)
        ends = np.array([log_distance.min(), log_distance.max()])
        label = f"{at_1_m_dbm:.0f} dBm at 1 m, exponent {-slope_db / 10:.1f}".replace("-", "−")
        axes.plot(10**ends, at_1_m_dbm + slope_db * ends, color=RED, label=label)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower left", fontsize=8)
    axes.set(xscale="log", xlabel="distance (m)", ylabel="level (dBm)")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid()
