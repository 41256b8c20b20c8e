"""The motion model: a continuous-time Markov chain over the mixture components."""

from typing import Self

import numpy as np
from msgspec import Struct

from blepos.methods.zones.mixture import MixtureComponents

_MIN_STEP_S, _DOUBLING_COUNT = 2.0**-2, 10  # transition matrices are cached for 0.25 s to 128 s


class MotionParameters(Struct, frozen=True):
    """The prior transition rates."""

    component_dwell_s: float = 3.0
    zone_dwell_s: float = 200.0  # counts as one observed visit to each zone
    prior_duration_s: float = 8.0  # the weight of the prior, beside the time at a component
    non_adjacent_factor: float = 0.02  # for zones that the floor plan shows are not adjacent
    exit_rate_per_s: float = 3e-5  # from any zone to the outside
    entry_rate_per_s: float = 2e-3  # from the outside to each zone


class TransitionCounts(Struct, frozen=True):
    """Observed transitions. Each counts in both directions, so a walk's order is not learned."""

    count: np.ndarray  # components × components
    duration_s: np.ndarray  # at each component, in the recordings that have a zone change

    @classmethod
    def create_empty(cls, component_count: int) -> Self:
        """Return no transitions."""
        return cls(np.zeros((component_count,) * 2, np.float32), np.zeros(component_count))


class MotionModel:
    """Gives T(t) = exp(t · Q), where Q holds the transition rates."""

    def __init__(
        self,
        components: MixtureComponents,
        counts: TransitionCounts,
        is_adjacent: np.ndarray,
        parameters: MotionParameters,
    ) -> None:
        """`components` ends with those of the outside, which `counts` does not cover."""
        rates_per_s = _compute_rates_per_s(components, counts, is_adjacent, parameters)
        total_per_s = rates_per_s.sum(axis=1)
        dwell_probability = np.exp(-total_per_s * _MIN_STEP_S)
        matrix = np.diag(dwell_probability)
        matrix += rates_per_s * ((1 - dwell_probability) / total_per_s)[:, None]
        self._matrices = np.empty((_DOUBLING_COUNT, *matrix.shape), np.float32)
        for doubling in range(_DOUBLING_COUNT):
            self._matrices[doubling], matrix = matrix, matrix @ matrix

    def get_transitions(self, step_s: np.ndarray) -> np.ndarray:
        """Return tags × from × to: T for the cached time nearest to each `step_s` (tags × 1)."""
        _, doublings = np.frexp(step_s[:, 0] * (0.5**0.5 / _MIN_STEP_S))
        return np.asarray(self._matrices.take(doublings, axis=0, mode="clip"))


def _compute_rates_per_s(
    components: MixtureComponents,
    counts: TransitionCounts,
    is_adjacent: np.ndarray,
    parameters: MotionParameters,
) -> np.ndarray:
    """Return the rate from each component to each other.

    It is (count + c · prior) / (duration + c), where c is `prior_duration_s` and the
    prior is the rate between the zones, divided by component weight. So tags enter and leave by the
    components at the doors, once those have been observed.
    """
    inside_count, zone_count = len(counts.duration_s), len(is_adjacent)
    membership = components.membership[:inside_count, :zone_count]
    zone_changes = membership.T @ counts.count @ membership
    np.fill_diagonal(zone_changes, 0)
    preference = np.where(is_adjacent | (zone_changes > 0), 1, parameters.non_adjacent_factor)
    np.fill_diagonal(preference, 0)
    preference /= np.maximum(preference.sum(axis=1, keepdims=True), parameters.non_adjacent_factor)
    zone_duration_s = counts.duration_s @ membership + parameters.zone_dwell_s
    leaving_per_s = (zone_changes.sum(axis=1) + 1) / zone_duration_s
    zone_rates = np.full((zone_count + 1,) * 2, parameters.exit_rate_per_s)
    zone_rates[:-1, :-1] = preference * leaving_per_s[:, None]
    zone_rates[-1] = parameters.entry_rate_per_s
    np.fill_diagonal(zone_rates, 1 / parameters.component_dwell_s)

    rates = zone_rates[np.ix_(components.zone_index, components.zone_index)] * components.weight
    prior, prior_s = rates[:inside_count, :inside_count], parameters.prior_duration_s
    prior[:] = (counts.count + prior_s * prior) / (counts.duration_s + prior_s)[:, None]
    return np.asarray(rates)
