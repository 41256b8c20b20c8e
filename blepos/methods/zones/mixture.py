"""The mixture components that describe how the anchors receive a tag in each zone."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from msgspec import Struct, structs

MAX_COMPONENTS = 1000


class MixtureComponents(Struct, frozen=True):
    """Each component is a position or posture within one zone. The last axis is the component."""

    # Anchors × components, for a tag with no gain offset.
    mean_dbm: np.ndarray  # of the readings that arrive
    std_db: np.ndarray
    detection_probability: np.ndarray  # per report interval
    # Zones and outside × components: the mean proximity probabilities of the component's steps.
    mean_proximity: np.ndarray
    # One value per component.
    weight: np.ndarray  # the fraction of the time in its zone
    zone_index: np.ndarray
    is_fallback: np.ndarray  # 1 if it was not fitted to labels, so that proximity picks the zone

    @classmethod
    def create_empty(cls, anchor_count: int, zone_count: int) -> Self:
        """Return no components."""
        links, indices = np.zeros((anchor_count, 0)), np.zeros(0, np.int32)
        return cls(links, links, links, np.zeros((zone_count + 1, 0)), links[0], indices, indices)

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        """Return the components of all `parts`, in order."""
        columns = zip(*map(structs.astuple, parts), strict=True)
        return cls(*(np.concatenate(column, axis=-1) for column in columns))

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def membership(self) -> np.ndarray:
        """Components × (zones, then outside): 1 where the component belongs to the zone."""
        return np.eye(len(self.mean_proximity)).take(self.zone_index, axis=0)

    def normalize_weights(self) -> Self:
        """Return the components with weights that sum to 1 in each zone."""
        totals = np.bincount(self.zone_index, self.weight)
        return structs.replace(self, weight=self.weight / totals[self.zone_index])


class OutsideParameters(Struct, frozen=True):
    """How a tag that is in no zone is received."""

    loss_db: float = 21.0  # an outer wall and some metres
    std_db: float = 6.0
    # Of the detection probability: for a link that is still in range, and for one that is not.
    detection_factors: tuple[float, float] = 0.8, 0.2


def append_outside(inside: MixtureComponents, parameters: OutsideParameters) -> MixtureComponents:
    """Return `inside` followed by components for the outside, whose zone index is the last.

    Each is one zone as received through an outer wall. The weakest mean RSSI of any component is
    taken as the limit of range, and each zone's strongest link always stays in range.
    """
    membership = inside.membership[:, np.unique(inside.zone_index)]
    detected = inside.weight * inside.detection_probability
    zone_detection = detected @ membership
    zone_dbm = detected * inside.mean_dbm @ membership / zone_detection
    floor_dbm = inside.mean_dbm.min()
    mean_dbm = np.maximum(zone_dbm - parameters.loss_db, floor_dbm - parameters.std_db)
    expected_rate = zone_detection * 10 ** (zone_dbm / 20)
    is_in_range = (mean_dbm > floor_dbm) | (expected_rate == expected_rate.max(axis=0))
    detection = zone_detection * np.where(is_in_range, *parameters.detection_factors)
    count, outside_index = mean_dbm.shape[1], len(inside.mean_proximity) - 1
    outside = MixtureComponents(
        mean_dbm,
        np.full_like(mean_dbm, parameters.std_db),
        detection,
        np.full((outside_index + 1, count), 0.5),
        np.full(count, 1 / count),
        np.full(count, outside_index),
        np.zeros(count, np.int32),
    )
    return MixtureComponents.concatenate([inside, outside])
