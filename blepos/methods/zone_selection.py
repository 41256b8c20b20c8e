"""Selects a tag's zone, and its probability, from a distribution over positions."""

import math
from dataclasses import dataclass, field

from msgspec import Struct

from blepos.core.records import AWAY
from blepos.core.site import Site
from blepos.methods.zone_geometry import ZoneGeometry

type ZoneProbabilities = dict[str | None, float]  # by zone name; None is outside every zone


class CoverageSelectorParameters(Struct, frozen=True):
    """The hysteresis and the limits of `CoverageSelector`."""

    hysteresis: float = 0.12  # added to the current zone's probability, and taken from the others'
    max_exit_weight: float = 0.3  # so that one outlying fingerprint cannot take a tag outside
    min_probability: float = 0.005  # a zone with less is dropped from the running mean
    max_radius_ratio: float = 2.0  # of the accuracy radius to a zone's diagonal


PARAMETERS = CoverageSelectorParameters()


@dataclass(slots=True)
class ZoneState:
    """One tag's zone and smoothed zone probabilities."""

    zone: str | None = AWAY
    probabilities: ZoneProbabilities = field(default_factory=dict)


class CoverageSelector:
    """Selects one of the zones of `site`, which may be nested, with hysteresis."""

    def __init__(self, site: Site, parameters: CoverageSelectorParameters = PARAMETERS) -> None:
        self._site, self._parameters, self.geometry = site, parameters, ZoneGeometry(site)
        # By zone name: its precedence, and the largest radius for which it can be selected.
        self._limits: dict[str | None, tuple[int, float]] = {
            name: (-rank, parameters.max_radius_ratio * diagonal_m)
            for rank, (name, diagonal_m) in enumerate(self.geometry.diagonals_m.items())
        }
        self._limits[None] = -len(self._limits), math.inf

    def adopt_state(self, state: ZoneState, previous_site: Site) -> None:
        """Convert `state` from `previous_site`, in which zones may have had other names or extents.

        The running mean restarts, or the probability of a removed zone would decay slowly and leave
        a neighbour in the lead. A zone that kept its outline under a new name remains selected.
        """
        zones, outline = self._site.zones, previous_site.zones.get(state.zone or "")
        if outline != zones.get(state.zone or ""):
            state.zone = next((name for name in zones if zones[name] == outline), state.zone)
        state.probabilities = {}

    def select_zone(
        self,
        state: ZoneState,
        probabilities: ZoneProbabilities,
        update_weight: float,
        radius_m: float,
    ) -> tuple[str | None, float | None]:
        """Update `state` with `probabilities`, and return the selected zone and its probability.

        `update_weight` is the weight of `probabilities` in the running mean. The result is the
        smallest zone with a probability over 0.5; or None if the tag is probably outside every
        zone; or else the most probable zone. Zones too small for `radius_m` are excluded, and no
        less probable zone replaces them. A site with no zones gives no probability.
        """
        if len(self._limits) == 1:
            return None, None
        parameters, current_zone = self._parameters, state.zone
        if not state.probabilities:
            update_weight = 1.0
        elif current_zone and probabilities.get(None, 0.0) > 0.5:
            update_weight = min(update_weight, parameters.max_exit_weight)
        retention, old_mean, mean = 1 - update_weight, state.probabilities, {}
        best_zone, best_score, excluded_probability = None, (-math.inf, 0), 0.0
        for name in old_mean | probabilities:
            probability = old_mean.get(name, 0.0) * retention
            probability += probabilities.get(name, 0.0) * update_weight
            if probability > parameters.min_probability:
                mean[name] = probability
                bias = parameters.hysteresis if name == current_zone else -parameters.hysteresis
                precedence, max_radius_m = self._limits.get(name, (0, 0.0))
                probability += bias
                if radius_m > max_radius_m * (1 + bias):
                    excluded_probability = max(excluded_probability, mean[name])
                elif name or probability > 0.5:
                    score = min(probability, 0.5), precedence
                    if score > best_score:
                        best_zone, best_score = name, score
        if mean.get(best_zone, 0.0) < excluded_probability:
            best_zone = None
        state.zone, state.probabilities = best_zone, mean
        return best_zone, min(mean.get(best_zone, 0.0), 1.0)
