"""Scoring of estimated zones as a subscriber sees them: the latest one, once per second."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from blepos.core.liveness import DEFAULT_AWAY_AFTER_S
from blepos.research.methods.recording import find_group_ends, mark_changes
from blepos.storage.survey.zones import normalize_zone_name

NO_ESTIMATE = "(no answer)"
MIN_VISIT_S = 20  # a shorter visit is a transit, and its delay is not scored
# A change is valid if its zone is true within this window.
LATE_TOLERANCE_S, EARLY_TOLERANCE_S = 10, 3
_CALIBRATION_BIN_EDGES = (0.45, 0.55, 0.65, 0.75, 0.85, 0.95)


class CalibrationBin(NamedTuple):
    """The seconds for which a method reported a similar probability. The fields are JSON keys."""

    stated: float
    right: float
    seconds: int


@dataclass(frozen=True)
class ZoneScore:
    """The confusion matrix, delays, false changes and calibration of one method's zones."""

    zones: list[str]  # the last is NO_ESTIMATE
    confusion_s: np.ndarray  # true zones × estimated zones
    delays_s: np.ndarray  # per visit: from entry until its zone is estimated or it ends
    false_changes: int
    calibration: list[CalibrationBin]

    @classmethod
    def from_estimates(
        cls,
        run: np.ndarray,
        time: np.ndarray,
        true_zone: np.ndarray,
        zone: np.ndarray,
        probability: np.ndarray,
    ) -> Self:
        """Score `zone` against `true_zone`.

        Each argument has one row per moment. Zones are names, and None means no estimate. A
        `probability` of None is left out of the calibration.
        """
        probability = np.asarray(probability, float)
        zones, (truth, estimated) = _encode_zone_names(true_zone, zone)
        clock, seconds = _build_second_grid(run, time)
        latest_index: np.ndarray = np.searchsorted(clock, seconds, "right") - 1
        estimate_index = np.where(estimated < len(zones) - 1, np.arange(len(estimated)), 0)
        held_index: np.ndarray = np.maximum.accumulate(estimate_index)[latest_index]
        is_fresh = seconds - clock[held_index] <= DEFAULT_AWAY_AFTER_S
        held_zone: np.ndarray = estimated[held_index]
        truth, estimated = truth[latest_index], np.where(is_fresh, held_zone, len(zones) - 1)
        confusion_s = np.zeros((len(zones), len(zones)), int)
        np.add.at(confusion_s, (truth, estimated), 1)
        breaks = np.flatnonzero(np.diff(seconds) > 1) + 1
        runs = list(zip(np.split(truth, breaks), np.split(estimated, breaks), strict=True))
        return cls(
            zones,
            confusion_s,
            np.array([delay_s for run_zones in runs for delay_s in _measure_delays_s(*run_zones)]),
            sum(_count_false_changes(*run_zones) for run_zones in runs),
            _compute_calibration_bins(
                np.where(is_fresh, probability[held_index], np.nan), truth == estimated
            ),
        )

    @property
    def zone_durations_s(self) -> np.ndarray:
        """The time spent in each true zone."""
        return np.asarray(self.confusion_s.sum(axis=1))

    @property
    def visited_zones(self) -> list[int]:
        return [int(index) for index in np.flatnonzero(self.zone_durations_s)]

    @property
    def estimated_or_visited_zones(self) -> np.ndarray:
        return np.flatnonzero(self.confusion_s.sum(axis=0) + self.zone_durations_s)

    @property
    def confusion_fractions(self) -> np.ndarray:
        """The confusion matrix, with each true zone's row normalised to sum to 1."""
        row_totals_s: np.ndarray = np.maximum(self.zone_durations_s, 1)
        fractions: np.ndarray = self.confusion_s / row_totals_s[:, None]
        return fractions

    @property
    def hit_rate(self) -> float:
        return float(self.confusion_s.trace() / self.confusion_s.sum())

    def compute_metrics(self) -> dict[str, float | None]:
        """Return the summary metrics by name.

        The calibration error is Σ n |stated − right| / Σ n, over bins of n seconds.
        """
        seconds = int(self.confusion_s.sum())
        deviations = [
            abs(calibration_bin.stated - calibration_bin.right)
            for calibration_bin in self.calibration
        ]
        weights = [calibration_bin.seconds for calibration_bin in self.calibration]
        return {
            "seconds": seconds,
            "hit_rate": self.hit_rate,
            "hit_rate_by_zone": float(
                self.confusion_fractions.diagonal()[self.visited_zones].mean()
            ),
            "visits": len(self.delays_s),
            "delay_s": float(np.median(self.delays_s)) if len(self.delays_s) else None,
            "false_changes_per_hour": self.false_changes * 3600 / seconds,
            "calibration_error": float(np.average(deviations, weights=weights))
            if deviations
            else None,
        }

    def to_json(self) -> dict[str, object]:
        confusion_s = {
            true_zone_name: {
                estimated: seconds
                for estimated, seconds in zip(self.zones, row, strict=True)
                if seconds
            }
            for true_zone_name, row in zip(self.zones, self.confusion_s.tolist(), strict=True)
            if any(row)
        }
        calibration = [calibration_bin._asdict() for calibration_bin in self.calibration]
        return {**self.compute_metrics(), "confusion_s": confusion_s, "calibration": calibration}

    def find_most_confused_zone(self, zone: int) -> int:
        """Return the index of the most frequent incorrect estimate while the tag is in `zone`."""
        is_same_zone: np.ndarray = np.arange(len(self.zones)) == zone
        fractions: np.ndarray = np.where(is_same_zone, -1, self.confusion_fractions[zone])
        return int(fractions.argmax())


def _encode_zone_names(*columns: np.ndarray) -> tuple[list[str], list[np.ndarray]]:
    """Return the zone names, and `columns` as indices into them.

    Names match case-insensitively, because a model and a recording may differ in case.
    """
    spellings: dict[str, str] = {}
    names = {
        name: spellings.setdefault(normalize_zone_name(name), name) if name else NO_ESTIMATE
        for column in columns
        for name in dict.fromkeys(column)
    }
    zones = [*sorted(spellings.values(), key=normalize_zone_name), NO_ESTIMATE]
    indices = {name: zones.index(spelling) for name, spelling in names.items()}
    return zones, [np.array([indices[name] for name in column]) for column in columns]


def _build_second_grid(run: np.ndarray, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each moment's time on a clock that separates runs, and every second within a run."""
    step_s = np.diff(np.ceil(time), prepend=0)
    is_run_start = mark_changes(run) | (step_s > DEFAULT_AWAY_AFTER_S)
    clock = np.where(is_run_start, 2 * DEFAULT_AWAY_AFTER_S, step_s).cumsum()
    ends = zip(clock[is_run_start], clock[find_group_ends(is_run_start.cumsum())], strict=True)
    return clock, np.concatenate([np.arange(first, last + 1) for first, last in ends])


def _measure_delays_s(truth: np.ndarray, estimated: np.ndarray) -> list[int]:
    """Return the detection delay of each visit, except the first, whose start was not observed."""
    visits = np.split(truth == estimated, np.flatnonzero(np.diff(truth)) + 1)[1:]
    return [
        int(np.append(is_correct, True).argmax())
        for is_correct in visits
        if len(is_correct) >= MIN_VISIT_S
    ]


def _count_false_changes(truth: np.ndarray, estimated: np.ndarray) -> int:
    changed = np.flatnonzero(np.diff(estimated)) + 1
    return sum(
        estimated[change_index]
        not in truth[max(change_index - LATE_TOLERANCE_S, 0) : change_index + EARLY_TOLERANCE_S]
        for change_index in changed
    )


def _compute_calibration_bins(
    probability: np.ndarray, is_correct: np.ndarray
) -> list[CalibrationBin]:
    calibration_bin = np.where(
        np.isnan(probability), -1, np.digitize(probability, _CALIBRATION_BIN_EDGES)
    )
    groups = (
        calibration_bin == index for index in np.unique(calibration_bin[calibration_bin >= 0])
    )
    return [
        CalibrationBin(
            float(probability[rows].mean()), float(is_correct[rows].mean()), int(rows.sum())
        )
        for rows in groups
    ]
