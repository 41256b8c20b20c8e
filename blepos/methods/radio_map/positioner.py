"""The radio-map positioner: steps → frames → fingerprints → estimates → tracks and zones."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from operator import sub

import numpy as np
from msgspec import Struct

from blepos.core.method import (
    STEP_S,
    Calibration,
    Estimate,
    Positioner,
    Step,
    collect_readings,
    create_positioner,
)
from blepos.core.pipeline import compute_next_due_time
from blepos.core.records import OTHER_ANCHORS, Report
from blepos.core.tag import Tag
from blepos.estimation.gain import GainEstimator
from blepos.estimation.tag_state import find_previous_indices, stack_rows
from blepos.methods.radio_map.drift import DriftDetector, DriftParameters, DriftSampler
from blepos.methods.radio_map.filter import Belief, FilterInput
from blepos.methods.radio_map.fingerprint import (
    FingerprintAccumulator,
    FingerprintParameters,
    Fingerprints,
)
from blepos.methods.radio_map.likelihood import MissedDetections
from blepos.methods.radio_map.locator import Locator, LocatorParameters
from blepos.methods.radio_map.model import RadioMapModel
from blepos.methods.radio_map.output import Fix, FixBuilder, OutputParameters
from blepos.methods.radio_map.reference_points import NO_MATCH, Match, ReferencePointMatcher
from blepos.methods.radio_map.rssi_scale import RssiScaleEstimator, RssiScaleParameters
from blepos.methods.radio_map.track import Track, TrackParameters, transform_tracks
from blepos.methods.zone_selection import ZoneState


class RadioMapParameters(Struct, frozen=True):
    """All the constants of the served method."""

    fingerprint: FingerprintParameters = FingerprintParameters()
    rssi_scale: RssiScaleParameters = RssiScaleParameters()
    locator: LocatorParameters = LocatorParameters()
    track: TrackParameters = TrackParameters()
    output: OutputParameters = OutputParameters()
    drift: DriftParameters = DriftParameters()
    # Tag gains and anchor offsets are updated only at the start of an epoch, so that the frames
    # within one can be processed as a batch.
    epoch_s: float = 10.0
    # A tag whose RSSI values all change by less than this is stationary, and is located less often.
    min_change_db: float = 1.0
    stationary_interval_s: float = 1.9
    new_tag_s: float = 5.0  # after this, only stationary tags are matched against reference points
    # A missed detection counts only once the anchors have had time to detect a new tag.
    min_miss_age_s: float = 6.0
    min_miss_age_intervals: float = 3.0
    unknown_liveness_weight: float = 0.3  # of a missed detection by an anchor that may be dead


PARAMETERS = RadioMapParameters()


@dataclass(slots=True, eq=False)
class _TagState:
    """The positioner's state for one tag."""

    first_frame_time: float = math.inf
    last_frame_time: float = -math.inf
    next_frame_time: float = -math.inf
    reports: list[Report] = field(default_factory=list)  # for the next frame
    fix: Fix | None = None

    last_change_time: float = -math.inf
    located_time: float = -math.inf
    located_dbm: list[float] = field(default_factory=list)

    gain_epoch: float = math.nan  # in which its gain was last updated
    drift_epoch: float = math.nan  # in which it was last sampled for drift
    gain_db: float = 0.0
    gain_estimator: GainEstimator = field(default_factory=GainEstimator)
    belief: Belief = field(default_factory=Belief)
    track: Track = field(default_factory=Track)
    zone_state: ZoneState = field(default_factory=ZoneState)
    drift_sampler: DriftSampler = field(default_factory=DriftSampler)


class _Frame(Struct, gc=False):
    """One tag's reports of half a second, and what is known about them so far."""

    step_index: int  # of the step that ended it
    state: _TagState
    step: Step  # with all the frame's reports
    row: int = 0  # in the batch's fingerprints
    may_be_stationary: bool = False


class RadioMapPositioner(Positioner):
    """Positions tags from frames, each of half a second of readings, the time for RSSI to change.

    More frequent steps, and steps with unchanged RSSI, reuse the last frame's estimate.
    """

    def __init__(
        self, model: RadioMapModel, dropped: Counter[str], calibration: Calibration
    ) -> None:
        self._model, self._dropped, self._calibration = model, dropped, calibration
        self._parameters = parameters = PARAMETERS
        self._anchors = {anchor: index for index, anchor in enumerate(model.anchors)}
        self._accumulator = FingerprintAccumulator(model.shape, parameters.fingerprint)
        self._rssi_scale = (
            None if model.radio.is_calibrated else RssiScaleEstimator(model, parameters.rssi_scale)
        )
        self._locator = Locator(model, parameters.locator)
        self._reference_matcher = ReferencePointMatcher(model.reference_points)
        self._drift_detector = DriftDetector(model, self._locator, calibration, parameters.drift)
        self._fix_builder = FixBuilder(model, parameters.output)
        self._epoch = -math.inf
        self._alive: Mapping[str, bool] | None = None
        self._miss_weights = np.zeros(0)

    def adopt_state(self, previous: Positioner, tags: Collection[Tag]) -> bool:
        if not isinstance(previous, RadioMapPositioner):
            return False
        old, new = previous._model, self._model
        states = [tag.get_state(_TagState) for tag in tags]
        if not transform_tracks([state.track for state in states], old, new):
            return False
        previous_indices = find_previous_indices(new.anchors, old.anchors)
        self._accumulator.adopt_state(previous._accumulator, previous_indices)
        self._drift_detector.adopt_state(previous._drift_detector)
        if self._rssi_scale and previous._rssi_scale:
            self._rssi_scale.adopt_state(previous._rssi_scale)
        self._epoch = previous._epoch
        same_cells = np.array_equal(old.grid.cells, new.grid.cells)
        same_cells = same_cells and np.array_equal(old.patches.cells, new.patches.cells)
        same_points = np.array_equal(old.reference_points.points, new.reference_points.points)
        same_site = old.site == new.site
        for state in states:
            state.reports = [report for report in state.reports if report.anchor in self._anchors]
            if not same_cells:  # the fingerprint and track retain most of the information
                state.belief = Belief()
            elif patch := state.belief.patch:
                state.belief.patch = self._locator.patches.get_patch(patch.index)
            if not same_points:
                state.track.reference_index = -1
            if not (same_site and same_cells and old.anchors == new.anchors):
                state.next_frame_time, state.located_dbm, state.fix = -math.inf, [], None
            if not same_site:
                self._fix_builder.zone_selector.adopt_state(state.zone_state, old.site)
        return True

    def estimate_positions(self, steps: Sequence[Step]) -> list[Estimate]:
        states = [step.tag.states.get(_TagState) or self._create_state(step.tag) for step in steps]
        fixes: dict[int, Fix] = {}
        frames: list[_Frame] = []
        epoch, epoch_s = math.nan, self._parameters.epoch_s
        for index, state in enumerate(states):
            step = steps[index]
            state.reports += step.reports
            if (time := step.time) >= state.next_frame_time:
                if frames and (time // epoch_s != epoch or len(frames) == self._locator.batch_size):
                    self._process_frames(frames, epoch, fixes)
                    frames = []
                elapsed_s, epoch = max(time - state.last_frame_time, 0.0), time // epoch_s
                step = Step(step.tag, time, elapsed_s, state.reports, step.alive)
                frames.append(_Frame(index, state, step, len(frames)))
                state.next_frame_time = compute_next_due_time(state.next_frame_time, time, STEP_S)
                state.last_frame_time, state.reports = time, []
        if frames:
            self._process_frames(frames, epoch, fixes)
        estimates = []
        for index, state in enumerate(states):
            if fix := fixes.get(index, state.fix):
                estimates.append(Estimate(index, *fix))
                state.fix = fix
        return estimates

    def _create_state(self, tag: Tag) -> _TagState:
        state = tag.get_state(_TagState)
        if stored_gain := self._calibration.tag_gains.get(tag.id):
            state.gain_estimator = GainEstimator(stored_gain.position_count, stored_gain.db)
        return state

    def _process_frames(self, frames: list[_Frame], epoch: float, fixes: dict[int, Fix]) -> None:
        """Add to `fixes`, by step index, a fix for each of `frames` that needs a new one."""
        steps = [frame.step for frame in frames]
        fingerprints, intervals_s = self._accumulator.update(
            [step.tag.slot for step in steps],
            [step.elapsed_s for step in steps],
            collect_readings(steps, self._anchors, self._dropped),
        )
        if not 0 <= self._epoch - epoch <= 1:  # a late frame of the previous epoch starts none
            self._epoch = epoch
            self._drift_detector.evaluate_hypotheses()
        gain_corrected, sensitivities_dbm = self._subtract_gains(frames, fingerprints, epoch)
        fingerprints = self._drift_detector.correct_fingerprints(gain_corrected)

        anchor_counts, row_count = fingerprints.count_anchors(), len(frames)
        frames, inputs = self._select_due_frames(frames, fingerprints, intervals_s, anchor_counts)
        if not frames:
            return
        matches = self._match_reference_points(frames, fingerprints)
        if len(frames) < row_count:
            fingerprints = fingerprints.select_rows(np.array([frame.row for frame in frames]))
        misses = None
        if min(anchor_counts) < len(self._anchors):
            weights = stack_rows([*map(self._get_miss_weights, frames, inputs, strict=True)])
            sensitivity_dbm = np.array([sensitivities_dbm[frame.row] for frame in frames], "f4")
            misses = MissedDetections(weights * (fingerprints.weight == 0), sensitivity_dbm)
        estimates = self._locator.locate_fingerprints(inputs, fingerprints, misses)

        parameters, threshold = self._parameters.track, self._model.reference_points.threshold
        for frame, input, estimate in zip(frames, inputs, estimates, strict=True):
            state, track, elapsed_s = frame.state, frame.state.track, input.elapsed_s
            if frame.may_be_stationary or track.reference_index >= 0:
                match = matches.get(frame.row, NO_MATCH)
                track.update_reference_match(elapsed_s, match, threshold, parameters)
            weight = track.update_position(elapsed_s, input.report_interval_s, estimate, parameters)
            gain = state.gain_estimator
            if estimate.surveyed_probability > 0.5:
                gain.add_observation(track.x, track.y, state.gain_db + estimate.gain_db)
            fixes[frame.step_index] = self._fix_builder.build_fix(
                track, state.zone_state, estimate, weight, anchor_counts[frame.row], gain.is_known
            )
            if state.drift_epoch != epoch:
                state.drift_epoch = epoch
                self._drift_detector.add_observation(
                    state.drift_sampler, track, estimate, gain_corrected, frame.row
                )

    def _subtract_gains(
        self, frames: list[_Frame], fingerprints: Fingerprints, epoch: float
    ) -> tuple[Fingerprints, list[float]]:
        """Return `fingerprints` and each row's sensitivity, less the site's and the tag's gain.

        A tag's gain is updated once per `epoch`.
        """
        if self._rssi_scale:
            gains_db, sensitivities_dbm = self._rssi_scale.update(fingerprints)
        else:
            gains_db = [0.0] * len(frames)
            sensitivities_dbm = [self._model.radio.sensitivity_dbm] * len(frames)
        for row, frame in enumerate(frames):
            if (state := frame.state).gain_epoch != epoch:
                state.gain_epoch, state.gain_db = epoch, state.gain_estimator.gain_offset_db
                state.first_frame_time = min(state.first_frame_time, frame.step.time)
                self._calibration.tag_gains[frame.step.tag.id] = state.gain_estimator.tag_gain
            gains_db[row] += state.gain_db
            sensitivities_dbm[row] -= gains_db[row]
        if any(gains_db):
            fingerprints = fingerprints.subtract_gain(np.array(gains_db, np.float32)[:, None])
        return fingerprints, sensitivities_dbm

    def _select_due_frames(
        self,
        frames: list[_Frame],
        fingerprints: Fingerprints,
        intervals_s: list[float],
        anchor_counts: list[int],
    ) -> tuple[list[_Frame], list[FilterInput]]:
        """Return those of `frames` that need a new estimate, and the filter's input for each."""
        parameters, due_frames, inputs = self._parameters, [], []
        for frame, rssi_dbm in zip(frames, fingerprints.rssi_dbm.tolist(), strict=True):
            state, time = frame.state, frame.step.time
            elapsed_s = max(time - state.located_time, 0.0)
            changes_db = map(abs, map(sub, rssi_dbm, state.located_dbm, strict=False))
            if not state.located_dbm or max(changes_db) > parameters.min_change_db:
                state.last_change_time = time
            elif elapsed_s < parameters.stationary_interval_s < time - state.last_change_time:
                continue
            state.located_time, state.located_dbm = time, rssi_dbm
            if anchor_counts[frame.row]:
                is_new = time < state.first_frame_time + parameters.new_tag_s
                frame.may_be_stationary = is_new or state.last_change_time < time
                due_frames.append(frame)
                inputs.append(FilterInput(state.belief, elapsed_s, intervals_s[frame.row]))
        return due_frames, inputs

    def _match_reference_points(
        self, frames: list[_Frame], fingerprints: Fingerprints
    ) -> dict[int, Match]:
        """Return by row the matches of those `frames` whose tag may be at a reference point."""
        rows, states = [], set()
        for frame in frames:
            state = frame.state
            if frame.may_be_stationary or state.track.reference_index >= 0 or state in states:
                rows.append(frame.row)
                states.add(state)  # this frame may match, and then the tag's later ones are needed
        return self._reference_matcher.match_rows(fingerprints, rows)

    def _get_miss_weights(self, frame: _Frame, input: FilterInput) -> np.ndarray:
        """Return the weight of a missed detection by each anchor in `frame`."""
        parameters = self._parameters
        if (alive := frame.step.alive) is not self._alive:
            default = 0 if alive.get(OTHER_ANCHORS) is False else parameters.unknown_liveness_weight
            self._miss_weights = np.array([alive.get(key, default) for key in self._anchors], "f4")
            self._alive = alive
        min_age_s = parameters.min_miss_age_intervals * input.report_interval_s
        age_s = frame.step.time - frame.state.first_frame_time
        is_new = age_s < max(parameters.min_miss_age_s, min_age_s)
        return self._miss_weights * 0 if is_new else self._miss_weights


create_positioner.register(RadioMapModel, RadioMapPositioner)
