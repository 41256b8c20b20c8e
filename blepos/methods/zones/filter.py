"""A Bayes filter over the mixture components, which also tracks tag gain and dead anchors.

    predict   b(k) ← Σⱼ b(j) T(k | j, n Δt)
    update    b(k) ∝ b(k) p(observations | k)ⁿ

where n is the step's innovation weight. Each component carries its own Gaussian estimate of the
tag's gain offset. The prediction mixes these by moment matching, as in an interacting
multiple-model filter.
"""

import numpy as np
from msgspec import Struct

from blepos.estimation.tag_state import ArrayTable
from blepos.methods.zones.links import LinkObservations
from blepos.methods.zones.mixture import MixtureComponents
from blepos.methods.zones.motion import MotionModel
from blepos.methods.zones.observation import ObservationModel

_MAX_DEAD_PROBABILITY = 1 - 1e-4


class FilterParameters(Struct, frozen=True):
    """The priors of the tag's gain offset and of anchor failures."""

    gain_std_db: float = 7.0  # of a new tag, relative to the tags of the training data
    min_gain_db: float = -15.0  # a tag that seems weaker than this is outside
    gain_drift_db2_per_s: float = 0.005  # a tag goes into a pocket, or comes out
    gain_reading_weight: float = 0.5  # a reading's error persists, so it says less about the gain
    outside_prior_weight: float = 0.03  # for a new tag, relative to one zone
    prior_dead_probability: float = 0.02  # of an anchor that has not yet received the tag
    death_rate_per_s: float = 1e-7  # a few failures a year


class FilterState(ArrayTable):
    """Tags × components, unless stated otherwise."""

    belief: np.ndarray
    gain_db: np.ndarray
    gain_variance_db2: np.ndarray
    dead_probability: np.ndarray  # tags × anchors


class ComponentFilter:
    """Combines a motion model and an observation model."""

    def __init__(
        self,
        components: MixtureComponents,
        motion: MotionModel,
        observation: ObservationModel,
        parameters: FilterParameters,
    ) -> None:
        self._motion, self._observation, self._parameters = motion, observation, parameters
        self._anchor_count, self._zone_index = len(components.mean_dbm), components.zone_index
        # Outside, a tag is weak for another reason, so its gain is not estimated there.
        is_inside = np.float32(1) - components.membership[:, -1].astype(np.float32)
        zone_weight = np.where(is_inside, 1, parameters.outside_prior_weight)
        self._prior = (components.weight * zone_weight).astype(np.float32)
        self._gain_reading_weight = is_inside * parameters.gain_reading_weight

    def create_state(
        self, gain_db: float = 0.0, measurement_count: int = 0, zone_index: int = -1
    ) -> FilterState:
        """Return the state of one tag whose `gain_db` is the mean of so many measurements.

        The tag is believed to be in the zone `zone_index`, or anywhere if that is −1.
        """
        belief = self._prior * np.where(self._zone_index == zone_index, 1, np.float32(1e-3))
        ones, parameters = np.ones((1, len(self._prior)), np.float32), self._parameters
        return FilterState(
            ones * belief / belief.sum(),
            ones * gain_db,
            ones * (parameters.gain_std_db**2 / (1 + measurement_count)),
            np.full((1, self._anchor_count), parameters.prior_dead_probability, np.float32),
        )

    def update(
        self,
        state: FilterState,
        step_s: np.ndarray,
        innovation: np.ndarray,
        links: LinkObservations,
        liveness: np.ndarray,
        proximity: np.ndarray | None,
    ) -> None:
        """Advance `state` in place by `step_s` (tags × 1), and apply the step's observations.

        `innovation` (tags × 1) is n in the module's equations. `liveness` is
        tags × anchors: 1 if known to be alive, −1 if known to be dead, and else 0.
        """
        parameters = self._parameters
        step_s, innovation = step_s.astype(np.float32), innovation.astype(np.float32)
        second_moment = state.gain_db * state.gain_db + state.gain_variance_db2
        moments = np.array([state.belief, state.gain_db, second_moment])
        moments[1:] *= state.belief
        belief, gain_sum, second_moment_sum = (
            moments.swapaxes(0, 1) @ self._motion.get_transitions(step_s * innovation)
        ).swapaxes(0, 1)
        gain_db = gain_sum / belief
        variance_db2 = np.maximum(second_moment_sum / belief - gain_db * gain_db, 0.01)
        variance_db2 += parameters.gain_drift_db2_per_s * step_s
        dead = state.dead_probability + parameters.death_rate_per_s * step_s + (liveness < 0)
        dead = np.minimum(dead, _MAX_DEAD_PROBABILITY) * ((liveness < 1) & (links.hits == 0))

        likelihood = self._observation.compute_likelihood(
            links, proximity, gain_db, variance_db2, dead
        )
        log_ratio = likelihood.log_likelihood - likelihood.log_likelihood.max(axis=1, keepdims=True)
        belief = belief * np.exp(innovation * log_ratio)
        np.add(belief / belief.sum(axis=1, keepdims=True), 1e-15, out=state.belief)
        weight = self._gain_reading_weight * innovation
        np.divide(
            1, 1 / variance_db2 + weight * likelihood.gain_information, state.gain_variance_db2
        )
        gain_db += state.gain_variance_db2 * weight * likelihood.gain_score
        np.maximum(gain_db, parameters.min_gain_db, out=state.gain_db)
        np.vecdot(likelihood.dead_probability, state.belief[:, None], out=state.dead_probability)

    def smooth_belief(
        self, belief: np.ndarray, next_smoothed: np.ndarray, next_step_s: np.ndarray
    ) -> np.ndarray:
        """Return one step's `belief` given all later steps: b(j) Σₖ T(k | j) next(k) / (bT)(k)."""
        transitions = self._motion.get_transitions(next_step_s)
        ratio = next_smoothed / (belief[:, None] @ transitions)[:, 0]
        return np.asarray(belief * (transitions @ ratio[..., None])[..., 0])
