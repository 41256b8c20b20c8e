"""A Bayes filter over the grid cells of a patch, for any likelihood and motion model.

    new b ∝ (Tᵀ b)^λ × (prior × reach)^(1 − λ) × L^κ

With λ = κ = 1 this is the forward algorithm. The map's error at a position is the same in every
frame and would be counted repeatedly, so λ < 1 discounts the past. `reach` is small for the cells
that are behind a barrier from the most probable one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from blepos.core.method import STEP_S
from blepos.estimation.tag_state import split_at_repeats, stack_rows
from blepos.methods.radio_map.patch import Patch

_MIN_LOG_LIKELIHOOD = np.array(-30, np.float32)  # avoids slow subnormal numbers


class FilterParameters(Struct, frozen=True):
    """The constants of `GridFilter`."""

    # Independent observations per second: successive fingerprints share readings and fading. A mean
    # over several antennas and channels has no deep fades, so it counts for more than one RSSI.
    single_cell_evidence_per_s: float = 0.9
    multi_cell_evidence_per_s: float = 1.2
    barrier_odds: float = 12.0  # the sustained evidence that is required to cross a barrier


@dataclass(slots=True, eq=False)
class Belief:
    """A distribution stored as a ratio to the prior, which is smooth even on an uneven grid."""

    patch: Patch | None = None
    ratio: np.ndarray | None = None  # None before the first frame


class FilterInput(Struct, gc=False):
    """One tag's belief, and the timing of its next frame."""

    belief: Belief
    elapsed_s: float  # infinite for a tag's first frame
    report_interval_s: float


class GridFilter:
    """Updates the beliefs of a batch of tags."""

    def __init__(
        self, time_constant_s: float, is_multi_cell: bool, parameters: FilterParameters
    ) -> None:
        """`time_constant_s` is that of λ. `is_multi_cell` is true for multi-antenna anchors."""
        self._time_constant_s, self._parameters = time_constant_s, parameters
        self._evidence = time_constant_s * (
            parameters.multi_cell_evidence_per_s
            if is_multi_cell
            else parameters.single_cell_evidence_per_s
        )

    def compute_steady_exponent(self, input: FilterInput) -> float:
        """Return the power of L to which the belief of a stationary tag converges.

        A long report interval lowers it, because fingerprints repeat a slow anchor's last RSSI.
        """
        if input.elapsed_s == math.inf:
            return 1.0
        return max(self._evidence * STEP_S / max(input.report_interval_s, STEP_S), 1.0)

    def update_beliefs(
        self, inputs: Sequence[FilterInput], patches: Sequence[Patch], cost: np.ndarray
    ) -> np.ndarray:
        """Update the belief of each of `inputs`, and return the probabilities as rows × cells.

        `cost` is −2 log L on the cells of each row's entry of `patches`. A tag may have several
        rows, in order.
        """
        barrier_log_odds, factors = math.log(self._parameters.barrier_odds), []
        for input in inputs:
            retention = math.exp(-input.elapsed_s / self._time_constant_s)  # λ
            exponent = (1 - retention) * self.compute_steady_exponent(input)  # κ
            factors.append((exponent / 2, retention, barrier_log_odds * (retention - 1)))
        columns = np.array(factors, np.float32)
        ratios = np.minimum.reduce(cost, axis=1, keepdims=True) - cost
        ratios *= columns[:, :1]
        np.maximum(ratios, _MIN_LOG_LIKELIHOOD, out=ratios)
        priors = stack_rows([patch.prior for patch in patches])
        for rows in split_at_repeats([input.belief for input in inputs]):
            predicted = map(self._predict, inputs[rows], patches[rows], strict=True)
            predictions, barriers = zip(*predicted, strict=True)
            ratio = ratios[rows]
            ratio += np.unpackbits(stack_rows(barriers), 1, cost.shape[1]) * columns[rows, 2:]
            ratio += np.log(stack_rows(predictions)) * columns[rows, 1:2]
            np.exp(ratio, out=ratio)
            ratio /= np.vecdot(ratio, priors[rows])[:, None]
            for row in range(rows.start, rows.stop):
                belief = inputs[row].belief
                belief.patch, belief.ratio = patches[row], ratios[row].copy()
        ratios *= priors
        return ratios

    def _predict(self, input: FilterInput, patch: Patch) -> tuple[np.ndarray, np.ndarray]:
        """Return (Tᵀ b) / prior on `patch`, and the packed mask of the cells behind a barrier."""
        transition, barriers = patch.motion
        previous_patch, ratio = input.belief.patch, input.belief.ratio
        if not previous_patch or ratio is None or input.elapsed_s == math.inf:
            return np.ones_like(patch.prior), np.zeros_like(barriers[0])
        if previous_patch.index != patch.index:
            ratio = ratio.take(patch.find_nearest_cells(previous_patch))
        # T is reversible, so T (b/prior) = (Tᵀ b)/prior. It is applied once however long the gap,
        # because over a long gap λ widens the belief more than motion does.
        return transition.dot(ratio), barriers[ratio.argmax()]
