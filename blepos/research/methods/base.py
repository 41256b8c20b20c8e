"""The interface of an evaluated method. Most methods implement only `OnLevels.learn`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from msgspec import Meta, Struct

from blepos.core.site import Site
from blepos.research.methods.recording import (
    MAX_WINDOW_S,
    Moments,
    Recording,
    compute_cell_means,
    compute_mean_rssi,
)
from blepos.training.radio_map.samples import WALK_BIN_M

DEFAULT_WINDOW_S = 2.0
_BATCH_ROW_COUNT = 1024

Count = Annotated[int, Meta(ge=1, le=5000)]
Positive = Annotated[float, Meta(ge=0.001, le=1e6)]
Decibels = Annotated[float, Meta(ge=0.1, le=100)]
Grid = dict[str, Sequence[object]]
Estimator = Any  # a scikit-learn estimator; the library is untyped


class Estimates(NamedTuple):
    """Estimates with one row per moment. A point is (x, y, floor index × FLOOR_M)."""

    points: np.ndarray  # NaN where there is no estimate
    radius_m: np.ndarray
    zone: np.ndarray  # a name or None; if all are None, the zones of `points` are scored
    probability: np.ndarray

    @classmethod
    def create_empty(cls, count: int) -> Self:
        radius_m, probability = np.full((2, count), np.nan)
        return cls(np.full((count, 3), np.nan), radius_m, np.full(count, None), probability)

    @classmethod
    def from_result(cls, result: np.ndarray | Estimates) -> Estimates:
        """Convert a method's `result`: `Estimates`, or points with an optional column of radii."""
        if isinstance(result, Estimates):
            return result
        estimates = cls.create_empty(len(result))._replace(points=result[:, :3])
        return estimates._replace(radius_m=result[:, 3]) if result.shape[1] > 3 else estimates


Locate = Callable[[Moments], np.ndarray | Estimates]
Predict = Callable[[np.ndarray], np.ndarray]  # maps RSSI rows, as in `Examples`, to points


class Method(Struct, frozen=True):
    """A positioning method. `--param` sets its fields, and `--search` tries the values in
    `grid`.
    """

    grid: ClassVar[Grid] = {}
    needs_coordinates: ClassVar[bool] = True  # whether the survey must have x and y

    def fit(self, site: Site, recording: Recording, seed: int) -> Locate:
        """Train on `recording`, and return a function that estimates positions at given moments.

        Raises InputError if the method cannot run on this data.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Examples:
    """Training fingerprints and their true positions."""

    site: Site
    recording: Recording
    seed: int
    rssi_dbm: np.ndarray  # rows × anchors; NaN where not detected
    points: np.ndarray
    point_index: np.ndarray  # each row's index in `survey_points`
    survey_points: np.ndarray

    @property
    def missing_rssi_dbm(self) -> float:
        """The RSSI imputed for a missed detection: 1 dB below the weakest reading."""
        return float(np.nanmin(self.rssi_dbm)) - 1

    def create_imputer(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that replaces NaN with `missing_rssi_dbm`."""
        return partial(np.fmax, self.missing_rssi_dbm)

    @property
    def point_rssi_dbm(self) -> np.ndarray:
        """The mean RSSI, as survey points × anchors. NaN where never detected."""
        row, anchor = np.nonzero(~np.isnan(self.rssi_dbm))
        shape = len(self.survey_points), self.rssi_dbm.shape[1]
        cell = np.ravel_multi_index((self.point_index[row], anchor), shape)
        return compute_cell_means(cell, self.rssi_dbm[row, anchor], shape)


class OnLevels(Method, frozen=True):
    """A method whose input is one RSSI per anchor, aggregated over `window_s`."""

    window_s: Annotated[float, Meta(ge=0.001, le=MAX_WINDOW_S)] = DEFAULT_WINDOW_S
    strongest: Annotated[int, Meta(ge=0, le=5000)] = 0  # anchors to keep; 0 keeps all

    statistic = staticmethod(compute_mean_rssi)

    def learn(self, examples: Examples) -> Predict:
        """Train on `examples`, and return a function that maps RSSI rows to points."""
        raise NotImplementedError

    def fit(self, site: Site, recording: Recording, seed: int) -> Locate:
        moments = recording.sample_at_interval(self.window_s / 2, warm_up_s=self.window_s / 4)
        survey_points, point_of_stop = recording.group_survey_points(WALK_BIN_M)
        used_points, point_index = np.unique(point_of_stop[moments.stop], return_inverse=True)
        rssi_dbm = self.compute_rssi(moments)
        predict = self.learn(
            Examples(
                site,
                recording,
                seed,
                rssi_dbm,
                moments.points,
                point_index,
                survey_points[used_points],
            )
        )

        def locate(moments: Moments) -> np.ndarray:
            rssi_dbm, points = self.compute_rssi(moments), np.full((len(moments), 3), np.nan)
            detected_rows = np.flatnonzero(~np.isnan(rssi_dbm).all(axis=1))
            for start in range(0, len(detected_rows), _BATCH_ROW_COUNT):
                rows = detected_rows[start : start + _BATCH_ROW_COUNT]
                points[rows] = predict(rssi_dbm[rows])
            return points

        return locate

    def compute_rssi(self, moments: Moments) -> np.ndarray:
        return self.preprocess_rssi(moments.aggregate_readings(self.statistic, self.window_s))

    def preprocess_rssi(self, rssi_dbm: np.ndarray) -> np.ndarray:
        """Return `rssi_dbm` with NaN for all but the `strongest` anchors of each row."""
        if not self.strongest:
            return rssi_dbm
        return np.where(rank_anchors(rssi_dbm) < self.strongest, rssi_dbm, np.nan)


def sort_anchors_by_rssi(rssi_dbm: np.ndarray) -> np.ndarray:
    """Return each row's anchor indices by descending RSSI, with undetected anchors last."""
    return np.argsort(-rssi_dbm, axis=1, kind="stable")


def rank_anchors(rssi_dbm: np.ndarray) -> np.ndarray:
    """Return each anchor's rank in its row of `rssi_dbm`, where 0 is the strongest."""
    return sort_anchors_by_rssi(rssi_dbm).argsort(axis=1)


def select_best_points(scores: np.ndarray, survey_points: np.ndarray) -> np.ndarray:
    """Return the survey point with each row's highest score, or the centroid of tied points."""
    is_best = scores == scores.max(axis=1, keepdims=True)
    return np.asarray(is_best @ survey_points / is_best.sum(axis=1, keepdims=True))
