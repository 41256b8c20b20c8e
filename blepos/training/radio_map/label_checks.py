"""Detects input errors: coordinates in the wrong unit, and mislabelled survey points."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from blepos.errors import InputError
from blepos.estimation.likelihood import compute_residual_cost
from blepos.methods.radio_map.grid import get_floor_indices
from blepos.training.radio_map.grid import compute_spacing_m
from blepos.training.radio_map.map_fitter import MapFitter, compute_error_scale
from blepos.training.radio_map.samples import SurveySamples

_MIN_SPAN_M = 0.05  # 0.05 degrees is about 5 km
_STRONG_RSSI_DBM, _MAX_STRONG_SPAN_M = -80.0, 200.0  # a 0 dBm tag's free-space RSSI at 100 m
_MAX_ANCHOR_SPACING_M = 100.0

_MIN_POINTS = 8
_MAX_CANDIDATE_FRACTION = 0.15  # more candidates indicate a poor map, not wrong labels
_CANDIDATE_COST = 2.5  # per anchor; a correctly labelled point costs about 1
_GAIN_STD_DB = 3.0  # of the survey tag, between points
_OUTLIER_COST_MARGIN = 24.0  # over the best-fitting point: odds of 160,000 to 1
# Isolated points are more often mislabelled; correct ones score under 4.
_ISOLATED_COST_MARGIN = 12.0
_ISOLATION_M, _ISOLATION_SPACINGS = 3.0, 1.5
_UNMATCHED_COST_MARGIN = 60.0  # rejects a point that matches no other, such as two with one label
_MIN_DISPLACEMENT_M, _MIN_DISPLACEMENT_SPACINGS = 4.0, 2.0


class LabelOutlier(NamedTuple):
    """A sample whose RSSI contradicts its label. `estimated_position` is None if no point fits."""

    sample_index: int
    labelled_position: np.ndarray
    estimated_position: np.ndarray | None


def check_survey_units(points: np.ndarray, samples: SurveySamples) -> None:
    """Raise InputError if the survey's `points`, before binning, do not appear to be in metres."""
    _reject_degrees(points, "the survey's points")
    is_strong = (samples.fingerprints.weight > 0) & (
        samples.fingerprints.rssi_dbm > _STRONG_RSSI_DBM
    )
    spans_m = [
        _compute_robust_span_m(samples.points[rows]) for rows in is_strong.T if rows.sum() > 1
    ]
    if spans_m and (span_m := np.median(spans_m)) > _MAX_STRONG_SPAN_M:
        raise InputError(
            f"one anchor has a strong RSSI at points {span_m:,.0f} m apart, so x and y look like "
            "centimetres or pixels; give the survey and the site in metres"
        )


def check_anchor_units(points: np.ndarray) -> None:
    """Raise InputError if the anchor positions `points` do not appear to be in metres."""
    _reject_degrees(points, "the anchors")
    if (anchor_spacing_m := compute_spacing_m(points)) > _MAX_ANCHOR_SPACING_M:
        raise InputError(
            f"the anchors are {anchor_spacing_m:,.0f} m from each other, so x and y look like "
            "centimetres or pixels; give them in metres"
        )


def _reject_degrees(points: np.ndarray, description: str) -> None:
    xy = np.unique(points[:, :2], axis=0)
    if len(xy) > 1 and (span_m := np.ptp(xy, axis=0).max()) < _MIN_SPAN_M:
        raise InputError(
            f"{description} lie within {span_m:.2g} m of each other, so x and y look like "
            "degrees of "
            "longitude and latitude; give them in metres"
        )


def _compute_robust_span_m(points: np.ndarray) -> float:
    """Return the larger 10–90% range of x and y in `points`, which one outlier does not affect."""
    low = np.quantile(points[:, :2], 0.1, axis=0, method="higher")
    high = np.quantile(points[:, :2], 0.9, axis=0, method="lower")
    return float((high - low).max())


def find_label_outliers(
    fitter: MapFitter, samples: SurveySamples, loo_residual_db: np.ndarray
) -> list[LabelOutlier]:
    """Return the stationary `samples` whose RSSI is inconsistent with their labelled position.

    `loo_residual_db` holds the leave-one-out residuals, as samples × anchors. A wrong label also
    distorts the map at its neighbours, so all candidates are tested on a map fitted without them.
    """
    detected = samples.fingerprints.weight > 0
    if len(detected) < _MIN_POINTS:
        return []
    # From the median absolute deviation.
    robust_std_db = np.median(np.abs(loo_residual_db[detected])) / 0.6745
    precision = detected / max(robust_std_db, 1.0) ** 2
    cost = compute_residual_cost(loo_residual_db, precision, _GAIN_STD_DB)
    cost /= np.maximum(detected.sum(axis=1), 1)
    is_isolated = _find_isolated_points(samples.points)
    candidates = np.flatnonzero(samples.is_stationary & (is_isolated | (cost > _CANDIDATE_COST)))
    candidates = candidates[np.argsort(-cost[candidates])][
        : int(_MAX_CANDIDATE_FRACTION * len(cost))
    ]
    if not len(candidates):
        return []
    inliers = samples.select_rows(np.delete(np.arange(len(cost)), candidates))
    rssi_fit = fitter.fit_rssi(inliers)
    map_dbm, outliers = rssi_fit.predict_rssi(samples.points), []
    gaps_m = KDTree(inliers.points).query(samples.points[candidates])[0] - (
        point_spacing_m := compute_spacing_m(inliers.points)
    )
    scales = compute_error_scale(gaps_m.clip(0), rssi_fit.error_db)
    for sample, scale in zip(candidates.tolist(), scales, strict=True):
        weight, labelled_position = samples.fingerprints.weight[sample], samples.points[sample]
        precision = weight / (weight * rssi_fit.error_db**2 + fitter.noise_db**2)
        rssi_dbm = samples.fingerprints.rssi_dbm[sample] - fitter.tag_gain_db[samples.tag[sample]]
        costs = compute_residual_cost(rssi_dbm - map_dbm, precision, _GAIN_STD_DB)
        label_cost, best_index, anchor_count = (
            costs[sample] / scale**2,
            costs.argmin(),
            detected[sample].sum(),
        )
        displacement_m = np.linalg.norm(samples.points[best_index] - labelled_position)
        is_far = displacement_m > max(
            _MIN_DISPLACEMENT_M, _MIN_DISPLACEMENT_SPACINGS * point_spacing_m
        )
        min_margin = _ISOLATED_COST_MARGIN if is_isolated[sample] else _OUTLIER_COST_MARGIN
        if (
            is_far
            and label_cost - costs[best_index] > min_margin
            and costs[best_index] < _CANDIDATE_COST * anchor_count
        ):
            outliers.append(LabelOutlier(sample, labelled_position, samples.points[best_index]))
        elif label_cost > _UNMATCHED_COST_MARGIN + _CANDIDATE_COST * anchor_count:
            outliers.append(LabelOutlier(sample, labelled_position, None))
    return outliers


def _find_isolated_points(points: np.ndarray) -> np.ndarray:
    """Return a mask of the `points` far from all others, except a floor's only point."""
    gaps_m = KDTree(unique_points := np.unique(points.round(2), axis=0)).query(points, 2)[0][:, 1]
    is_far = gaps_m > max(_ISOLATION_M, _ISOLATION_SPACINGS * compute_spacing_m(points))
    floor_counts: np.ndarray = np.bincount(get_floor_indices(unique_points))[
        get_floor_indices(points)
    ]
    return np.asarray(is_far & (floor_counts > 1))
