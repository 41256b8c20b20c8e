"""Fits each anchor's RSSI over the site: path loss plus a Gaussian process on the residual."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from joblib import Parallel, delayed

from blepos.core.site import Site
from blepos.estimation.gain import estimate_gains_db
from blepos.methods.radio_map.fingerprint import compute_antenna_features
from blepos.methods.radio_map.grid import get_floor_indices
from blepos.methods.radio_map.likelihood import (
    DEFAULT_SENSITIVITY_DBM,
    UNCALIBRATED_GAIN_STD_DB,
    RadioMap,
)
from blepos.methods.zone_geometry import ZoneOutlines
from blepos.training.radio_map.gaussian_process import GaussianProcess, Kernel, Observations
from blepos.training.radio_map.path_loss import PathLoss, fit_shared_coefficients
from blepos.training.radio_map.samples import SurveySamples
from blepos.training.radio_map.surroundings import CellDistances

_DEFAULT_RSSI_KERNEL = Kernel(
    long_m=6.0, long_db=3.0, short_m=0.8, short_db=2.0, nugget_db=1.5, zone_db=2.0
)
_DEFAULT_FEATURE_KERNEL = Kernel(
    long_m=10.0, long_db=1.0, short_m=0.8, short_db=2.0, nugget_db=1.5, zone_db=0.5
)
_MIN_GAIN_STD_DB = 1.0  # between two tags of one model, or one tag on two days
_PATH_LOSS_ERROR_DB = 5.0
_FEATURE_BIAS_STD_DB = 15.0
_DEFAULT_FEATURE_ERROR_DB = 2.7
_PRIOR_FADING_DB = 5.5
_ERROR_PRIOR_WEIGHT = 5  # in survey points
_ZONE_MARGIN_M = 1.0
# The additional map error outside the surveyed area, and the distance over which it builds up.
_EXTRAPOLATION_ERROR_DB, _EXTRAPOLATION_SCALE_M = 3.0, 3.0
# Wall losses for a site without walls: at the edge of the survey, at a zone boundary, and at the
# site boundary.
_LIKELY_WALL_DB, _INNER_WALL_DB, _OUTER_WALL_DB = 2.0, 6.0, 12.0
_THREAD_COUNT = 2  # fixed, because each thread needs about 30 MB


@dataclass(frozen=True)
class RssiFit:
    """The fitted mean RSSI of every anchor."""

    path_losses: list[PathLoss]
    processes: list[GaussianProcess | None]
    error_db: np.ndarray  # per anchor
    loo_residual_db: np.ndarray  # samples × anchors: leave-one-out residuals

    def predict_rssi(self, points: np.ndarray) -> np.ndarray:
        """Return the mean RSSI in dBm at `points`, as points × anchors."""
        points = _append_zone_column(self.path_losses[0].site, points)
        rssi_dbm = np.empty((len(points), len(self.path_losses)), np.float32)

        def predict_anchor(anchor: int) -> None:
            path_loss_dbm, trend = self.path_losses[anchor].predict_rssi(points)
            process = self.processes[anchor]
            rssi_dbm[:, anchor] = path_loss_dbm + (
                process.predict_mean(points, trend)[:, 0] if process else 0
            )

        _map_anchors(predict_anchor, len(self.path_losses))
        return rssi_dbm


@dataclass(frozen=True)
class MapFitter:
    """Hyperparameters shared by the final map and the cross-validation maps."""

    path_losses: list[PathLoss]  # per anchor
    noise_db: float
    tag_gain_db: np.ndarray
    sensitivity_dbm: float
    feature_whitening: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    rssi_kernel: Kernel = _DEFAULT_RSSI_KERNEL
    feature_kernel: Kernel = _DEFAULT_FEATURE_KERNEL

    @classmethod
    def from_samples(
        cls,
        path_losses: list[PathLoss],
        samples: SurveySamples,
        noise_db: float,
        sensitivity_dbm: float = DEFAULT_SENSITIVITY_DBM,
    ) -> Self:
        """Estimate the path loss coefficients, tag gains and kernels from `samples`."""
        path_losses = fit_shared_coefficients(
            path_losses, samples.points, samples.fingerprints.rssi_dbm
        )
        fitter = cls(
            path_losses,
            noise_db,
            np.zeros(samples.tag.max() + 1),
            sensitivity_dbm,
            _fit_feature_whitening(samples),
        )
        if len(fitter.tag_gain_db) > 1:
            for _ in range(3):
                fitter = replace(fitter, tag_gain_db=fitter._estimate_tag_gains(samples))
        samples = replace(samples, points=_append_zone_column(path_losses[0].site, samples.points))
        rssi_observations = [
            fitter._get_rssi_observations(samples, anchor) for anchor in range(len(path_losses))
        ]
        feature_observations = [
            fitter._get_feature_observations(samples, anchor) for anchor in range(len(path_losses))
        ]
        return replace(
            fitter,
            rssi_kernel=_DEFAULT_RSSI_KERNEL.tune_hyperparameters(
                [observations for observations in rssi_observations if len(observations.points)]
            ),
            feature_kernel=_DEFAULT_FEATURE_KERNEL.tune_hyperparameters(
                [observations for observations in feature_observations if len(observations.points)]
            ),
        )

    def fit_rssi(self, samples: SurveySamples) -> RssiFit:
        """Fit a Gaussian process to each anchor's path loss residuals in `samples`."""
        samples = replace(
            samples, points=_append_zone_column(self.path_losses[0].site, samples.points)
        )

        def fit_anchor(anchor: int) -> GaussianProcess | None:
            observations = self._get_rssi_observations(samples, anchor)
            return (
                GaussianProcess(self.rssi_kernel, observations)
                if len(observations.points)
                else None
            )

        processes = _map_anchors(fit_anchor, len(self.path_losses))
        squared_errors = [
            process.squared_errors if process else np.zeros(0) for process in processes
        ]
        pooled_error_db = self._estimate_error(np.concatenate(squared_errors), _PATH_LOSS_ERROR_DB)
        loo_residual_db = np.zeros(samples.fingerprints.weight.shape)
        for anchor, process in enumerate(processes):
            if process:
                loo_residual_db[samples.fingerprints.weight[:, anchor] > 0, anchor] = (
                    process.loo_residuals[:, 0]
                )
        error_db = np.array(
            [
                self._estimate_error(anchor_errors, pooled_error_db)
                for anchor_errors in squared_errors
            ]
        )
        return RssiFit(self.path_losses, processes, error_db, loo_residual_db)

    def build_map(
        self,
        samples: SurveySamples,
        points: np.ndarray,
        distances: CellDistances | None = None,
        rssi_fit: RssiFit | None = None,
    ) -> RadioMap:
        """Return the radio map at `points`, fitted to `samples`.

        `distances` has an entry for each point. Pass `rssi_fit` to reuse an existing fit.
        """
        rssi_fit, site = rssi_fit or self.fit_rssi(samples), self.path_losses[0].site
        survey_distance_m, site_distance_m = distances or np.zeros((2, len(points)))
        samples, points = (
            replace(samples, points=_append_zone_column(site, samples.points)),
            _append_zone_column(site, points),
        )
        feature_db, feature_error_db = self._predict_features(samples, points)
        # A walking survey averages out the fading that a stationary tag has on each antenna and
        # channel.
        walking_fraction = np.count_nonzero(~samples.is_stationary) / max(
            len(samples.is_stationary), 1
        )
        static_fading_db = self.noise_db * np.sqrt(
            walking_fraction / (3 * samples.fingerprints.cell_dbm.shape[2])
        )
        error_db = np.hypot(rssi_fit.error_db, static_fading_db)
        gain_std_db = self.tag_gain_db.std() if len(samples.points) else UNCALIBRATED_GAIN_STD_DB
        feature_error_db *= compute_error_scale(
            survey_distance_m, np.array(_DEFAULT_FEATURE_KERNEL.short_db)
        )[:, None]
        rssi_dbm = rssi_fit.predict_rssi(points[:, :3])
        if not site.walls:
            rssi_dbm -= _OUTER_WALL_DB * _compute_extrapolation_weight(site_distance_m)[:, None]
            if len(samples.points):
                rssi_dbm -= self._estimate_inner_wall_loss(
                    samples.points[:, 3], points[:, 3], survey_distance_m
                )
        return RadioMap(
            rssi_dbm=rssi_dbm,
            rssi_error_db=error_db,
            error_scale=compute_error_scale(survey_distance_m, error_db).astype(np.float32),
            feature_whitening=self.feature_whitening,
            feature_db=feature_db,
            feature_error_db=feature_error_db,
            reading_noise_db=self.noise_db,
            fading_db=_estimate_fading(samples),
            gain_std_db=float(np.hypot(_MIN_GAIN_STD_DB, gain_std_db)),
            sensitivity_dbm=self.sensitivity_dbm,
        )

    def _estimate_inner_wall_loss(
        self, surveyed_zones: np.ndarray, point_zones: np.ndarray, survey_distance_m: np.ndarray
    ) -> np.ndarray:
        """Return the wall loss in dB (points × anchors) that a survey of `surveyed_zones` omits."""
        anchor_zones = _append_zone_column(
            self.path_losses[0].site,
            np.array([path_loss.anchor_position for path_loss in self.path_losses]),
        )[:, 3]
        is_behind_wall = (~np.isin(point_zones, surveyed_zones) & (survey_distance_m > 0))[
            :, None
        ] & (point_zones[:, None] != anchor_zones)
        return np.where(
            is_behind_wall,
            _INNER_WALL_DB,
            _LIKELY_WALL_DB * _compute_extrapolation_weight(survey_distance_m)[:, None],
        )

    def _predict_features(
        self, samples: SurveySamples, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the whitened antenna features at `points`, and their errors, in dB."""
        shape = len(points), len(self.path_losses)
        feature_db = np.zeros((*shape, self.feature_whitening.shape[1]), np.float16)
        error_db = np.full(shape, _DEFAULT_FEATURE_ERROR_DB, np.float16)

        def predict_anchor(anchor: int) -> None:
            if len((observations := self._get_feature_observations(samples, anchor)).points):
                process = GaussianProcess(self.feature_kernel, observations)
                feature_db[:, anchor] = process.predict_mean(
                    points, np.full((len(points), 1), _FEATURE_BIAS_STD_DB)
                )
                error_db[:, anchor] = process.predict_error(points)

        _map_anchors(predict_anchor, len(self.path_losses))
        return feature_db, error_db

    def _estimate_error(self, squared_errors: np.ndarray, prior_db: float) -> float:
        """Return the root mean of `squared_errors`, shrunk towards `prior_db`."""
        total = squared_errors.sum() + _ERROR_PRIOR_WEIGHT * prior_db**2
        variance = total / (len(squared_errors) + _ERROR_PRIOR_WEIGHT)
        return float(np.sqrt(max(variance, self.rssi_kernel.nugget_db**2, 1.0)))

    def _get_rssi_observations(self, samples: SurveySamples, anchor: int) -> Observations:
        """Return the RSSI of `anchor` in `samples`, minus the path loss model and the tag gain."""
        weight = samples.fingerprints.weight[:, anchor]
        detected = weight > 0
        path_loss_dbm, trend = self.path_losses[anchor].predict_rssi(samples.points[detected])
        rssi_dbm = (
            samples.fingerprints.rssi_dbm[detected, anchor]
            - self.tag_gain_db[samples.tag[detected]]
        )
        noise_variance = self.noise_db**2 / weight[detected].astype(float)
        return Observations(
            samples.points[detected], (rssi_dbm - path_loss_dbm)[:, None], noise_variance, trend
        )

    def _get_feature_observations(self, samples: SurveySamples, anchor: int) -> Observations:
        """Return the whitened antenna features of `anchor` in the stationary `samples`."""
        feature_db, coverage = compute_antenna_features(samples.fingerprints.cell_dbm[:, anchor])
        rows = (coverage > 0) & samples.is_stationary & (self.feature_whitening.size > 0)
        whitened_db = (
            feature_db[rows].astype(float) @ self.feature_whitening
            if rows.any()
            else feature_db[rows]
        )
        noise_variance = self.feature_kernel.nugget_db**2 * (
            1 / coverage[rows].astype(float) ** 2 - 1
        )
        trend = np.full((len(noise_variance), 1), _FEATURE_BIAS_STD_DB)
        return Observations(samples.points[rows], whitened_db, noise_variance, trend)

    def _estimate_tag_gains(self, samples: SurveySamples) -> np.ndarray:
        """Return each survey tag's mean residual from the map fitted to all `samples`."""
        detected = samples.fingerprints.weight > 0
        residual_db = (
            samples.fingerprints.rssi_dbm - self.fit_rssi(samples).predict_rssi(samples.points)
        ) * detected
        return estimate_gains_db(samples.tag, residual_db.sum(axis=1), detected.sum(axis=1), 1e-9)


def compute_error_scale(survey_distance_m: np.ndarray, error_db: np.ndarray) -> np.ndarray:
    """Return the factor on `error_db` at each `survey_distance_m` from the surveyed area."""
    return np.asarray(
        np.sqrt(
            1
            + _EXTRAPOLATION_ERROR_DB**2
            * _compute_extrapolation_weight(survey_distance_m)
            / np.mean(error_db**2)
        )
    )


def _compute_extrapolation_weight(distance_m: np.ndarray) -> np.ndarray:
    """Return a weight that rises from 0 to 1 with `distance_m`."""
    return np.asarray(1 - np.exp(-distance_m / _EXTRAPOLATION_SCALE_M))


def _map_anchors[T](function: Callable[[int], T], anchor_count: int) -> list[T]:
    """Call `function` for each anchor index in a thread pool, and return the results."""
    pool = Parallel(_THREAD_COUNT, backend="threading")
    return list(pool(map(delayed(function), range(anchor_count))))


def _append_zone_column(site: Site, points: np.ndarray) -> np.ndarray:
    """Return `points` with a column for the index of the containing or nearest zone."""
    zone_indices, depth_m = ZoneOutlines(site).find_zones(points[:, :2], get_floor_indices(points))
    depth_m[:, -1] = -_ZONE_MARGIN_M
    is_outside = np.array(zone_indices, int) == len(site.zones)
    return np.column_stack([points, np.where(is_outside, depth_m.argmax(axis=1), zone_indices)])


def _fit_feature_whitening(samples: SurveySamples) -> np.ndarray:
    """Return the matrix that whitens the antenna features, so that correlated antennas count once.

    Walking averages the antenna features out, so only stationary samples are used.
    """
    feature_db, coverage = compute_antenna_features(
        samples.fingerprints.cell_dbm[samples.is_stationary]
    )
    is_complete = (coverage > 0.99)[..., None]
    centred = feature_db - (feature_db * is_complete).sum(axis=0) / np.maximum(
        is_complete.sum(axis=0), 1
    )
    centred = centred[is_complete[..., 0]].astype(float)
    variance, eigenvectors = np.linalg.eigh(centred.T @ centred / max(len(centred), 1))
    is_significant = (variance > 0.1) & (len(centred) >= 20)
    return np.asarray(
        eigenvectors[:, is_significant]
        * _DEFAULT_FEATURE_ERROR_DB
        / np.sqrt(variance[is_significant]),
        np.float32,
    )


def _estimate_fading(samples: SurveySamples) -> float:
    """Return the standard deviation in dB of the per-antenna, per-channel means about the RSSI."""
    cell_dbm, rssi_dbm, _, cell_count = samples.fingerprints
    residual_db: np.ndarray = cell_dbm - rssi_dbm[..., None, None]
    squared_deviations: np.ndarray = np.square(residual_db, where=cell_dbm < 0, out=0 * cell_dbm)
    # Separate statements: mypy takes exponential time over nested NumPy overloads.
    squared_sum = float(squared_deviations.sum()) + _PRIOR_FADING_DB**2
    degrees_of_freedom = float((cell_count - 1).clip(0).sum()) + 1
    return float(np.sqrt(squared_sum / degrees_of_freedom))
