"""Fingerprints: a tag's recent RSSI for each anchor, antenna and channel."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from blepos.core.method import STEP_S
from blepos.core.readings import Readings
from blepos.core.records import MAX_ANTENNAS
from blepos.estimation.stationarity import compute_change_chi_squared
from blepos.estimation.tag_state import ArrayTable, TagStateTable, split_at_repeats
from blepos.methods.radio_map.lag_compensation import LagCompensator

_as_float32 = partial(np.array, dtype=np.float32)  # NumPy is twice as slow with Python scalars

_MIN_WEIGHT = _as_float32(0.03)  # relative to one reading
_ONES = np.ones(MAX_ANTENNAS * 256, np.float32)
_ONE, _FLUSH_THRESHOLD, _EPSILON, _DB_PER_NEPER = map(
    _as_float32, (1, 1e-6, 1e-20, 20 / math.log(10))
)


class Fingerprints(NamedTuple):
    """A batch of fingerprints. Where nothing was detected, the weight and the RSSI are 0."""

    cell_dbm: np.ndarray  # rows × anchors × antennas × channels
    rssi_dbm: np.ndarray  # rows × anchors: the mean over cells, which cancels most multipath
    weight: np.ndarray  # rows × anchors: the effective number of readings in that mean
    cell_count: np.ndarray  # rows × anchors: the number of cells in that mean

    @classmethod
    def from_totals(cls, totals: np.ndarray) -> Self:
        """Return the fingerprints for `totals`, the amplitude sums and counts of each cell."""
        detected = (totals[1] > _MIN_WEIGHT).astype(np.float32)
        cell_dbm = _compute_mean_db(totals) * detected
        sums = _sum_per_anchor(np.array((cell_dbm, totals[1], detected)))
        cell_count = sums[2]
        return cls(
            cell_dbm,
            sums[0] / np.maximum(cell_count, _ONE),
            sums[1] * np.sign(cell_count),
            cell_count,
        )

    def count_anchors(self) -> list[int]:
        """Return the number of anchors with a detection in each row."""
        return [len(weights) - weights.count(0) for weights in self.weight.tolist()]

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(column[rows] for column in self))

    def subtract_gain(self, gain_db: np.ndarray) -> Self:
        """Return a copy with `gain_db` subtracted from `rssi_dbm`.

        `cell_dbm` is unchanged, because only the differences between its values are used.
        """
        cell_dbm, rssi_dbm, weight, cell_count = self
        return type(self)(cell_dbm, rssi_dbm - gain_db * np.sign(weight), weight, cell_count)

    def subtract_offset(self, offset_db: np.ndarray) -> Self:
        """Return a copy with `offset_db` subtracted, which broadcasts against rows × anchors."""
        cell_dbm = self.cell_dbm + offset_db[..., None, None] * np.sign(self.cell_dbm)
        return self.subtract_gain(offset_db)._replace(cell_dbm=cell_dbm)


def compute_antenna_features(cell_dbm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each anchor's gain-invariant features of `cell_dbm`, and the fraction observed.

    The first features are each antenna's excess over the mean, which depends on direction because
    the antennas face different ways. The last is the scatter between channels, which grows with
    multipath.
    """
    *rows, antennas, channels = cell_dbm.shape
    antenna_sum_matrix, excess_matrix = _build_feature_matrices(antennas, channels)
    cell_dbm = cell_dbm.reshape(*rows, antennas * channels)
    detected = np.sign(-cell_dbm)
    counts = detected @ antenna_sum_matrix
    antenna_dbm = cell_dbm @ antenna_sum_matrix / np.maximum(counts, _ONE)
    scatter_db = cell_dbm - antenna_dbm.repeat(channels, axis=-1) * detected
    degrees_of_freedom = _sum_last_axis(counts - _ONE)
    features_db = antenna_dbm @ excess_matrix
    variance_db2 = np.vecdot(scatter_db, scatter_db) / np.maximum(degrees_of_freedom, _ONE)
    features_db[..., -1] = np.sqrt(variance_db2)
    # Zero unless every antenna has a detection. A single antenna has no features.
    detected_fraction = np.sign(np.minimum.reduce(counts, axis=-1))
    if antennas == 1:
        detected_fraction *= 0
    elif channels > 1:
        detected_fraction *= degrees_of_freedom / (antennas * (channels - 1))
    return features_db, detected_fraction


@cache
def _build_feature_matrices(antennas: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrices cells → antenna sums and antennas → excesses (plus a spare column)."""
    identity_matrix = np.eye(antennas, antennas + 1, dtype=np.float32)
    excess_matrix = identity_matrix - identity_matrix.mean(axis=0)
    return identity_matrix[:, :-1].repeat(channels, axis=0), excess_matrix


class FingerprintParameters(Struct, frozen=True):
    """The time scales and the jump test of `FingerprintAccumulator`."""

    # Over this time, the RSSI drifts by the error of one reading. The weights are then those of a
    # Kalman filter, whose time constant converges to the square root of the report interval.
    random_walk_s: float = 3.0
    # A tag cannot leave the site, so the drift saturates: it takes at least this many intervals.
    random_walk_intervals: float = 1.0
    # That alone would retain an inactive anchor's RSSI for minutes, so it also decays with the time
    # constant stale_s + stale_intervals × report interval.
    stale_s: float = 5.0
    stale_intervals: float = 0.5
    interval_time_constant_s: float = 60.0  # of the mean report interval
    # A change that exceeds these variations by `jump_sigmas` discards the old totals.
    reading_std_db: float = 5.0
    frame_drift_std_db: float = 3.0
    jump_sigmas: float = 5.0


class _AnchorTotals(ArrayTable):
    """Tags × anchors × …. All values decay exponentially."""

    totals: np.ndarray  # × (amplitude sum, reading count) × antennas × channels
    report_count: np.ndarray  # the steps in which the anchor reported


class FingerprintAccumulator:
    """The exponentially decaying totals of every tag, indexed by slot.

    Totals of n readings that are t seconds old are scaled by
    exp(−t / stale) / (1 + n t / random walk).
    """

    def __init__(self, shape: tuple[int, int, int], parameters: FingerprintParameters) -> None:
        """`shape` is anchors, antennas and channels."""
        self._shape, self._parameters = shape, parameters
        totals = np.zeros((1, shape[0], 2, *shape[1:]), np.float32)
        self._table = TagStateTable(_AnchorTotals(totals, np.zeros((1, shape[0]), np.float32)))
        self._durations_s: dict[int, float] = {}  # by slot: the time that `report_count` covers
        self._lag_compensator = LagCompensator()
        jump_stds_db = parameters.reading_std_db, parameters.frame_drift_std_db
        self._jump_variances_db2 = [_as_float32(std_db**2) for std_db in jump_stds_db]

    def adopt_state(self, previous: Self, previous_indices: list[int]) -> None:
        """Copy the state of `previous`. `previous_indices` has each anchor's index there, or −1."""
        if self._shape[1:] == previous._shape[1:]:
            self._table.reindex_anchors(previous._table, previous_indices)
            self._durations_s = previous._durations_s
            self._lag_compensator = previous._lag_compensator
            self._lag_compensator.reindex_anchors(previous_indices)

    def update(
        self, slots: Sequence[int], elapsed_s: Sequence[float], readings: Readings
    ) -> tuple[Fingerprints, list[float]]:
        """Add `readings`, and return each step's fingerprint and report interval.

        The report interval is the time between steps that contain the tag's most frequent anchor.
        Each slot's steps must be in order, and `elapsed_s` is `inf` for its first.
        """
        self._table.reserve(max(slots) + 1)
        readings = self._lag_compensator.compensate_readings(slots, elapsed_s, readings)
        totals = readings.sum_amplitudes((len(slots), *self._shape))
        intervals_s = []
        for rows in split_at_repeats(slots):
            intervals_s += self._accumulate_totals(slots[rows], elapsed_s[rows], totals[:, rows])
        return Fingerprints.from_totals(totals), intervals_s

    def _accumulate_totals(
        self, slots: Sequence[int], elapsed_s: Sequence[float], new_totals: np.ndarray
    ) -> list[float]:
        """Add the decayed totals of distinct `slots` to `new_totals`; return their intervals."""
        parameters, state = self._parameters, self._table.rows
        rows = slice(slots[0], slots[0] + 1) if len(slots) == 1 else np.array(slots)
        decays = [math.exp(-since_s / parameters.interval_time_constant_s) for since_s in elapsed_s]
        old_totals = state.totals[rows].transpose(2, 0, 1, 3, 4).copy()
        old_sums, new_sums = _sum_per_anchor(old_totals), _sum_per_anchor(new_totals)
        report_counts = state.report_count[rows] * np.array(decays, np.float32)[:, None]
        report_counts += np.sign(new_sums[1])
        state.report_count[rows] = report_counts

        intervals_s, factors = [], []
        max_counts = np.maximum.reduce(report_counts, axis=1).tolist()
        jumps = self._detect_jumps(old_sums, new_sums)
        for slot, since_s, decay, max_count, has_jumped in zip(
            slots, elapsed_s, decays, max_counts, jumps, strict=True
        ):
            duration_s = self._durations_s.get(slot, 0) * decay + since_s if decay else STEP_S
            self._durations_s[slot] = duration_s
            intervals_s.append(interval_s := duration_s / max(max_count, 1))
            stale_s = parameters.stale_s + parameters.stale_intervals * interval_s
            retention = 0.0 if has_jumped else math.exp(-since_s / stale_s)
            walk_s = max(parameters.random_walk_s, parameters.random_walk_intervals * interval_s)
            drift = since_s / (walk_s * self._shape[1]) if retention else 0.0
            factors.append((retention, drift))
        columns = np.array(factors, np.float32)
        retained_fraction = columns[:, :1] / (old_sums[1] * columns[:, 1:] + _ONE)
        old_totals *= retained_fraction[..., None, None]
        new_totals += old_totals
        # Flush to zero, or a dead anchor's totals would decay into slow subnormal numbers.
        new_totals *= new_totals[1] > _FLUSH_THRESHOLD
        state.totals[rows] = new_totals.transpose(1, 2, 0, 3, 4)
        return intervals_s

    def _detect_jumps(self, before: np.ndarray, after: np.ndarray) -> Iterator[bool]:
        """Yield for each row whether the RSSI changed from `before` to `after` by more than fading.

        A jump means that the tag has moved. Half the anchors must have reported, so that one
        outlying message cannot reset all the others.
        """
        parameters, count = self._parameters, after[1] * (before[1] > _ONE)
        change_db = _compute_mean_db(after * before[::-1])  # the ratio of two means in one log
        chi_squared = compute_change_chi_squared(change_db, count, *self._jump_variances_db2)
        for row, (statistic, counts) in enumerate(
            zip(chi_squared.tolist(), count.tolist(), strict=True)
        ):
            mean = len(counts) - counts.count(0)
            yield statistic > mean + parameters.jump_sigmas * math.sqrt(2 * mean) and bool(
                2 * np.count_nonzero(after[1, row])
                >= np.count_nonzero(before[1, row] > _MIN_WEIGHT)
            )


def _compute_mean_db(totals: np.ndarray) -> np.ndarray:
    totals = totals + _EPSILON
    decibels: np.ndarray = np.log(totals[0] / totals[1]) * _DB_PER_NEPER
    return decibels


def _sum_per_anchor(cells: np.ndarray) -> np.ndarray:
    *rows, antennas, channels = cells.shape
    return _sum_last_axis(cells.reshape(*rows, antennas * channels))


def _sum_last_axis(values: np.ndarray) -> np.ndarray:
    # Several times faster than `sum` on such short axes.
    total: np.ndarray = np.vecdot(values, _ONES[: values.shape[-1]])
    return total
