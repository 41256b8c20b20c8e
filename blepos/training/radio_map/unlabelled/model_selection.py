"""Selects which anchors unlabelled data may update: none, the new ones, or all."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from blepos.training.anchor_change.segments import StationarySegments
from blepos.training.radio_map.unlabelled.mixture import MapPrior, MixtureFit, WeightedSegments

_FOLD_COUNT, _BLOCK_COUNT = 3, 12
_MIN_Z_SCORE = 2.0  # of the improvement in held-out log-likelihood
_MIN_IMPROVEMENT = 0.15  # in held-out log-likelihood per position
_MAX_SURVEY_ERROR_RATIO = 1.05  # position error on the surveyed map, after / before
_READINGS_PER_SEGMENT = 20

Progress = Callable[[range], Iterable[int]]


def select_validated_fit(
    map_prior: MapPrior,
    data: WeightedSegments,
    existing_count: int,
    has_survey: bool,
    progress: Progress,
) -> MixtureFit | None:
    """Return the fit that cross-validation selects, or None if no update is an improvement.

    More anchors are updated only if that raises the held-out likelihood of `data`. The first
    `existing_count` anchors are those of the current model.
    """
    anchor_count, weight = len(map_prior.basis), data.weight
    # The baseline gives each new anchor a constant RSSI, which carries no position information.
    flat_dbm = map_prior.base_dbm.copy()
    flat_dbm[:, existing_count:] = map_prior.prior @ flat_dbm[:, existing_count:]
    candidates = [(map_prior._replace(base_dbm=flat_dbm), range(0))]
    candidates += [
        (map_prior, range(first_anchor, anchor_count))
        for first_anchor in (existing_count, 0)
        if first_anchor < anchor_count
    ]

    block = np.minimum(weight.cumsum() * _BLOCK_COUNT // weight.sum(), _BLOCK_COUNT - 1).astype(int)
    scores = np.zeros((len(candidates), len(weight)))
    for fold in progress(range(_FOLD_COUNT)):
        held_out = block % _FOLD_COUNT == fold
        for score, (initial_prior, free_anchors) in zip(scores, candidates, strict=True):
            fit = MixtureFit.from_data(
                initial_prior, data._replace(weight=weight * ~held_out), free_anchors
            )
            score[held_out] = fit.compute_log_likelihood(data.select_rows(held_out))

    best_fit, best_score = None, scores[0]
    for score, (_, free_anchors) in zip(scores[1:], candidates[1:], strict=True):
        # A new anchor affects only the segments since its installation.
        test_weight = weight * data.segments.detected[:, free_anchors].any(axis=1)
        mean_improvement = np.average(improvement := score - best_score, weights=test_weight)
        standard_error = np.sqrt(
            np.average((improvement - mean_improvement) ** 2, weights=test_weight)
            / test_weight.sum()
        )
        if mean_improvement > max(_MIN_Z_SCORE * standard_error, _MIN_IMPROVEMENT):
            fit = MixtureFit.from_data(map_prior, data, free_anchors)
            if not has_survey or _is_consistent_with_survey(fit, existing_count):
                best_fit, best_score = fit, score
    return best_fit


def _is_consistent_with_survey(fit: MixtureFit, existing_count: int) -> bool:
    """Return whether `fit` still assigns the surveyed RSSI vectors to their own positions.

    A spatially warped map explains unlabelled data equally well, so only the survey can reveal the
    warp.
    """
    map_prior, zeros = fit.map_prior, np.zeros(len(fit.rssi_dbm), int)
    segments = StationarySegments(
        map_prior.base_dbm, np.full(map_prior.base_dbm.shape, _READINGS_PER_SEGMENT), zeros, zeros
    )
    survey_data = WeightedSegments(
        segments.mask_anchors(range(existing_count, len(map_prior.basis))), zeros, zeros
    )
    baseline = MixtureFit.from_prior(map_prior)
    # A common offset on all anchors is equivalent to a tag gain, so remove it.
    rssi_dbm = fit.rssi_dbm - map_prior.prior @ (fit.rssi_dbm - map_prior.base_dbm)[
        :, :existing_count
    ].mean(1)
    responsibilities = (
        candidate.compute_posterior(survey_data).responsibility
        for candidate in (baseline, replace(baseline, rssi_dbm=rssi_dbm))
    )
    distance_m = cdist(map_prior.cell_points, map_prior.cell_points)
    before_m, after_m = (
        map_prior.prior @ ((s * distance_m).sum(1) / s.sum(1)) for s in responsibilities
    )
    return bool(after_m <= _MAX_SURVEY_ERROR_RATIO * before_m)
