"""The RSSI that the survey predicts for each anchor: the reference for residuals."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from blepos.core.site import Site
from blepos.methods.radio_map.fingerprint import Fingerprints
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M
from blepos.storage.dataset import Dataset
from blepos.training.radio_map.grid import build_surveyed_grid
from blepos.training.radio_map.map_fitter import MapFitter
from blepos.training.radio_map.path_loss import PathLoss
from blepos.training.radio_map.samples import preprocess_survey

_TARGET_CELL_COUNT = 4000
_MIN_STEP_M = 0.25
_FOLD_COUNT = 4


class SurveyedAnchor(NamedTuple):
    """An anchor that has readings in the survey."""

    name: str
    column: int  # index among the survey's anchors
    path_loss: PathLoss
    has_coordinates: bool  # if False, it is positioned at its RSSI peak


class ReferenceMap:
    """A radio map fitted to a survey. Its arrays have one column for each of `anchors`."""

    def __init__(self, site: Site, survey: Dataset) -> None:
        samples, _, noise_db = preprocess_survey(survey)
        self.anchors: list[SurveyedAnchor] = []
        self.inactive_anchors: list[str] = []
        for column, key in enumerate(survey.anchors):
            name, anchor = site.find_anchor(key)
            if not (detected := samples.fingerprints.weight[:, column] > 0).any():
                self.inactive_anchors.append(name)
                continue
            configured_path_loss = PathLoss.from_anchor(site, anchor)
            rssi_dbm = samples.fingerprints.rssi_dbm[detected, column]
            path_loss = configured_path_loss or PathLoss.from_measurements(
                site, samples.points[detected], rssi_dbm
            )
            self.anchors.append(
                SurveyedAnchor(name, column, path_loss, configured_path_loss is not None)
            )
        self.columns = [surveyed_anchor.column for surveyed_anchor in self.anchors]
        fingerprints = Fingerprints(*(array[:, self.columns] for array in samples.fingerprints))
        self.samples = replace(samples, fingerprints=fingerprints)
        self.min_rssi_dbm = survey.sensitivity_dbm

        floor_count = len(site.floor_names)
        box_m2 = floor_count * np.ptp(samples.points[:, :2], axis=0).prod()
        self._area = build_surveyed_grid(
            samples.points, floor_count, max(math.sqrt(box_m2 / _TARGET_CELL_COUNT), _MIN_STEP_M)
        )
        self._origin = np.array([*self._area.origin, 0])
        self.grid_cells, self.step_m = self._area.cells + self._origin, self._area.step_m
        fitter = MapFitter.from_samples(
            [surveyed_anchor.path_loss for surveyed_anchor in self.anchors], self.samples, noise_db
        )
        self.rssi_dbm = fitter.build_map(self.samples, self.grid_cells).rssi_dbm
        self._held_out_dbm = self._compute_held_out_rssi(fitter)

    def predict_rssi(self, points: np.ndarray) -> np.ndarray:
        """Return the held-out RSSI prediction at each of `points`, which are (x, y, floor
        index).
        """
        cell_indices = self._area.find_cells(points * (1, 1, FLOOR_SEPARATION_M) - self._origin)
        return np.asarray(self._held_out_dbm[cell_indices])

    def _compute_held_out_rssi(self, fitter: MapFitter) -> np.ndarray:
        """Return each cell's RSSI from a map fitted without the nearest survey point.

        A map fitted with that point would reproduce its fading and show no residual there.
        """
        points, point_index = np.unique(self.samples.points.round(1), axis=0, return_inverse=True)
        if len(points) < _FOLD_COUNT:
            return self.rssi_dbm
        fold = np.random.default_rng(0).permutation(len(points)) % _FOLD_COUNT
        cell_fold = fold[KDTree(points).query(self.grid_cells)[1]]
        rssi_dbm = np.empty_like(self.rssi_dbm)
        for fold_index in np.unique(cell_fold):
            training_samples, in_fold = (
                self.samples.select_rows(fold[point_index] != fold_index),
                cell_fold == fold_index,
            )
            rssi_dbm[in_fold] = fitter.build_map(
                training_samples, self.grid_cells[in_fold]
            ).rssi_dbm
        return rssi_dbm
