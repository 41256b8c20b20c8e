"""Runs the zone estimator on the pipeline's steps, and keeps each tag's state."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress

import numpy as np
from msgspec import structs

from blepos.core.method import (
    STEP_S,
    Calibration,
    Estimate,
    Positioner,
    Step,
    TagGain,
    create_positioner,
)
from blepos.core.presence import MAX_TAGS
from blepos.core.tag import Tag
from blepos.estimation.tag_state import TagStateTable, find_previous_indices, split_by_unique_slot
from blepos.methods.zones.estimator import ZoneEstimator
from blepos.methods.zones.filter import FilterState
from blepos.methods.zones.innovation import InnovationState, update_innovation
from blepos.methods.zones.links import StepReadings
from blepos.methods.zones.model import ZoneModel
from blepos.methods.zones.offsets import OffsetEstimator
from blepos.methods.zones.selection import ZoneSelection

_QUORUM = 3  # until this many anchors have reported, a new tag waits for one report interval
_RECENT_INTERVALS, _RECENT_S = 3, 5.0  # an anchor that is silent for longer is not counted
_DEAD_THRESHOLD = 0.9  # the probability from which an anchor is remembered as dead
_GAIN_VISIT_COUNT = 10  # a tag's stored gain is the mean over about this many zone visits
_OFFSET_PERIOD_S = 30.0  # of the data's time, between updates of the anchors' offsets
_LIVENESS_CODES = {True: 1, False: -1, None: 0}


class ZonePositioner(Positioner):
    """Estimates each tag's zone, with its state in arrays that are indexed by its slot."""

    def __init__(self, model: ZoneModel, dropped: Counter[str], calibration: Calibration) -> None:
        self._model, self._dropped, self._tag_gains = model, dropped, calibration.tag_gains
        self._anchors = {anchor: index for index, anchor in enumerate(model.anchors)}
        self._zones = [*model.zones, (None, None)]
        self._quorum = min(_QUORUM, len(model.anchors))
        self._estimator = estimator = ZoneEstimator(model)
        self._offsets = OffsetEstimator(model.anchor_offset_db, estimator.parameters.offsets)
        self._offset_update_time = -math.inf
        self._links = TagStateTable(estimator.link_tracker.create_state())
        self._proximity = TagStateTable(estimator.proximity.create_state())
        self._innovation = TagStateTable(InnovationState.create_initial(len(model.anchors)))
        self._beliefs = TagStateTable(estimator.filter.create_state()) if estimator.filter else None
        self._dead_anchors: dict[str, list[str]] = {}  # by tag id, for its return after an absence
        self._cached_alive: Mapping[str, bool] = {}
        self._cached_liveness = np.zeros(len(model.anchors), np.float32)

    def estimate_positions(self, steps: Sequence[Step]) -> list[Estimate]:
        # All tags share the offsets, so these change at steps that do not depend on the batches.
        estimates, start = list[Estimate](), 0
        for index, step in enumerate(steps):
            if abs(step.time - self._offset_update_time) > _OFFSET_PERIOD_S:
                estimates += self._estimate_range(steps, start, index)
                self._offsets.update_offsets()
                self._offset_update_time, start = step.time, index
        return estimates + self._estimate_range(steps, start, len(steps))

    def adopt_state(self, previous: Positioner, tags: Collection[Tag]) -> bool:
        """Copy the state of `previous`, matching zones by name and anchors by key."""
        if not isinstance(previous, ZonePositioner):
            return False
        anchor_indices = find_previous_indices(self._model.anchors, previous._model.anchors)
        self._links.reindex_anchors(previous._links, anchor_indices)
        self._offsets.adopt_counts(previous._offsets, anchor_indices)
        self._proximity, self._dead_anchors = previous._proximity, previous._dead_anchors
        zone_indices = {zone[0]: index for index, zone in enumerate(self._zones)}
        new_zone_indices = [zone_indices.get(zone[0], -1) for zone in previous._zones]
        components = (structs.astuple(each._model.components) for each in (self, previous))
        is_same_filter = previous._anchors == self._anchors and all(
            map(np.array_equal, *components, strict=True)
        )
        if is_same_filter:
            self._beliefs, self._innovation = previous._beliefs, previous._innovation
        for tag in tags:
            selection = tag.get_state(ZoneSelection)
            if selection.zone_index >= 0:
                selection.zone_index = new_zone_indices[selection.zone_index]
            if tag.slot >= 0 and not is_same_filter:
                self._reset_belief(tag, selection.zone_index)
        return True

    def _estimate_range(self, steps: Sequence[Step], start: int, stop: int) -> list[Estimate]:
        """Return the estimates of `steps[start:stop]`, in order."""
        if not (steps := steps[start:stop]):
            return []
        step_readings = StepReadings.from_steps(steps, self._anchors, self._dropped)
        if len(steps) == 1:  # a slice gives views of the state, which is much faster
            slot = steps[0].tag.slot
            return [*self._estimate_batch(steps, [start], slice(slot, slot + 1), step_readings)]
        estimates, slots = list[Estimate](), np.array([step.tag.slot for step in steps])
        for rows in split_by_unique_slot(slots, self._estimator.max_batch_size):
            batch, indices = [steps[row] for row in rows.tolist()], (rows + start).tolist()
            estimates += self._estimate_batch(batch, indices, slots[rows], step_readings[rows])
        return sorted(estimates, key=lambda estimate: estimate.step_index)

    def _estimate_batch(
        self,
        steps: Sequence[Step],
        step_indices: list[int],
        slots: np.ndarray | slice,
        readings: StepReadings,
    ) -> Iterator[Estimate]:
        """Yield the estimates of `steps`, which are of different tags."""
        durations_s = []
        for step in steps:
            if is_first := step.elapsed_s == math.inf:
                self._reset_tag(step.tag)
            durations_s.append(STEP_S if is_first else max(step.elapsed_s, 0))
        scores, anchor_counts = self._update_states(steps, slots, np.array(durations_s), readings)
        columns = steps, step_indices, durations_s, scores.tolist(), anchor_counts.tolist()
        for step, index, step_s, zone_scores, anchor_count in zip(*columns, strict=True):
            selection = step.tag.get_state(ZoneSelection)
            previous_index = selection.zone_index
            if previous_index < 0 and anchor_count < self._quorum:
                selection.waited_s += step_s
                if selection.waited_s < self._model.report_interval_s:
                    continue
            probability = self._estimator.selector.select_zone(selection, zone_scores, step_s)
            if (
                0 <= previous_index < len(self._model.zones)
                and selection.zone_index != previous_index
            ):
                self._save_calibration(step.tag)
            zone, floor = self._zones[selection.zone_index]
            yield Estimate(
                index, None, None, None, floor, zone, anchor_count, round(probability, 2)
            )

    def _update_states(
        self,
        steps: Sequence[Step],
        slots: np.ndarray | slice,
        durations_s: np.ndarray,
        readings: StepReadings,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Advance the tags at `slots`; return their zone scores and counts of recent anchors."""
        estimator, step_s, is_copy = (
            self._estimator,
            durations_s[:, None],
            not isinstance(slots, slice),
        )
        link_state = self._links.rows[slots]
        if estimator.has_proximity:
            self._offsets.add_readings(readings, link_state.detection_rate)
        links = estimator.link_tracker.update(link_state, step_s, readings)
        if is_copy:
            self._links.rows[slots] = link_state

        strength_dbm = links.strength_dbm - self._offsets.offset_db
        scores = proximity = None
        if estimator.has_proximity:
            proximity_state, floor_dbm = self._proximity.rows[slots], self._offsets.floor_dbm
            scores = proximity = estimator.proximity.update(
                proximity_state, step_s, strength_dbm, floor_dbm
            )
            if is_copy:
                self._proximity.rows[slots] = proximity_state

        if estimator.filter and self._beliefs:
            filter_state = self._beliefs.rows[slots]
            liveness = np.array([self._encode_liveness(step.alive) for step in steps])
            innovation_state, relative_step = (
                self._innovation.rows[slots],
                step_s / link_state.time_constant_s,
            )
            innovation = update_innovation(
                innovation_state, relative_step, strength_dbm, estimator.parameters.innovation
            )
            estimator.filter.update(filter_state, step_s, innovation, links, liveness, proximity)
            scores = estimator.compute_zone_scores(filter_state.belief, proximity)
            if is_copy:
                self._beliefs.rows[slots] = filter_state
                self._innovation.rows[slots] = innovation_state
        assert scores is not None
        is_recent = link_state.silence_s < _RECENT_INTERVALS * links.interval_s + _RECENT_S
        return scores, (is_recent & link_state.has_reported).sum(axis=1)

    def _encode_liveness(self, alive: Mapping[str, bool]) -> np.ndarray:
        if alive is not self._cached_alive:
            codes = [_LIVENESS_CODES[alive.get(key)] for key in self._anchors]
            self._cached_alive, self._cached_liveness = alive, np.array(codes, np.float32)
        return self._cached_liveness

    def _reset_tag(self, tag: Tag) -> None:
        self._links.reset(tag.slot)
        self._proximity.reset(tag.slot)
        self._reset_belief(tag)
        tag.states[ZoneSelection] = ZoneSelection()

    def _reset_belief(self, tag: Tag, zone_index: int = -1) -> None:
        """Start the filter of `tag` from its saved calibration, in the zone `zone_index` if any."""
        if not (self._estimator.filter and self._beliefs):
            return
        gain = self._tag_gains.get(tag.id, TagGain(0, 0))
        state = self._estimator.filter.create_state(gain.db, gain.position_count, zone_index)
        dead_keys = self._dead_anchors.get(tag.id, ())
        state.dead_probability[0, [self._anchors[k] for k in dead_keys if k in self._anchors]] = 1
        self._innovation.reset(tag.slot)
        self._beliefs.reserve(tag.slot + 1)
        self._beliefs.rows[tag.slot : tag.slot + 1] = state

    def _save_calibration(self, tag: Tag) -> None:
        """Save the gain and the dead anchors of `tag`, for its return after an absence."""
        if not self._beliefs:
            return
        state: FilterState = self._beliefs.rows[tag.slot : tag.slot + 1]
        gain = self._tag_gains.setdefault(tag.id, TagGain(0, 0))
        gain.position_count = min(gain.position_count + 1, _GAIN_VISIT_COUNT)
        gain_db = float(state.belief[0] @ state.gain_db[0])
        gain.db = round(gain.db + (gain_db - gain.db) / gain.position_count, 2)
        self._dead_anchors.pop(tag.id, None)
        dead_keys = [*compress(self._anchors, state.dead_probability[0] > _DEAD_THRESHOLD)]
        if dead_keys and len(self._dead_anchors) < MAX_TAGS:
            self._dead_anchors[tag.id] = dead_keys


create_positioner.register(ZoneModel, ZonePositioner)
