"""Fits the map to stationary segments at unknown positions, by expectation-maximisation.

Segment i is in some grid cell s, or outside the site. In a cell, its RSSI at anchor a is

    x[i, a] = base[s, a] + Φ[s, a]·w[a] + gain[tag] + h[i] + ε,   ε ~ N(0, error[a]² + noise[i, a])

where Φ is a basis for smooth corrections with w ~ N(0, I), and h is body shadowing, which is common
to all anchors. This is the generative topographic mapping of Bishop, Svensén and Williams (1998).
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from blepos.estimation.gain import estimate_gains_db
from blepos.estimation.likelihood import compute_pairwise_cost
from blepos.training.anchor_change.segments import StationarySegments

_EM_ITERATIONS = 8  # further iterations change positions by centimetres
_SHADOWING_STD_DB = 1.0
_INITIAL_GAIN_STD_DB = 10.0  # for the first iteration, when tag gains are unknown
_MIN_ERROR_DB = 2.0
_POOLED_ERROR_WEIGHT = 20  # in positions; shrinks each anchor's error to the pooled error
# Outside the site, RSSI values are independent and weaker than the site mean.
_OUTSIDE_PRIOR, _OUTSIDE_LOSS_DB, _OUTSIDE_STD_DB = 0.1, 8.0, 6.0
_REFERENCE_DBM = -75.0  # subtracted from all RSSI values, so that float32 suffices


class WeightedSegments(NamedTuple):
    """Stationary segments, each with a weight and a zone constraint."""

    segments: StationarySegments
    weight: np.ndarray
    zone: np.ndarray  # the row of `MapPrior.allowed` that lists the segment's possible cells

    def select_rows(self, rows: np.ndarray) -> Self:
        return type(self)(self.segments.select_rows(rows), self.weight[rows], self.zone[rows])


class MapPrior(NamedTuple):
    """The map before refinement, and the corrections that it permits."""

    cell_points: np.ndarray
    base_dbm: np.ndarray  # cells × anchors
    error_db: np.ndarray  # anchors
    prior: np.ndarray  # cells; sums to 1
    basis: list[np.ndarray]  # for each anchor, cells × terms
    allowed: np.ndarray  # zones × cells; row 0 allows any position, including outside


class Posterior(NamedTuple):
    """The result of the E step."""

    responsibility: np.ndarray  # segments × cells; 1 − row sum is the probability of outside
    shadowing_db: np.ndarray  # segments × cells: the mean of h, given the cell
    log_likelihood: np.ndarray  # segments


@dataclass(frozen=True)
class MixtureFit:
    """The parameters of the mixture after an iteration."""

    map_prior: MapPrior
    rssi_dbm: np.ndarray  # cells × anchors
    variance_db2: np.ndarray  # cells × anchors: the posterior variance of Φ·w
    error_db: np.ndarray
    occupancy: np.ndarray  # cells
    gain_db: np.ndarray  # tags
    coefficients: dict[int, np.ndarray]  # w, by index of the fitted anchor

    @classmethod
    def from_prior(cls, map_prior: MapPrior, tag_count: int = 1) -> Self:
        """Return the initial parameters: the map of `map_prior`, and zero gain for each tag."""
        base_dbm = map_prior.base_dbm
        return cls(
            map_prior,
            base_dbm,
            0 * base_dbm,
            map_prior.error_db,
            map_prior.prior,
            np.zeros(tag_count),
            {},
        )

    @classmethod
    def from_data(
        cls, map_prior: MapPrior, data: WeightedSegments, free_anchors: Collection[int]
    ) -> Self:
        """Fit the mixture to `data`, updating the map of `free_anchors` only."""
        fit = cls.from_prior(map_prior, data.segments.tag.max() + 1)
        for iteration in range(_EM_ITERATIONS):
            posterior = fit.compute_posterior(
                data, _SHADOWING_STD_DB if iteration else _INITIAL_GAIN_STD_DB
            )
            fit = fit._update_parameters(data, posterior, free_anchors)
        return fit

    def compute_posterior(
        self, data: WeightedSegments, shadowing_std_db: float = _SHADOWING_STD_DB
    ) -> Posterior:
        """Run the E step on `data`, with h ~ N(0, `shadowing_std_db`²)."""
        segments, map_prior = data.segments, self.map_prior
        centred_db = self._centre_rssi(segments)
        precision = segments.detected / (self.error_db**2 + segments.noise_variance_db2)
        log_joint, shadowing_db = _compute_cell_log_likelihood(
            centred_db, precision, self.rssi_dbm, self.variance_db2, shadowing_std_db
        )
        log_joint += np.log(
            self.occupancy * (1 - _OUTSIDE_PRIOR) * map_prior.allowed + 1e-30, dtype="f4"
        )[data.zone]
        outside_dbm = (map_prior.prior @ self.rssi_dbm - _OUTSIDE_LOSS_DB)[None]
        precision = segments.detected / (
            np.maximum(self.error_db, _OUTSIDE_STD_DB) ** 2 + segments.noise_variance_db2
        )
        log_outside = _compute_cell_log_likelihood(
            centred_db, precision, outside_dbm, 0, _OUTSIDE_LOSS_DB
        )[0][:, 0]
        log_outside += np.where(data.zone, -np.inf, np.log(_OUTSIDE_PRIOR))
        log_marginal = np.logaddexp(logsumexp(log_joint, axis=1), log_outside)
        # Clipping avoids subnormal numbers, which would slow every matrix product.
        return Posterior(
            np.exp((log_joint - log_marginal[:, None]).clip(-40)), shadowing_db, log_marginal
        )

    def compute_log_likelihood(self, held_out: WeightedSegments) -> np.ndarray:
        """Score each `held_out` segment, without `variance_db2`, which `error_db` already
        includes.
        """
        return (
            replace(self, variance_db2=0 * self.variance_db2)
            .compute_posterior(held_out)
            .log_likelihood
        )

    def _centre_rssi(self, segments: StationarySegments) -> np.ndarray:
        """Return the RSSI of `segments` minus the tag gain and `_REFERENCE_DBM`; 0 if
        undetected.
        """
        centred_db = segments.rssi_dbm - self.gain_db[segments.tag, None] - _REFERENCE_DBM
        return np.asarray(np.nan_to_num(centred_db), np.float32)

    def _update_parameters(
        self, data: WeightedSegments, posterior: Posterior, free_anchors: Collection[int]
    ) -> Self:
        """Run the M step, and return the updated fit."""
        (segments, weight, _), (responsibility, shadowing_db, _), map_prior = (
            data,
            posterior,
            self.map_prior,
        )
        inside_probability = responsibility.sum(axis=1)
        # The mean shadowing of a tag's segments is attributed to its gain.
        shadowing_sum_db = weight * (responsibility * shadowing_db).sum(axis=1)
        step_db = estimate_gains_db(
            segments.tag, shadowing_sum_db, weight * inside_probability, 1e-3, len(self.gain_db)
        )
        fit = replace(self, gain_db=self.gain_db + step_db)
        shadowing_db = shadowing_db - step_db[segments.tag, None].astype(np.float32)
        centred_db, weighted_shadowing_db = (
            fit._centre_rssi(segments),
            responsibility * shadowing_db,
        )

        # Each anchor's w is a ridge regression over the cells, weighted by their responsibilities.
        precision = (
            weight[:, None] * segments.detected / (self.error_db**2 + segments.noise_variance_db2)
        )
        precision = precision.astype(np.float32)
        cell_precision = responsibility.T @ precision
        weighted_residual = (
            responsibility.T @ (precision * centred_db) - weighted_shadowing_db.T @ precision
        )
        weighted_residual -= cell_precision * (map_prior.base_dbm - _REFERENCE_DBM)
        rssi_dbm, variance_db2, coefficients = map_prior.base_dbm.copy(), 0 * map_prior.base_dbm, {}
        for anchor in free_anchors:
            basis = map_prior.basis[anchor].astype(float)
            covariance = np.linalg.inv(
                basis.T * cell_precision[:, anchor] @ basis + np.eye(basis.shape[1])
            )
            coefficients[anchor] = covariance @ (basis.T @ weighted_residual[:, anchor])
            rssi_dbm[:, anchor] += basis @ coefficients[anchor]
            variance_db2[:, anchor] = (basis @ covariance * basis).sum(axis=1)

        # E[(x − rssi − h)²], expanded.
        map_db = (rssi_dbm - _REFERENCE_DBM).astype(np.float32)
        squared_errors = inside_probability[:, None] * (centred_db**2 - segments.noise_variance_db2)
        squared_errors -= (
            2
            * centred_db
            * (responsibility @ map_db + weighted_shadowing_db.sum(axis=1, keepdims=True))
        )
        squared_errors += (
            responsibility @ (map_db**2 + variance_db2) + 2 * weighted_shadowing_db @ map_db
        )
        squared_errors += (weighted_shadowing_db * shadowing_db).sum(axis=1, keepdims=True)
        total, position_counts = (
            weight @ (squared_errors * segments.detected),
            (weight * inside_probability) @ segments.detected,
        )
        pooled_variance = total.sum() / (position_counts.sum() + 1e-3)
        variance = (total + _POOLED_ERROR_WEIGHT * pooled_variance) / (
            position_counts + _POOLED_ERROR_WEIGHT
        )
        # Without the occupancy update, an unvisited zone would attract its neighbours' segments.
        occupancy = (
            map_prior.prior + weight @ responsibility / (weight @ inside_probability + 1e-3)
        ) / 2
        return replace(
            fit,
            rssi_dbm=rssi_dbm,
            variance_db2=variance_db2,
            error_db=np.sqrt(variance.clip(_MIN_ERROR_DB**2)),
            occupancy=occupancy,
            coefficients=coefficients,
        )


def _compute_cell_log_likelihood(
    centred_db: np.ndarray,
    precision: np.ndarray,
    rssi_dbm: np.ndarray,
    variance_db2: np.ndarray | float,
    shadowing_std_db: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return log p and the posterior mean of h, each as segments × cells.

    h ~ N(0, `shadowing_std_db`²) is marginalised. `variance_db2` is that of the map `rssi_dbm`.
    """
    map_db, precision = (rssi_dbm - _REFERENCE_DBM).astype("f4"), precision.astype("f4")
    cost, shadowing_db = compute_pairwise_cost(centred_db, precision, map_db, shadowing_std_db)
    cost += precision @ np.broadcast_to(variance_db2, map_db.shape).T.astype("f4")
    return cost / -2, shadowing_db
