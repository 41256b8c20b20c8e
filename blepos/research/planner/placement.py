"""Placement of additional anchors where they best distinguish similar fingerprints."""

import math
from statistics import median

import numpy as np

from blepos.core.site import Anchor, Site
from blepos.errors import InputError
from blepos.methods.radio_map.grid import get_floor_indices
from blepos.research.planner.assumptions import LIVE_READING_COUNT, Assumptions
from blepos.research.planner.floor_space import FloorSpace
from blepos.research.planner.simulation import (
    MIN_LOG_LIKELIHOOD,
    compute_likelihoods,
    predict_prior_rssi,
)
from blepos.sim.propagation import SHADOWING_DB
from blepos.sim.receivers import SENSITIVITY_DBM

_CANDIDATE_COUNT = 250
_PROBE_COUNT = 400
_ALTERNATIVES_PER_PROBE = 48


def select_additional_anchors(
    site: Site, anchors: list[Anchor], space: FloorSpace, assumptions: Assumptions, count: int
) -> list[Anchor]:
    """Return `count` new anchors, chosen greedily to minimise the confusion distance.

    Shadowing is excluded, because the simulated shadowing is random and must not decide a real
    position.
    """
    if not count:
        return []
    grid_cells = space.grid_cells
    if count > len(grid_cells):
        raise InputError(f"the site has room for {len(grid_cells)} more anchors at most; add fewer")
    height_m = median(anchor.z for anchor in anchors) if anchors else Anchor().z
    indoors = grid_cells[space.indoors] if space.indoors.sum() >= count else grid_cells
    positions = indoors[_sample_farthest_points(indoors, _CANDIDATE_COUNT)]
    candidates = [
        Anchor(None, round(x, 2), round(y, 2), height_m, site.floor_names[floor])
        for (x, y, _), floor in zip(positions.tolist(), get_floor_indices(positions), strict=True)
    ]
    existing_dbm = predict_prior_rssi(site, anchors, grid_cells)
    candidate_dbm = predict_prior_rssi(site, candidates, grid_cells).astype(np.float32)
    # Both positions of a confused pair have independent RSSI errors, hence the factor √2.
    error_db = math.sqrt(2) * math.hypot(
        assumptions.compute_rssi_std_db(LIVE_READING_COUNT), SHADOWING_DB
    )

    def select_next(chosen: list[int]) -> int:
        rssi_dbm = np.c_[existing_dbm, candidate_dbm[:, chosen]]
        confusion_m = _compute_confusion_distance_m(grid_cells, rssi_dbm, candidate_dbm, error_db)
        confusion_m[chosen] = np.inf
        return int(confusion_m.argmin())

    chosen: list[int] = []
    for _ in range(count):
        chosen.append(select_next(chosen))
    # Early choices ignored later ones, so re-optimise each anchor once.
    for _ in range(count * (count > 1)):
        chosen = [*chosen[1:], select_next(chosen[1:])]
    return [candidates[index] for index in chosen]


def _compute_confusion_distance_m(
    grid_cells: np.ndarray, rssi_dbm: np.ndarray, candidate_dbm: np.ndarray, error_db: float
) -> np.ndarray:
    """Return, per added candidate, the mean distance between positions that are confused.

    For a position p, alternatives r are sampled by their likelihood under the existing anchors. A
    candidate whose RSSI differs by Δ dB between them leaves Σ d(p, r) w / Σ w, with w = exp(−Δ² / 2
    error²).
    """
    rng = np.random.default_rng(0)
    probes = rng.permutation(len(grid_cells))[:_PROBE_COUNT]
    quantiles = (np.arange(_ALTERNATIVES_PER_PROBE) + 0.5) / _ALTERNATIVES_PER_PROBE
    # Avoids aliasing between the quantiles and the grid rows.
    order = rng.permutation(len(grid_cells))
    totals = compute_likelihoods(rssi_dbm[probes], rssi_dbm[order], error_db).cumsum(axis=1)
    alternatives = order[[np.searchsorted(total, quantiles * total[-1]) for total in totals]]
    distance_m = np.linalg.norm(grid_cells[alternatives] - grid_cells[probes, None], axis=2).astype(
        np.float32
    )
    normalised_rssi = np.maximum(candidate_dbm, SENSITIVITY_DBM) / error_db
    exponent: np.ndarray = (normalised_rssi[alternatives] - normalised_rssi[probes, None]) ** 2 / 2
    similarity = np.exp(-np.minimum(exponent, -MIN_LOG_LIKELIHOOD))
    return np.asarray(
        (np.einsum("pr,prc->pc", distance_m, similarity) / similarity.sum(axis=1)).mean(axis=0)
    )


def _sample_farthest_points(points: np.ndarray, count: int) -> list[int]:
    """Return `count` indices by farthest-point sampling, which includes corners and edges."""
    chosen, gap_m = [], np.full(len(points), np.inf)
    for _ in range(min(count, len(points))):
        chosen.append(int(gap_m.argmax()))
        gap_m = np.minimum(gap_m, np.linalg.norm(points - points[chosen[-1]], axis=1))
    return chosen
