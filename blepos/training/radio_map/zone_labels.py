"""Corrects a radio map with readings that have a zone but no coordinates, such as corrections.

Each stationary segment is assigned to the cell of its zone that fits it best. What the map fails to
explain there is taken for local shadowing, and is interpolated by a Gaussian process within that
zone:

    map ← map + K(cells, X) (K(X, X) + diag(σ² / w))⁻¹ (1 − p) r

X are the assigned cells, r the residuals without the gain, w the labels' weights, and p the
probability that the map already gives to the labelled zone. A label that confirms the map therefore
keeps it unchanged nearby. The map's error is also lowered near X, so that the labelled position
wins over a larger area that fits the same readings only roughly.
"""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace
from scipy.spatial.distance import cdist
from scipy.special import softmax

from blepos.estimation.gain import GAIN_PARAMETERS
from blepos.estimation.likelihood import compute_pairwise_cost
from blepos.methods.radio_map.grid import get_floor_indices
from blepos.methods.radio_map.model import RadioMapModel
from blepos.methods.zone_geometry import ZoneGeometry
from blepos.storage.dataset import Dataset, LabelSource
from blepos.storage.survey.zones import normalize_zone_name
from blepos.training.anchor_change.segments import StationarySegments
from blepos.training.radio_map.train import replace_rssi_map

_MAX_SEGMENTS = 300  # of inferred labels, and again of the others
_LENGTH_SCALE_M = 1.5  # about the decorrelation distance of shadowing
_NOISE_RATIO = 0.1  # σ², relative to the variance of the map's error
_EDGE_WIDTH_M = 3.0  # of the band along a zone's edge, in which deeper cells are preferred
_DEPTH_EXPONENT = 10.0
_MIN_CORRECTION_DB = 0.5  # a smaller one is not worth training the forest again
_LABELLED_ERROR_SCALE = 0.5  # of the map at a labelled position; people still shadow the tag


def describe_zone_labels(model: RadioMapModel, labelled: Dataset) -> Iterator[str]:
    """Yield lines that say which zones of `labelled` `fit_zone_labels` uses for `model`."""
    known_keys = {normalize_zone_name(zone.zone) for zone in model.list_zones()}
    names = [zone.zone for zone in labelled.zones]
    if used := [name for name in names if normalize_zone_name(name) in known_keys]:
        yield f"It also learned from readings that name only a room: {', '.join(used)}."
    if unused := [name for name in names if name not in used]:
        yield (
            f"Ignored readings of rooms with no outline or receiver: {', '.join(unused)}. "
            "Draw them in the site, or train a model of rooms only (--method zones)."
        )


def fit_zone_labels(model: RadioMapModel, labelled: Dataset, seed: int = 0) -> RadioMapModel:
    """Return `model` corrected so that it places the segments of `labelled` in their zones."""
    points, radio = model.grid.points, model.radio
    names, coverage = ZoneGeometry(model.locate_anchors()).compute_coverage(
        points[:, :2], get_floor_indices(points), _EDGE_WIDTH_M
    )
    is_inside = (coverage > 0.5).T
    columns = {normalize_zone_name(n): i for i, n in enumerate(names) if n and is_inside[i].any()}
    zone_columns = np.array([columns.get(normalize_zone_name(z.zone), -1) for z in labelled.zones])
    segments = _select_segments(labelled, model.anchors, zone_columns[labelled.zone_index] >= 0)
    if not len(segments.tag):
        return model

    zone = zone_columns[labelled.zone_index[segments.tag]]
    rssi_dbm = np.nan_to_num(segments.rssi_dbm)
    precision = segments.detected / (radio.rssi_error_db**2 + segments.noise_variance_db2)
    gain_std_db = radio.gain_std_db if model.has_survey else GAIN_PARAMETERS.other_type_std_db
    cost, gain_db = compute_pairwise_cost(rssi_dbm, precision, radio.rssi_dbm, gain_std_db)
    log_p = np.log(model.grid.prior) - cost / 2
    zone_probability = (softmax(log_p, axis=1) * is_inside[zone]).sum(axis=1)
    # The estimate is a mean over cells, so it would leave the zone from a cell at its edge.
    depth = (2 * coverage.T[zone] - 1).clip(1e-9)
    cell = np.where(is_inside[zone], log_p + _DEPTH_EXPONENT * np.log(depth), -np.inf).argmax(
        axis=1
    )
    residual_db = rssi_dbm - radio.rssi_dbm[cell] - gain_db[np.arange(len(cell)), cell, None]
    miss_probability = 1 - zone_probability
    residual_db *= miss_probability[:, None]

    distances_m = cdist(points, points[cell])
    kernel = np.exp(-0.5 * (distances_m / _LENGTH_SCALE_M) ** 2) * is_inside[zone].T
    noise = _NOISE_RATIO / labelled.weight[segments.tag]
    correction_db = np.zeros(radio.rssi_dbm.shape)
    for anchor, rows in enumerate(segments.detected.T):
        covariance = kernel[np.ix_(cell[rows], rows)] * (zone[rows, None] == zone[rows])
        coefficients = np.linalg.solve(covariance + np.diag(noise[rows]), residual_db[rows, anchor])
        correction_db[:, anchor] = kernel[:, rows] @ coefficients
    if abs(correction_db).max() >= _MIN_CORRECTION_DB:
        certainty = (kernel**2 * miss_probability * labelled.weight[segments.tag]).max(axis=1)
        error_scale = radio.error_scale * (1 - certainty) + _LABELLED_ERROR_SCALE * certainty
        model = replace(model, radio=replace(radio, error_scale=error_scale.astype(np.float32)))
        corrected_dbm = radio.rssi_dbm + correction_db
        model = replace_rssi_map(model, model.anchors, corrected_dbm, radio.rssi_error_db, seed)
    return model


def _select_segments(labelled: Dataset, anchors: list[str], mask: np.ndarray) -> StationarySegments:
    """Return a bounded number of the stationary segments within the segments in `mask`.

    Their `tag` is the index of the segment of `labelled`.
    """
    segments = StationarySegments.from_readings(
        labelled.readings, labelled.time, np.arange(len(mask)), len(labelled.anchors)
    ).reindex_anchors(anchors, labelled.anchors)
    segments = segments.select_rows(mask[segments.tag] & segments.detected.any(axis=1))
    is_correction = labelled.source[segments.tag] == LabelSource.CORRECTION
    corrections, others = (
        segments.select_rows(rows).subsample_rows(_MAX_SEGMENTS)
        for rows in (is_correction, ~is_correction)
    )
    return corrections.append_rows(others)
