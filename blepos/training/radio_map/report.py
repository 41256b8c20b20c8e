"""The training report of a radio map: expected errors, and problems in the site or survey."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import Site, get_self_mode_keys
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M, get_floor_indices
from blepos.methods.radio_map.model import RadioMapModel
from blepos.methods.zone_geometry import ZoneOutlines
from blepos.storage.training_result import WeakArea
from blepos.training.radio_map.cross_validation import ValidationResult, simulate_validation
from blepos.training.radio_map.geometry import is_in_site, is_in_zone
from blepos.training.radio_map.label_checks import LabelOutlier
from blepos.training.radio_map.path_loss import PathLoss
from blepos.training.radio_map.surroundings import compute_unsurveyed_fraction

_AREA_RADIUS_M = 2.5
_WORST_AREA_COUNT = 3
_MIN_POINTS = 12
_MAX_LISTED_NAMES = 10
_MIN_REPORTED_UNSURVEYED_FRACTION = 0.05
_MISPLACED_DISTANCE_M, _MISPLACED_ERROR_RATIO = 4.0, 0.75


class MisplacedAnchor(NamedTuple):
    """An anchor whose RSSI indicates a position far from the configured one."""

    name: str
    configured_position: np.ndarray
    estimated_position: np.ndarray


class UnsurveyedRegion(NamedTuple):
    """The part of the site that the survey does not cover."""

    area_fraction: float
    validation: ValidationResult | None
    names: list[str]  # floors and zones without any survey point

    @classmethod
    def from_model(
        cls, model: RadioMapModel, survey_points: np.ndarray, landmarks: np.ndarray, seed: int
    ) -> Self:
        """Find the region that `survey_points` do not cover, and simulate the error of `model`
        there.
        """
        site, grid = model.site, model.grid
        inside = is_in_site(site, landmarks, grid.points)
        grid_cells = np.flatnonzero(inside & ~grid.surveyed_mask)
        unsurveyed_fraction = (
            compute_unsurveyed_fraction(grid, site, landmarks) if len(grid_cells) else 0.0
        )

        floors, zones = get_floor_indices(survey_points), ZoneOutlines(site)
        unsurveyed_floors = [
            name for floor, name in enumerate(site.floor_names) if floor not in floors
        ]
        surveyed_mask = zones.find_zones(survey_points[:, :2], floors)[1].max(axis=0) >= 0
        names = [f"floor {name}" for name in unsurveyed_floors] + [
            f"zone {name}"
            for name, is_surveyed in zip(zones.names, surveyed_mask, strict=True)
            if name and not is_surveyed and site.zones[name].floor not in unsurveyed_floors
        ]
        return cls(
            unsurveyed_fraction,
            simulate_validation(model, grid_cells, seed) if unsurveyed_fraction else None,
            names,
        )


@dataclass(frozen=True)
class MapTrainingReport:
    """The validation results and warnings from training `model`."""

    model: RadioMapModel
    point_count: int
    validation: ValidationResult  # from cross-validation between survey points
    unsurveyed: UnsurveyedRegion
    misplaced_anchors: list[MisplacedAnchor]
    label_outliers: list[LabelOutlier]

    @property
    def mean_m(self) -> float | None:
        """The mean error over the whole site, or None with fewer than `_MIN_POINTS` points."""
        _, errors_m, weights = self._pool_errors()
        mean_m = round(float(np.average(errors_m, weights=weights)), 2)
        return mean_m if self.point_count >= _MIN_POINTS else None

    @property
    def p95_m(self) -> float | None:
        """The 95th percentile of the error over the whole site, or None as for `mean_m`."""
        _, errors_m, weights = self._pool_errors()
        p95_m = np.quantile(errors_m, 0.95, method="inverted_cdf", weights=weights)
        return self.mean_m and round(float(p95_m), 2)

    @property
    def worst_areas(self) -> list[WeakArea]:
        """The non-overlapping areas with the highest mean error."""
        points, errors_m, _ = self._pool_errors()
        centres = np.unique(points.round(1), axis=0)
        nearby = KDTree(points).query_ball_point(centres, _AREA_RADIUS_M)
        means_m, areas = np.array([errors_m[rows].mean() for rows in nearby]), []
        for _ in range(_WORST_AREA_COUNT if self.mean_m else 0):
            if means_m[worst := means_m.argmax()] >= 0:
                x, y, z = centres[worst].tolist()
                floor = self.model.site.floor_names[round(z / FLOOR_SEPARATION_M)]
                areas.append(WeakArea(x, y, floor, round(float(means_m[worst]), 1)))
                means_m[np.linalg.norm(centres - centres[worst], axis=1) < 2 * _AREA_RADIUS_M] = -1
        return areas

    def format_lines(self, site: Site) -> Iterator[str]:
        """Yield the report as lines of text, with the names in `site`."""
        radius_m = np.median(self.validation.std_m) * self.model.radius_scale
        if self.mean_m is not None:
            yield from self._format_errors(site, float(radius_m))
        else:
            yield (
                f"{self.point_count} points are too few to measure the error; survey {_MIN_POINTS} "
                f"or more. `accuracy` will be about {radius_m:.1f} m."
            )
        if names := self.unsurveyed.names:
            suffix = f" and {len(names) - _MAX_LISTED_NAMES} more" * (
                len(names) > _MAX_LISTED_NAMES
            )
            yield (
                f"There is no survey of {', '.join(names[:_MAX_LISTED_NAMES])}{suffix}. "
                "A tag there is placed roughly, and may be taken for one nearby."
            )
        for _, given_position, estimated_position in self.label_outliers:
            best_match = (
                "no single point"
                if estimated_position is None
                else _format_position(estimated_position, site)
            )
            yield (
                f"The survey's point {_format_position(given_position, site)} is set aside: "
                "its RSSI resembles "
                f"that of {best_match}. Check its x and y, or survey it again."
            )
        for name, given_position, estimated_position in self.misplaced_anchors:
            yield (
                f"Anchor {name} looks misplaced: the site puts it at "
                f"{_format_position(given_position, site)}, "
                f"but its RSSI peaks near {_format_position(estimated_position, site)}, "
                "which the model uses. "
                "Check its x and y."
            )
        yield from format_anchor_mismatches(site, self.model.anchors)

    def _pool_errors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the surveyed and unsurveyed test points, their errors, and weights by area."""
        unsurveyed_fraction, unsurveyed_validation, _ = self.unsurveyed
        weighted_results = [(self.validation, 1 - unsurveyed_fraction)] + [
            (unsurveyed_validation, unsurveyed_fraction)
        ] * bool(unsurveyed_validation)
        columns = [
            (
                result.points,
                result.errors_m,
                np.full(len(result.points), weight / len(result.points)),
            )
            for result, weight in weighted_results
            if result
        ]
        points, errors_m, weights = map(np.concatenate, zip(*columns, strict=True))
        return points, errors_m, weights

    def _format_errors(self, site: Site, radius_m: float) -> Iterator[str]:
        yield (
            f"Expected error over the whole site: {self.mean_m:.2f} m on average, and under "
            f"{self.p95_m:.2f} m 95% of the time."
        )
        unsurveyed_fraction, unsurveyed_validation, _ = self.unsurveyed
        if unsurveyed_validation and unsurveyed_fraction > _MIN_REPORTED_UNSURVEYED_FRACTION:
            yield (
                f"That is {self.validation.errors_m.mean():.1f} m near the survey, and about "
                f"{unsurveyed_validation.errors_m.mean():.1f} m in the "
                f"{unsurveyed_fraction:.0%} of the site beyond it."
            )
        yield (
            f"`accuracy` will be about {radius_m:.1f} m between the {self.point_count} "
            "surveyed points. "
            "These figures come from cross-validation, with the survey's own tag and day."
        )
        if np.ptp(self.validation.points[:, 2]) > 0:
            yield f"The floor was right {self.validation.is_floor_correct.mean():.1%} of the time."
        yield "Worst areas, where another anchor or more survey points would help most:"
        for area in self.worst_areas:
            point = np.array(
                [area.x, area.y, site.floor_names.index(area.floor) * FLOOR_SEPARATION_M]
            )
            yield f"  {area.error_m:.1f} m around {_format_position(point, site)}"


def format_anchor_mismatches(site: Site, anchors: list[str]) -> Iterator[str]:
    """Yield a warning for each anchor that is in only one of `site` and the model's `anchors`."""
    for id, anchor in site.anchors.items():
        if normalize_anchor_id(id) not in anchors:
            yield f"Anchor {anchor.name or id} heard nothing, so the model leaves it out."
    site_keys = {normalize_anchor_id(id) for id in site.anchors}
    for key in anchors:
        if site_keys and key not in site_keys:
            in_self_mode = key in get_self_mode_keys(None).values()
            remedy = "Give each anchor its `number`" if in_self_mode else "Check its name"
            yield f"Anchor {key!r} is in the survey but not in the site. {remedy}."


def detect_misplaced_anchor(
    name: str, configured: PathLoss, fitted: PathLoss, points: np.ndarray, rssi_dbm: np.ndarray
) -> MisplacedAnchor | None:
    """Return the anchor if `fitted` is far from `configured` and fits `rssi_dbm` much better.

    Both are required, because walls also distort the RSSI.
    """
    is_far = (
        np.linalg.norm(configured.anchor_position - fitted.anchor_position) > _MISPLACED_DISTANCE_M
    )
    fits_better = fitted.compute_fit_error(
        points, rssi_dbm
    ) < _MISPLACED_ERROR_RATIO * configured.compute_fit_error(points, rssi_dbm)
    return (
        MisplacedAnchor(name, configured.anchor_position, fitted.anchor_position)
        if is_far and fits_better and len(points) >= _MIN_POINTS
        else None
    )


def _format_position(point: np.ndarray, site: Site) -> str:
    floor = site.floor_names[round(point[2] / FLOOR_SEPARATION_M)]
    zones = [name for name, zone in site.zones.items() if is_in_zone(site, zone, point[None])[0]]
    words = [f"({point[0]:.1f}, {point[1]:.1f})"]
    return " ".join(words + [f"in {zone}" for zone in zones[:1]] + [f"on {floor}"] * bool(floor))
