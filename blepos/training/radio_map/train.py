"""Trains a radio map model from a survey, or from the anchors' coordinates alone."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs
from threadpoolctl import threadpool_limits

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.methods.alignment import SiteTransform
from blepos.methods.radio_map.fingerprint import Fingerprints
from blepos.methods.radio_map.grid import Grid, Patches, find_strongest_anchors
from blepos.methods.radio_map.likelihood import DEFAULT_SENSITIVITY_DBM, RadioMap
from blepos.methods.radio_map.model import DEFAULT_TIME_CONSTANT_S, RadioMapModel
from blepos.methods.radio_map.moved_anchor import UNKNOWN_FEATURE_ERROR_DB
from blepos.methods.radio_map.reference_points import ReferencePointMatcher, ReferencePoints
from blepos.storage.dataset import Dataset
from blepos.training.forest import flatten_forest
from blepos.training.radio_map.cross_validation import (
    DEFAULT_RADIUS_SCALE,
    Progress,
    calibrate_radius_scale,
    cross_validate,
)
from blepos.training.radio_map.grid import (
    build_patches,
    build_surveyed_grid,
    build_unsurveyed_grid,
    compute_spacing_m,
)
from blepos.training.radio_map.label_checks import (
    check_anchor_units,
    check_survey_units,
    find_label_outliers,
)
from blepos.training.radio_map.map_fitter import MapFitter, RssiFit
from blepos.training.radio_map.path_loss import PathLoss, add_default_walls
from blepos.training.radio_map.position_forest import train_position_forest
from blepos.training.radio_map.report import (
    MapTrainingReport,
    MisplacedAnchor,
    UnsurveyedRegion,
    detect_misplaced_anchor,
)
from blepos.training.radio_map.samples import SurveySamples, ValidationSequences, preprocess_survey
from blepos.training.radio_map.surroundings import CellDistances, add_surroundings
from firmware_protocol import NOT_HEARD_DBM

MIN_SURVEY_POINTS = 3
_STEP_ERROR_RATIO = 0.4  # grid step / expected error; a finer grid only narrows the patches
_MIN_STEP_M, _MAX_STEP_M = 0.5, 2.0
_UNSURVEYED_NOISE_DB = 5.0
_MAX_SENSITIVITY_DBM = -90.0  # a survey with no weaker reading does not show the sensitivity
_MAX_TIME_CONSTANT_S = 20.0
_REFERENCE_VARIANCE_RATIO = 1.5  # noise / map error, at the default time constant
# Multi-antenna anchors give more information and cost more, so a patch uses fewer of them.
_PATCH_MULTI_ANTENNA_ANCHORS, _PATCH_SINGLE_ANTENNA_ANCHORS = 10, 24
_MATCH_MARGIN = 4.0  # log-odds above the best impostor score
_MIN_IMPOSTOR_SCORE = 12.0  # a small survey underestimates the best impostor score
_UNREACHABLE_THRESHOLD = 1e9


@dataclass(frozen=True)
class _Trainer:
    """State shared by the final model and the cross-validation models."""

    site: Site
    anchors: list[str]
    fitter: MapFitter
    grid: Grid
    distances: CellDistances
    patches: Patches
    time_constant_s: float
    seed: int

    def fit_model(self, samples: SurveySamples, rssi_fit: RssiFit | None = None) -> RadioMapModel:
        """Return a model of `samples` with no reference points and the default radius scale."""
        grid = self.grid
        radio = self.fitter.build_map(samples, grid.points, self.distances, rssi_fit)
        return RadioMapModel(
            site=self.site,
            anchors=self.anchors,
            grid=grid,
            reference_points=ReferencePoints(
                np.zeros((0, 3)), samples.fingerprints.cell_dbm[:0], _UNREACHABLE_THRESHOLD
            ),
            radius_scale=DEFAULT_RADIUS_SCALE,
            time_constant_s=self.time_constant_s,
            surveyed=bool(len(samples.points)),
            transform=SiteTransform.create_identity(len(self.site.floor_names)),
            **_derive_model_fields(grid, self.patches, radio, samples, self.seed),
        )


def train_radio_map(
    site: Site, survey: Dataset, seed: int = 0, progress: Progress = iter
) -> tuple[RadioMapModel, MapTrainingReport]:
    """Train a model on `survey`, and return it with its training report."""
    # One BLAS thread fixes the summation order, which makes training reproducible. joblib provides
    # the parallelism.
    with threadpool_limits(1, "blas"):
        return _train_radio_map(site, _drop_anchors_without_readings(survey), seed, progress)


def _train_radio_map(
    site: Site, survey: Dataset, seed: int, progress: Progress
) -> tuple[RadioMapModel, MapTrainingReport]:
    samples, sequences, noise_db = preprocess_survey(survey)
    check_survey_units(survey.points, samples)
    sensitivity_dbm = min(survey.sensitivity_dbm, _MAX_SENSITIVITY_DBM)

    def fit_map() -> tuple[MapFitter, RssiFit, list[MisplacedAnchor]]:
        if (point_count := samples.point_count) < MIN_SURVEY_POINTS:
            raise InputError(
                f"the survey has {point_count} of the {MIN_SURVEY_POINTS} points needed; add more"
            )
        path_losses, misplaced_anchors = _build_path_losses(site, survey.anchors, samples)
        fitter = MapFitter.from_samples(path_losses, samples, noise_db, sensitivity_dbm)
        return fitter, fitter.fit_rssi(samples), misplaced_anchors

    fitter, rssi_fit, misplaced_anchors = fit_map()
    if label_outliers := find_label_outliers(fitter, samples, rssi_fit.loo_residual_db):
        is_inlier = ~np.isin(
            np.arange(len(samples.points)), [outlier.sample_index for outlier in label_outliers]
        )
        samples, sequences = samples.select_rows(is_inlier), sequences.select_by_sample(is_inlier)
        fitter, rssi_fit, misplaced_anchors = fit_map()

    anchor_positions = np.array([path_loss.anchor_position for path_loss in fitter.path_losses])
    is_walking_survey = bool(samples.is_stationary.mean() < 0.5)
    grid = build_surveyed_grid(
        samples.points,
        len(site.floor_names),
        _choose_grid_step(rssi_fit, samples),
        is_walking_survey,
    )
    grid, distances = add_surroundings(grid, site, anchor_positions, samples.points)
    time_constant_s = _choose_time_constant(rssi_fit, samples, noise_db)
    trainer = _Trainer(
        site, survey.anchors, fitter, grid, distances, build_patches(grid), time_constant_s, seed
    )

    validation = cross_validate(trainer.fit_model, samples, sequences, seed, progress)
    scale, reference_points = (
        calibrate_radius_scale(validation, samples.point_count),
        _build_reference_points(samples, sequences, grid),
    )
    model = structs.replace(
        trainer.fit_model(samples, rssi_fit), reference_points=reference_points, radius_scale=scale
    )
    unsurveyed = UnsurveyedRegion.from_model(
        model, samples.points, np.vstack([anchor_positions, samples.points]), seed
    )
    return model, MapTrainingReport(
        model, samples.point_count, validation, unsurveyed, misplaced_anchors, label_outliers
    )


def train_unsurveyed_map(site: Site, seed: int = 0) -> RadioMapModel:
    """Return a path loss model from the anchor coordinates in `site`, without a survey."""
    walled_site = add_default_walls(site)
    configured = {
        normalize_anchor_id(id): PathLoss.from_anchor(walled_site, a)
        for id, a in site.anchors.items()
    }
    path_losses = {anchor: path_loss for anchor, path_loss in configured.items() if path_loss}
    if len(path_losses) < 2:
        raise InputError("with no survey, the site must give x and y for two anchors or more")
    anchor_positions = np.array([path_loss.anchor_position for path_loss in path_losses.values()])
    check_anchor_units(anchor_positions)
    empty_fingerprints = Fingerprints.from_totals(
        np.zeros((2, 1, len(path_losses), 4, 3), np.float32)
    ).select_rows(slice(0))
    samples = SurveySamples(
        np.zeros((0, 3)), np.zeros(0, int), np.zeros(0, bool), empty_fingerprints
    )
    fitter = MapFitter(
        list(path_losses.values()), _UNSURVEYED_NOISE_DB, np.zeros(1), DEFAULT_SENSITIVITY_DBM
    )
    step_m = float(np.clip(compute_spacing_m(anchor_positions) / 8, _MIN_STEP_M, 1.0))
    grid, distances = add_surroundings(
        build_unsurveyed_grid(site, anchor_positions, step_m),
        site,
        anchor_positions,
        samples.points,
    )
    trainer = _Trainer(
        site,
        [*path_losses],
        fitter,
        grid,
        distances,
        build_patches(grid),
        DEFAULT_TIME_CONSTANT_S,
        seed,
    )
    return trainer.fit_model(samples)


def replace_rssi_map(
    model: RadioMapModel,
    anchors: list[str],
    rssi_dbm: np.ndarray,
    error_db: np.ndarray,
    seed: int = 0,
) -> RadioMapModel:
    """Return `model` with a new `rssi_dbm` and `error_db` on the same grid.

    `anchors` lists the model's anchors, followed by any new ones.
    """
    padding = [(0, 0), (0, len(anchors) - len(model.anchors)), (0, 0), (0, 0)]
    feature_error_db = np.pad(
        model.radio.feature_error_db, padding[:2], constant_values=UNKNOWN_FEATURE_ERROR_DB
    )
    radio = structs.replace(
        model.radio,
        rssi_dbm=rssi_dbm.astype(np.float32),
        rssi_error_db=np.asarray(error_db, float),
        feature_db=np.pad(model.radio.feature_db, padding[:3]),
        feature_error_db=feature_error_db,
    )
    reference_points = structs.replace(
        model.reference_points, cell_dbm=np.pad(model.reference_points.cell_dbm, padding)
    )
    derived_fields = _derive_model_fields(model.grid, model.patches, radio, None, seed)
    return structs.replace(
        model, anchors=anchors, reference_points=reference_points, **derived_fields
    )


def _derive_model_fields(
    grid: Grid, patches: Patches, radio: RadioMap, samples: SurveySamples | None, seed: int
) -> dict[str, Any]:
    """Return the map `radio` and the model fields derived from it, as keyword arguments."""
    centres = grid.cells[radio.rssi_dbm.argmax(axis=0)].astype(np.float32)
    anchor_count = (
        _PATCH_MULTI_ANTENNA_ANCHORS
        if radio.feature_whitening.size
        else _PATCH_SINGLE_ANTENNA_ANCHORS
    )
    strongest_anchors = find_strongest_anchors(radio.rssi_dbm, patches.cells, anchor_count)
    return {
        "radio": radio,
        "centres": centres,
        "patches": structs.replace(patches, anchors=strongest_anchors),
        "forest": flatten_forest(train_position_forest(grid, radio, centres, samples, seed)),
    }


def _drop_anchors_without_readings(survey: Dataset) -> Dataset:
    """Return `survey` without the anchors that have no readings to fit a map to."""
    detected = np.zeros(len(survey.anchors), bool)
    detected[survey.readings.anchor] = True
    if detected.all():
        return survey
    anchor = (detected.cumsum(dtype=np.int16) - 1)[survey.readings.anchor]
    anchors = [
        key for key, is_detected in zip(survey.anchors, detected, strict=True) if is_detected
    ]
    return replace(survey, anchors=anchors, readings=survey.readings._replace(anchor=anchor))


def _build_path_losses(
    site: Site, anchors: list[str], samples: SurveySamples
) -> tuple[list[PathLoss], list[MisplacedAnchor]]:
    """Return each anchor's path loss model, and the misplaced anchors.

    The configured position is used unless it is missing or the RSSI clearly contradicts it.
    """
    path_losses, misplaced_anchors = [], []
    for anchor_index, key in enumerate(anchors):
        detected = samples.fingerprints.weight[:, anchor_index] > 0
        if not detected.any():  # its only readings were at label outliers
            detected[:] = True
        points, rssi_dbm = (
            samples.points[detected],
            samples.fingerprints.rssi_dbm[detected, anchor_index],
        )
        rssi_dbm = np.where(rssi_dbm < 0, rssi_dbm, NOT_HEARD_DBM)
        name, anchor = site.find_anchor(key)
        configured, fitted = (
            PathLoss.from_anchor(site, anchor),
            PathLoss.from_measurements(site, points, rssi_dbm),
        )
        if configured and (
            misplacement := detect_misplaced_anchor(name, configured, fitted, points, rssi_dbm)
        ):
            misplaced_anchors.append(misplacement)
            configured = None
        path_losses.append(configured or fitted)
    return path_losses, misplaced_anchors


def _choose_grid_step(rssi_fit: RssiFit, samples: SurveySamples) -> float:
    """Return a step in metres proportional to the Cramér–Rao bound 2 / √Σ (slope / error)²."""
    rows = slice(None, None, -(-len(samples.points) // 200))
    points, detected = samples.points[rows], samples.fingerprints.weight[rows] > 0
    offsets_m = np.array([[1, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]])
    neighbour_dbm = rssi_fit.predict_rssi((points + offsets_m[:, None]).reshape(-1, 3))
    forward_dbm, backward_dbm = neighbour_dbm.reshape(2, 2, *detected.shape)
    slopes = (forward_dbm - backward_dbm) / 2 / rssi_fit.error_db * detected
    # Use only the steepest direction: across a corridor there is no gradient, and none is needed.
    error_m = 2 / np.sqrt(np.median((slopes**2).sum(axis=(0, 2))) + 1e-6)
    return float(np.clip(error_m * _STEP_ERROR_RATIO, _MIN_STEP_M, _MAX_STEP_M))


def _choose_time_constant(rssi_fit: RssiFit, samples: SurveySamples, noise_db: float) -> float:
    """Return an averaging time in seconds that makes `noise_db` small relative to the map error."""
    cell_count = np.prod(samples.fingerprints.cell_dbm.shape[2:])
    ratio = noise_db**2 / cell_count / np.mean(rssi_fit.error_db**2)
    return float(
        np.clip(
            DEFAULT_TIME_CONSTANT_S * (ratio / _REFERENCE_VARIANCE_RATIO) ** 2,
            DEFAULT_TIME_CONSTANT_S,
            _MAX_TIME_CONSTANT_S,
        )
    )


def _build_reference_points(
    samples: SurveySamples, sequences: ValidationSequences, grid: Grid
) -> ReferencePoints:
    """Return the stationary survey points, with a match threshold above every impostor score."""
    stationary_samples, origin = samples.select_rows(samples.is_stationary), (*grid.origin, 0)
    reference_points = ReferencePoints(
        stationary_samples.points - origin,
        stationary_samples.fingerprints.cell_dbm.astype(np.float16),
        _UNREACHABLE_THRESHOLD,
    )
    matches = ReferencePointMatcher(reference_points).find_best_matches(
        sequences.fingerprints, range(len(sequences.points)), sequences.points - origin
    )
    impostor_scores = [score for _, score in matches.values()]
    threshold = max([*impostor_scores, _MIN_IMPOSTOR_SCORE]) + _MATCH_MARGIN
    return structs.replace(reference_points, threshold=threshold)
