"""One method's estimates at the scored time points, and their summary metrics."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from blepos.core.site import Site
from blepos.research.evaluation.zone_score import ZoneScore
from blepos.storage.survey.zones import find_zone_names

EXACT_TOLERANCE_M = 0.05
_MIN_COMMON_FRACTION = 0.5  # so that a method with few estimates cannot select the moments for all


class ZoneResults(NamedTuple):
    """The true and the estimated zone name at each moment."""

    truth: np.ndarray
    zone: np.ndarray  # None where there is no estimate
    probability: np.ndarray  # NaN where the method reports none
    score: ZoneScore


@dataclass(frozen=True)
class Outcome:
    """One method's results. Each array has one row per moment; a point is (x, y, floor index)."""

    method: str
    truth: np.ndarray  # NaN if the survey has only zone labels
    estimate: np.ndarray  # NaN where there is no estimate, or only a zone
    radius_m: np.ndarray  # NaN where the method reports none
    level_dbm: np.ndarray  # moments × the survey's anchors; NaN where not detected
    train_s: float
    model_bytes: int
    position_s: float
    parameters: list[dict[str, object]] = field(default_factory=list)  # one entry per fold
    time: np.ndarray = field(default_factory=lambda: np.zeros(0))  # on the recording's clock
    named: ZoneResults | None = None  # None if the true zones are unknown

    @property
    def errors_m(self) -> np.ndarray:
        """The horizontal errors, ignoring the floor. NaN where there is no estimate."""
        offset_m: np.ndarray = (self.estimate - self.truth)[:, :2]
        return np.asarray(np.hypot(*offset_m.T))

    @property
    def has_errors(self) -> bool:
        return bool(np.isfinite(self.errors_m).any())

    def compute_metrics(self, site: Site) -> dict[str, float | None]:
        """Return the summary metrics by name, with None for those that do not apply to `site`.

        All except `answered` are computed over the moments that have an estimate.
        """
        answered = has_position = np.isfinite(self.errors_m)
        truth, estimate = self.truth[has_position], self.estimate[has_position]
        errors_m, radius_m = self.errors_m[has_position], self.radius_m[has_position]
        if self.named and not has_position.any():
            answered = self.named.zone.astype(bool)
        floor_correct = truth[:, 2] == estimate[:, 2]
        zone_correct = np.equal(
            *(np.array(find_zone_names(site, p), object) for p in (truth, estimate))
        )
        median_m, p75_m, p95_m, max_m = (
            float(np.percentile(errors_m, percentile)) if len(errors_m) else None
            for percentile in (50, 75, 95, 100)
        )
        mean_squared_m2 = _compute_mean(errors_m**2)
        return {
            "moments": len(answered),
            "answered": _compute_mean(answered),
            "exact": _compute_mean((errors_m < EXACT_TOLERANCE_M) & floor_correct),
            "mean_m": _compute_mean(errors_m),
            "median_m": median_m,
            "p75_m": p75_m,
            "p95_m": p95_m,
            "rmse_m": mean_squared_m2 and mean_squared_m2**0.5,
            "max_m": max_m,
            "floor_hit": _compute_mean(floor_correct) if site.floors else None,
            "zone_hit": _compute_mean(zone_correct) if site.zones else None,
            "inside_radius": _compute_mean((errors_m <= radius_m)[~np.isnan(radius_m)]),
            "train_s": self.train_s,
            "model_bytes": self.model_bytes,
            "position_s": self.position_s,
        }


class Ranking(NamedTuple):
    """Methods ranked by mean error at the moments for which all have an estimate.

    A method therefore gains nothing by skipping difficult moments.
    """

    outcomes: list[Outcome]  # those with coordinates, best first
    common_mask: np.ndarray  # the moments used for ranking
    mean_m: dict[str, float]  # at those moments; a method with too few estimates ranks last

    @classmethod
    def from_outcomes(cls, outcomes: list[Outcome]) -> Self:
        answered = {o.method: np.isfinite(o.errors_m) for o in outcomes if o.has_errors}
        names = sorted(answered, key=lambda name: -answered[name].sum())
        common_mask, ranked = answered[names[0]] if names else np.zeros(0, bool), []
        min_common_count = _MIN_COMMON_FRACTION * common_mask.sum()
        for name in names:
            if (common_mask & answered[name]).sum() >= min_common_count:
                common_mask = common_mask & answered[name]
                ranked.append(name)
        by_name = {outcome.method: outcome for outcome in outcomes}
        mean_m = {name: float(by_name[name].errors_m[common_mask].mean()) for name in ranked}
        names.sort(key=lambda name: mean_m.get(name, np.inf))
        return cls([by_name[name] for name in names], common_mask, mean_m)

    @property
    def has_unequal_coverage(self) -> bool:
        """Whether any method has estimates at moments other than the common ones."""
        return any((np.isfinite(o.errors_m) != self.common_mask).any() for o in self.outcomes)


def get_zone_scores(outcomes: list[Outcome]) -> dict[str, ZoneScore]:
    """Return the zone scores of `outcomes` by method name, best first.

    A missing estimate counts as incorrect, so all scores cover the same seconds.
    """
    scores = {outcome.method: outcome.named.score for outcome in outcomes if outcome.named}
    return dict(sorted(scores.items(), key=lambda item: -item[1].hit_rate))


def _compute_mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
