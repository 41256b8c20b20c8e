"""Refines a model with unlabelled data, or returns it unchanged if that is no improvement."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import structs
from threadpoolctl import threadpool_limits

from blepos.methods.radio_map.grid import get_floor_indices
from blepos.methods.radio_map.model import RadioMapModel
from blepos.storage.dataset import Dataset
from blepos.training.anchor_change.segments import StationarySegments
from blepos.training.radio_map.geometry import is_in_zone
from blepos.training.radio_map.path_loss import PathLoss
from blepos.training.radio_map.train import replace_rssi_map
from blepos.training.radio_map.unlabelled.basis import CorrectionBasis
from blepos.training.radio_map.unlabelled.mixture import MapPrior, MixtureFit, WeightedSegments
from blepos.training.radio_map.unlabelled.model_selection import Progress, select_validated_fit

MIN_POSITIONS = 15  # distinct positions required in the data, and for each new anchor
_MIN_ANCHORS = 3  # per segment: any two RSSI values fit some position, and are uninformative
_MAX_POSITIONS_PER_ANCHOR = 20  # further segments repeat the same shadowing
_MAX_CELLS = 1000
_MAX_LABELLED_SEGMENTS, _LABELLED_WEIGHT = 200, 3.0  # for segments with a zone label
_UNKNOWN_ANCHOR_ERROR_DB = 30.0
_GAIN_STD_DB = 3.0  # of a new tag, about the gain of the training tags
_PATH_LOSS_ERROR_DB = 5.0


@dataclass(frozen=True)
class RefinementResult:
    """The model after refinement, which is the original one unless `is_improved`."""

    model: RadioMapModel
    position_count: int
    is_improved: bool

    def format_lines(self) -> Iterator[str]:
        coverage = f"about {self.position_count} different places"
        if self.is_improved:
            yield f"It has learned from daily life at {coverage}."
        elif self.position_count < MIN_POSITIONS:
            yield f"Daily life shows {coverage}, too few to learn from. Carry a tag about more."
        else:
            yield f"Daily life at {coverage} gave no better map, so none of it is used."


class _InitialState(NamedTuple):
    """The starting point of the fit. `anchors` has the model's anchors, then the new ones."""

    anchors: list[str]
    rssi_dbm: np.ndarray  # on all grid cells of the model
    bases: list[CorrectionBasis]
    map_prior: MapPrior  # on at most `_MAX_CELLS` grid cells


def refine_map(
    model: RadioMapModel,
    unlabelled: Dataset,
    zone_survey: Dataset | None = None,
    seed: int = 0,
    progress: Progress = iter,
) -> RefinementResult:
    """Refine `model` with `unlabelled` data.

    `zone_survey` holds readings with a known zone but no coordinates, such as corrections.
    """
    with threadpool_limits(1, "blas"):  # a fixed summation order, for reproducibility
        anchors, data = _build_training_data(model, unlabelled, zone_survey)
        if (position_count := round(data.weight[data.zone == 0].sum())) < MIN_POSITIONS:
            return RefinementResult(model, position_count, is_improved=False)
        max_positions = _MAX_POSITIONS_PER_ANCHOR * len(anchors)
        data = data._replace(weight=data.weight * min(max_positions / position_count, 1))
        initial = _build_initial_state(model, anchors, data)
        existing_count = len(model.anchors)
        if not (
            fit := select_validated_fit(
                initial.map_prior, data, existing_count, model.has_survey, progress
            )
        ):
            return RefinementResult(model, position_count, is_improved=False)
        rssi_dbm, error_db = initial.rssi_dbm.copy(), fit.error_db
        for anchor, coefficients in fit.coefficients.items():
            rssi_dbm[:, anchor] += (
                initial.bases[anchor].build_design_matrix(model.grid.points) @ coefficients
            )
        if model.has_survey:  # keep the errors that were measured at true positions
            error_db[:existing_count] = model.radio.rssi_error_db
        else:
            gain_db = fit.gain_db[data.segments.tag]
            rssi_dbm += (mean_gain_db := np.average(gain_db, weights=data.weight))
            gain_variance = np.average((gain_db - mean_gain_db) ** 2, weights=data.weight)
            radio = structs.replace(
                model.radio,
                gain_std_db=float(np.sqrt(gain_variance + _GAIN_STD_DB**2)),
                sensitivity_dbm=float(unlabelled.readings.rssi_dbm.min()),
                # With one antenna, the fitted errors already include fading.
                fading_db=model.radio.fading_db * bool(unlabelled.readings.antenna.any()),
            )
            model = structs.replace(model, radio=radio)
        return RefinementResult(
            replace_rssi_map(model, anchors, rssi_dbm, error_db, seed=seed), position_count, True
        )


def _build_training_data(
    model: RadioMapModel, unlabelled: Dataset, zone_survey: Dataset | None
) -> tuple[list[str], WeightedSegments]:
    """Return the anchor keys, including new ones, and the weighted segments to fit."""
    segments = StationarySegments.from_unlabelled(unlabelled)
    is_existing = np.isin(unlabelled.anchors, model.anchors)
    min_anchors = min(_MIN_ANCHORS, len(model.anchors))
    segments = segments.select_rows(
        segments.detected[:, is_existing].sum(axis=1) >= min_anchors
    ).subsample_rows()
    weight = segments.compute_weights()
    is_new = ~is_existing & (weight @ segments.detected >= MIN_POSITIONS)
    anchors = [*model.anchors, *np.array(unlabelled.anchors)[is_new].tolist()]
    data = WeightedSegments(
        segments.reindex_anchors(anchors, unlabelled.anchors), weight, np.zeros(len(weight), int)
    )
    if not zone_survey:
        return anchors, data
    labelled_segments = StationarySegments.from_readings(
        zone_survey.readings,
        zone_survey.time,
        np.arange(len(zone_survey.zone_index)),
        len(zone_survey.anchors),
    )
    zone_rows = {name: row for row, name in enumerate(model.site.zones, start=1)}
    zone = np.array([zone_rows.get(zone_info.zone, 0) for zone_info in zone_survey.zones])[
        zone_survey.zone_index
    ]
    labelled_segments = labelled_segments.select_rows(zone[labelled_segments.tag] > 0).select_rows(
        slice(-_MAX_LABELLED_SEGMENTS, None)
    )
    reindexed_segments = labelled_segments.reindex_anchors(anchors, zone_survey.anchors)._replace(
        tag=0 * labelled_segments.tag + unlabelled.tag.max() + 1
    )
    return anchors, WeightedSegments(
        data.segments.append_rows(reindexed_segments),
        np.r_[weight, _LABELLED_WEIGHT * labelled_segments.compute_weights()],
        np.r_[data.zone, zone[labelled_segments.tag]],
    )


def _build_initial_state(
    model: RadioMapModel, anchors: list[str], data: WeightedSegments
) -> _InitialState:
    """Return the initial map and each anchor's correction basis, locating any new `anchors`."""
    site, points, existing_count = model.site, model.grid.points, len(model.anchors)
    grid = model.grid  # the surroundings are too uncertain to refine, and are excluded
    selected, prior = _coarsen_grid(
        points[grid.surveyed_mask], grid.prior[grid.surveyed_mask], grid.step_m
    )
    cell_points = points[selected]
    inside = (is_in_zone(site, zone, cell_points) for zone in site.zones.values())
    padding = 0, len(anchors) - existing_count
    rssi_dbm = np.pad(model.radio.rssi_dbm.astype(float), [(0, 0), padding], "edge")
    error_db = np.pad(model.radio.rssi_error_db, padding, constant_values=_UNKNOWN_ANCHOR_ERROR_DB)
    map_prior = MapPrior(
        cell_points, rssi_dbm[selected], error_db, prior, [], np.array([prior > 0, *inside])
    )

    path_losses = [PathLoss.from_anchor(site, site.find_anchor(key)[1]) for key in anchors]
    if len(anchors) > existing_count:
        # Initialise each new anchor from the positions that the existing anchors give its segments.
        segments = data.segments
        existing_data = data._replace(
            segments=segments.mask_anchors(range(existing_count, len(anchors)))
        )
        fit = MixtureFit.from_data(map_prior, existing_data, ())
        responsibility = fit.compute_posterior(existing_data).responsibility
        for anchor in range(existing_count, len(anchors)):
            rows = segments.detected[:, anchor] & (
                responsibility.sum(axis=1) >= np.median(responsibility.sum(axis=1)) / 2
            )
            measured_dbm = (segments.rssi_dbm[:, anchor] - fit.gain_db[segments.tag])[rows]
            if rows.any():
                positions = cell_points[responsibility[rows].argmax(axis=1)]
                path_loss = path_losses[anchor] = path_losses[anchor] or PathLoss.from_measurements(
                    site, positions, measured_dbm
                )
                offset_db = np.mean(measured_dbm - path_loss.predict_rssi(positions)[0])
                rssi_dbm[:, anchor] = path_loss.predict_rssi(points)[0] + offset_db
                error_db[anchor] = _PATH_LOSS_ERROR_DB
    if model.has_survey:
        path_losses[:existing_count] = [None] * existing_count
    bases = [
        CorrectionBasis.from_map(
            cell_points,
            rssi_dbm[selected, anchor],
            path_loss,
            is_new_anchor=anchor >= existing_count,
        )
        for anchor, path_loss in enumerate(path_losses)
    ]
    map_prior = map_prior._replace(
        base_dbm=rssi_dbm[selected], basis=[b.build_design_matrix(cell_points) for b in bases]
    )
    return _InitialState(anchors, rssi_dbm, bases, map_prior)


def _coarsen_grid(
    points: np.ndarray, prior: np.ndarray, step_m: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of one of `points` per coarse grid cell, and each cell's normalised
    prior.
    """
    while True:
        cells = np.c_[np.rint((points[:, :2] - points[0, :2]) / step_m), get_floor_indices(points)]
        _, selected, cell = np.unique(cells, axis=0, return_index=True, return_inverse=True)
        if len(selected) <= _MAX_CELLS:
            return selected, np.bincount(cell, prior) / prior.sum()
        step_m *= 1.2
