"""Weights each step by how much the tag's signals have recently changed.

A stationary tag repeats the same shadowing error for hours, which is no new evidence. While its
signals stay near their baseline, the filter's clock and its likelihood are both scaled down.
"""

from typing import Self

import numpy as np
from msgspec import Struct

from blepos.estimation.tag_state import ArrayTable


class InnovationParameters(Struct, frozen=True):
    """The constants of `update_innovation`."""

    baseline_window: float = 7.0  # in time constants of the link
    full_change_db: float = 3.0  # the RMS change that gives a weight of 1
    min_weight: float = 0.05
    range_db: float = 35.0  # a link this far below the strongest counts as not received


class InnovationState(ArrayTable):
    """Tags × anchors."""

    baseline_dbm: np.ndarray

    @classmethod
    def create_initial(cls, anchor_count: int) -> Self:
        """Return the state of a new tag, for which every link is a change."""
        return cls(np.full((1, anchor_count), -np.inf))


def update_innovation(
    state: InnovationState,
    relative_step: np.ndarray,
    strength_dbm: np.ndarray,
    parameters: InnovationParameters,
) -> np.ndarray:
    """Advance `state` in place, and return each tag's weight (tags × 1).

    `relative_step` is the step's duration divided by each link's time constant.
    """
    floor_dbm = strength_dbm.max(axis=1, keepdims=True) - parameters.range_db
    margin_db = np.maximum(strength_dbm - floor_dbm, 0)
    baseline_db = np.maximum(state.baseline_dbm - floor_dbm, 0)
    change_db = margin_db - baseline_db
    decay = np.exp(relative_step / -parameters.baseline_window)
    np.add(floor_dbm, margin_db - change_db * decay, out=state.baseline_dbm)
    is_in_range = margin_db + baseline_db > 1
    full_change_db2 = is_in_range.sum(axis=1) * parameters.full_change_db**2
    weight: np.ndarray = np.vecdot(change_db, change_db) / full_change_db2
    weight = np.minimum(np.maximum(weight, parameters.min_weight), 1)
    return weight[:, None]
