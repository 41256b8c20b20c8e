"""The likelihood of a fingerprint under each anchor change, marginalised over position."""

from itertools import combinations

import numpy as np

from blepos.estimation.gain import GAIN_PARAMETERS
from blepos.estimation.likelihood import build_precision_matrix
from blepos.methods.radio_map.likelihood import PatchResiduals

OFFSETS_DB = np.arange(-25, 26, 2, dtype=np.float32)
PAIR_OFFSETS_DB = np.array([-16, -11, -7, 7, 11, 16], np.float32)

_MAX_PAIRED_ANCHORS = 6  # the strongest; more pairs would dominate the run time
_MIN_ANCHORS = 3
_OFF_MAP_COST = 2.0  # per anchor; a tag within the map costs less than 1
_MAX_LOG_ODDS = 6.0  # from one position


def score_anchor_changes(
    residuals: PatchResiduals, prior: np.ndarray, applied_offsets_db: np.ndarray
) -> dict[tuple[int, ...], np.ndarray]:
    """Return log-likelihoods for each anchor and each pair, or none if the tag is off the map.

    An anchor has one for each of OFFSETS_DB. A pair has one for both anchors offset by each of
    PAIR_OFFSETS_DB, then one for a swap, then the simpler alternatives: either anchor alone with
    those offsets, and no change. `applied_offsets_db` has already been subtracted from each
    anchor's RSSI.

    A change adds offsets o to the RSSI. With the gain marginalised, the cost in a cell is (r − o)ᵀ
    P (r − o), where P = diag w − w wᵀ / (Σ w + 1/s²).
    """
    anchors, rssi_dbm, residual_db, w, feature_cost = residuals
    if (anchor_count := len(anchors)) < _MIN_ANCHORS:
        return {}
    one_hot, applied_offsets_db = (
        np.eye(anchor_count, dtype=np.float32),
        applied_offsets_db[anchors],
    )
    single_db = (OFFSETS_DB[:, None] - applied_offsets_db) * one_hot[:, None]
    pairs = np.array([*combinations(np.argsort(-rssi_dbm)[:_MAX_PAIRED_ANCHORS].tolist(), 2)])
    a, b = one_hot[pairs.T, None]
    a_db, b_db = (PAIR_OFFSETS_DB[:, None] - applied_offsets_db) * one_hot[pairs.T, None]
    swap_db = ((a - b) @ (rssi_dbm + applied_offsets_db))[..., None] * (
        a - b
    ) - applied_offsets_db * (a + b)
    pair_db = np.concatenate([a_db + b_db, swap_db, a_db, b_db, 0 * swap_db], axis=1)

    offset_db = np.concatenate(
        [single_db.reshape(-1, anchor_count), pair_db.reshape(-1, anchor_count)]
    )
    precision = build_precision_matrix(w, GAIN_PARAMETERS.other_type_std_db)
    weighted = offset_db @ precision
    cost = (-2 * weighted) @ residual_db
    cost += np.vecdot(weighted, offset_db)[:, None]
    unchanged_cost = (precision @ residual_db * residual_db).sum(axis=0)
    if (cost.min(axis=0) + unchanged_cost).min() > _OFF_MAP_COST * anchor_count:
        return {}
    cost += unchanged_cost + feature_cost
    cost -= cost.min()
    cost *= -0.5
    log_likelihood: np.ndarray = np.maximum(cost, -40, out=cost)
    likelihood_matrix: np.ndarray = np.exp(log_likelihood, out=cost)
    log_evidence = np.log(likelihood_matrix @ prior)
    log_evidence = np.logaddexp(log_evidence - log_evidence.max(), -_MAX_LOG_ODDS)
    single_scores, pair_scores = (
        log_evidence[: anchor_count * len(OFFSETS_DB)],
        log_evidence[anchor_count * len(OFFSETS_DB) :],
    )
    groups = [*zip(anchors.tolist()), *map(tuple, anchors[pairs].tolist())]
    scores = [*single_scores.reshape(anchor_count, -1), *pair_scores.reshape(len(pairs), -1)]
    return dict(zip(groups, scores, strict=True))
