"""Estimates a tag's gain relative to the tags of the training data, online and in a batch."""

import math
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from blepos.core.method import TagGain


class GainParameters(Struct, frozen=True):
    """The prior of a tag's gain, and the sampling of `GainEstimator`."""

    # The prior is a mixture: a tag is of the survey tag's type, or else its gain is widely spread.
    same_type_std_db: float = 1.0
    other_type_std_db: float = 7.0
    other_type_probability: float = 0.4
    observation_std_db: float = 2.5  # of the gain observed at one position
    min_separation_m: float = 2.0  # between two positions that count as distinct
    min_position_count: int = 3  # before the estimate is applied
    max_position_count: int = 30  # the length of the running mean


GAIN_PARAMETERS = GainParameters()


@dataclass(slots=True)
class GainEstimator:
    """A running mean of one tag's gain over distinct positions.

    At one position a weak tag is indistinguishable from a distant one, so each position counts
    once.
    """

    position_count: int = 0
    mean_db: float = 0.0
    parameters: GainParameters = GAIN_PARAMETERS
    _x: float = math.nan
    _y: float = math.nan

    def add_observation(self, x: float, y: float, gain_db: float) -> None:
        """Add `gain_db` to the mean if (`x`, `y`) is a new position."""
        # A restored estimate skips the first position, since a tag returns by the same door.
        if self.position_count and math.isnan(self._x):
            self._x, self._y = x, y
        elif not math.hypot(x - self._x, y - self._y) < self.parameters.min_separation_m:
            self._x, self._y = x, y
            self.position_count = min(self.position_count + 1, self.parameters.max_position_count)
            self.mean_db += (gain_db - self.mean_db) / self.position_count

    @property
    def is_known(self) -> bool:
        return self.position_count >= self.parameters.min_position_count

    @property
    def tag_gain(self) -> TagGain:
        return TagGain(self.mean_db, self.position_count)

    @property
    def gain_offset_db(self) -> float:
        """The mean m, times the probability that the tag is not of the survey tag's type.

        The odds that it is of that type are prior odds × N(m; 0, v) / N(m; 0, v + other²), where v
        is the variance of m for that type.
        """
        if not self.is_known:
            return 0.0
        parameters = self.parameters
        same_db2 = parameters.observation_std_db**2 / self.position_count
        same_db2 += parameters.same_type_std_db**2
        other_db2 = same_db2 + parameters.other_type_std_db**2
        odds = (1 / parameters.other_type_probability - 1) * math.sqrt(other_db2 / same_db2)
        odds *= math.exp(self.mean_db**2 / 2 * (1 / other_db2 - 1 / same_db2))
        return self.mean_db / (1 + odds)


def estimate_gains_db(
    tag: np.ndarray,
    residual_sum_db: np.ndarray,
    weight: np.ndarray,
    prior_weight: float,
    tag_count: int = 0,
) -> np.ndarray:
    """Return each tag's gain: Σ `residual_sum_db` / (Σ `weight` + `prior_weight`) over its rows.

    `tag` has each row's tag index, and `residual_sum_db` its weighted sum of residuals. The result
    has at least `tag_count` entries.
    """
    total_weight = np.bincount(tag, weight, tag_count) + prior_weight
    return np.bincount(tag, residual_sum_db, tag_count) / total_weight
