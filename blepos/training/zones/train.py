"""Trains a zone model from the anchors' zones and any mix of labelled and unlabelled readings."""

from collections.abc import Callable, Iterable
from itertools import compress

import numpy as np

from blepos.core.site import Site
from blepos.methods.zones.model import ZoneModel
from blepos.methods.zones.unsurveyed import build_unsurveyed_model
from blepos.storage.dataset import Dataset, LabelSource
from blepos.training.zones.components import ComponentFitter
from blepos.training.zones.cross_validation import (
    FOLD_COUNT,
    add_stationary_noise,
    compute_confusion,
    split_fold,
)
from blepos.training.zones.fit import fit_samples
from blepos.training.zones.prepare import prepare_training
from blepos.training.zones.report import ZoneTrainingReport


def fit_zone_model(site: Site, dataset: Dataset, seed: int = 0) -> ZoneModel:
    """Return the model that `train_zone_model` gives, without the cross-validation."""
    return fit_samples(*prepare_training(site, dataset), seed)[0]


def train_zone_model(
    site: Site,
    dataset: Dataset | None,
    seed: int = 0,
    progress: Callable[[range], Iterable[int]] = iter,
) -> tuple[ZoneModel, ZoneTrainingReport]:
    """Return a model of `site` that is fitted to all of `dataset`, and its training report.

    `progress` wraps the range of cross-validation folds.
    """
    if dataset is None:
        model = build_unsurveyed_model(site)
        return model, ZoneTrainingReport(model)
    base_model, samples = prepare_training(site, dataset)
    model, assignment = fit_samples(base_model, samples, seed)
    absent_anchors = [*compress(model.anchors, (samples.steps.liveness < 0).all(axis=0))]
    report, zone_count = ZoneTrainingReport(model, absent_anchors), len(model.zones)
    # Inferred labels come from the readings themselves, so testing on them would be circular.
    is_testable = np.isin(samples.steps.label_source, [LabelSource.SURVEY, LabelSource.CORRECTION])
    is_testable &= samples.steps.label_weight != 0
    if not is_testable.all():
        rows = ~is_testable & (assignment.weight > 0)  # unlabelled, or with an inferred label
        report.unlabelled_s = np.bincount(
            assignment.zone_index[rows], samples.duration_s[rows], zone_count
        )
    if not is_testable.any():
        return model, report

    fitter, rng = ComponentFitter(samples, seed), np.random.default_rng(seed)
    confusion_s, stationary_confusion_s = np.zeros((2, zone_count, zone_count + 1))
    for fold in progress(range(FOLD_COUNT)):
        is_training, test_samples = split_fold(samples, is_testable, fold)
        fold_assignment = assignment._replace(weight=assignment.weight * is_training)
        fold_model = fitter.fit_components(model, fold_assignment)
        confusion_s += compute_confusion(fold_model, test_samples)
        stationary_samples = add_stationary_noise(test_samples, rng)
        stationary_confusion_s += compute_confusion(fold_model, stationary_samples)
    report.confusion_s, report.stationary_confusion_s = confusion_s, stationary_confusion_s
    return model, report
