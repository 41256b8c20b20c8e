"""Serves the forest of Polak et al. (2021)."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from blepos.core.method import (
    STEP_S,
    Calibration,
    Estimate,
    Positioner,
    Step,
    collect_readings,
    create_positioner,
)
from blepos.core.readings import Readings
from blepos.core.records import Report
from blepos.core.tag import Tag
from blepos.methods.polak.model import (
    CHANNEL_COUNT,
    MIN_RADIUS_M,
    PAIR_WINDOW_S,
    PolakModel,
    extract_last_pairs,
)
from blepos.methods.zone_selection import CoverageSelector, ZoneState
from firmware_protocol import NOT_HEARD_DBM

_ZONE_TIME_CONSTANT_S = 0.7  # smooths over occasional outlying advertisement pairs
_BATCH_SIZE = 64  # bounds the memory of rows × trees


@dataclass(slots=True)
class _RecentReports:
    reports: list[Report] = field(default_factory=list)


class PolakPositioner(Positioner):
    """Classifies each step from the last two advertisements that each anchor received."""

    def __init__(self, model: PolakModel, dropped: Counter[str], _: Calibration) -> None:
        self._model, self._dropped = model, dropped
        self._anchors = {anchor: index for index, anchor in enumerate(model.anchors)}
        self._zone_selector, self._floors = CoverageSelector(model.site), model.site.floor_names
        xy, floors = model.points[:, :2], model.points[:, 2].astype(np.intp)
        self._zone_names, self._zone_coverage = self._zone_selector.geometry.compute_coverage(
            xy, floors, MIN_RADIUS_M
        )

    def estimate_positions(self, steps: Sequence[Step]) -> Iterator[Estimate]:
        collect_readings(steps, self._anchors, self._dropped)  # counts each invalid reading once
        windows = [self._update_window(step) for step in steps]
        reports = [report for window in windows for report in window]
        readings = Readings.from_reports(reports, range(len(reports)), self._anchors, Counter())
        time = np.array([report.time for report in reports])[readings.row]
        row = np.arange(len(steps)).repeat([len(window) for window in windows])[readings.row]
        pairs_dbm = extract_last_pairs(
            readings._replace(row=row), time, (len(steps), len(self._anchors))
        )

        rows, features = self._model.feature_selector.extract_features(pairs_dbm)
        self._dropped["incomplete_sample"] += len(steps) - len(rows)
        detected = pairs_dbm.reshape(len(steps), -1, CHANNEL_COUNT) > NOT_HEARD_DBM
        anchor_counts = detected.any(axis=2).sum(axis=1).tolist()
        for start in range(0, len(rows), _BATCH_SIZE):
            block = slice(start, start + _BATCH_SIZE)
            probabilities = self._model.predict_probabilities(features[block])
            # Adding zero clears the sign of -0.0.
            positions = self._model.select_positions(probabilities).round(2) + 0.0
            for step_index, point_probabilities, (x, y, floor, radius_m) in zip(
                rows[block].tolist(), probabilities, positions.tolist(), strict=True
            ):
                step, coverage = (
                    steps[step_index],
                    (point_probabilities @ self._zone_coverage).tolist(),
                )
                zone_probabilities = dict(zip(self._zone_names, coverage, strict=True))
                update_weight = 1 - math.exp(
                    -min(max(step.elapsed_s, 0), STEP_S) / _ZONE_TIME_CONSTANT_S
                )
                # Outlying votes inflate the radius, so select the zone by probability alone.
                zone, probability = self._zone_selector.select_zone(
                    step.tag.get_state(ZoneState), zone_probabilities, update_weight, MIN_RADIUS_M
                )
                yield Estimate(
                    step_index,
                    x,
                    y,
                    radius_m,
                    self._floors[int(floor)],
                    zone,
                    anchor_counts[step_index],
                    probability and round(probability, 2),
                )

    def adopt_state(self, previous: Positioner, tags: Collection[Tag]) -> bool:
        if not (isinstance(previous, PolakPositioner) and previous._anchors == self._anchors):
            return False
        if (previous_site := previous._model.site) != self._model.site:
            for tag in tags:
                self._zone_selector.adopt_state(tag.get_state(ZoneState), previous_site)
        return True

    def _update_window(self, step: Step) -> list[Report]:
        """Add the reports of `step` to its tag's window, and return those within PAIR_WINDOW_S."""
        recent, since = step.tag.get_state(_RecentReports), step.time - PAIR_WINDOW_S
        recent.reports = [r for r in recent.reports + step.reports if r.time > since]
        return recent.reports


create_positioner.register(PolakModel, PolakPositioner)
