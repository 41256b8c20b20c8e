"""Estimates the position error between survey points by cross-validation."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from blepos.methods.radio_map.filter import Belief, FilterInput
from blepos.methods.radio_map.fingerprint import Fingerprints
from blepos.methods.radio_map.grid import get_floor_indices
from blepos.methods.radio_map.locator import Locator, LocatorParameters
from blepos.methods.radio_map.model import RadioMapModel
from blepos.training.radio_map.geometry import is_in_hull
from blepos.training.radio_map.grid import compute_spacing_m
from blepos.training.radio_map.position_forest import sample_rssi
from blepos.training.radio_map.samples import SurveySamples, ValidationSequences

Progress = Callable[[range], Iterable[int]]

DEFAULT_RADIUS_SCALE = 1.5  # typical of real sites

_FOLD_COUNT = 5
_TARGET_TEST_POINTS = 120  # a large survey reaches this with only some of its folds
_WALK_BLOCK_M = 1.5  # errors along a walk are uncorrelated beyond this distance
_RADIUS_SCALE_PRIOR_WEIGHT = 20
_MIN_RADIUS_SCALE = 1.4  # validation covers only the survey's tag, day and area
_SIMULATED_FINGERPRINTS = 600
_READINGS_PER_CELL = 3.0  # typical of a live fingerprint


class ValidationResult(NamedTuple):
    """The true position, error and estimated standard deviation of each test estimate."""

    points: np.ndarray
    errors_m: np.ndarray
    std_m: np.ndarray
    is_floor_correct: np.ndarray


def cross_validate(
    fit: Callable[[SurveySamples], RadioMapModel],
    samples: SurveySamples,
    sequences: ValidationSequences,
    seed: int,
    progress: Progress,
) -> ValidationResult:
    """Test `sequences` with models that `fit` trains on the other folds of `samples`."""
    fold = _assign_folds(samples, seed)
    is_interior = _find_interior_points(samples.points)[sequences.sample_index]
    folds = np.unique(fold[sequences.sample_index[is_interior]])
    required_folds = math.ceil(_TARGET_TEST_POINTS * _FOLD_COUNT / len(set(sequences.sample_index)))
    results = []
    for fold_index in progress(range(min(len(folds), required_folds))):
        test_sequences = sequences.select_rows(
            is_interior & (fold[sequences.sample_index] == folds[fold_index])
        )
        model = fit(samples.select_rows(fold != folds[fold_index]))
        results.append(
            _evaluate_model(
                model, test_sequences.fingerprints, test_sequences.points, test_sequences.elapsed_s
            )
        )
    return ValidationResult(*map(np.concatenate, zip(*results, strict=True)))


def simulate_validation(
    model: RadioMapModel, grid_cells: np.ndarray, seed: int
) -> ValidationResult:
    """Test `model` on unsurveyed `grid_cells`, with RSSI sampled from the map and its error."""
    rng, radio, (_, *cell_shape) = np.random.default_rng(seed), model.radio, model.shape
    prior = model.grid.prior[grid_cells].astype(float)
    grid_cells = rng.choice(grid_cells, _SIMULATED_FINGERPRINTS, p=prior / prior.sum())
    rssi_dbm = sample_rssi(radio, grid_cells, rng)
    rssi_dbm += rng.normal(0, radio.reading_noise_db / _READINGS_PER_CELL**0.5, rssi_dbm.shape)
    detected = (rssi_dbm > radio.sensitivity_dbm).astype(np.float32) * math.prod(cell_shape)
    zero_features = np.zeros((*detected.shape, *cell_shape), np.float32)
    fingerprints = Fingerprints(
        zero_features, rssi_dbm * (detected > 0), detected * _READINGS_PER_CELL, detected
    )
    truth = model.grid.points[grid_cells]
    return _evaluate_model(model, fingerprints, truth, np.full(len(truth), np.inf))


def calibrate_radius_scale(validation: ValidationResult, point_count: int) -> float:
    """Return the factor from a standard deviation to a radius that covers 95% of the errors.

    The measured factor is shrunk towards `DEFAULT_RADIUS_SCALE` when `point_count` is small.
    """
    measured = np.quantile(validation.errors_m / validation.std_m, 0.95)
    scale = np.average(
        [measured, DEFAULT_RADIUS_SCALE], 0, [point_count, _RADIUS_SCALE_PRIOR_WEIGHT]
    )
    return max(float(scale), _MIN_RADIUS_SCALE)


def _assign_folds(samples: SurveySamples, seed: int) -> np.ndarray:
    """Return each sample's fold. Samples along a walk are correlated, and are assigned in
    blocks.
    """
    points = samples.points
    binned_points = np.where(
        samples.is_stationary[:, None], points.round(2), points // _WALK_BLOCK_M
    )
    blocks, block = np.unique(binned_points, axis=0, return_inverse=True)
    if len(blocks) < 2:
        block = np.arange(len(block))
    shuffled_indices: np.ndarray = np.random.default_rng(seed).permutation(block.max() + 1)
    return np.asarray(shuffled_indices[block] % _FOLD_COUNT)


def _find_interior_points(points: np.ndarray) -> np.ndarray:
    """Return a mask of the interior `points`, or of all if at most half are, as in a corridor.

    Holding out a boundary point makes the map extrapolate there, which the final map does not.
    """
    is_interior = is_in_hull(points, points, -compute_spacing_m(points) / 4)
    return is_interior if is_interior.mean() > 0.5 else np.ones_like(is_interior)


def _evaluate_model(
    model: RadioMapModel, fingerprints: Fingerprints, truth: np.ndarray, elapsed_s: np.ndarray
) -> ValidationResult:
    """Estimate a position from each of `fingerprints`, and compare it with `truth`."""
    locator, belief, estimates = Locator(model, LocatorParameters()), Belief(), []
    for start in range(0, len(truth), locator.batch_size):
        chunk, inputs = slice(start, start + locator.batch_size), []
        for interval_s in elapsed_s[chunk].tolist():
            belief = Belief() if interval_s == math.inf else belief
            inputs.append(FilterInput(belief, interval_s, interval_s))
        estimates += locator.locate_fingerprints(inputs, fingerprints.select_rows(chunk))
    x, y, floor, std_m = np.transpose([(e.x, e.y, e.floor, e.std_m) for e in estimates])
    errors_m = np.hypot(*(np.c_[x, y] + model.grid.origin - truth[:, :2]).T)
    return ValidationResult(truth, errors_m, std_m, floor == get_floor_indices(truth))
