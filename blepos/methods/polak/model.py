"""Polak et al. (2021): a random forest classifies two advertisements by survey point."""

import math
from typing import ClassVar, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from blepos.core.assembly import MIN_ADVERTISING_INTERVAL_S
from blepos.core.method import (
    Model,
)
from blepos.core.readings import Readings
from blepos.core.records import ZoneInfo
from blepos.core.site import Site
from blepos.methods.alignment import align_sites, format_moved_anchors_error
from blepos.methods.forest import Forest
from blepos.methods.zone_geometry import list_anchor_zones
from firmware_protocol import NOT_HEARD_DBM

CHANNEL_COUNT = 3
PAIR_WINDOW_S = 2.0  # older reports count as missed detections
_RADIUS_COVERAGE = 0.95
MIN_RADIUS_M = 0.2


class FeatureSelector(Struct, frozen=True):
    """Selects the RSSI values of an advertisement pair that the classifier uses."""

    cells: np.ndarray  # indices into anchors × channels that the survey detected
    complete_only: bool  # the paper discards a sample that lacks any of them

    def extract_features(self, pairs_dbm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the usable rows of `pairs_dbm`, and their features."""
        features = pairs_dbm[:, self.cells]
        detected = features > NOT_HEARD_DBM
        rows = np.flatnonzero(detected.all(axis=1) if self.complete_only else detected.any(axis=1))
        return rows, features[rows]


class PolakModel(Model, frozen=True):
    """A forest over survey points.

    Most leaves predict a single point, so leaves index a shared table of class distributions (the
    `class_*` arrays).
    """

    can_learn: ClassVar[bool] = False

    feature_selector: FeatureSelector
    points: np.ndarray  # survey points: x, y and floor index
    forest: Forest  # a leaf's value is the index of its class distribution
    class_indices: np.ndarray  # distributions × maximum classes per distribution
    class_probabilities: np.ndarray  # probabilities, of the same shape; each row sums to one

    def transform_to_site(self, site: Site) -> Self:
        """Return a copy for a `site` that was translated, rotated or scaled.

        Raises ValueError if an anchor has moved, since the forest cannot extrapolate from its
        training patterns.
        """
        transform, moves = align_sites(self.site, site, self.anchors)
        if moves:
            raise ValueError(format_moved_anchors_error(site, moves))
        floors = self.points[:, 2].astype(np.intp)
        points = np.column_stack(
            [transform.transform_points(self.points[:, :2], floors), transform.floor[floors]]
        )
        return replace(self, site=site, points=points)

    def list_zones(self) -> list[ZoneInfo]:
        return super().list_zones() + list_anchor_zones(self.site)

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Return rows × survey points for `features`, as scikit-learn's `predict_proba` does."""
        distribution_indices = self.forest.predict_per_tree(features)[..., 0].astype(np.intp)
        shape = len(features), len(self.points)
        rows = np.arange(len(features))[:, None, None]
        flat_indices = np.ravel_multi_index((rows, self.class_indices[distribution_indices]), shape)
        votes = np.bincount(
            flat_indices.ravel(),
            self.class_probabilities[distribution_indices].ravel(),
            math.prod(shape),
        )
        return votes.reshape(shape) / len(self.forest.roots)

    def select_positions(self, probabilities: np.ndarray) -> np.ndarray:
        """Return each row's most probable point, and the radius that holds 95% of
        `probabilities`.
        """
        chosen = self.points[probabilities.argmax(axis=1)]
        offset_m: np.ndarray = self.points[:, :2] - chosen[:, None, :2]
        distance_m = np.linalg.norm(offset_m, axis=2)
        distance_order = distance_m.argsort(axis=1)
        cumulative_probability = np.take_along_axis(probabilities, distance_order, axis=1).cumsum(
            axis=1
        )
        rows = np.arange(len(chosen))
        radius_m = distance_m[
            rows, distance_order[rows, (cumulative_probability >= _RADIUS_COVERAGE).argmax(axis=1)]
        ]
        return np.column_stack([chosen, np.maximum(radius_m, MIN_RADIUS_M)])


def extract_last_pairs(readings: Readings, time: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the first RSSI per channel in the last two advertisements that each anchor received.

    `shape` is (rows, anchors), and `time` has the time of each of `readings`. The result is rows ×
    (anchors × channels), with NOT_HEARD_DBM for missing values.
    """
    row_count, anchor_count = shape
    link = readings.row.astype(np.intp) * anchor_count + readings.anchor
    last, second_last = np.full((2, row_count * anchor_count), -np.inf)
    np.maximum.at(last, link, time)
    np.maximum.at(
        second_last, link, np.where(time < last[link] - MIN_ADVERTISING_INTERVAL_S, time, -np.inf)
    )
    pair = np.flatnonzero(time >= second_last[link] - MIN_ADVERTISING_INTERVAL_S)
    cells = link[pair] * CHANNEL_COUNT + readings.channel[pair] % CHANNEL_COUNT
    cells, first_indices = np.unique(cells, return_index=True)
    pairs_dbm = np.full((row_count, anchor_count * CHANNEL_COUNT), NOT_HEARD_DBM, np.float32)
    pairs_dbm.flat[cells] = readings.rssi_dbm[pair[first_indices]]
    return pairs_dbm
