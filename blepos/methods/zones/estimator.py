"""Assembles the parts of the zone method for one model."""

import math

import numpy as np
from msgspec import Struct, structs

from blepos.core.method import STEP_S
from blepos.methods.zones.adjacency import compute_zone_adjacency
from blepos.methods.zones.filter import ComponentFilter, FilterParameters
from blepos.methods.zones.innovation import InnovationParameters
from blepos.methods.zones.links import LinkParameters, LinkTracker
from blepos.methods.zones.mixture import OutsideParameters, append_outside
from blepos.methods.zones.model import ZoneModel
from blepos.methods.zones.motion import MotionModel, MotionParameters
from blepos.methods.zones.observation import ObservationModel, ObservationParameters
from blepos.methods.zones.offsets import OffsetParameters
from blepos.methods.zones.proximity import ProximityModel, ProximityParameters
from blepos.methods.zones.selection import ZoneSelector, ZoneSelectorParameters

_CACHE_ELEMENT_COUNT = 50_000  # arrays that fit the processor's cache are processed much faster


class ZoneParameters(Struct, frozen=True):
    """All the constants of the served method."""

    links: LinkParameters = LinkParameters()
    offsets: OffsetParameters = OffsetParameters()
    proximity: ProximityParameters = ProximityParameters()
    outside: OutsideParameters = OutsideParameters()
    observation: ObservationParameters = ObservationParameters()
    motion: MotionParameters = MotionParameters()
    filter: FilterParameters = FilterParameters()
    innovation: InnovationParameters = InnovationParameters()
    selector: ZoneSelectorParameters = ZoneSelectorParameters()
    # For a model that was fitted to no labels, whose errors are larger and last longer.
    unlabelled_selector: ZoneSelectorParameters = ZoneSelectorParameters(
        min_log_odds=3.5, settled_log_odds=7.0, log_odds_per_s=0.1, max_step_s=2.0
    )
    # For a model with no components. Its scores do not accumulate, so a visit earns no inertia.
    proximity_selector: ZoneSelectorParameters = ZoneSelectorParameters(
        min_log_odds=3.8, settled_log_odds=3.8, log_odds_per_s=0.02, max_step_s=math.inf
    )
    sufficient_label_s: float = 60.0  # a zone with less also relies on proximity
    # The maximum probability of a zone with no labels, which may include rooms with no anchor,
    # and of one with sufficient labels.
    unlabelled_reliability: float = 0.85
    labelled_reliability: float = 0.99


class ZoneEstimator:
    """The stateless parts of one model's estimator, for serving and for training."""

    def __init__(self, model: ZoneModel, parameters: ZoneParameters | None = None) -> None:
        self.parameters = parameters = parameters or ZoneParameters()
        anchor_count = len(model.anchors)
        prior_interval_s = max(model.report_interval_s or parameters.links.prior_interval_s, STEP_S)
        link_parameters = structs.replace(parameters.links, prior_interval_s=prior_interval_s)
        self.link_tracker = LinkTracker(anchor_count, link_parameters)
        self.proximity = ProximityModel(model.anchor_zone, len(model.zones), parameters.proximity)
        self.has_proximity = bool(
            (model.anchor_zone < len(model.zones)).any() or not model.components
        )
        reliability = np.interp(
            [*model.labelled_s, 0],
            [0, parameters.sufficient_label_s],
            [parameters.unlabelled_reliability, parameters.labelled_reliability],
        )
        hysteresis = parameters.selector if model.has_survey else parameters.unlabelled_selector
        hysteresis = hysteresis if model.components else parameters.proximity_selector
        self.selector = ZoneSelector(reliability.tolist(), hysteresis)
        self.filter: ComponentFilter | None = None  # None if proximity is all that is known
        self.components = components = model.components
        if components:
            self.components = components = append_outside(components, parameters.outside)
            is_adjacent = compute_zone_adjacency(model.site, model.zones)
            motion = MotionModel(components, model.transitions, is_adjacent, parameters.motion)
            observation = ObservationModel(components, parameters.observation)
            self.filter = ComponentFilter(components, motion, observation, parameters.filter)
        is_fallback = components.is_fallback[:, None]
        self._membership = np.c_[components.membership * (1 - is_fallback), is_fallback]
        element_count = max(anchor_count, len(components)) * max(len(components), 1)
        self.max_batch_size = max(4 * _CACHE_ELEMENT_COUNT // element_count, 1)

    def compute_zone_scores(self, belief: np.ndarray, proximity: np.ndarray | None) -> np.ndarray:
        """Return tags × (zones, then outside), from the filter's `belief` over the components.

        The belief in fallback components is divided among the zones according to `proximity`.
        """
        totals = (belief[:, None] @ self._membership)[:, 0]
        scores = totals[:, :-1]
        return np.asarray(scores if proximity is None else scores + totals[:, -1:] * proximity)
