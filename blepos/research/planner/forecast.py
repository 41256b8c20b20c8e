"""Computation of the planner's forecast."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import structs
from scipy.spatial import KDTree

from blepos.core.site import Anchor, Site
from blepos.errors import InputError
from blepos.methods.radio_map.grid import get_floor_indices
from blepos.research.planner.assumptions import Assumptions
from blepos.research.planner.floor_space import MAX_POINTS, FloorSpace
from blepos.research.planner.placement import select_additional_anchors
from blepos.research.planner.simulation import SimulatedErrors, SimulatedSite

MAX_ADDED_ANCHORS = 50
MIN_POINTS = 3
SPACINGS_M = (1.0, 2.0, 4.0, 8.0)
READING_COUNTS = (1, 3, 10)
_NEIGHBOUR_COUNT = 250  # simulated positions averaged per grid cell of a map


class ErrorSummary(NamedTuple):
    """Summary statistics of simulated errors. The fields are JSON keys."""

    mean_m: float
    p95_m: float
    right_floor: float

    @classmethod
    def from_simulation(
        cls, results: SimulatedErrors, rows: np.ndarray | None = None
    ) -> ErrorSummary:
        """Return the summary of `rows` of `results`, by default of those that are indoors."""
        rows = results.is_indoors if rows is None else rows
        errors_m, floor_correct = results.errors_m[rows], results.floor_correct[rows]
        return cls(
            float(errors_m.mean()), float(np.quantile(errors_m, 0.95)), float(floor_correct.mean())
        )


class Prediction(NamedTuple):
    """The predicted errors for one set of anchors. The arrays have one row per grid cell."""

    errors: ErrorSummary
    zones: dict[str, ErrorSummary]
    mean_m: np.ndarray
    p95_m: np.ndarray


class SurveyEffort(NamedTuple):
    """One choice of survey parameters, and the resulting errors."""

    spacing_m: float
    points: int
    readings: int
    errors: ErrorSummary


@dataclass(frozen=True)
class Forecast:
    """The predicted errors of a site, with its current anchors and with the added ones."""

    site: Site
    assumptions: Assumptions
    space: FloorSpace
    anchors: list[Anchor]
    current: Prediction
    added: list[tuple[Anchor, ErrorSummary]]  # each with the cumulative result of adding it
    with_added: Prediction  # with all added anchors
    simulated: SimulatedSite

    @cached_property
    def efforts(self) -> list[SurveyEffort]:
        """The errors by survey effort, with all anchors. Computing them dominates the run time."""
        return _compare_survey_efforts(
            self.simulated, self.space, self.assumptions, len(self.anchors) + len(self.added)
        )


def compute_forecast(site: Site, assumptions: Assumptions, add: int = 0) -> Forecast:
    """Predict the errors at `site` under `assumptions`, and choose positions for `add` anchors."""
    space = FloorSpace(site)
    anchors = [anchor for anchor in site.anchors.values() if anchor.x is not None]
    if add > MAX_ADDED_ANCHORS:
        raise InputError(
            f"--add {add} is over the limit of {MAX_ADDED_ANCHORS}; add them in rounds"
        )
    if not anchors and not add:
        raise InputError(
            f"the site {site.name!r} has no anchor with x and y; give some, or ask for --add 4"
        )
    points = _build_survey_points(space, assumptions.spacing_m)
    added = [
        structs.replace(anchor, name=f"+{number}")
        for number, anchor in enumerate(
            select_additional_anchors(site, anchors, space, assumptions, add), start=1
        )
    ]
    simulated = SimulatedSite(site, anchors + added, space, assumptions)
    [map_dbm] = simulated.simulate_survey(
        points, [assumptions.compute_rssi_std_db(assumptions.readings)]
    )
    stages = [
        simulated.measure_errors(map_dbm, len(anchors) + added_count)
        for added_count in range(add + 1)
    ]
    current = _compute_prediction(site, space, stages[0])
    return Forecast(
        site,
        assumptions,
        space,
        anchors,
        current,
        list(zip(added, map(ErrorSummary.from_simulation, stages[1:]), strict=True)),
        _compute_prediction(site, space, stages[-1]) if add else current,
        simulated,
    )


def _build_survey_points(space: FloorSpace, spacing_m: float) -> np.ndarray:
    if (points := space.build_grid(spacing_m)) is None:
        raise InputError(
            f"a survey every {spacing_m:g} m would have over {MAX_POINTS:,} points; "
            f"use --spacing {np.ceil(10 * space.step_m) / 10:g} or more"
        )
    if len(points) < MIN_POINTS:
        raise InputError(
            f"a survey every {spacing_m:g} m would have {len(points)} of the {MIN_POINTS} points "
            "needed; use a smaller --spacing"
        )
    return points


def _compute_prediction(site: Site, space: FloorSpace, results: SimulatedErrors) -> Prediction:
    floor, zones = get_floor_indices(results.points), {}
    for name, zone in site.zones.items():
        rows = np.flatnonzero(floor == site.floor_names.index(zone.floor))
        if len(rows := rows[zone.compute_signed_distance_m(results.points[rows, :2]) > 0]):
            zones[name] = ErrorSummary.from_simulation(results, rows)
    axis_scale = (1, 1, 1e3)  # keeps the neighbour search within one floor
    neighbour_indices = KDTree(results.points * axis_scale).query(
        space.grid_cells * axis_scale, _NEIGHBOUR_COUNT
    )[1]
    errors_m = results.errors_m[neighbour_indices]
    return Prediction(
        ErrorSummary.from_simulation(results),
        zones,
        errors_m.mean(axis=1),
        np.quantile(errors_m, 0.95, 1),
    )


def _compare_survey_efforts(
    simulated: SimulatedSite, space: FloorSpace, assumptions: Assumptions, anchor_count: int
) -> list[SurveyEffort]:
    efforts, reading_counts = [], sorted({*READING_COUNTS, assumptions.readings})
    for spacing_m in sorted({*SPACINGS_M, assumptions.spacing_m}):
        if (points := space.build_grid(spacing_m)) is not None and len(points) >= MIN_POINTS:
            maps = simulated.simulate_survey(
                points,
                [
                    assumptions.compute_rssi_std_db(reading_count)
                    for reading_count in reading_counts
                ],
            )
            for reading_count, map_dbm in zip(reading_counts, maps, strict=True):
                errors = ErrorSummary.from_simulation(
                    simulated.measure_errors(map_dbm, anchor_count)
                )
                efforts.append(SurveyEffort(spacing_m, len(points), reading_count, errors))
    return efforts
