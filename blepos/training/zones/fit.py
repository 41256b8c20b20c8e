"""Fits a zone model to any mix of labelled and unlabelled steps, by self-training."""

import numpy as np
from msgspec import structs
from scipy.special import logsumexp

from blepos.estimation.gain import estimate_gains_db
from blepos.methods.zones.estimator import ZoneEstimator, ZoneParameters
from blepos.methods.zones.links import LinkObservations
from blepos.methods.zones.model import ZoneModel
from blepos.methods.zones.observation import ObservationModel
from blepos.training.zones.components import ComponentFitter, ZoneAssignment
from blepos.training.zones.samples import Samples
from blepos.training.zones.smoothing import infer_zones
from blepos.training.zones.steps import RecordedSteps

_ITERATION_COUNT = 4  # of pseudo-labelling and fitting
_SEARCHED_GAINS_DB = np.arange(-15, 16, 3)
_SEARCH_STEP_COUNT = 100  # of each tag
_SEARCH_PENALTY_PER_DB2 = 0.002  # per step, so that a tag that shows nothing has no gain offset


def fit_samples(
    base: ZoneModel, samples: Samples, seed: int = 0
) -> tuple[ZoneModel, ZoneAssignment]:
    """Return `base` with components fitted to `samples`, and the zones that it was fitted to.

    The labelled steps are fitted first; with none, proximity is the first model. Then, repeatedly,
    the model assigns a zone to each unlabelled step and is fitted again. Labels never change.
    """
    steps, fitter = samples.steps, ComponentFitter(samples, seed)
    is_labelled, zone_count = steps.label_weight > 0, len(base.zones)
    labelled_s = np.bincount(
        steps.zone_index[is_labelled],
        (steps.label_weight * samples.duration_s)[is_labelled],
        zone_count,
    )
    model = structs.replace(base, labelled_s=labelled_s.astype(float))
    assignment = ZoneAssignment(steps.zone_index, steps.label_weight, np.zeros(len(is_labelled)))
    for iteration in range(1 if is_labelled.all() else 1 + _ITERATION_COUNT):
        if iteration == 1 and model.components:
            assignment = assignment._replace(gain_db=_search_gains_db(model, samples))
        if iteration:
            assignment = _assign_zones(ZoneEstimator(model), samples, assignment)
        if assignment.weight.any():
            model = fitter.fit_components(model, assignment)
    return model, assignment


def _assign_zones(
    estimator: ZoneEstimator, samples: Samples, previous: ZoneAssignment
) -> ZoneAssignment:
    """Return the labels of `samples`, and the estimator's zones for the steps that have none."""
    steps, is_labelled = samples.steps, samples.steps.label_weight > 0
    links = _mask_unfitted_anchors(samples, previous.weight > 0)
    links.rssi_dbm = links.rssi_dbm - previous.gain_db[:, None].astype(np.float32)
    scores, residual_db = infer_zones(estimator, structs.replace(samples, links=links))
    zone_index = scores.argmax(axis=1)
    weight = scores.max(axis=1) ** 2 * (zone_index < scores.shape[1] - 1)
    tag = _number_tags(steps)
    tag_db = estimate_gains_db(tag, weight * residual_db, weight, prior_weight=1)
    gain_db = previous.gain_db + tag_db[tag]
    gain_db -= gain_db[is_labelled].mean() if is_labelled.any() else gain_db.mean()
    return ZoneAssignment(
        np.where(is_labelled, steps.zone_index, zone_index),
        np.where(is_labelled, steps.label_weight, weight),
        gain_db,
    )


def _search_gains_db(model: ZoneModel, samples: Samples) -> np.ndarray:
    """Return each step's most likely tag gain under `model`, or 0 for a tag that has labels.

    The filter alone may settle on a wrong gain, at which one zone resembles another.
    """
    tag, is_labelled = _number_tags(samples.steps), samples.steps.label_weight > 0
    observation = ObservationModel(model.components, ZoneParameters().observation)
    all_links, gain_db = _mask_unfitted_anchors(samples, is_labelled), np.zeros(len(tag))
    ones = np.ones((_SEARCH_STEP_COUNT, len(model.components)), np.float32)
    for tag_index in np.setdiff1d(tag, tag[is_labelled]):
        (rows,) = (tag == tag_index).nonzero()
        # Steps are drawn by innovation, so that the tag's longest stay does not decide.
        cumulative = samples.innovation[rows, 0].cumsum()
        quantiles = np.linspace(0, cumulative[-1], _SEARCH_STEP_COUNT, endpoint=False)
        links = all_links[rows[cumulative.searchsorted(quantiles)]]
        links.rssi_weight = np.ceil(links.rssi_weight)
        links.hits = links.misses = zeros = np.zeros_like(links.hits)
        scores = -_SEARCH_PENALTY_PER_DB2 * _SEARCHED_GAINS_DB**2
        for index, trial_db in enumerate(_SEARCHED_GAINS_DB.tolist()):
            likelihood = observation.compute_likelihood(links, None, ones * trial_db, ones, zeros)
            scores[index] += logsumexp(likelihood.log_likelihood, 1, model.components.weight).mean()
        gain_db[rows] = _SEARCHED_GAINS_DB[scores.argmax()]
    return gain_db


def _mask_unfitted_anchors(samples: Samples, is_fitted: np.ndarray) -> LinkObservations:
    """Return the links of `samples`, less the RSSI of anchors absent from the `is_fitted` steps.

    The model knows nothing of their RSSI, which would only bias the tags' gains.
    """
    is_present = (samples.steps.liveness[is_fitted] >= 0).any(axis=0)
    return structs.replace(samples.links, rssi_weight=samples.links.rssi_weight * is_present)


def _number_tags(steps: RecordedSteps) -> np.ndarray:
    """Return each step's index of a gain. A tag is held differently in a survey, so it has two."""
    tag: np.ndarray = 2 * steps.tag + steps.is_survey
    return tag
