"""Scores zone models on labelled steps that were left out of their training."""

import numpy as np
from msgspec import structs

from blepos.methods.zones.estimator import ZoneEstimator
from blepos.methods.zones.model import ZoneModel
from blepos.methods.zones.selection import ZoneSelection
from blepos.training.zones.samples import Samples
from blepos.training.zones.smoothing import infer_zones

FOLD_COUNT = 4

_HOLD_OUT_GAP_S = 15.0  # ESPresense's averaging window; closer steps share packets
_MAX_TEST_STEPS = 6000  # in each fold
_WARM_UP_STEPS = 40
_STATIONARY_STD_DB = 3.0  # of the shadowing and fading that a tag keeps while it does not move


def split_fold(samples: Samples, is_testable: np.ndarray, fold: int) -> tuple[np.ndarray, Samples]:
    """Return a mask of the `samples` that may be trained on in `fold`, and its test samples.

    The test set has one contiguous part of each zone's `is_testable` steps, with a gap around it.
    """
    steps, is_training, is_test = (
        samples.steps,
        np.ones_like(is_testable),
        np.zeros_like(is_testable),
    )
    run, zones = (steps.elapsed_s == np.inf).cumsum(), np.unique(steps.zone_index[is_testable])
    for zone in zones:
        (rows,) = (is_testable & (steps.zone_index == zone)).nonzero()
        test_rows = np.array_split(rows, FOLD_COUNT)[fold]
        is_excluded = np.isin(rows, test_rows)
        gap_s = min(_HOLD_OUT_GAP_S, samples.duration_s[rows].sum() / FOLD_COUNT)
        for end in [*test_rows[:1], *test_rows[-1:]]:
            is_close = abs(steps.time[rows] - steps.time[end]) < gap_s
            is_excluded |= is_close & (run[rows] == run[end])
        if len(test_rows) and not is_excluded.all():  # a zone too short to test stays in training
            is_training[rows[is_excluded]] = False
            is_test[test_rows[: _MAX_TEST_STEPS // len(zones)]] = True
    # The steps before each part warm up the filter, but are not scored.
    (rows,) = np.convolve(is_test, np.ones(_WARM_UP_STEPS))[_WARM_UP_STEPS - 1 :].nonzero()
    test_samples = samples[rows]
    test_samples.steps.label_weight *= is_test[rows]
    test_samples.steps.elapsed_s[np.diff(rows, prepend=-2) > 1] = np.inf
    return is_training, test_samples


def add_stationary_noise(samples: Samples, rng: np.random.Generator) -> Samples:
    """Return `samples` with a random offset of each anchor's RSSI, constant during each visit."""
    steps = samples.steps
    is_new_visit = (steps.elapsed_s == np.inf) | (np.diff(steps.zone_index, prepend=0) != 0)
    shape = np.count_nonzero(is_new_visit) + 1, steps.liveness.shape[1]
    noise_db = rng.normal(0, _STATIONARY_STD_DB, shape)[is_new_visit.cumsum()]
    links = structs.replace(samples.links, rssi_dbm=samples.links.rssi_dbm + noise_db)
    return structs.replace(samples, links=links)


def compute_confusion(model: ZoneModel, samples: Samples) -> np.ndarray:
    """Return the labelled seconds of `samples` by true zone and published zone, then elsewhere."""
    confusion_s = np.zeros((len(model.zones), len(model.zones) + 1))
    steps, is_labelled = samples.steps, samples.steps.label_weight > 0
    if not is_labelled.any():
        return confusion_s
    estimator, selection, published = ZoneEstimator(model), ZoneSelection(), []
    scores = infer_zones(estimator, samples, smooth=False).zone_scores
    columns = scores.tolist(), steps.elapsed_s.tolist(), steps.step_s[:, 0].tolist()
    for zone_scores, elapsed_s, step_s in zip(*columns, strict=True):
        selection = ZoneSelection() if elapsed_s == np.inf else selection
        estimator.selector.select_zone(selection, zone_scores, step_s)
        published.append(selection.zone_index)
    cells = steps.zone_index[is_labelled], np.array(published)[is_labelled]
    np.add.at(confusion_s, cells, samples.duration_s[is_labelled])
    return confusion_s


def compute_hit_rates(confusion_s: np.ndarray) -> tuple[float, float]:
    """Return the overall hit rate of `confusion_s`, and the mean over its tested zones."""
    correct_s: np.ndarray = confusion_s.diagonal()
    total_s: np.ndarray = confusion_s.sum(axis=1)
    is_tested: np.ndarray = total_s > 0
    zone_hit_rates: np.ndarray = correct_s[is_tested] / total_s[is_tested]
    return float(correct_s.sum() / total_s.sum()), float(zone_hit_rates.mean())
