"""Fingerprints → estimates: patch selection by the forest, the likelihood, then the filter."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from blepos.estimation.tag_state import stack_rows
from blepos.methods.radio_map.filter import Belief, FilterInput, FilterParameters, GridFilter
from blepos.methods.radio_map.fingerprint import Fingerprints
from blepos.methods.radio_map.forest_prediction import compute_forest_features, predict_points
from blepos.methods.radio_map.likelihood import (
    LikelihoodParameters,
    MissedDetections,
    RadioMapLikelihood,
)
from blepos.methods.radio_map.model import RadioMapModel
from blepos.methods.radio_map.motion import MotionParameters
from blepos.methods.radio_map.patch import Patch, PatchCache
from blepos.methods.radio_map.summary import (
    BeliefSummarizer,
    MapEstimate,
    SummaryParameters,
    compute_squared_distances_m2,
)

# A larger batch amortises NumPy's call overhead, until its arrays no longer fit the CPU cache.
_BATCH_ARRAY_BYTES = 2 << 20
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 64, 256


class LocatorParameters(Struct, frozen=True):
    """The constants of `Locator` and of its parts."""

    likelihood: LikelihoodParameters = LikelihoodParameters()
    motion: MotionParameters = MotionParameters()
    filter: FilterParameters = FilterParameters()
    summary: SummaryParameters = SummaryParameters()
    # The forest uses the same RSSI as the map and its errors persist, so it counts partly, once.
    forest_weight: float = 0.6
    forest_degrees_of_freedom: float = 2.0  # its errors are heavy-tailed
    patch_hysteresis_steps: float = 2.5  # how much nearer another patch's centre must be


class Locator:
    """Estimates positions from fingerprints, with the forest and radio map of `model`."""

    def __init__(self, model: RadioMapModel, parameters: LocatorParameters) -> None:
        self._model, self._parameters = model, parameters
        # The largest array has a float32 for each frame, gain prior, excluded anchor and cell.
        frame_bytes = 4 * 2 * (model.patches.anchors.shape[1] + 1) * model.patches.cells.shape[1]
        batch_size = _BATCH_ARRAY_BYTES // frame_bytes
        self.batch_size = min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)  # in frames
        _raise_malloc_thresholds(2 * _BATCH_ARRAY_BYTES)
        self.likelihood = RadioMapLikelihood(
            model.radio,
            model.patches.anchors.shape[1],
            math.prod(model.shape[1:]),
            parameters.likelihood,
        )
        self.patches = PatchCache(model, self.likelihood, parameters.motion)
        is_multi_cell = model.radio.feature_whitening.size > 0
        self._filter = GridFilter(model.time_constant_s, is_multi_cell, parameters.filter)
        self._summarizer = BeliefSummarizer(model, parameters.summary)
        self._patch_centres = model.grid.cells[model.patches.cells[:, 0]].tolist()

    def locate_fingerprints(
        self,
        inputs: Sequence[FilterInput],
        fingerprints: Fingerprints,
        misses: MissedDetections | None = None,
    ) -> list[MapEstimate]:
        """Update the beliefs of `inputs` with `fingerprints`, and return each row's estimate.

        Each tag's rows must be in order. Without `misses`, missed detections are ignored.
        """
        model = self._model
        features = compute_forest_features(
            fingerprints.rssi_dbm, fingerprints.weight, model.centres
        )
        predictions, tree_variances_m2 = map(
            np.ndarray.tolist, predict_points(model.forest, features)
        )
        patches = self._select_patches(inputs, predictions)
        terms = stack_rows([patch.terms for patch in patches])
        patch_maps = [patch.map for patch in patches]
        fits = self.likelihood.evaluate_patches(patch_maps, fingerprints, misses)
        cost = self._compute_forest_cost(inputs, patches, terms, predictions, tree_variances_m2)
        cost += fits.cost
        probabilities = self._filter.update_beliefs(inputs, patches, cost)
        return self._summarizer.summarize_beliefs(
            probabilities, patches, terms, fits, fingerprints.count_anchors(), tree_variances_m2
        )

    def _select_patches(
        self, inputs: Sequence[FilterInput], predictions: list[list[float]]
    ) -> list[Patch]:
        """Return the patch to search for each of the forest's `predictions`.

        The choice has hysteresis, because a change of patch blurs the belief.
        """
        grid, patch_of_cell = self._model.grid, self._model.patches.patch_of_cell
        hysteresis_m = self._parameters.patch_hysteresis_steps * grid.step_m
        patches = []
        latest_patches: dict[Belief, Patch] = {}
        for input, prediction in zip(inputs, predictions, strict=True):
            patch = latest_patches.get(input.belief, input.belief.patch)
            excess_m = math.dist(prediction, patch.centre) - hysteresis_m if patch else math.inf
            if not patch or excess_m > 0:
                nearest = patch_of_cell.item(grid.find_cell(*prediction))
                if not patch or excess_m > math.dist(prediction, self._patch_centres[nearest]):
                    patch = latest_patches[input.belief] = self.patches.get_patch(nearest)
            patches.append(patch)
        return patches

    def _compute_forest_cost(
        self,
        inputs: Sequence[FilterInput],
        patches: Sequence[Patch],
        terms: np.ndarray,
        predictions: list[list[float]],
        tree_variances_m2: list[float],
    ) -> np.ndarray:
        """Return the cost of each cell, with `predictions` as measurements of the position.

        Their errors follow Student's t with the scale `tree_variances_m2`.
        """
        freedom, cell_area_m2 = (
            self._parameters.forest_degrees_of_freedom,
            self._model.grid.step_m**2,
        )
        origins = [
            (x - patch.centre[0], y - patch.centre[1], (variance_m2 + cell_area_m2) * freedom)
            for (x, y, _), patch, variance_m2 in zip(
                predictions, patches, tree_variances_m2, strict=True
            )
        ]
        weight = self._parameters.forest_weight * freedom
        weights = [weight / self._filter.compute_steady_exponent(input) for input in inputs]
        cost: np.ndarray = np.log(compute_squared_distances_m2(terms, origins))
        cost *= np.array(weights, np.float32)[:, None]
        return cost


def _raise_malloc_thresholds(byte_count: int) -> None:
    """Make glibc reuse freed blocks of up to `byte_count` bytes instead of unmapping them.

    Otherwise every batch page-faults its working arrays in again, which takes three times as long
    as the likelihood's arithmetic. glibc raises its thresholds to fit the largest block freed so
    far (see M_MMAP_THRESHOLD in mallopt(3)). This block is never written, so it uses no memory.
    """
    np.empty(byte_count, np.uint8)
