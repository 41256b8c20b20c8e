"""Error charts that need no floor plan."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from blepos.research.evaluation.outcome import Outcome
from blepos.research.report.document import BLUE, GREY, RED, WIDTH_IN, abbreviate_name

_MAX_BIN_COUNT = 10
_MIN_BIN_SIZE = 30
_MAX_MARKERS = 3000
_LEGEND_ABOVE: dict[str, Any] = {
    "loc": "outside upper center",
    "ncols": 3,
    "columnspacing": 1,
    "handlelength": 1.2,
}


def plot_error_cdfs(outcomes: list[Outcome]) -> Figure:
    """Plot each outcome's error CDF. A missing estimate counts as an error beyond the axis."""
    figure = Figure((WIDTH_IN, 2.9 + 0.18 * -(-len(outcomes) // 2)))
    axes = figure.add_subplot()
    tails_m = [np.nanquantile(o.errors_m, 0.98) for o in outcomes]
    thresholds_m = np.linspace(0, max(1.25 * np.median(tails_m), 1.0), 500)
    for index, outcome in enumerate(outcomes):
        errors_m = np.sort(outcome.errors_m)
        axes.plot(
            thresholds_m,
            np.searchsorted(errors_m, thresholds_m + 1e-6) / len(errors_m),
            ["-", "--", ":"][index // 10 % 3],
            color=f"C{index % 10}",
            linewidth=1.3 if index else 2.4,
            zorder=2 if index else 3,
        )
    labels = [abbreviate_name(outcome.method) for outcome in outcomes]
    figure.legend(axes.lines, labels, loc="outside lower center", ncols=2)
    axes.set(xlabel="error (m)", ylabel="share of moments within it")
    axes.set(xlim=(0, thresholds_m[-1]), ylim=(0, 1.01), yticks=[0, 0.25, 0.5, 0.75, 0.95])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    return figure


def plot_error_by_rssi(outcome: Outcome) -> Figure:
    strongest_dbm = np.fmax.reduce(outcome.level_dbm, axis=1)
    figure, axes = _plot_errors_against(strongest_dbm, outcome.errors_m)
    axes.set_xlabel("level at the strongest anchor (dBm)")
    figure.legend(**_LEGEND_ABOVE)
    return figure


def plot_radius_calibration(outcome: Outcome) -> Figure:
    figure, axes = _plot_errors_against(outcome.radius_m, outcome.errors_m)
    axes.set_xlim(left=0)
    axes.axline((0, 0), slope=1, color="black", linestyle="--", linewidth=1, label="the radius")
    axes.set_xlabel("stated radius (m)")
    figure.legend(**_LEGEND_ABOVE)
    return figure


def plot_residuals(names: list[str], residuals_db: list[np.ndarray]) -> Figure:
    """Plot the percentiles of `residuals_db` for each of the anchors in `names`."""
    figure = Figure((WIDTH_IN, 1.0 + 0.22 * len(names)))
    axes, rows = figure.add_subplot(), np.arange(len(names))
    low, lower, median, upper, high = np.transpose(
        [np.percentile(values, [5, 25, 50, 75, 95]) for values in residuals_db]
    )
    axes.axvline(0, color="black", linewidth=0.8)
    axes.hlines(rows, low, high, BLUE, linewidth=1.2, label="90% of moments")
    axes.hlines(rows, lower, upper, BLUE, linewidth=7, label="half of them")
    axes.plot(median, rows, "o", color="white", markeredgecolor="black", ms=5, label="median")
    axes.set_yticks(rows, [abbreviate_name(name) for name in names])
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel="level heard, less the radio map's (dB)")
    axes.grid(axis="x")
    figure.legend(**_LEGEND_ABOVE)
    return figure


def _plot_errors_against(values: np.ndarray, errors_m: np.ndarray) -> tuple[Figure, Axes]:
    """Plot a sample of `errors_m` against `values`, with percentiles over equal-count bins."""
    valid_rows = np.flatnonzero(np.isfinite(values) & np.isfinite(errors_m))
    order = valid_rows[np.argsort(values[valid_rows], kind="stable")]
    figure = Figure((WIDTH_IN, 2.9))
    axes = figure.add_subplot()
    marker_rows = order[:: len(order) // _MAX_MARKERS + 1]
    axes.scatter(values[marker_rows], errors_m[marker_rows], 5, GREY, alpha=0.25, linewidths=0)
    groups = np.array_split(order, np.clip(len(order) // _MIN_BIN_SIZE, 1, _MAX_BIN_COUNT))
    groups = [rows for rows in groups if len(rows)]
    bin_centres = [np.median(values[rows]) for rows in groups]
    for percentile, colour, label in (50, BLUE, "median error"), (95, RED, "95th percentile"):
        percentiles_m = [np.percentile(errors_m[rows], percentile) for rows in groups]
        axes.plot(bin_centres, percentiles_m, "o-", color=colour, markersize=4, label=label)
    axes.set(ylabel="error (m)", ylim=(0, max(1.3 * np.nanquantile(errors_m, 0.995), 0.5)))
    axes.grid()
    return figure, axes
