"""Infers from RSSI alone where along a straight leg the walker stopped, and so where they were.

A hypothesis is a set of stops, with a constant speed between them. Under the true one, each
anchor's RSSI changes with the distance walked, and only by noise within a stop.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from blepos.core.records import MAX_VALID_RSSI_DBM, Report
from firmware_protocol import NOT_HEARD_DBM

MAX_SPEED_M_S = 3.0

_MAX_BIN_COUNT, _MAX_ANCHOR_COUNT = 30, 12  # these bound the CPU time of one leg
_INITIAL_VARIANCE_DB2 = 100.0


class WalkParameters(Struct, frozen=True):
    """The prior of a walker's movement, and the noise of RSSI that is averaged over a bin."""

    min_bin_s: float = 1.0
    min_stop_s: float = 3.0
    max_stop_count: int = 3
    stop_probability: float = 0.1  # that a leg has one more stop
    median_speed_m_s: float = 0.8
    log_speed_std: float = 0.6
    profile_variance_db2_m: float = 8.0  # growth of path loss and shadowing per metre walked
    noise_stds_db: tuple[float, ...] = (0.7, 1.5, 3.0, 5.0)  # marginalised, as the hardware varies
    fading_stds_db: tuple[float, ...] = (1.0, 3.0)


class Progress(NamedTuple):
    """The posterior mean and standard deviation of the fraction of a leg covered at `times`."""

    times: np.ndarray
    fraction: np.ndarray
    fraction_std: np.ndarray


class _BinnedRssi(NamedTuple):
    """Each anchor's mean RSSI, and whether it has one, as arrays of bins × anchors."""

    rssi_db: np.ndarray
    is_observed: np.ndarray


def infer_progress(
    reports: Sequence[Report],
    start_time: float,
    end_time: float,
    length_m: float,
    parameters: WalkParameters = WalkParameters(),  # noqa: B008
) -> Progress:
    """Return the progress along a leg of `length_m`, walked from `start_time` to `end_time`."""
    bin_count = min(max(int((end_time - start_time) / parameters.min_bin_s), 1), _MAX_BIN_COUNT)
    edges, bin_s = np.linspace(start_time, end_time, bin_count + 1, retstep=True)
    binned = _bin_reports(reports, edges)
    first, last = np.triu_indices(bin_count + 1, math.ceil(parameters.min_stop_s / bin_s))
    bins = np.arange(bin_count)
    stops = (first[:, None] <= bins) & (bins < last[:, None])  # every interval, as a mask of bins
    # Half of the prior goes to the few stops at a waypoint, where the walker taps the map.
    is_at_waypoint = (first == 0) | (last == bin_count)
    class_sizes = np.where(is_at_waypoint, is_at_waypoint.sum(), (~is_at_waypoint).sum())
    stop_log_prior = np.log(parameters.stop_probability / 2 / class_sizes)

    # Each round adds one stop, in every possible way, to the previous round's best hypothesis.
    is_stopped, log_prior = np.zeros((1, bin_count), bool), np.zeros(1)
    hypotheses, scores = [], []
    for _ in range(parameters.max_stop_count + 1):
        speed_m_s = max(length_m, 1e-3) / ((~is_stopped).sum(axis=1) * bin_s)
        speed_z = np.log(speed_m_s / parameters.median_speed_m_s) / parameters.log_speed_std
        score = log_prior - speed_z**2 / 2
        score += _compute_log_likelihood(binned, is_stopped, length_m, parameters)
        hypotheses.append(is_stopped)
        scores.append(score)
        best = is_stopped[best_index := score.argmax()]
        moving_s = (~(stops | best)).sum(axis=1) * bin_s
        is_valid = ~(stops & best).any(axis=1) & (moving_s > length_m / MAX_SPEED_M_S)
        if not is_valid.any():
            break
        is_stopped = stops[is_valid] | best
        log_prior = log_prior[best_index] + stop_log_prior[is_valid]

    score = np.concatenate(scores)
    posterior = np.exp(score - score.max())
    posterior /= posterior.sum()
    fractions = _compute_edge_fractions(np.concatenate(hypotheses))
    mean = posterior @ fractions
    return Progress(edges, mean, np.sqrt(posterior @ (fractions - mean) ** 2))


def _bin_reports(reports: Sequence[Report], edges: np.ndarray) -> _BinnedRssi:
    """Return the mean RSSI between `edges`, less the mean of each anchor's antenna and channel."""
    anchor_counts = Counter(report.anchor for report in reports).most_common(_MAX_ANCHOR_COUNT)
    columns = {anchor: column for column, (anchor, _) in enumerate(anchor_counts)}
    links: dict[tuple[int, int, int], int] = {}
    rows = [
        (
            r.time - r.mean_over_s / 2,
            column,
            links.setdefault((column, antenna, channel), len(links)),
            rssi_dbm,
        )
        for r in reports
        if (column := columns.get(r.anchor)) is not None and r.time - r.mean_over_s / 2 >= edges[0]
        for antenna, (channel, rssi_dbm) in enumerate(zip(r.channels, r.rssi_dbm, strict=True))
        if NOT_HEARD_DBM < rssi_dbm <= MAX_VALID_RSSI_DBM
    ]
    table = np.array(rows).reshape(-1, 4)
    time, rssi_dbm = table[:, 0], table[:, 3]
    column_index, link_index = table[:, 1:3].astype(int).T
    link_mean_dbm = np.bincount(link_index, rssi_dbm) / np.bincount(link_index)
    cells = np.searchsorted(edges[1:-1], time), column_index
    totals_db, counts = np.zeros((2, len(edges) - 1, len(columns)))
    np.add.at(totals_db, cells, rssi_dbm - link_mean_dbm[link_index])
    np.add.at(counts, cells, 1)
    return _BinnedRssi(totals_db / np.maximum(counts, 1), counts > 0)


def _compute_edge_fractions(is_stopped: np.ndarray) -> np.ndarray:
    """Return the fraction of the leg covered at each bin edge, for each row of `is_stopped`."""
    moving_bins = np.pad((~is_stopped).cumsum(axis=1), ((0, 0), (1, 0)))
    fractions: np.ndarray = moving_bins / moving_bins[:, -1:]
    return fractions


def _compute_log_likelihood(
    binned: _BinnedRssi, is_stopped: np.ndarray, length_m: float, parameters: WalkParameters
) -> np.ndarray:
    """Return the log-likelihood of `binned` for each row of `is_stopped` (hypotheses × bins).

    For each anchor, a Kalman filter tracks the state (p, f) of

        rssi = p + f + noise,   Δp ~ N(0, q · metres walked)

    The fading f is constant within a stop, and is otherwise drawn anew in each bin. Arrays are
    noise levels × hypotheses × anchors.
    """
    edge_fractions = _compute_edge_fractions(is_stopped)
    centres = (edge_fractions[:, 1:] + edge_fractions[:, :-1]) / 2
    steps_m = np.diff(centres, prepend=-1e-9) * max(length_m, 1e-3)
    stds_db = np.array([*product(parameters.noise_stds_db, parameters.fading_stds_db)])
    noise_variance, fading_variance = (stds_db.T**2)[..., None, None]
    shape = len(stds_db), len(is_stopped), binned.rssi_db.shape[1]
    profile_db, fading_db, variance_f, covariance, cost = np.zeros((5, *shape))
    variance_p = np.full(shape, _INITIAL_VARIANCE_DB2)
    for step_m, rssi_db, is_observed in zip(steps_m.T[..., None], *binned, strict=True):
        is_still = step_m == 0
        variance_p += parameters.profile_variance_db2_m * step_m
        variance_f = np.where(is_still, variance_f, fading_variance)
        fading_db *= is_still
        covariance *= is_still

        cross_p, cross_f = variance_p + covariance, variance_f + covariance
        variance = cross_p + cross_f + noise_variance
        precision = is_observed / variance
        innovation_db = rssi_db - profile_db - fading_db
        gain_p, gain_f = cross_p * precision, cross_f * precision
        cost += innovation_db**2 * precision + is_observed * np.log(variance)
        profile_db += gain_p * innovation_db
        fading_db += gain_f * innovation_db
        variance_p -= gain_p * cross_p
        variance_f -= gain_f * cross_f
        covariance -= gain_p * cross_f
    log_likelihood: np.ndarray = np.logaddexp.reduce(-cost.sum(axis=2) / 2, axis=0)
    return log_likelihood
