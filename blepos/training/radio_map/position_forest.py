"""Trains the position forest on survey fingerprints and on samples from the radio map.

On the survey alone it would overfit each point's multipath and fail between points. On the map
alone it would add no information to the map.
"""

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from blepos.estimation.gain import GAIN_PARAMETERS
from blepos.methods.radio_map.forest_prediction import compute_forest_features
from blepos.methods.radio_map.grid import Grid
from blepos.methods.radio_map.likelihood import RadioMap
from blepos.training.radio_map.samples import SurveySamples

_TREE_COUNT, _MAX_DEPTH, _MIN_SAMPLES_LEAF = 15, 18, 8
_MAX_FEATURES_FRACTION = 0.34  # considered at each split
_SAMPLES_PER_CELL, _MIN_SAMPLES, _MAX_SAMPLES = 20, 8000, 40_000
_CHUNK_SIZE = 4000
_SURVEY_FRACTION = 0.5  # of the training samples
_MAX_READINGS = 20  # averaged in one RSSI value
_OUTLIER_FRACTION, _MAX_OUTLIER_DB = 0.02, 25.0
_DROPOUT_FRACTIONS = 0.3, 0.6  # of the anchors, as before slow ones first report
_SENSITIVITY_STD_DB = 3.0


def train_position_forest(
    grid: Grid, radio: RadioMap, centres: np.ndarray, samples: SurveySamples | None, seed: int
) -> ExtraTreesRegressor:
    """Return a forest that predicts positions in `grid` from augmented RSSI vectors."""
    rng = np.random.default_rng(seed)
    sample_count = min(max(_SAMPLES_PER_CELL * grid.surveyed_count, _MIN_SAMPLES), _MAX_SAMPLES)
    cell_weights = np.minimum(grid.prior, 1, dtype=float)
    features, points = [], []
    for _ in range(sample_count // _CHUNK_SIZE):
        grid_cells = rng.choice(len(cell_weights), _CHUNK_SIZE, p=cell_weights / cell_weights.sum())
        rssi_dbm, targets = sample_rssi(radio, grid_cells, rng), grid.cells[grid_cells]
        if samples and len(samples.points):
            survey_rows = rng.integers(
                len(samples.points), size=int(_SURVEY_FRACTION * _CHUNK_SIZE)
            )
            detected = samples.fingerprints.weight[survey_rows] > 0
            surveyed_dbm: np.ndarray = samples.fingerprints.rssi_dbm[survey_rows]
            rssi_dbm[: len(survey_rows)] = np.where(detected, surveyed_dbm, -np.inf)
            targets[: len(survey_rows)] = samples.points[survey_rows] - (*grid.origin, 0)
        rssi_dbm, detected = _augment_rssi(radio, rssi_dbm, rng)
        has_detection = detected.any(axis=1)
        features.append(
            compute_forest_features(rssi_dbm[has_detection], detected[has_detection], centres)
        )
        points.append(targets[has_detection])
    forest = ExtraTreesRegressor(
        _TREE_COUNT,
        max_depth=_MAX_DEPTH,
        min_samples_leaf=_MIN_SAMPLES_LEAF,
        max_features=_MAX_FEATURES_FRACTION,
        n_jobs=2,
        random_state=seed,
    )
    return forest.fit(np.concatenate(features), np.concatenate(points))


def sample_rssi(radio: RadioMap, grid_cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the true mean RSSI in `grid_cells` from the map `radio` and its error."""
    error_db: np.ndarray = radio.rssi_error_db * radio.error_scale[grid_cells, None]
    mean_dbm: np.ndarray = radio.rssi_dbm[grid_cells]
    sampled_dbm: np.ndarray = rng.normal(mean_dbm, error_db)
    return sampled_dbm.astype(np.float32)


def _augment_rssi(
    radio: RadioMap, rssi_dbm: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Add noise, tag gain and outliers to `rssi_dbm`, and return it with a detection mask."""
    shape = sample_count, anchor_count = rssi_dbm.shape
    reading_count = _MAX_READINGS ** rng.random((sample_count, 1))
    is_other_type = rng.random(sample_count) < GAIN_PARAMETERS.other_type_probability
    gain_db = np.where(is_other_type, GAIN_PARAMETERS.other_type_std_db, radio.gain_std_db)
    rssi_dbm += rng.normal(0, radio.reading_noise_db / np.sqrt(reading_count), shape)
    rssi_dbm += rng.normal(0, gain_db)[:, None]
    rssi_dbm += (
        (rng.random(shape) < _OUTLIER_FRACTION) * rng.uniform(-1, 1, shape) * _MAX_OUTLIER_DB
    )
    dropout_fraction = rng.choice(
        [0, 0, 1 / (anchor_count + 1), *_DROPOUT_FRACTIONS], (sample_count, 1)
    )
    in_range = rssi_dbm > rng.normal(radio.sensitivity_dbm, _SENSITIVITY_STD_DB, shape)
    return rssi_dbm, in_range & (rng.random(shape) >= dropout_fraction)
