"""Formatting of a forecast as text, tables and JSON."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from blepos.core.area import MARGIN_M
from blepos.core.site import Anchor
from blepos.methods.radio_map.grid import get_floor_indices
from blepos.research.evaluation.tables import Table, format_location
from blepos.research.planner.forecast import ErrorSummary, Forecast, Prediction
from blepos.storage.survey.zones import find_zone_names

DISCLAIMER = (
    "This is a simulation, with no people and no change from day to day. "
    "Trust its comparisons more than its metres."
)
_ANCHOR_KIND_LABELS = {"rig": "of the rig (4 antennas × 3 channels)", "plain": "with one antenna"}
_WORST_ZONE_COUNT = 5


def build_terminal_tables(plan: Forecast) -> Iterator[tuple[str, Table]]:
    """Yield (title, table) for each table of `plan` that is printed to a terminal."""
    if len(plan.current.zones) > 1:
        yield "Zones, the weakest first", build_zone_table(plan)[: _WORST_ZONE_COUNT + 1]
    if plan.added:
        yield "Where to add anchors", build_addition_table(plan)
    yield format_effort_title(plan), build_effort_table(plan)


def describe_assumptions(plan: Forecast) -> Iterator[str]:
    assumptions, anchor_count = plan.assumptions, len(plan.anchors)
    yield (
        f"{plan.site.name}: {len(plan.space.grid_cells) * plan.space.step_m**2:,.0f} m², "
        f"{anchor_count} anchor{'s' * (anchor_count != 1)} "
        f"{_ANCHOR_KIND_LABELS[assumptions.anchors]}, surveyed every "
        f"{assumptions.spacing_m:g} m with {assumptions.readings} "
        f"reading{'s' * (assumptions.readings != 1)} a point."
    )
    if unplaced := _list_anchors_without_coordinates(plan):
        yield f"Left out, for want of x and y: {', '.join(unplaced)}."
    if plan.space.has_margin:
        box = f"the box round the anchors, with a margin of {MARGIN_M:g} m"
        area = "all of it" if plan.space.indoors.all() else "the part between the anchors"
        yield f"With no zones or outer wall, the survey covers {box}. The errors are for {area}."


def describe_predictions(plan: Forecast) -> Iterator[str]:
    if plan.added:
        location = format_location(plan.site, _to_point(plan, plan.added[0][0]))
        yield f"Put the {'next' if plan.anchors else 'first'} anchor at {location}."
    if plan.anchors:
        yield f"Predicted error: {_describe_prediction(plan, plan.current)}"
    if plan.added:
        yield f"With {len(plan.added)} more: {_describe_prediction(plan, plan.with_added)}"


def build_zone_table(plan: Forecast) -> Table:
    predictions = {"": plan.current} if plan.anchors else {}
    predictions |= {f" with {len(plan.added)} more": plan.with_added} if plan.added else {}
    baseline_zones = next(iter(predictions.values())).zones
    return [
        ["zone", *(f"{metric}{suffix}" for suffix in predictions for metric in ("mean", "95%"))]
    ] + [
        [
            name,
            *(
                cell
                for prediction in predictions.values()
                for cell in _format_error_cells(prediction.zones[name])
            ),
        ]
        for name in sorted(baseline_zones, key=lambda name: -baseline_zones[name].mean_m)
    ]


def build_addition_table(plan: Forecast) -> Table:
    has_floors, has_zones = bool(plan.site.floors), bool(plan.site.zones)
    location_headings = ["x", "y", "z", *["floor"] * has_floors, *["zone"] * has_zones]
    return [["anchor", *location_headings, "mean then", "95% then"]] + [
        [
            f"{a.name}",
            f"{a.x:.2f}",
            f"{a.y:.2f}",
            f"{a.z:.2f}",
            *[f"{a.floor}"] * has_floors,
            *[_find_zone(plan, a) or ""] * has_zones,
            *_format_error_cells(e),
        ]
        for a, e in plan.added
    ]


def format_effort_title(plan: Forecast) -> str:
    return "Mean error by the survey's effort" + ", with the added anchors" * bool(plan.added)


def build_effort_table(plan: Forecast) -> Table:
    readings = sorted({effort.readings for effort in plan.efforts})
    return [["spacing", "points", *(f"{n} reading{'s' * (n != 1)}" for n in readings)]] + [
        [f"{spacing_m:g} m", f"{points:,}", *(f"{effort.errors.mean_m:.2f} m" for effort in row)]
        for (spacing_m, points), row in groupby(plan.efforts, lambda e: (e.spacing_m, e.points))
    ]


def forecast_to_json(plan: Forecast) -> dict[str, object]:
    return {
        "site": plan.site.name,
        "anchors": len(plan.anchors),
        "anchor_kind": plan.assumptions.anchors,
        "unplaced": _list_anchors_without_coordinates(plan),
        "spacing_m": plan.assumptions.spacing_m,
        "readings": plan.assumptions.readings,
        **_prediction_to_json(plan, plan.current),
        "added": [
            {"x": a.x, "y": a.y, "z": a.z, "floor": a.floor, "zone": _find_zone(plan, a)}
            | _round_errors(errors)
            for a, errors in plan.added
        ],
        "with_added": _prediction_to_json(plan, plan.with_added) if plan.added else None,
        "surveys": [
            {
                "spacing_m": spacing_m,
                "points": points,
                "readings": readings,
                **_round_errors(errors),
            }
            for spacing_m, points, readings, errors in plan.efforts
        ],
    }


def _prediction_to_json(plan: Forecast, prediction: Prediction) -> dict[str, object]:
    point, mean_m = _find_worst_point(plan, prediction)
    x, y, floor = point.round(2).tolist()
    return {
        **_round_errors(prediction.errors),
        "weakest": {"x": x, "y": y, "floor": plan.site.floor_names[int(floor)], "mean_m": mean_m},
        "zones": {name: _round_errors(errors) for name, errors in prediction.zones.items()},
    }


def _describe_prediction(plan: Forecast, prediction: Prediction) -> str:
    errors, (point, mean_m) = prediction.errors, _find_worst_point(plan, prediction)
    text = f"{errors.mean_m:.2f} m on average, and under {errors.p95_m:.2f} m 95% of the time. "
    if len(plan.site.floors) > 1:
        text += f"The floor is right {errors.right_floor:.1%} of the time. "
    return f"{text}Weakest near {format_location(plan.site, point)}: {mean_m:.1f} m."


def _find_worst_point(plan: Forecast, prediction: Prediction) -> tuple[np.ndarray, float]:
    """Return the indoor point (x, y, floor index) with the highest mean error, and that error."""
    cell_index, grid_cells = (
        np.where(plan.space.indoors, prediction.mean_m, 0).argmax(),
        plan.space.grid_cells,
    )
    point = np.append(grid_cells[cell_index, :2], get_floor_indices(grid_cells)[cell_index])
    return point, round(float(prediction.mean_m[cell_index]), 2)


def _to_point(plan: Forecast, anchor: Anchor) -> np.ndarray:
    """Return the (x, y, floor index) of `anchor`."""
    return np.array([anchor.x, anchor.y, plan.site.floor_names.index(anchor.floor)])


def _find_zone(plan: Forecast, anchor: Anchor) -> str | None:
    return find_zone_names(plan.site, _to_point(plan, anchor)[None])[0]


def _list_anchors_without_coordinates(plan: Forecast) -> list[str]:
    return [anchor.name or id for id, anchor in plan.site.anchors.items() if anchor.x is None]


def _round_errors(errors: ErrorSummary) -> dict[str, float]:
    return {name: round(value, 3) for name, value in errors._asdict().items()}


def _format_error_cells(errors: ErrorSummary) -> list[str]:
    return [f"{errors.mean_m:.2f} m", f"{errors.p95_m:.2f} m"]
