"""Formatting of outcomes as text tables, and of every estimate as CSV."""

import csv
import io
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from blepos.core.site import Site
from blepos.research.evaluation.outcome import Outcome, Ranking
from blepos.research.evaluation.zone_score import ZoneScore
from blepos.storage.files import escape_csv_cell
from blepos.storage.survey.zones import find_zone_names

Table = list[list[str]]  # the first row is the header

PREDICTIONS_HEADER_PREFIX = (
    b"method,time,x,y,estimate_x,estimate_y,error_m,radius_m,floor,estimate_floor"
)
_MAX_MATRIX_ZONES = 12  # with more zones, each row shows only the most frequent confusion


class _Column(NamedTuple):
    heading: str
    template: str
    factor: float = 1.0  # converts to the heading's unit


_ERROR_COLUMNS = {
    "answered": _Column("answered", "{:.1%}"),
    "exact": _Column("exact", "{:.2%}"),
    "mean_m": _Column("mean", "{:.2f}"),
    "common_mean_m": _Column("common", "{:.2f}"),
    "median_m": _Column("median", "{:.2f}"),
    "p75_m": _Column("p75", "{:.2f}"),
    "p95_m": _Column("p95", "{:.2f}"),
    "rmse_m": _Column("RMSE", "{:.2f}"),
    "max_m": _Column("max", "{:.2f}"),
    "floor_hit": _Column("floor", "{:.1%}"),
    "zone_hit": _Column("zone", "{:.1%}"),
    "inside_radius": _Column("in radius", "{:.1%}"),
    "train_s": _Column("train s", "{:.1f}"),
    "model_bytes": _Column("MB", "{:.2f}", 1e-6),
    "position_s": _Column("ms a fix", "{:.3f}", 1e3),
}
_ZONE_COLUMNS = {
    "hit_rate": _Column("right", "{:.1%}"),
    "hit_rate_by_zone": _Column("by zone", "{:.1%}"),
    "delay_s": _Column("delay", "{:.1f} s"),
    "false_changes_per_hour": _Column("false changes an hour", "{:.1f}"),
    "calibration_error": _Column("probability off by", "{:.3f}"),
}


def build_error_table(site: Site, ranking: Ranking) -> Table:
    common_m = ranking.mean_m if ranking.has_unequal_coverage else {}
    rows = {
        outcome.method: outcome.compute_metrics(site)
        | {"common_mean_m": common_m.get(outcome.method)}
        for outcome in ranking.outcomes
    }
    return _build_table(_ERROR_COLUMNS, rows)


def describe_ranking(ranking: Ranking) -> list[str]:
    """Return a note on how `ranking` is ordered, if its methods cover different moments."""
    if not ranking.has_unequal_coverage:
        return []
    note = (
        f"The order is by `common`: the mean error at the {ranking.common_mask.sum():,} moments "
        "that all answered. The other figures are over each method's own answers."
    )
    unranked = [o.method for o in ranking.outcomes if o.method not in ranking.mean_m]
    return [note + f" Too few answers to be ranked: {', '.join(unranked)}." * bool(unranked)]


def build_zone_table(scores: Mapping[str, ZoneScore]) -> Table:
    return _build_table(
        _ZONE_COLUMNS, {method: score.compute_metrics() for method, score in scores.items()}
    )


def build_confusion_table(score: ZoneScore) -> Table:
    """Return a row per true zone, with the fraction of its time assigned to each zone."""
    if len(score.visited_zones) > _MAX_MATRIX_ZONES:
        return build_misclassification_table(score)
    column_zones = score.estimated_or_visited_zones
    rows = [["true zone", "minutes", *(score.zones[index] for index in column_zones)]]
    for true_index in score.visited_zones:
        fractions = (
            f"{fraction:.0%}" if fraction >= 0.005 else ""
            for fraction in score.confusion_fractions[true_index, column_zones]
        )
        rows.append(
            [score.zones[true_index], f"{score.zone_durations_s[true_index] / 60:.1f}", *fractions]
        )
    return rows


def build_misclassification_table(score: ZoneScore) -> Table:
    """Return each true zone's hit rate and most frequent confusion, lowest hit rate first."""
    rows, fractions = (
        [["true zone", "minutes", "right", "most often taken for"]],
        score.confusion_fractions,
    )
    for true_index in sorted(score.visited_zones, key=lambda zone: fractions[zone, zone]):
        fraction = fractions[
            true_index, confused_index := score.find_most_confused_zone(true_index)
        ]
        confusion_text = (
            f"{score.zones[confused_index]} {fraction:.0%}" if fraction >= 0.005 else "-"
        )
        minutes = score.zone_durations_s[true_index] / 60
        rows.append(
            [
                score.zones[true_index],
                f"{minutes:.1f}",
                f"{fractions[true_index, true_index]:.0%}",
                confusion_text,
            ]
        )
    return rows


def build_calibration_table(score: ZoneScore) -> Table:
    return [["stated", "right", "minutes"]] + [
        [f"{probability:.2f}", f"{hit_rate:.0%}", f"{seconds / 60:.1f}"]
        for probability, hit_rate, seconds in score.calibration
    ]


def _build_table(
    columns: Mapping[str, _Column], rows: Mapping[str, Mapping[str, float | None]]
) -> Table:
    """Return a table of `rows`, omitting any of `columns` that applies to no method."""
    cells = [["method", *rows]]
    for key, (heading, template, factor) in columns.items():
        values = [row[key] for row in rows.values()]
        if any(value is not None for value in values):
            cells.append(
                [heading, *("-" if v is None else template.format(v * factor) for v in values)]
            )
    return [list(row) for row in zip(*cells, strict=True)]


def format_location(site: Site, point: np.ndarray) -> str:
    """Format `point`, which is (x, y, floor index), with its zone and floor names."""
    floor, [zone] = site.floor_names[int(point[2])], find_zone_names(site, point[None])
    return (
        f"({point[0]:.1f}, {point[1]:.1f})"
        + f" in {zone}" * bool(zone)
        + f" on {floor}" * bool(floor)
    )


def encode_predictions_csv(site: Site, outcomes: list[Outcome]) -> Iterator[bytes]:
    """Yield the CSV header, then one chunk of rows for each of `outcomes`."""
    yield PREDICTIONS_HEADER_PREFIX + b",zone,estimate_zone,probability\n"
    floors = {float(index): name for index, name in enumerate(site.floor_names)}
    for outcome in outcomes:
        numeric_columns = (
            outcome.time,
            *outcome.truth.T[:2],
            *outcome.estimate.T[:2],
            outcome.errors_m,
            outcome.radius_m,
        )
        columns = [column.round(3).tolist() for column in numeric_columns]
        columns += [
            [*map(floors.get, points[:, 2])] for points in (outcome.truth, outcome.estimate)
        ]
        if zone_results := outcome.named:
            columns += [
                zone_results.truth,
                zone_results.zone,
                zone_results.probability.round(3).tolist(),
            ]
        else:
            columns += [[None] * len(outcome.time)] * 3
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerows(
            [outcome.method, *map(_format_cell, row)] for row in zip(*columns, strict=True)
        )
        yield text.getvalue().encode()


def _format_cell(value: object) -> object:
    return "" if isinstance(value, float) and math.isnan(value) else escape_csv_cell(value)
