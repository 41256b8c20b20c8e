"""Converts survey readings to a fingerprint per survey point, and to validation sequences."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from blepos.core.method import STEP_S
from blepos.core.readings import Readings
from blepos.core.records import CLOCK_RESET_S
from blepos.estimation.report_interval import MAX_READING_COUNT, estimate_report_interval_s
from blepos.methods.radio_map.fingerprint import (
    FingerprintAccumulator,
    FingerprintParameters,
    Fingerprints,
)
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M
from blepos.storage.dataset import Dataset

WALK_BIN_M = 0.5  # a walk gives one survey point per bin
_OUTLIER_THRESHOLD_DB = 15  # above the cell mean; more than fading can add
_SEQUENCE_STEPS = 10
_MAX_SEQUENCES = 600
_SLOW_REPORT_INTERVAL_S = 2.0
_PRIOR_NOISE_DB, _NOISE_PRIOR_WEIGHT, _MIN_NOISE_DB = 4.0, 10, 1.0
_READINGS_PER_CHUNK, _SEQUENCES_PER_CHUNK = 1 << 18, 50  # limit the working memory


@dataclass(frozen=True)
class SurveySamples:
    """One row per tag and survey point. `points` has x, y and floor × FLOOR_SEPARATION_M."""

    points: np.ndarray
    tag: np.ndarray
    is_stationary: np.ndarray
    fingerprints: Fingerprints

    @property
    def point_count(self) -> int:
        return len(np.unique(self.points.round(2), axis=0))

    def select_rows(self, rows: np.ndarray) -> Self:
        return type(self)(
            self.points[rows],
            self.tag[rows],
            self.is_stationary[rows],
            self.fingerprints.select_rows(rows),
        )


@dataclass(frozen=True)
class ValidationSequences:
    """The fingerprints that the service would compute in the first steps at each point."""

    points: np.ndarray
    sample_index: np.ndarray
    elapsed_s: np.ndarray  # since the previous row; infinite at the start of a sequence
    fingerprints: Fingerprints

    def select_rows(self, mask: np.ndarray) -> Self:
        """Return the rows in `mask`. A sequence restarts after each removed row."""
        elapsed_s = np.where(np.roll(mask, 1), self.elapsed_s, np.inf)[mask]
        return type(self)(
            self.points[mask],
            self.sample_index[mask],
            elapsed_s,
            self.fingerprints.select_rows(mask),
        )

    def select_by_sample(self, sample_mask: np.ndarray) -> Self:
        """Return the rows that match `SurveySamples.select_rows(sample_mask)`, reindexed."""
        return replace(
            self, sample_index=(sample_mask.cumsum() - 1)[self.sample_index]
        ).select_rows(sample_mask[self.sample_index])


def preprocess_survey(survey: Dataset) -> tuple[SurveySamples, ValidationSequences, float]:
    """Return the samples and validation sequences of `survey`, and its reading noise in dB.

    The noise is the standard deviation of a reading about its mean for that point, antenna and
    channel.
    """
    readings = survey.readings
    shape = len(survey.anchors), int(readings.antenna.max()) + 1, int(readings.channel.max()) + 1
    run_starts, run_lengths = _compress_runs(survey)
    points, is_stationary = (
        survey.points * (1, 1, FLOOR_SEPARATION_M),
        run_starts.get_stationary_mask(),
    )

    binned_points = np.where(is_stationary[:, None], points, np.rint(points / WALK_BIN_M))
    keys, sample_index = np.unique(
        np.c_[survey.tag, is_stationary, binned_points], axis=0, return_inverse=True
    )
    fingerprints, noise_db = _compute_fingerprints(readings, sample_index, (len(keys), *shape))
    stop_counts = np.bincount(sample_index)
    centres = np.column_stack([np.bincount(sample_index, axis) / stop_counts for axis in points.T])
    samples = SurveySamples(centres, keys[:, 0].astype(int), keys[:, 1] > 0, fingerprints)

    path = assign_path_ids(run_starts)
    report_interval_s = _estimate_report_interval(survey, path, run_lengths)
    # Running means have little variance, but they are correlated and lag behind a moving tag.
    noise_db = max(
        noise_db, _PRIOR_NOISE_DB if report_interval_s > _SLOW_REPORT_INTERVAL_S else _MIN_NOISE_DB
    )

    stop, sequence_index, elapsed_s, step_index = _select_validation_steps(
        run_starts, path, is_stationary, report_interval_s
    )
    fingerprints = _replay_steps(
        readings, step_index.repeat(run_lengths), sequence_index, elapsed_s, shape
    )
    return (
        samples,
        ValidationSequences(points[stop], sample_index[stop], elapsed_s, fingerprints),
        noise_db,
    )


def assign_path_ids(survey: Dataset) -> np.ndarray:
    """Return a path id for each reading. A path is one stationary stop or one walk of one tag."""
    stop, is_stationary = survey.readings.row, survey.get_stationary_mask()
    tag = survey.tag[stop]
    tag_order, walk_id = tag.argsort(kind="stable"), np.zeros(len(stop), int)
    step_s = np.diff(survey.time[tag_order], prepend=np.inf)
    walk_id[tag_order] = (
        (np.diff(tag[tag_order], prepend=-1) != 0) | (step_s < -CLOCK_RESET_S)
    ).cumsum()
    is_standing: np.ndarray = is_stationary[stop]
    walk_index: np.ndarray = len(is_stationary) + walk_id
    return np.where(is_standing, stop, walk_index)


def _compress_runs(survey: Dataset) -> tuple[Dataset, np.ndarray]:
    """Return the first reading of each run with the same stop and step, and the run lengths."""
    is_run_start = np.ones(len(survey.time), bool)
    for start in range(0, len(is_run_start), _READINGS_PER_CHUNK):
        rows = slice(start, start + _READINGS_PER_CHUNK + 1)
        is_run_start[rows][1:] = np.diff(survey.readings.row[rows]) != 0
        is_run_start[rows][1:] |= np.diff(survey.time[rows] // STEP_S) != 0
    (start_rows,) = is_run_start.nonzero()
    run_starts = replace(
        survey, readings=survey.readings.select_subset(start_rows), time=survey.time[start_rows]
    )
    return run_starts, np.diff(start_rows, append=len(is_run_start))


def _compute_fingerprints(
    readings: Readings, sample_index: np.ndarray, shape: tuple[int, ...]
) -> tuple[Fingerprints, float]:
    """Return each sample's fingerprint, and the noise in dB of a reading about its cell mean."""

    def iterate_chunks() -> Iterator[tuple[Readings, np.ndarray]]:
        for start in range(0, len(readings.row), _READINGS_PER_CHUNK):
            chunk = readings.select_subset(slice(start, start + _READINGS_PER_CHUNK))
            chunk = chunk._replace(row=sample_index[chunk.row])
            yield chunk, chunk.compute_flat_indices(shape)

    sums, counts = np.zeros((2, math.prod(shape)), np.float32)
    for chunk, cells in iterate_chunks():
        np.add.at(sums, cells, chunk.rssi_dbm)
        np.add.at(counts, cells, np.float32(1))
    # One outlier would outweigh hundreds of readings in a mean of amplitudes.
    outlier_dbm = sums / np.maximum(counts, 1) + _OUTLIER_THRESHOLD_DB
    totals = np.zeros((2, *shape), np.float32)
    for chunk, cells in iterate_chunks():
        totals += chunk.select_subset(chunk.rssi_dbm < outlier_dbm[cells]).sum_amplitudes(shape)
    fingerprints = Fingerprints.from_totals(totals)

    # The prior keeps the estimate defined for a survey with one reading per point.
    sum_of_squares = _NOISE_PRIOR_WEIGHT * _PRIOR_NOISE_DB**2
    degrees_of_freedom = _NOISE_PRIOR_WEIGHT - np.count_nonzero(fingerprints.cell_dbm)
    for chunk, cells in iterate_chunks():
        residual_db = (chunk.rssi_dbm - fingerprints.cell_dbm.take(cells))[
            chunk.rssi_dbm < outlier_dbm[cells]
        ]
        sum_of_squares += np.square(residual_db, dtype=float).sum()
        degrees_of_freedom += len(residual_db)
    return fingerprints, math.sqrt(sum_of_squares / degrees_of_freedom)


def _estimate_report_interval(survey: Dataset, path: np.ndarray, run_lengths: np.ndarray) -> float:
    """Return the median interval in seconds between one anchor's reports, in whole steps.

    `path` and `run_lengths` have one entry per run from `_compress_runs`.
    """
    sampled_runs = slice(np.searchsorted(run_lengths.cumsum(), MAX_READING_COUNT) + 1)
    path = path[sampled_runs].repeat(run_lengths[sampled_runs])
    link = path * len(survey.anchors) + survey.readings.anchor[: len(path)]
    return estimate_report_interval_s(link, survey.time[: len(path)] // STEP_S * STEP_S)


def _select_validation_steps(
    run_starts: Dataset, path: np.ndarray, is_stationary: np.ndarray, step_s: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Select step sequences from the start of each stationary stop and from all of each walk.

    Return each step's stop, sequence index and elapsed time, and each run's step index or −1.
    `step_s` must let most anchors report, or a slow survey would give only cold starts.
    """
    tick = (run_starts.time // step_s).astype(np.int64)
    span = np.ptp(tick) + 1
    step_keys = path * span + tick - tick.min()
    steps, first_rows = np.unique(step_keys, return_index=True)
    stop = run_starts.readings.row[first_rows]
    index_in_path = np.arange(len(steps)) - np.searchsorted(steps, steps // span * span)
    sequence = np.cumsum(index_in_path % _SEQUENCE_STEPS == 0)
    selected_sequences = np.unique(
        sequence[~is_stationary[stop] | (index_in_path < _SEQUENCE_STEPS)]
    )
    selected_sequences = np.sort(
        np.random.default_rng(0).permutation(selected_sequences)[:_MAX_SEQUENCES]
    )
    is_selected = np.isin(sequence, selected_sequences)
    steps, stop, sequence_index = (
        steps[is_selected],
        stop[is_selected],
        np.searchsorted(selected_sequences, sequence[is_selected]),
    )

    row = np.searchsorted(steps, step_keys).clip(max=len(steps) - 1)
    elapsed_s = np.where(
        np.diff(sequence_index, prepend=-1), np.inf, np.diff(steps, prepend=0) * step_s
    )
    return (
        stop,
        sequence_index,
        elapsed_s,
        np.where(steps[row] == step_keys, row, -1).astype(np.int16),
    )


def _replay_steps(
    readings: Readings,
    step: np.ndarray,
    sequence_index: np.ndarray,
    elapsed_s: np.ndarray,
    shape: tuple[int, int, int],
) -> Fingerprints:
    """Return each step's fingerprint as the service computes it. `step` is given per reading."""
    chunks, chunk_starts = (
        [],
        np.searchsorted(
            sequence_index, range(0, sequence_index[-1] + 1, _SEQUENCES_PER_CHUNK)
        ).tolist(),
    )
    for start, end in pairwise([*chunk_starts, len(sequence_index)]):
        (rows,) = ((start <= step) & (step < end)).nonzero()
        chunk = readings.select_subset(rows)._replace(row=step[rows] - start)
        chunk_sequences = (sequence_index[start:end] - sequence_index[start]).tolist()
        chunks.append(
            FingerprintAccumulator(shape, FingerprintParameters()).update(
                chunk_sequences, elapsed_s[start:end].tolist(), chunk
            )[0]
        )
    return Fingerprints(*map(np.concatenate, zip(*chunks, strict=True)))
