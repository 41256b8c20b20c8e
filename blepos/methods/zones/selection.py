"""Chooses the zone to publish from the zone scores, with hysteresis, and calibrates its score."""

import math
from collections.abc import Sequence

from msgspec import Struct


class ZoneSelectorParameters(Struct, frozen=True):
    """The hysteresis and the calibration of `ZoneSelector`."""

    # The log-odds that another zone needs to replace the published one. They rise from the first
    # value to the second during a visit, because most long visits continue.
    min_log_odds: float = 2.0
    settled_log_odds: float = 6.3
    settling_s: float = 100.0
    log_odds_per_s: float = 0.18  # credit for each second for which another zone has led
    outside_delay_s: float = 20.0  # body shadowing resembles an outer wall for up to this long
    max_step_s: float = 5.0  # one step after a silence is still one observation
    calibration_exponent: float = 0.5  # of the odds; errors persist longer than the filter assumes


class ZoneSelection(Struct, gc=False):
    """One tag's published zone."""

    zone_index: int = -1  # −1 until the first zone is published
    waited_s: float = 0.0  # for more anchors to report, before the first zone
    visit_s: float = 0.0  # since it was published
    trailing_s: float = 0.0  # for which another zone has led
    outside_s: float = 0.0  # for which the outside has led


class ZoneSelector:
    """Updates a `ZoneSelection` from each step's zone scores."""

    def __init__(self, reliability: Sequence[float], parameters: ZoneSelectorParameters) -> None:
        """`reliability` is the maximum probability of each zone, and last of the outside."""
        self._reliability, self._parameters = reliability, parameters

    def select_zone(self, selection: ZoneSelection, scores: list[float], step_s: float) -> float:
        """Update `selection` in place, and return the probability that its zone is correct.

        `scores` are positive and sum to 1; the last is that of the outside.
        """
        parameters, best_index = self._parameters, scores.index(max(scores))
        is_outside = best_index == len(scores) - 1
        selection.outside_s = selection.outside_s + step_s if is_outside else 0.0
        step_s = min(step_s, parameters.max_step_s)
        if best_index == selection.zone_index:
            selection.trailing_s = 0.0
        else:
            selection.trailing_s += step_s
            if selection.zone_index < 0 or self._should_change(selection, scores, best_index):
                selection.zone_index = best_index
                selection.visit_s = selection.trailing_s = 0.0
        selection.visit_s += step_s
        score = scores[selection.zone_index]
        odds: float = (score / max(1 - score, 1e-6)) ** parameters.calibration_exponent
        return self._reliability[selection.zone_index] * odds / (1 + odds)

    def _should_change(self, selection: ZoneSelection, scores: list[float], index: int) -> bool:
        parameters = self._parameters
        if 0 < selection.outside_s < parameters.outside_delay_s:
            return False
        log_odds = math.log(scores[index] / scores[selection.zone_index])
        unsettled = math.exp(-selection.visit_s / parameters.settling_s)
        threshold = parameters.min_log_odds * unsettled + parameters.settled_log_odds * (
            1 - unsettled
        )
        return log_odds + parameters.log_odds_per_s * selection.trailing_s > threshold
