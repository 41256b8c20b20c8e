"""Simulation of an installation: survey it, fit a radio map and estimate positions."""

from typing import NamedTuple

import numpy as np
from msgspec import structs

from blepos.core.site import Anchor, Site
from blepos.methods.radio_map.grid import get_floor_indices
from blepos.research.planner.assumptions import LIVE_READING_COUNT, Assumptions
from blepos.research.planner.floor_space import FloorSpace
from blepos.sim.propagation import SHADOWING_DB, SHADOWING_SCALE_M, Propagation
from blepos.sim.receivers import SENSITIVITY_DBM
from blepos.training.radio_map.gaussian_process import GaussianProcess, Kernel, Observations
from blepos.training.radio_map.path_loss import PathLoss

# A site's shadowing is unknown, so the test points are divided among several random realisations.
REALISATION_COUNT = 8
_TEST_POINT_COUNT = 16_000
_TEST_POINTS_PER_BATCH = 250  # bounds the memory used by their likelihoods
# Shadowing plus, on a much longer scale, the error of the prior path-loss model.
_KERNEL = Kernel(
    1.2 * SHADOWING_SCALE_M, SHADOWING_DB, short_m=30.0, short_db=2.0, nugget_db=0.1, zone_db=0.0
)
_OFFSET_PRIOR_STD_DB = 20.0  # wide enough that the survey determines each floor's mean RSSI
MIN_LOG_LIKELIHOOD = -40  # smaller likelihoods are subnormal in float32, which is slow


class SimulatedErrors(NamedTuple):
    points: np.ndarray  # true positions
    errors_m: np.ndarray
    floor_correct: np.ndarray
    is_indoors: np.ndarray


class SimulatedSite:
    """A simulated installation. RSSI arrays are realisations × points × anchors.

    Every call uses the same test points and the same noise.
    """

    def __init__(
        self, site: Site, anchors: list[Anchor], space: FloorSpace, assumptions: Assumptions
    ) -> None:
        self._site, self._anchors, self._grid_cells = site, anchors, space.grid_cells
        # An anchor's id seeds its shadowing.
        self._realisations = [
            Propagation(
                structs.replace(
                    site, anchors={f"{realisation}/{n}": a for n, a in enumerate(anchors)}
                )
            )
            for realisation in range(REALISATION_COUNT)
        ]
        self._prior_dbm = predict_prior_rssi(site, anchors, space.grid_cells)
        self._test_points = space.sample_points(
            _TEST_POINT_COUNT, np.random.default_rng(0)
        ).reshape(REALISATION_COUNT, -1, 3)
        self._is_indoors = space.is_indoors(self._test_points.reshape(-1, 3))
        live_dbm = np.array(
            list(map(_compute_mean_rssi, self._realisations, self._test_points, strict=False))
        )
        self._live_std_db = assumptions.compute_rssi_std_db(LIVE_READING_COUNT)
        self._live_dbm = live_dbm + self._live_std_db * _sample_noise(live_dbm.shape, seed=1)
        self._true_dbm = _compute_mean_rssi(self._realisations[0], space.grid_cells)

    def simulate_survey(self, points: np.ndarray, noise_stds_db: list[float]) -> list[np.ndarray]:
        """Return the radio maps fitted to a survey of `points`, one for each of `noise_stds_db`."""
        residual_db = np.array(
            [_compute_mean_rssi(realisation, points) for realisation in self._realisations]
        )
        residual_db -= predict_prior_rssi(self._site, self._anchors, points)
        noise = _sample_noise(residual_db.shape, seed=2)
        return [self._fit_radio_map(points, residual_db + db * noise, db) for db in noise_stds_db]

    def measure_errors(self, map_dbm: np.ndarray, anchor_count: int) -> SimulatedErrors:
        """Return the error at every test point, using `map_dbm` and the first `anchor_count`
        anchors.
        """
        map_error_db2 = np.mean((map_dbm[0] - self._true_dbm)[:, : anchor_count or 1] ** 2)
        error_db = float(np.sqrt(map_error_db2 + self._live_std_db**2))
        centroid = self._grid_cells[:, :2].mean(axis=0)
        cell_values = np.c_[
            self._grid_cells[:, :2] - centroid, self._encode_floors(self._grid_cells)
        ]
        posterior_mean = np.concatenate(
            [
                _compute_posterior_mean(
                    live[:, :anchor_count], fitted_dbm[:, :anchor_count], error_db, cell_values
                )
                for live, fitted_dbm in zip(self._live_dbm, map_dbm, strict=True)
            ]
        )
        test_points = self._test_points.reshape(-1, 3)
        errors_m = np.hypot(*(posterior_mean[:, :2] + centroid - test_points[:, :2]).T)
        return SimulatedErrors(
            test_points,
            errors_m,
            posterior_mean[:, 2:].argmax(axis=1) == get_floor_indices(test_points),
            self._is_indoors,
        )

    def _fit_radio_map(
        self, points: np.ndarray, residual_db: np.ndarray, noise_std_db: float
    ) -> np.ndarray:
        noise = np.full(len(points), noise_std_db**2)
        # Single zone.
        survey_points, query_points = (
            np.pad(p, [(0, 0), (0, 1)]) for p in (points, self._grid_cells)
        )
        observations = Observations(
            survey_points,
            np.hstack([*residual_db]),
            noise,
            _OFFSET_PRIOR_STD_DB * self._encode_floors(survey_points),
        )
        learned_db = GaussianProcess(_KERNEL, observations).predict_mean(
            query_points, _OFFSET_PRIOR_STD_DB * self._encode_floors(query_points)
        )
        return np.asarray(self._prior_dbm + np.hsplit(learned_db, REALISATION_COUNT), np.float32)

    def _encode_floors(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(np.eye(len(self._site.floor_names))[get_floor_indices(points)])


def predict_prior_rssi(site: Site, anchors: list[Anchor], points: np.ndarray) -> np.ndarray:
    """Return the RSSI predicted from distance, walls and floors, as points × anchors."""
    paths = filter(None, (PathLoss.from_anchor(site, anchor) for anchor in anchors))
    return np.array([path.predict_rssi(points)[0] for path in paths]).reshape(-1, len(points)).T


def compute_likelihoods(
    measured_dbm: np.ndarray, map_dbm: np.ndarray, error_db: float
) -> np.ndarray:
    """Return likelihoods as rows × grid cells, scaled so that each row's maximum is 1.

    RSSI below the sensitivity is clipped to it. With measured RSSI s, mapped RSSI m and error e,
    log p = −|s − m|² / 2e², which up to a constant per row is (s·m − |m|² / 2) / e².
    """
    measured, mapped = (
        (np.maximum(dbm - SENSITIVITY_DBM, 0) / error_db).astype(np.float32)
        for dbm in (measured_dbm, map_dbm)
    )
    log_likelihoods = measured @ mapped.T
    log_likelihoods -= np.einsum("sa,sa->s", mapped, mapped) / 2
    log_likelihoods -= log_likelihoods.max(axis=1, keepdims=True)
    clipped_logs: np.ndarray = np.maximum(log_likelihoods, MIN_LOG_LIKELIHOOD, out=log_likelihoods)
    return np.asarray(np.exp(clipped_logs, out=log_likelihoods))


def _compute_posterior_mean(
    live_dbm: np.ndarray, map_dbm: np.ndarray, error_db: float, values: np.ndarray
) -> np.ndarray:
    """Return, for each row of `live_dbm`, the likelihood-weighted mean of the cells' `values`.

    This is the posterior mean Σ p v / Σ p under a flat prior.
    """
    values = np.c_[values, np.ones(len(values))].astype(np.float32)
    blocks = np.array_split(live_dbm, len(live_dbm) // _TEST_POINTS_PER_BATCH)
    block_sums: list[np.ndarray] = [
        compute_likelihoods(b, map_dbm, error_db) @ values for b in blocks
    ]
    sums: np.ndarray = np.concatenate(block_sums)
    means: np.ndarray = sums[:, :-1] / sums[:, -1:]
    return means


def _compute_mean_rssi(realisation: Propagation, points: np.ndarray) -> np.ndarray:
    batches = np.array_split(points, -(-len(points) * len(realisation.anchors) // 50_000))
    return np.concatenate(
        [realisation.compute_mean_rssi(batch[:, :2], get_floor_indices(batch)) for batch in batches]
    )


def _sample_noise(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Return standard normal noise, drawn per anchor so that adding one does not affect others."""
    return np.random.default_rng(seed).standard_normal(shape[::-1]).T
