"""The observation model: the likelihood of a fingerprint in each grid cell of a patch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from blepos.estimation.gain import GAIN_PARAMETERS
from blepos.estimation.likelihood import subtract_gain_term
from blepos.estimation.tag_state import stack_rows
from blepos.methods.radio_map.fingerprint import Fingerprints, compute_antenna_features

DEFAULT_SENSITIVITY_DBM = -97.0
UNCALIBRATED_GAIN_STD_DB = 15.0

_PROHIBITIVE_COST = 1e9
_MIN_ANCHORS_FOR_OUTLIER = 3  # with fewer detections, an outlier cannot be identified


class RadioMap(Struct, frozen=True):
    """The expected RSSI and antenna features of each anchor in each grid cell.

    The errors are those of the map itself, estimated by leave-one-out over the survey points.
    """

    rssi_dbm: np.ndarray  # grid cells × anchors
    rssi_error_db: np.ndarray  # anchors
    error_scale: np.ndarray  # grid cells: 1 within the surveyed area, and larger outside it
    feature_whitening: np.ndarray  # whitens the antenna features
    feature_db: np.ndarray  # grid cells × anchors × whitened features
    feature_error_db: np.ndarray  # grid cells × anchors
    reading_noise_db: float  # standard deviation of one reading about its channel's mean
    fading_db: float  # standard deviation of one antenna and channel about the anchor's mean
    gain_std_db: float  # standard deviation among tags that resemble the survey tag
    sensitivity_dbm: float  # receiver sensitivity

    @property
    def is_calibrated(self) -> bool:
        """Whether the map was fitted to readings, so that its absolute RSSI values are known."""
        return self.gain_std_db < UNCALIBRATED_GAIN_STD_DB


class LikelihoodParameters(Struct, frozen=True):
    """The constants of `RadioMapLikelihood`. A cost is −2 log likelihood + constant."""

    outlier_cost: float = 9.0  # about one anchor in twenty is an outlier, uniform over 40 dB
    # The cost of a missed detection rises linearly between these margins over the sensitivity, to
    # that of a probability of 5%.
    miss_margins_db: tuple[float, float] = -5.0, 18.0
    max_miss_cost: float = 6.0
    feature_degrees_of_freedom: float = 4.0  # multipath can mimic another position's features
    feature_anchor_count: int = 6  # the strongest anchors of a patch


class PatchMap(NamedTuple):
    """The radio map on the cells of one patch, which are the last axis."""

    anchors: np.ndarray  # the indices of the patch's strongest anchors
    rssi_dbm: np.ndarray  # for each of `anchors`
    inverse_error_scale: np.ndarray
    error_scale_cost: np.ndarray  # per anchor with a detection
    feature_terms: np.ndarray


class MissedDetections(NamedTuple):
    """What is known of the anchors that have no detection in a batch of fingerprints."""

    weight: np.ndarray  # rows × anchors: 1 for a miss by a live anchor; 0 if dead, or not missed
    sensitivity_dbm: np.ndarray  # for each row, less the gain that was subtracted from its RSSI


class PatchFits(NamedTuple):
    """The fit of each fingerprint to the cells of its patch, as rows × cells."""

    cost: np.ndarray
    rssi_cost: np.ndarray  # the part of `cost` due to squared RSSI errors and missed detections
    gain_db: np.ndarray  # the tag's residual gain, given each cell


class PatchResiduals(NamedTuple):
    """The residuals of one fingerprint on one patch, for the anchors with a detection."""

    anchors: np.ndarray
    rssi_dbm: np.ndarray
    residual_db: np.ndarray  # anchors × cells: measured minus expected RSSI
    precision: np.ndarray
    feature_cost: np.ndarray  # per cell


class RadioMapLikelihood:
    """Evaluates fingerprints on patches, so that the time is independent of the site's size."""

    def __init__(
        self,
        radio: RadioMap,
        anchor_count: int,
        cells_per_anchor: int,
        parameters: LikelihoodParameters,
    ) -> None:
        """`anchor_count` is that of a patch, and `cells_per_anchor` is antennas × channels."""
        self._radio, self._parameters = radio, parameters
        self._feature_anchor_count = parameters.feature_anchor_count * bool(radio.feature_db.any())
        # Two more columns: the squared norm, and 1.
        self._whitening_matrix = np.pad(radio.feature_whitening, [(0, 0), (0, 2)])
        self._fading_db2 = radio.fading_db**2 if cells_per_anchor > 1 else 0.0
        variance_db2 = radio.rssi_error_db**2 - self._fading_db2 / cells_per_anchor
        self._noise_db2 = np.array(radio.reading_noise_db**2, np.float32)
        self._variance_db2 = variance_db2.astype(np.float32)[None]

        # The hypotheses are the two gain priors × the excluded anchor: each in turn, and then none.
        self._inclusion_mask = 1 - np.eye(anchor_count + 1, anchor_count, dtype=np.float32)
        other_probability = GAIN_PARAMETERS.other_type_probability
        gain_std_db = np.array([[radio.gain_std_db], [GAIN_PARAMETERS.other_type_std_db]], "f4")
        self._gain_precision = gain_std_db**-2
        prior_cost = 2 * np.log(gain_std_db / [[1 - other_probability], [other_probability]])
        # One row for each number of anchors with a detection.
        counts = np.arange(anchor_count + 1)
        can_exclude = counts[:, None, None] >= _MIN_ANCHORS_FOR_OUTLIER
        outlier_cost = np.where(can_exclude, parameters.outlier_cost, _PROHIBITIVE_COST)
        self._penalties = (prior_cost + outlier_cost * (counts < anchor_count)).astype(np.float32)

    def build_patch_map(self, cells: np.ndarray, anchors: np.ndarray) -> PatchMap:
        """Return the map of the anchor indices `anchors` on the grid `cells`."""
        radio = self._radio
        rssi_dbm = radio.rssi_dbm[cells, anchors[:, None]].astype(np.float32)
        inverse_error_scale = 1 / radio.error_scale[cells].astype(np.float32)
        # (observed − mean)² / variance + log variance, expanded into one matrix product.
        links = cells, anchors[: self._feature_anchor_count, None]
        mean_db = radio.feature_db[links].astype(np.float32).swapaxes(1, 2)
        variance = radio.feature_error_db[links].astype(np.float32)[:, None] ** 2
        constant = (mean_db**2 / variance + np.log(variance)).sum(axis=1, keepdims=True)
        terms = np.concatenate([-2 * mean_db / variance, 1 / variance, constant], axis=1)
        return PatchMap(
            anchors.astype(np.intp),
            rssi_dbm,
            inverse_error_scale,
            -2 * np.log(inverse_error_scale),
            terms.reshape(-1, len(cells)),
        )

    def evaluate_patches(
        self,
        patch_maps: Sequence[PatchMap],
        fingerprints: Fingerprints,
        misses: MissedDetections | None,
    ) -> PatchFits:
        """Return the fit of each row of `fingerprints` to its entry of `patch_maps`."""
        anchors, maps_dbm, inverse_scale, scale_cost, feature_terms = zip(*patch_maps, strict=True)
        links = stack_rows(anchors)
        if len(links) > 1:  # convert to indices into the flattened rows × anchors
            links += np.arange(len(links))[:, None] * fingerprints.weight.shape[1]
        precision = self._compute_precision(fingerprints).take(links)
        map_dbm = stack_rows(maps_dbm)
        residual_db = fingerprints.rssi_dbm.take(links)[..., None] - map_dbm
        residual_db *= stack_rows(inverse_scale)[:, None]
        detection_counts = [len(row) - row.count(0) for row in precision.tolist()]

        rssi_cost, gain_db = self._compute_rssi_cost(residual_db, precision, detection_counts)
        if misses and (weights := misses.weight.take(links)).any():
            threshold_dbm = misses.sensitivity_dbm[:, None] - gain_db
            rssi_cost += self._compute_miss_cost(map_dbm - threshold_dbm[:, None], weights)
        cost = stack_rows(scale_cost) * np.array(detection_counts, np.float32)[:, None]
        cost += rssi_cost
        if self._feature_anchor_count:
            cost += self._compute_feature_cost(feature_terms, fingerprints, links)
        return PatchFits(cost, rssi_cost, gain_db)

    def compute_residuals(
        self, patch_map: PatchMap, fingerprint: Fingerprints, cells: np.ndarray
    ) -> PatchResiduals:
        """Return the residuals of a single `fingerprint` on the `cells` of `patch_map`."""
        anchors, feature_cost = patch_map.anchors, np.zeros_like(patch_map.error_scale_cost)
        if self._feature_anchor_count:
            terms = [patch_map.feature_terms]
            (feature_cost,) = self._compute_feature_cost(terms, fingerprint, anchors[None])
        is_detected = fingerprint.weight[0, anchors] > 0
        anchors = anchors[is_detected]
        rssi_dbm = fingerprint.rssi_dbm[0, anchors]
        residual_db = rssi_dbm[:, None] - patch_map.rssi_dbm[is_detected].take(cells, 1)
        precision = self._compute_precision(fingerprint)[0, anchors]
        return PatchResiduals(anchors, rssi_dbm, residual_db, precision, feature_cost[cells])

    def _compute_precision(self, fingerprints: Fingerprints) -> np.ndarray:
        """Return the precision of each mean RSSI in `fingerprints`, as rows × anchors.

        1 / (error² + fading² (1/detected cells − 1/cells) + noise² / readings)
        """
        variance_db2, weight = self._variance_db2, fingerprints.weight
        if self._fading_db2:
            variance_db2 = variance_db2 + self._fading_db2 / np.maximum(fingerprints.cell_count, 1)
        precision: np.ndarray = weight / (weight * variance_db2 + self._noise_db2)
        return precision

    def _compute_rssi_cost(
        self, residual_db: np.ndarray, precision: np.ndarray, detection_counts: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the cost of each cell with the gain marginalised, and the gain estimate.

        The cost is that of `estimation.likelihood`, minimised over the hypotheses: the gain has
        either prior, and one anchor or none is excluded. `residual_db` is overwritten.
        """
        weights = self._inclusion_mask * precision[:, None]  # rows × exclusions × anchors
        totals = np.add.reduce(weights, axis=2)[:, None]
        gain_precision = totals + self._gain_precision  # rows × priors × exclusions
        residual_sum = weights @ residual_db
        gain_db = residual_sum[:, -1] / (totals[..., -1] + 1e-6)
        square_sum = weights @ np.square(residual_db, out=residual_db)
        cost = subtract_gain_term(
            square_sum[:, None], residual_sum[:, None], gain_precision[..., None]
        )
        penalties = np.log(gain_precision) + self._penalties.take(detection_counts, axis=0)
        cost += penalties[..., None]
        return np.minimum.reduce(cost, axis=(1, 2)), gain_db

    def _compute_miss_cost(self, margin_db: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the cost of the missed detections in each cell. `margin_db` is overwritten.

        `margin_db` is rows × anchors × cells: the expected RSSI above the sensitivity, at the gain
        that fits the detections. `weights` is rows × anchors.
        """
        low_db, high_db = self._parameters.miss_margins_db
        margin_db.clip(low_db, high_db, out=margin_db)
        margin_db -= low_db
        weights = weights * (self._parameters.max_miss_cost / (high_db - low_db))
        cost: np.ndarray = (weights[:, None] @ margin_db)[:, 0]
        return cost

    def _compute_feature_cost(
        self, feature_terms: Sequence[np.ndarray], fingerprints: Fingerprints, links: np.ndarray
    ) -> np.ndarray:
        """Return f log(f + Δ), where Δ is the Gaussian cost in excess of the best cell's.

        f is the degrees of freedom. `links` indexes the flattened rows × anchors of `fingerprints`.
        """
        freedom = self._parameters.feature_degrees_of_freedom
        cell_dbm = fingerprints.cell_dbm.reshape(-1, *fingerprints.cell_dbm.shape[2:])
        cell_dbm = cell_dbm.take(links[:, : self._feature_anchor_count], axis=0)
        features_db, detected_fraction = compute_antenna_features(cell_dbm)
        terms = features_db @ self._whitening_matrix
        terms[..., -2], terms[..., -1] = np.vecdot(terms, terms), 1
        terms *= (detected_fraction * detected_fraction)[..., None]
        terms = terms.reshape(len(terms), -1)
        cost = stack_rows([terms[row].dot(matrix) for row, matrix in enumerate(feature_terms)])
        cost -= np.minimum.reduce(cost, axis=1, keepdims=True) - freedom
        np.log(cost, out=cost)
        cost *= freedom
        return cost
