"""Reduces beliefs over a patch to a position, its standard deviation and zone probabilities."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from blepos.methods.radio_map.likelihood import PatchFits
from blepos.methods.radio_map.model import RadioMapModel
from blepos.methods.radio_map.patch import Patch
from blepos.methods.zone_selection import ZoneProbabilities

_SPARSE_STEPS = 8  # the side of the largest cells outside the surveyed area, in grid steps
_MIN_SQUARED_M2 = np.array(1e-3, np.float32)  # keeps rounding errors from giving a negative value


class SummaryParameters(Struct, frozen=True):
    """The constants of `BeliefSummarizer`."""

    median_smoothing_m2: float = 1.5  # within about a metre the median becomes a steadier mean
    tree_variance_weight: float = 0.05  # the fraction of the trees' variance added to the belief's
    # The belief allowed outside the radius. It is under 5%, because the map beyond the survey is
    # less certain than the belief assumes.
    max_tail_probability: float = 0.01
    outside_std_factor: float = 1.8  # outside the site, the map is only an extrapolation
    # Within the map, the expected RSSI cost is about 1 per anchor, plus up to this for the gain.
    gain_cost: float = 6.0
    cost_exponent: float = 0.3  # the standard deviation scales with the cost to this power
    min_relative_cost: float = 0.8  # a better fit shows correlated noise, not a better position
    excess_cost_exponent: float = 1.3  # the same, for the cost above the expected maximum


class MapEstimate(Struct, gc=False):
    """The filter's output for one frame, before track smoothing."""

    x: float  # in grid coordinates
    y: float
    floor: int
    std_m: float
    # The radius r at which q exp(−r² / D²) is `max_tail_probability`, where q is the belief in the
    # site's unsurveyed part and D its RMS distance. Such a secondary peak adds little to `std_m`.
    tail_radius_m: float
    gain_db: float  # in addition to the gain already subtracted from the fingerprint
    surveyed_probability: float  # that the tag is within the surveyed area
    zone_probabilities: ZoneProbabilities


class BeliefSummarizer:
    """Converts the beliefs of a batch of frames to estimates."""

    def __init__(self, model: RadioMapModel, parameters: SummaryParameters) -> None:
        self._parameters, self._floor_count = parameters, len(model.transform.floor)
        self._max_anchor_count = model.patches.anchors.shape[1]
        # A uniform position within a cell has a variance of side² / 12 on each axis.
        self._cell_variance_m2 = model.grid.step_m**2 / 6

    def summarize_beliefs(
        self,
        probabilities: np.ndarray,
        patches: Sequence[Patch],
        terms: np.ndarray,
        fits: PatchFits,
        anchor_counts: list[int],
        tree_variances_m2: list[float],
    ) -> list[MapEstimate]:
        """Return an estimate for each row of `probabilities`, which covers its entry of `patches`.

        `terms` stacks their `Patch.terms`. The position approximates the geometric median, which
        is robust to a secondary peak, by one Weiszfeld iteration from the mean c:

            Σ (b x / |x − c|) / Σ (b / |x − c|)
        """
        moments = [
            patch.moment_matrix.dot(probabilities[row]).tolist()
            for row, patch in enumerate(patches)
        ]
        smoothing_m2 = self._parameters.median_smoothing_m2
        means = [(row[0], row[1], smoothing_m2) for row in moments]
        weights = probabilities / np.sqrt(compute_squared_distances_m2(terms, means))
        median_sums = np.matvec(terms, weights).tolist()
        rssi_costs = np.vecdot(fits.rssi_cost, probabilities).tolist()
        gains_db = np.vecdot(fits.gain_db, probabilities).tolist()
        columns = (
            patches,
            moments,
            median_sums,
            rssi_costs,
            gains_db,
            anchor_counts,
            tree_variances_m2,
        )
        return [*map(self._build_estimate, *columns, strict=True)]

    def _build_estimate(
        self,
        patch: Patch,
        moments: list[float],
        median_sums: list[float],
        rssi_cost: float,
        gain_db: float,
        anchor_count: int,
        tree_variance_m2: float,
    ) -> MapEstimate:
        parameters = self._parameters
        mean_x, mean_y, surveyed_probability, mean_m2 = moments[:4]
        tail_x, tail_y, tail_probability, tail_m2 = moments[4:8]
        floor_probabilities = moments[8 : 8 + self._floor_count]
        zone_probabilities = dict(zip(patch.zones, moments[8 + self._floor_count :], strict=True))
        x, y = median_sums[0] / median_sums[2], median_sums[1] / median_sums[2]
        cell_m2, sparse_m2 = self._cell_variance_m2, self._cell_variance_m2 * _SPARSE_STEPS**2
        variance_m2 = max(mean_m2 + x * (x - 2 * mean_x) + y * (y - 2 * mean_y), 0.0)
        variance_m2 += surveyed_probability * cell_m2 + (1 - surveyed_probability) * sparse_m2
        std_m = math.sqrt(variance_m2 + tree_variance_m2 * parameters.tree_variance_weight)
        tail_radius_m = 0.0
        if (ratio := tail_probability / parameters.max_tail_probability) > 1:
            tail_m2 += (x * x + y * y + sparse_m2) * tail_probability - 2 * (
                x * tail_x + y * tail_y
            )
            tail_radius_m = math.sqrt(max(tail_m2, 0.0) / tail_probability * math.log(ratio))

        # The belief is normalised however poor the fit is, so widen it according to the cost.
        anchor_count, gain_cost = min(anchor_count, self._max_anchor_count), parameters.gain_cost
        relative_cost = (rssi_cost + gain_cost / 2) / (anchor_count + gain_cost / 2)
        scale = max(relative_cost, parameters.min_relative_cost) ** parameters.cost_exponent
        outside_probability = max(1 - surveyed_probability - tail_probability, 0.0)
        std_m *= 1 + (parameters.outside_std_factor - 1) * outside_probability
        if (excess := rssi_cost / (anchor_count + gain_cost)) > 1:
            on_map = excess**-parameters.excess_cost_exponent
            scale /= on_map
            surveyed_probability *= on_map
            zone_probabilities = {
                zone: on_map * value for zone, value in zone_probabilities.items()
            }
            zone_probabilities[None] = zone_probabilities.get(None, 0) + 1 - on_map
        return MapEstimate(
            x + patch.centre[0],
            y + patch.centre[1],
            floor_probabilities.index(max(floor_probabilities)),
            std_m * scale,
            tail_radius_m * scale,
            gain_db,
            surveyed_probability,
            zone_probabilities,
        )


def compute_squared_distances_m2(
    terms: np.ndarray, origins: list[tuple[float, float, float]]
) -> np.ndarray:
    """Return rows × cells: the squared distance from each row's origin, plus an offset.

    `terms` stacks `Patch.terms`. `origins` has x and y from the patch's centre, and the offset.
    """
    factors = [(-2 * x, -2 * y, x * x + y * y + offset_m2, 1) for x, y, offset_m2 in origins]
    squared_m2: np.ndarray = (np.array(factors, np.float32)[:, None] @ terms)[:, 0]
    np.maximum(squared_m2, _MIN_SQUARED_M2, out=squared_m2)
    return squared_m2
