"""The training report of a zone model: expected hit rates, and gaps in the survey."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np

from blepos.core.records import ELSEWHERE
from blepos.methods.zones.model import ZoneModel
from blepos.training.radio_map.report import format_anchor_mismatches
from blepos.training.zones.cross_validation import compute_hit_rates
from blepos.training.zones.prepare import MIN_ZONE_SURVEY_S

_MIN_CONFUSION_FRACTION = 0.15
_MAX_LISTED_PAIRS = 5
_MIN_REPORT_INTERVALS = 15


@dataclass
class ZoneTrainingReport:
    """The validation results from training `model`. Fields that were not measured are None."""

    model: ZoneModel
    absent_anchors: Collection[str] = ()  # in the model, though the recordings never had them
    # From `compute_confusion`, on held-out segments of the survey.
    confusion_s: np.ndarray | None = None
    stationary_confusion_s: np.ndarray | None = None  # with the fading of a stationary tag
    unlabelled_s: np.ndarray | None = None  # by zone, including data with inferred labels

    @property
    def hit_rate(self) -> float | None:
        """The mean of the per-zone hit rates, or None if fewer than two zones were tested."""
        is_measurable = self.confusion_s is not None and self.confusion_s.any(axis=1).sum() >= 2
        return (
            compute_hit_rates(self.confusion_s)[1]
            if self.confusion_s is not None and is_measurable
            else None
        )

    def format_lines(self) -> Iterator[str]:
        """Yield the report as lines of text."""
        site, zones = self.model.site, [zone_info.zone for zone_info in self.model.zones]
        yield f"It names one of {len(zones)} zones, and gives no coordinates: {', '.join(zones)}."
        if (
            self.confusion_s is not None
            and self.stationary_confusion_s is not None
            and self.hit_rate is not None
        ):
            yield from _format_errors(self.confusion_s, self.stationary_confusion_s, zones)
        elif self.confusion_s is not None:
            yield "The survey is too short to measure the hit rate."
        else:
            yield "With no survey the hit rate cannot be measured."
        if self.confusion_s is not None:
            min_duration_s = max(
                _MIN_REPORT_INTERVALS * self.model.report_interval_s, MIN_ZONE_SURVEY_S
            )
            durations = list(zip(zones, self.model.labelled_s.tolist(), strict=True))
            if short_zones := [
                f"{zone} (has {s:.0f} s)" for zone, s in durations if 0 < s < min_duration_s
            ]:
                yield (
                    f"Walk round these again, for {min_duration_s:.0f} s or more: "
                    f"{', '.join(short_zones)}."
                )
            if unsurveyed_zones := [zone for zone, seconds in durations if not seconds]:
                yield (
                    "Not surveyed, and known only by a receiver in them: "
                    f"{', '.join(unsurveyed_zones)}."
                )
        if missing_zones := [zone for zone in site.zones if zone not in zones]:
            yield f"In the site but not surveyed, and so never named: {', '.join(missing_zones)}."
        floors = {zone_info.floor for zone_info in self.model.zones}
        if None not in floors and (
            empty_floors := [name for name in site.floors if name not in floors]
        ):
            yield f"No zone is known on these floors; survey them: {', '.join(empty_floors)}."
        present_anchors = [key for key in self.model.anchors if key not in self.absent_anchors]
        yield from format_anchor_mismatches(site, present_anchors)

    def format_unlabelled_lines(self) -> Iterator[str]:
        """Yield lines that say how much unlabelled data was used."""
        if (unlabelled_s := self.unlabelled_s) is None:
            return
        zones = [zone_info.zone for zone_info in self.model.zones]
        if not unlabelled_s.any():
            yield "Nothing was learned: no tag of daily life seemed to be in any zone."
            return
        yield f"It learned from {unlabelled_s.sum() / 60:.0f} min of daily life."
        if unvisited_zones := [*compress(zones, unlabelled_s == 0)]:
            names = ", ".join(unvisited_zones)
            yield f"No tag seemed to be in these, so they are unchanged: {names}."


def _format_errors(
    confusion_s: np.ndarray, stationary_confusion_s: np.ndarray, zones: list[str]
) -> Iterator[str]:
    overall, zone_mean = compute_hit_rates(confusion_s)
    yield (
        f"Expected hit rate: {zone_mean:.0%} with every zone counting alike, and {overall:.0%} of "
        "the time for a tag that shares its time among them as the survey did."
    )
    yield (
        "A tag that is put down, such as keys, can expect "
        f"{compute_hit_rates(stationary_confusion_s)[1]:.0%}. These "
        "figures come from following stretches of the survey that were left out of training."
    )
    if untested := [zones[n] for n in np.flatnonzero(~confusion_s.any(axis=1))]:
        yield f"Too short to count in them: {', '.join(untested)}."
    fractions = (confusion_s + stationary_confusion_s) / np.maximum(
        2 * confusion_s.sum(axis=1, keepdims=True), 1
    )
    np.fill_diagonal(fractions, 0)
    pairs = sorted(
        np.argwhere(fractions >= _MIN_CONFUSION_FRACTION).tolist(), key=lambda p: -fractions[*p]
    )
    if pairs:
        yield "Confused zones, where a receiver in one of the two would help most:"
    for true_index, predicted_index in pairs[:_MAX_LISTED_PAIRS]:
        predicted_zone = [*zones, ELSEWHERE][predicted_index]
        yield (
            f"  {zones[true_index]} is taken for {predicted_zone} "
            f"{fractions[true_index, predicted_index]:.0%} of the time"
        )
