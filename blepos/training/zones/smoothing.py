"""Runs the served filter over samples, forwards and then backwards."""

from typing import NamedTuple

import numpy as np

from blepos.methods.zones.estimator import ZoneEstimator
from blepos.training.zones.samples import Samples, iterate_runs

_MAX_BELIEF_COUNT = 4_000_000  # steps × components that are processed at once


class Posterior(NamedTuple):
    """One row per step."""

    zone_scores: np.ndarray  # steps × (zones, then outside)
    gain_db: np.ndarray  # the filter's estimate of the tag's gain offset


def infer_zones(estimator: ZoneEstimator, samples: Samples, smooth: bool = True) -> Posterior:
    """Return the posterior of each of `samples`; with `smooth`, given the later steps as well."""
    step_count = len(samples.duration_s)
    if not estimator.filter:
        return Posterior(samples.proximity, np.zeros(step_count))
    chunk_size = _MAX_BELIEF_COUNT // len(estimator.components)
    chunks = (samples[start : start + chunk_size] for start in range(0, step_count, chunk_size))
    posteriors = [_infer_chunk(estimator, chunk, smooth) for chunk in chunks]
    return Posterior(*map(np.concatenate, zip(*posteriors, strict=True)))


def _infer_chunk(estimator: ZoneEstimator, samples: Samples, smooth: bool) -> Posterior:
    assert estimator.filter
    step_s, batches = samples.steps.step_s, [*iterate_runs(samples.steps.elapsed_s)]
    states = estimator.filter.create_state()[np.zeros(len(batches[0]), np.intp)]
    belief = np.empty((len(step_s), len(estimator.components)), np.float32)
    gain_db = np.empty(len(step_s))
    for batch in batches:
        for start in range(0, len(batch), estimator.max_batch_size):
            rows = batch[start : start + estimator.max_batch_size]
            state, liveness = states[start : start + len(rows)], samples.steps.liveness[rows]
            proximity = samples.proximity[rows] if estimator.has_proximity else None
            estimator.filter.update(
                state,
                step_s[rows],
                samples.innovation[rows],
                samples.links[rows],
                liveness,
                proximity,
            )
            belief[rows], gain_db[rows] = state.belief, np.vecdot(state.belief, state.gain_db)
    for batch in batches[:0:-1] if smooth else ():
        for start in range(0, len(batch), estimator.max_batch_size):
            rows = batch[start : start + estimator.max_batch_size]
            belief[rows - 1] = estimator.filter.smooth_belief(
                belief[rows - 1], belief[rows], step_s[rows] * samples.innovation[rows]
            )
    proximity = samples.proximity if estimator.has_proximity else None
    return Posterior(estimator.compute_zone_scores(belief, proximity), gain_db)
