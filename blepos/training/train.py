"""Chooses and runs a trainer: the one entry point for the CLI, the service and the API.

The trainers are imported lazily, because scikit-learn and SciPy take about 1 s to import.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from blepos.core.ids import normalize_anchor_id
from blepos.core.method import Model
from blepos.core.records import MotionEvent, ZoneInfo
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.methods.radio_map.model import RadioMapModel
from blepos.methods.zone_geometry import list_anchor_zones
from blepos.methods.zones.model import ZoneModel
from blepos.methods.zones.unsurveyed import build_unsurveyed_model
from blepos.storage.dataset import Dataset, LabelInterval, LabelSource, concatenate_datasets
from blepos.storage.model_file import read_model
from blepos.storage.site import read_site
from blepos.storage.survey.reader import require_coordinate_labels, require_zone_labels
from blepos.storage.survey.zones import normalize_zone_name
from blepos.storage.toml import suggest_name
from blepos.storage.training_result import TrainingResult
from blepos.training.inputs import TrainingObserver, TrainingRequest, read_dataset
from blepos.training.validation import Validation, validate_model
lazy from blepos.training.anchor_change.correction import correct_anchor_changes
lazy from blepos.training.anchor_change.vacated_zone import add_vacated_zone
lazy from blepos.training.labelling.inference import infer_labels
lazy from blepos.training.radio_map.train import train_radio_map, train_unsurveyed_map
lazy from blepos.training.radio_map.unlabelled.refine import refine_map
lazy from blepos.training.radio_map.zone_labels import describe_zone_labels, fit_zone_labels
lazy from blepos.training.zones.train import fit_zone_model, train_zone_model

_MAX_INCIDENTAL_POINTS = 2  # too few survey points to fit a radio map
_REJECTION_MESSAGE = "What daily life taught is left out: in a trial, {}."
_NO_SURVEY_MESSAGE = "With no survey the error cannot be measured. A survey makes it far smaller."


@dataclass
class TrainingJob:
    """A request with its inputs read, as a trainer receives it."""

    request: TrainingRequest
    site: Site
    dataset: Dataset | None
    observer: TrainingObserver
    reference: Model | None = None  # of `request.reference`

    def track_training[T](self, items: Sequence[T]) -> Iterable[T]:
        """Return an iterable over `items` that reports the progress of the training stage."""
        return self.observer.track_progress("Training", items)

    def select_survey(
        self, has_coordinates: bool, is_optional: bool, uses_other_labels: bool = False
    ) -> Dataset | None:
        """Return the segments with coordinates, or those with a zone, and report the skipped input.

        Raises InputError if all labels are of the other kind, unless `is_optional`. Those are
        reported as ignored, unless the trainer `uses_other_labels`.
        """
        if not (dataset := self.dataset):
            return None
        require_labels = require_coordinate_labels if has_coordinates else require_zone_labels
        survey, ignored = None, dataset.ignored
        if dataset.is_labelled.any():
            try:
                survey = require_labels(dataset, ", ".join(map(str, self.request.surveys)))
                ignored = survey.ignored
            except InputError as error:
                if not is_optional:
                    raise
                ignored = [*ignored, str(error).partition(";")[0]]
        ignored = dataset.ignored if uses_other_labels else ignored
        self.observer.report_skipped_input(ignored, dataset.dropped)
        if survey and has_coordinates and not self.request.site:
            raise InputError("--site: a survey with coordinates needs the site's file; give it")
        return survey

    def compare_with_reference(
        self, result: TrainingResult, model: Model, dataset: Dataset | None, supervised: Model
    ) -> None:
        """Record in `result` whether `model` is as good as the reference, if there is one."""
        if self.reference and dataset:
            regression = validate_model(
                model, self.reference, dataset, supervised
            ).find_regression()
            result.passed_comparison = not regression
            if regression:
                result.learning.append(
                    f"The model in use is better: with the new one, {regression}."
                )
            else:
                result.lines.append("It is at least as good as the model in use.")

    def add_inferred_labels(self, site: Site, dataset: Dataset) -> Dataset:
        """Return `dataset` with the labels from its answers and motion, and report those unused."""
        if not (dataset.answers or dataset.motion):
            return dataset
        labelled = infer_labels(site, dataset, self.request.seed)
        self.observer.report_skipped_input(labelled.ignored[len(dataset.ignored) :], Counter())
        return labelled


type Trainer = Callable[[TrainingJob], tuple[Model, TrainingResult]]


def train_model(
    request: TrainingRequest,
    observer: TrainingObserver | None = None,
    trainer: Trainer | None = None,
) -> tuple[Model, TrainingResult]:
    """Return the model that `request` describes, and the summary of its training.

    `trainer` replaces the trainer of `request.method`, for a method outside this package.
    """
    if not (request.surveys or request.site):
        raise InputError(
            "nothing to learn from; training learns from a survey, or from a --site that "
            "gives each anchor a zone, or an x and a y"
        )
    if (request.labels or request.motion) and not request.recordings:
        option = "--labels" if request.labels else "--motion"
        raise InputError(f"{option}: it describes a recording; give that with --learn")
    if request.method and not (trainer or request.method in TRAINERS):
        raise InputError(f"no method {request.method!r}; {suggest_name(request.method, TRAINERS)}")
    observer = observer or TrainingObserver()
    site = read_site(request.site) if request.site else Site("Home")
    reference = read_model(request.reference) if request.reference else None
    with suppress(ValueError):  # it does not match the site, and is compared as it was trained
        reference = reference.adapt_to_site(site) if reference and request.site else reference
    dataset = read_dataset(request, site, observer)
    offsets_db = dict.fromkeys(dataset.anchors, 0.0) | dataset.anchor_offsets_db if dataset else {}
    if reference:  # it is compared on the corrected readings
        remaining_db = {
            key: db - offsets_db.get(key, 0) for key, db in reference.stated_offsets_db.items()
        }
        reference = replace(reference, stated_offsets_db=remaining_db)
    job = TrainingJob(request, site, dataset, observer, reference)
    trainer = trainer or TRAINERS[request.method or select_default_method(site, job.dataset)]
    model, result = trainer(job)
    result.lines += [*result.learning, *(change.format_message(site) for change in result.changes)]
    # `site` is without the corrections for anchor changes.
    return replace(model, site=site, stated_offsets_db=offsets_db), result


def select_default_method(site: Site, dataset: Dataset | None) -> str:
    """Return the method that suits the labels of `dataset`, or else the anchors of `site`."""
    if not (dataset and (dataset.source == LabelSource.SURVEY).any()):
        labels: list[ZoneInfo | LabelInterval | MotionEvent]
        labels = [*dataset.zones, *dataset.answers, *dataset.motion] if dataset else []
        labelled_zones = {normalize_zone_name(label.zone) for label in labels if label.zone}
        if not _has_anchor_positions(site):
            return "zones" if labelled_zones or _has_anchor_zones(site) else "forest"
        # A radio map can learn only zones that have an outline or an anchor.
        anchor_zones = {normalize_zone_name(zone.zone) for zone in list_anchor_zones(site)}
        return "zones" if labelled_zones - anchor_zones and not site.zones else "forest"
    counts = dataset.count_readings() * (dataset.source == LabelSource.SURVEY)
    has_coordinates = ~np.isnan(dataset.points[:, 0])
    zone_only_count = counts[~has_coordinates].sum()
    if 2 * zone_only_count > counts.sum():
        return "zones"
    point_count = len(np.unique(dataset.points[has_coordinates], axis=0))
    has_zones = _has_anchor_zones(site) or bool(zone_only_count)
    return "zones" if has_zones and point_count <= _MAX_INCIDENTAL_POINTS else "forest"


def _has_anchor_zones(site: Site) -> bool:
    return any(anchor.zone for anchor in site.anchors.values())


def _has_anchor_positions(site: Site) -> bool:
    return sum(anchor.x is not None for anchor in site.anchors.values()) > 1


def _train_coordinates(job: TrainingJob) -> tuple[Model, TrainingResult]:
    """Return a radio map, refined with the unlabelled segments and corrected by the zone labels."""
    site, dataset, seed = job.site, job.dataset, job.request.seed
    survey = job.select_survey(
        has_coordinates=True, is_optional=_has_anchor_positions(site), uses_other_labels=True
    )
    unlabelled = dataset and dataset.select_unlabelled()
    zone_labels = dataset and _select_zone_only_labels(dataset)
    if corrected := unlabelled and correct_anchor_changes(site, survey, unlabelled):
        site, survey, unlabelled = corrected.site, corrected.survey, corrected.unlabelled
        zone_labels = zone_labels and corrected.apply_corrections(zone_labels)
    if survey:
        model, report = train_radio_map(site, survey, seed, job.track_training)
        metrics = report.point_count, report.mean_m, report.p95_m
        result = TrainingResult([*report.format_lines(job.site)], "coordinates", *metrics)
        result.worst_areas = report.worst_areas
    else:
        model, result = train_unsurveyed_map(site, seed), TrainingResult([_NO_SURVEY_MESSAGE])
    if dataset := _join_parts(survey, zone_labels, unlabelled):
        dataset = job.add_inferred_labels(site, dataset)
        zone_labels = _select_zone_only_labels(dataset)

    def apply_zone_labels(model: RadioMapModel) -> RadioMapModel:
        return fit_zone_labels(model, zone_labels, seed) if zone_labels else model

    final_model = supervised = apply_zone_labels(model)
    if zone_labels:
        result.lines += describe_zone_labels(model, zone_labels)
    if corrected and dataset:
        progress = partial(job.observer.track_progress, "Learning")
        refined = refine_map(model, corrected.unlabelled, zone_labels, seed, progress)
        result.learning = [*refined.format_lines()]
        if refined.is_improved:
            candidate = apply_zone_labels(refined.model)
            if regression := validate_model(candidate, supervised, dataset).find_regression():
                result.learning = [_REJECTION_MESSAGE.format(regression)]
            else:
                final_model = candidate
        result.learned = final_model is not supervised or _has_inferred_labels(dataset)
        result.changes = corrected.list_all_changes(final_model.anchors, model.anchors)
    job.compare_with_reference(result, final_model, dataset, supervised)
    return final_model, result


def _train_zones(job: TrainingJob) -> tuple[Model, TrainingResult]:
    """Return a model that gives zones and no coordinates."""
    site, seed = job.site, job.request.seed
    survey = job.select_survey(has_coordinates=False, is_optional=_has_anchor_zones(site))
    unlabelled = job.dataset and job.dataset.select_unlabelled()
    known_anchors = {normalize_anchor_id(id) for id, anchor in site.anchors.items() if anchor.zone}
    known_anchors.update(survey.list_detected_anchors() if survey else ())
    if corrected := unlabelled and correct_anchor_changes(
        site, survey, unlabelled, add_vacated_zone
    ):
        site, survey, unlabelled = corrected.site, corrected.survey, corrected.unlabelled
    if dataset := _join_parts(survey, unlabelled):
        dataset = job.add_inferred_labels(site, dataset)
    model, report = train_zone_model(site, dataset, seed, job.track_training)
    supervised, learning_lines, test_data = model, [*report.format_unlabelled_lines()], dataset
    is_learned = report.unlabelled_s is not None and bool(report.unlabelled_s.any())
    if dataset and not dataset.is_labelled.all():
        supervised = _fit_supervised_zones(site, dataset, seed)
        regression = validate_model(model, supervised, dataset).find_regression()
        if regression and (is_survey := dataset.source == LabelSource.SURVEY).any():
            # A model of a short survey alone overfits it, and so wins any test on that survey.
            regression = _validate_on_held_out_survey(site, dataset, seed).find_regression()
            test_data = dataset.select_segments(~is_survey)
        if regression:
            is_learned, learning_lines = False, [_REJECTION_MESSAGE.format(regression)]
            model, report = train_zone_model(site, dataset.select_zone_labelled(), seed)
    hit_rate = report.hit_rate and round(report.hit_rate, 3)
    result = TrainingResult([*report.format_lines()], "zones", hit_rate=hit_rate)
    if corrected and dataset:
        result.learned = is_learned or _has_inferred_labels(dataset)
        result.learning = learning_lines
        result.changes = corrected.list_all_changes(model.anchors, known_anchors)
    job.compare_with_reference(result, model, test_data, supervised)
    return model, result


def _fit_supervised_zones(site: Site, dataset: Dataset, seed: int) -> ZoneModel:
    """Return the zone model of `site` and of the labelled segments of `dataset` alone."""
    labelled = dataset.select_zone_labelled()
    return fit_zone_model(site, labelled, seed) if labelled else build_unsurveyed_model(site)


def _validate_on_held_out_survey(site: Site, dataset: Dataset, seed: int) -> Validation:
    """Compare training with and without unlabelled data, holding out half of the survey."""
    row = dataset.readings.row
    is_survey = (dataset.source == LabelSource.SURVEY)[row]
    mean_time = np.bincount(row, dataset.time) / dataset.count_readings()
    is_held_out = is_survey & (dataset.time > mean_time[row])
    training_data = dataset.select_readings(~is_held_out)
    return validate_model(
        fit_zone_model(site, training_data, seed),
        _fit_supervised_zones(site, training_data, seed),
        dataset.select_readings(is_held_out | ~is_survey),
    )


def _join_parts(*parts: Dataset | None) -> Dataset | None:
    return concatenate_datasets([*filter(None, parts)]) if any(parts) else None


def _has_inferred_labels(dataset: Dataset) -> bool:
    return bool(np.isin(dataset.source, [LabelSource.ANSWER, LabelSource.MOTION]).any())


def _select_zone_only_labels(dataset: Dataset) -> Dataset | None:
    is_zone_only = dataset.is_labelled & np.isnan(dataset.points[:, 0])
    return (
        dataset.select_segments(is_zone_only).select_zone_labelled() if is_zone_only.any() else None
    )


TRAINERS: frozendict[str, Trainer] = frozendict(forest=_train_coordinates, zones=_train_zones)
