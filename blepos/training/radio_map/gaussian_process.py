"""Gaussian process regression over the site, with closed-form leave-one-out errors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.linalg.lapack import dtrtri
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

_MAX_POINTS = 900  # the cost is cubic, so denser samples are merged
_MAX_TUNING_POINTS = 250
_MAX_TUNING_ANCHORS = 12
_TUNING_LOG_RANGE = 2.5
_ERROR_SMOOTHING_SCALE_M = 2.5
_ERROR_PRIOR_WEIGHT = 3  # weight of the global mean error, in points
_CHUNK_SIZE = 128  # keeps the working arrays in the CPU cache
_MAX_EXPONENT = 40.0  # exp(−40) is negligible, but not a slow subnormal number
_AXIS_SCALE = np.array([1.0, 1, 100])  # floors share the trend but are otherwise uncorrelated


class Observations(NamedTuple):
    """Samples of one or more outputs at the same points, minus their prior mean."""

    points: np.ndarray  # the fourth column is the zone index
    values: np.ndarray  # points × outputs
    noise_variance: np.ndarray  # per point, in addition to the kernel's nugget
    trend: np.ndarray  # points × terms, each with a coefficient of unit variance

    def select_rows(self, rows: np.ndarray) -> Self:
        return type(self)(*(column[rows] for column in self))


@dataclass(frozen=True)
class Kernel:
    """A long-range term (the building), a short-range term (furniture) and a nugget (multipath).

    The `zone_db` part of the long-range term applies only within a zone. Tuning shrinks it where
    zones are not separated by walls.
    """

    long_m: float
    long_db: float
    short_m: float
    short_db: float
    nugget_db: float
    zone_db: float

    def compute_covariance(self, distance_m: np.ndarray, same_zone: np.ndarray) -> np.ndarray:
        """Return the covariance of pairs of points that are `distance_m` apart.

        k = (long² + zone² × same_zone) (1 + s) e^−s + short² e^(−d / short), s = √3 d / long
        """
        scaled = np.minimum(distance_m * (3**0.5 / self.long_m), _MAX_EXPONENT)
        long_term = np.exp(-scaled)
        scaled += 1
        long_term *= scaled
        long_term *= self.long_db**2
        np.multiply(
            long_term, 1 + (self.zone_db / self.long_db) ** 2, out=long_term, where=same_zone
        )
        short_term = np.exp(
            np.maximum(distance_m / -self.short_m, -_MAX_EXPONENT, out=scaled), out=scaled
        )
        short_term *= self.short_db**2
        return np.asarray(np.add(long_term, short_term, out=long_term))

    def compute_gram_matrix(
        self, observations: Observations, separation: tuple[np.ndarray, np.ndarray]
    ) -> np.ndarray:
        """Return the covariance matrix of `observations`, including the trend and the noise."""
        covariance: np.ndarray = (
            self.compute_covariance(*separation) + observations.trend @ observations.trend.T
        )
        covariance.flat[:: len(covariance) + 1] += observations.noise_variance + self.nugget_db**2
        return covariance

    def tune_hyperparameters(self, datasets: list[Observations]) -> Kernel:
        """Return the maximum a posteriori kernel for `datasets`, with this one as the prior
        mean.
        """
        prior_mean = np.log(list(vars(self).values()))
        stride = -(-len(datasets) // _MAX_TUNING_ANCHORS)
        neighbourhoods = [
            _select_neighbourhood(observations) for observations in datasets[:: stride or 1]
        ]
        separations = [
            _compute_separation(observations.points, observations.points)
            for observations in neighbourhoods
        ]
        # The optimiser's finite differences need double precision.
        separations = [
            (distance_m.astype(float), same_zone) for distance_m, same_zone in separations
        ]

        def compute_negative_log_posterior(log_parameters: np.ndarray) -> float:
            """Sum ½ yᵀ K⁻¹ y + ½ log |K| over the outputs, and a normal prior on
            `log_parameters`.
            """
            kernel, total = (
                Kernel(*np.exp(log_parameters).tolist()),
                ((log_parameters - prior_mean) ** 2).sum() / 2,
            )
            for observations, separation in zip(neighbourhoods, separations, strict=True):
                factor = cho_factor(
                    kernel.compute_gram_matrix(observations, separation), check_finite=False
                )
                total += (observations.values * cho_solve(factor, observations.values)).sum() / 2
                total += observations.values.shape[1] * np.log(np.diag(factor[0])).sum()
            return float(total)

        bounds = [(log - _TUNING_LOG_RANGE, log + _TUNING_LOG_RANGE) for log in prior_mean]
        result = minimize(
            compute_negative_log_posterior,
            prior_mean,
            bounds=bounds,
            options={"maxiter": 15, "ftol": 1e-5},
        )
        return Kernel(*np.exp(result.x).tolist())


class GaussianProcess:
    """A Gaussian process fitted to `samples`.

    The mean is k(x, X) K⁻¹ y. The leave-one-out residual of point i is (K⁻¹ y)ᵢ / (K⁻¹)ᵢᵢ.
    """

    def __init__(self, kernel: Kernel, samples: Observations) -> None:
        self._kernel = kernel
        observations, group = _merge_nearby(samples, kernel.nugget_db)
        self._observations = observations
        covariance = kernel.compute_gram_matrix(
            observations, _compute_separation(observations.points, observations.points)
        )
        root = dtrtri(np.linalg.cholesky(covariance).T)[0]  # K⁻¹ = root rootᵀ
        self._weights = root @ (root.T @ observations.values)
        merged_residuals = self._weights / np.vecdot(root, root)[:, None]
        # Per sample.
        self.loo_residuals = samples.values + (merged_residuals - observations.values)[group]
        # Per merged point, excluding the measurement noise.
        self.squared_errors = (merged_residuals**2).mean(axis=1) - observations.noise_variance

    def predict_mean(self, points: np.ndarray, trend: np.ndarray) -> np.ndarray:
        """Return the posterior mean at `points`, whose trend terms are `trend`."""
        values: np.ndarray = trend @ (self._observations.trend.T @ self._weights)
        for query_rows, training_rows, separation in self._iterate_chunks(points):
            values[query_rows] += self._kernel.compute_covariance(*separation) @ self._weights[
                training_rows
            ].astype(np.float32)
        return values

    def predict_error(self, points: np.ndarray) -> np.ndarray:
        """Return the RMS error at `points`: a local mean in each zone, shrunk to the global one."""
        global_variance = max(self.squared_errors.mean(), self._kernel.nugget_db**2)
        error_and_count = np.column_stack([self.squared_errors, np.ones_like(self.squared_errors)])
        totals = np.tile(
            [global_variance * _ERROR_PRIOR_WEIGHT, _ERROR_PRIOR_WEIGHT], (len(points), 1)
        )
        for query_rows, training_rows, (distance_m, same_zone) in self._iterate_chunks(points):
            weights = (
                np.exp(np.maximum(distance_m / -_ERROR_SMOOTHING_SCALE_M, -_MAX_EXPONENT))
                * same_zone
            )
            totals[query_rows] += weights @ error_and_count[training_rows].astype(np.float32)
        # Separate, annotated statements: mypy takes exponential time over nested NumPy overloads.
        variance: np.ndarray = totals[:, 0] / totals[:, 1]
        variance = np.maximum(variance, global_variance / 4)
        return np.asarray(np.sqrt(variance))

    def _iterate_chunks(
        self, points: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, tuple[np.ndarray, np.ndarray]]]:
        """Yield chunks of query rows, the training rows on their floor, and their separation."""
        training_points = self._observations.points
        for floor in np.unique(training_points[:, 2]):
            training_rows, floor_rows = (
                np.flatnonzero(array[:, 2] == floor) for array in (training_points, points)
            )
            for start in range(0, len(floor_rows), _CHUNK_SIZE):
                query_rows = floor_rows[start : start + _CHUNK_SIZE]
                yield (
                    query_rows,
                    training_rows,
                    _compute_separation(points[query_rows], training_points[training_rows]),
                )


def _compute_separation(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance and a same-zone mask for each pair of points from `a` and `b`."""
    squared_m2 = cdist(a[:, :3] * _AXIS_SCALE, b[:, :3] * _AXIS_SCALE, "sqeuclidean")
    return np.sqrt(squared_m2.astype(np.float32)), a[:, 3:] == b[:, 3]


def _select_neighbourhood(observations: Observations) -> Observations:
    """Return the points nearest the least noisy one. A random subset would hide the short scale."""
    distance = _compute_separation(
        observations.points[[observations.noise_variance.argmin()]], observations.points
    )[0][0]
    return observations.select_rows(np.argsort(distance, kind="stable")[:_MAX_TUNING_POINTS])


def _merge_nearby(observations: Observations, nugget_db: float) -> tuple[Observations, np.ndarray]:
    """Average `observations` in the finest grid that gives at most `_MAX_POINTS` cells.

    Also return the index of each observation's cell.
    """
    size_m, zone = 0.05, np.unique(observations.points[:, 2:] @ [1, 1j], return_inverse=True)[1]
    while True:
        column, row = np.rint(
            (observations.points[:, :2] - observations.points[:, :2].min(axis=0)) / size_m
        ).T
        cell_ids = (zone * (row.max() + 1) + row) * (column.max() + 1) + column
        _, first_rows, group = np.unique(cell_ids, return_index=True, return_inverse=True)
        if len(first_rows) <= max(_MAX_POINTS, int(zone.max()) + 1):
            break
        size_m *= 1.4
    weight = 1 / (observations.noise_variance + nugget_db**2)
    total_weight = np.bincount(group, weight)

    def average_by_cell(columns: np.ndarray) -> np.ndarray:
        return np.column_stack(
            [np.bincount(group, weight * column) / total_weight for column in columns.T]
        )

    points = np.c_[average_by_cell(observations.points[:, :2]), observations.points[first_rows, 2:]]
    return Observations(
        points,
        average_by_cell(observations.values),
        1 / total_weight - nugget_db**2,
        average_by_cell(observations.trend),
    ), group
