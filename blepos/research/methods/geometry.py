"""Methods based on anchor coordinates. The survey only calibrates RSSI against distance."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from msgspec import structs
from scipy.optimize import leastsq

from blepos.core.site import TAG_HEIGHT_M, Site
from blepos.errors import InputError
from blepos.research.methods.base import Estimates, Examples, Grid, Locate, OnLevels, Predict
from blepos.research.methods.recording import Moments, Recording
from blepos.training.radio_map.path_loss import PathLoss

_FREE_SPACE_LOSS_DB = 20.0  # per decade of distance
_MIN_LOSS_DB = 5.0  # with a flatter slope, 1 dB would correspond to an unbounded distance
_MIN_HEIGHT_DIFFERENCE_M = 0.5  # keeps the RSSI finite directly under an anchor
_MIN_ERROR_DB = 1.0
_MIN_WINDOW_INTERVALS = 2


@dataclass(frozen=True)
class RangingModel:
    """The anchors that have coordinates, each with a path-loss model in the distance d.

    rssi = at_1_m − loss · log₁₀ √(d² + height_difference²)
    """

    anchors: np.ndarray
    points: np.ndarray
    height_difference_m: np.ndarray
    at_1_m_dbm: np.ndarray
    loss_db: np.ndarray
    error_db: np.ndarray

    @classmethod
    def from_examples(cls, examples: Examples, min_anchor_count: int) -> Self:
        """Fit each anchor to `examples`. Raises InputError with fewer than `min_anchor_count`."""
        site, rows = examples.site, []
        for anchor_index, key in enumerate(examples.recording.anchors):
            rssi_dbm = examples.rssi_dbm[:, anchor_index]
            detected = np.isfinite(rssi_dbm)
            if (
                path_loss := PathLoss.from_anchor(site, site.find_anchor(key)[1])
            ) and detected.any():
                height_difference_m = max(
                    abs(path_loss.height_m - TAG_HEIGHT_M), _MIN_HEIGHT_DIFFERENCE_M
                )
                log_distance = _compute_log_distance(
                    examples.points[detected] - path_loss.anchor_position, height_difference_m
                )
                rows.append(
                    (
                        anchor_index,
                        path_loss.anchor_position,
                        height_difference_m,
                        *_fit_path_loss(log_distance, rssi_dbm[detected]),
                    )
                )
        if len(rows) < min_anchor_count:
            raise InputError(
                f"it needs coordinates for {min_anchor_count} or more of the surveyed "
                "anchors, and the site "
                f"has them for {len(rows)}; give each anchor an x and a y"
            )
        return cls(*map(np.array, zip(*rows, strict=True)))

    def predict_rssi(self, points: np.ndarray) -> np.ndarray:
        log_distance = _compute_log_distance(
            points[..., None, :] - self.points, self.height_difference_m
        )
        return np.asarray(self.at_1_m_dbm - self.loss_db * log_distance)


class Proximity(OnLevels, frozen=True):
    """The position of the anchor with the strongest RSSI (Liu et al., 2007)."""

    needs_coordinates = False

    def fit(self, site: Site, recording: Recording, seed: int) -> Locate:
        if recording.has_coordinates:
            return super().fit(site, recording, seed)
        # The window must include every slow anchor, or the latest would appear to be the strongest.
        widened_method = structs.replace(
            self, window_s=max(self.window_s, _MIN_WINDOW_INTERVALS * recording.report_interval_s)
        )
        zones = np.array([*widened_method._infer_anchor_zones(site, recording), None], object)

        def locate(moments: Moments) -> Estimates:
            zone = zones[_find_strongest_anchor(widened_method.compute_rssi(moments))]
            return Estimates.create_empty(len(moments))._replace(zone=zone)

        return locate

    def learn(self, examples: Examples) -> Predict:
        ranging = RangingModel.from_examples(examples, min_anchor_count=1)
        points = np.vstack([ranging.points, np.full(3, np.nan)])
        return lambda rssi_dbm: points[_find_strongest_anchor(rssi_dbm[:, ranging.anchors])]

    def _infer_anchor_zones(self, site: Site, recording: Recording) -> Iterator[str | None]:
        """Yield each anchor's configured zone, or else the one where it was most often
        strongest.
        """
        moments = recording.sample_each_second(0.0)
        strongest_anchor, zone = (
            _find_strongest_anchor(self.compute_rssi(moments)),
            recording.get_zone_names(site)[moments.stop],
        )
        for anchor_index, key in enumerate(recording.anchors):
            anchor, zone_counts = (
                site.find_anchor(key)[1],
                Counter(zone[strongest_anchor == anchor_index]),
            )
            yield (anchor and anchor.zone) or max(
                zone_counts, key=zone_counts.__getitem__, default=None
            )


class Centroid(OnLevels, frozen=True):
    """The mean of the anchor positions, each weighted by distance ** −`power`."""

    power: Literal[1, 2, 3, 4] = 2

    grid: ClassVar[Grid] = {"power": (1, 2, 3, 4)}

    def learn(self, examples: Examples) -> Predict:
        ranging = RangingModel.from_examples(examples, min_anchor_count=1)

        def predict(rssi_dbm: np.ndarray) -> np.ndarray:
            log_distance = (ranging.at_1_m_dbm - rssi_dbm[:, ranging.anchors]) / ranging.loss_db
            weights = np.nan_to_num(10 ** (-self.power * log_distance))
            total = weights.sum(axis=1, keepdims=True)
            centroids: np.ndarray = weights @ ranging.points / np.where(total, total, np.nan)
            return centroids

        return predict


class Trilateration(OnLevels, frozen=True):
    """Least squares on three or more anchors, in dB, where noise is independent of distance.

    It minimises Σ ((expected − measured) / error)² over the anchors that detected the tag.
    """

    weights: Literal["reliability", "uniform"] = "reliability"

    grid: ClassVar[Grid] = {"weights": ("reliability", "uniform")}

    def learn(self, examples: Examples) -> Predict:
        ranging, survey_points = (
            RangingModel.from_examples(examples, min_anchor_count=3),
            examples.survey_points,
        )
        anchor_weights = 1 / ranging.error_db if self.weights == "reliability" else 1.0
        # Starting at the best survey point selects the floor, and the side of collinear anchors.
        point_rssi_dbm, bounds = (
            ranging.predict_rssi(survey_points),
            (survey_points.min(axis=0), survey_points.max(axis=0)),
        )

        def solve_position(rssi_dbm: np.ndarray) -> np.ndarray:
            if (detected := np.isfinite(rssi_dbm)).sum() < 3:
                return np.full(3, np.nan)
            start = survey_points[
                np.square((point_rssi_dbm - rssi_dbm) * anchor_weights)[:, detected].sum(1).argmin()
            ]

            def compute_residuals(step_m: np.ndarray) -> np.ndarray:
                expected_dbm = ranging.predict_rssi(start + np.append(step_m, 0))
                weighted_residual_db: np.ndarray = ((expected_dbm - rssi_dbm) * anchor_weights)[
                    detected
                ]
                return weighted_residual_db

            step_m = leastsq(
                compute_residuals, np.zeros(2), ftol=1e-4, maxfev=60, full_output=True
            )[0]
            clipped: np.ndarray = np.clip(start + np.append(step_m, 0), *bounds)
            return clipped

        return lambda rssi_dbm: np.apply_along_axis(solve_position, 1, rssi_dbm[:, ranging.anchors])


def _find_strongest_anchor(rssi_dbm: np.ndarray) -> np.ndarray:
    """Return the index of each row's strongest anchor, or −1 if none detected the tag."""
    strongest_anchor = np.nan_to_num(rssi_dbm, nan=-np.inf).argmax(axis=1)
    anchor_indices: np.ndarray = np.where(np.isnan(rssi_dbm).all(axis=1), -1, strongest_anchor)
    return anchor_indices


def _compute_log_distance(
    offset_m: np.ndarray, height_difference_m: np.ndarray | float
) -> np.ndarray:
    squared_distance_m2: np.ndarray = np.square(offset_m).sum(axis=-1) + height_difference_m**2
    return np.asarray(np.log10(squared_distance_m2) / 2)


def _fit_path_loss(log_distance: np.ndarray, rssi_dbm: np.ndarray) -> tuple[float, float, float]:
    """Return the RSSI at 1 m, the loss per decade of distance, and the residual deviation."""
    fitted_db = (
        -np.polyfit(log_distance, rssi_dbm, 1)[0]
        if np.ptp(log_distance) > 0.01
        else _FREE_SPACE_LOSS_DB
    )
    loss_db = max(float(fitted_db), _MIN_LOSS_DB)
    at_1_m_dbm = rssi_dbm + loss_db * log_distance
    return float(at_1_m_dbm.mean()), loss_db, max(float(at_1_m_dbm.std()), _MIN_ERROR_DB)
