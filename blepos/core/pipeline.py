"""The pipeline from reports to positions, shared by the service and `replay`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from copy import deepcopy

from msgspec import structs

from blepos.core.area import compute_site_bounds
from blepos.core.assembly import ADVERTISEMENT_WINDOW_S
from blepos.core.ids import normalize_anchor_id
from blepos.core.method import STEP_S, Calibration, Estimate, Model, Step, create_positioner
from blepos.core.presence import PresenceTracker
from blepos.core.reception_gaps import MAX_TIMEOUT_S, ReceptionGaps
from blepos.core.records import (
    AWAY,
    ELSEWHERE,
    MAX_VALID_RSSI_DBM,
    Availability,
    Event,
    Input,
    Position,
    Report,
    ZoneChange,
)
from blepos.core.settings import Settings
from blepos.core.site import Site
from blepos.core.snapshot import TagSnapshot
from blepos.core.stationarity import StationarityDetector
from blepos.core.tag import Restoration, Tag, ZoneCorrection
from firmware_protocol import NOT_HEARD_DBM

LATE_REPORT_WINDOW_S = 0.125  # a report this soon after a step does not trigger another

_MAX_BATCH_SIZE = 1024
# Anchors outside the model are compared by their latest reports.
_UNMODELLED_WINDOW_S, _HYSTERESIS_DB = 15.0, 10.0
# An unlisted tag has been inside the site once it is estimated there with this RSSI, which an outer
# wall rarely leaves, or once a surveyed model has kept it there for this long.
_MIN_ENTRY_RSSI_DBM, _MIN_ENTRY_DURATION_S = -80.0, 60.0

_ScheduledStep = tuple[Step, bool, float | None]  # step, whether to publish, still_since


class Pipeline:
    """Converts reports and statuses to events.

    The output does not depend on batch boundaries or on when `advance` is called. If `model` is
    None, every tag is unavailable. It is the `PresenceListener` of its own `PresenceTracker`.
    """

    def __init__(
        self,
        model: Model | None,
        settings: Settings | None = None,
        dropped: Counter[str] | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.dropped = Counter[str]() if dropped is None else dropped
        self.calibration = calibration or Calibration()
        self._settings = settings or Settings()
        anchors = model.anchors if model else ()
        self._presence = PresenceTracker(anchors, self._settings, self.dropped, self)
        self._adopt_model(model)
        self._events: list[Event] = []
        self._scheduled_steps: list[_ScheduledStep] = []
        self._free_slots: list[int] = []
        self._slot_count = 0

    @property
    def deadline(self) -> float:
        """The time by which `advance` should be called, unless a report arrives first."""
        return self._presence.deadline

    @property
    def tag_count(self) -> int:
        return self._slot_count - len(self._free_slots)

    @property
    def unknown_anchors(self) -> set[str]:
        return self._presence.unknown_anchors

    def get_anchor_offsets_db(self) -> dict[str, float]:
        """Return each anchor's RSSI offset from the survey, where it has been estimated."""
        return {anchor: offset.db for anchor, offset in self.calibration.drift.items()}

    def can_any_receive(self, anchors: Iterable[str]) -> bool:
        """Return whether any of `anchors` may be able to detect a tag."""
        return self._presence.liveness.can_any_receive(anchors)

    def can_defer(self, inputs: Iterable[Input]) -> bool:
        """Return whether `inputs` can be pushed with the next batch without delaying a position."""
        tags = self._presence.tags
        for input in inputs:
            if isinstance(input, Report):
                if tag := tags.get(input.tag):
                    if input.time + ADVERTISEMENT_WINDOW_S >= tag.due_time:
                        return False
                elif self._settings.is_tracked(input):
                    return False
        return True

    def push(self, inputs: Iterable[Input]) -> list[Event]:
        """Process `inputs`, and return the resulting events."""
        self._presence.push(inputs)
        return self._drain_events()

    def advance(self, now: float) -> list[Event]:
        """Advance the time to `now`, and return the events of the timeouts that expire.

        Every input up to `now` must have been pushed.
        """
        self._presence.advance(now)
        return self._drain_events()

    def finish(self) -> list[Event]:
        """Flush the pending advertisements at the end of the input, and return their events."""
        self._presence.finish()
        return self._drain_events()

    def register_tags(self, ids: Iterable[str]) -> None:
        """Register the listed tags `ids`, so they become away or unavailable if never detected."""
        self._presence.register_tags(ids)

    def reconfigure(self, model: Model | None, settings: Settings) -> list[Event]:
        """Switch to `model` and `settings`, and return the state events of renamed tags.

        Zones, away timeouts and any positioner state that is still valid are preserved.
        """
        self._settings, previous_positioner = settings, self._positioner
        tags = self._presence.tags.values()
        for tag in self._presence.reconfigure(model.anchors if model else (), settings):
            self._discard_tag_state(tag)
        self._adopt_model(model)
        for tag in tags:
            tag.is_hidden = (
                tag.is_hidden and settings.require_entry and tag.id not in settings.names
            )
            if tag.restoration:
                tag.restoration.still_since = None  # a new model may give a better zone
        if not (
            previous_positioner
            and self._positioner
            and self._positioner.adopt_state(previous_positioner, tags)
        ):
            for tag in tags:
                tag.reset_state()
        renamed_tags = [tag for tag in tags if tag.name != settings.names.get(tag.id, tag.id)]
        for tag in renamed_tags:
            tag.name = settings.names.get(tag.id, tag.id)
        return self.get_state_events(renamed_tags)

    def create_snapshots(self) -> dict[str, TagSnapshot]:
        """Return the state of each listed tag that should survive a restart, by id."""
        return {
            id: TagSnapshot(
                tag.name,
                tag.zone,
                tag.zone_entry_time,
                None if tag.stationarity.since is None else tag.stationarity.baseline,
                tag.gaps,
                not tag.restoration or tag.restoration.still_since is not None,
            )
            for id in self._settings.names
            if (tag := self._presence.tags.get(id))
        }

    def restore_snapshots(self, snapshots: Mapping[str, TagSnapshot]) -> None:
        """Restore the listed tags in `snapshots`. Must be called before any input is pushed."""
        self.register_tags(ids := [id for id in snapshots if id in self._settings.names])
        for id in ids:
            tag, snapshot = self._presence.tags[id], deepcopy(snapshots[id])
            tag.gaps, tag.stationarity = (
                snapshot.gaps,
                StationarityDetector.from_baseline(snapshot.baseline),
            )
            tag.gaps.sample_time = None
            if snapshot.zone in (AWAY, ELSEWHERE, *self._floor_by_zone):
                tag.zone, tag.zone_entry_time = snapshot.zone, snapshot.zone_entry_time
            if tag.zone not in (None, AWAY):
                tag.restoration = Restoration(
                    tag.stationarity.since if snapshot.holds_zone else None
                )

    def forget_tags(self, ids: Iterable[str]) -> None:
        """Discard what the tags `ids` were doing before now, so that no snapshot has it."""
        for tag in filter(None, map(self._presence.tags.get, ids)):
            tag.stationarity, tag.gaps = StationarityDetector(), ReceptionGaps()
            tag.zone_entry_time = max(self._presence.now, 0.0)

    def correct_zone(self, id: str, zone: str) -> list[Event]:
        """Override the zone of the tag `id` with `zone`, for as long as `ZoneCorrection` applies.

        Raises LookupError if the tag has no zone to correct.
        """
        if (tag := self._presence.tags[id]).zone in (None, AWAY):
            raise LookupError(id)
        now, previous_correction = round(self._presence.now, 3), tag.correction
        tag.correction = ZoneCorrection(
            previous_correction.estimated_zone if previous_correction else tag.zone, zone, now
        )
        tag.restoration = None
        return [_enter_zone(tag, zone, now)] if zone != tag.zone else []

    def cancel_correction(self, id: str) -> list[Event]:
        """End any correction of the tag `id`, and return the event that restores its zone."""
        if not ((tag := self._presence.tags.get(id)) and (correction := tag.correction)):
            return []
        tag.correction, zone = None, correction.estimated_zone
        now = round(self._presence.now, 3)
        return [_enter_zone(tag, zone, now)] if zone and zone != tag.zone else []

    def handle_clock_step(self, now: float, clock_step_s: float) -> list[Event]:
        """Reset timers after the clock stepped by `clock_step_s` to `now`, so no tag times out."""
        self._presence.reset_timers(now, clock_step_s)
        events = self._drain_events()
        for tag in self._presence.tags.values():
            tag.reset_state()
            tag.zone_entry_time += clock_step_s
            if correction := tag.correction:
                tag.correction = correction._replace(time=correction.time + clock_step_s)
        return events

    def get_state_events(self, tags: Iterable[Tag] | None = None) -> list[Event]:
        """Return events for the current availability and zone of `tags` (by default, all)."""
        events: list[Event] = []
        now = round(self._presence.now, 3)
        for tag in self._presence.tags.values() if tags is None else tags:
            if tag.is_hidden:
                continue
            if tag.available is not None:
                events.append(Availability(tag.name, tag.available, now, tag.id))
            if tag.zone:
                events.append(ZoneChange(tag.name, tag.zone, now, tag.id, tag.zone))
        return events

    def handle_advertisement(self, tag: Tag, time: float, reports: list[Report]) -> None:
        """Buffer the `reports` of one advertisement, and schedule a step if one is due."""
        tag.reports += reports
        if time < tag.due_time:
            return
        if tag.slot < 0:
            tag.slot = self._free_slots.pop() if self._free_slots else self._slot_count
            self._slot_count = max(self._slot_count, tag.slot + 1)
        interval_s = self._settings.interval_s
        if is_due := time >= tag.next_position_time:
            tag.next_position_time = compute_next_due_time(tag.next_position_time, time, interval_s)
        tag.next_step_time = compute_next_due_time(tag.next_step_time, time, STEP_S)
        earliest_time = time + min(interval_s, LATE_REPORT_WINDOW_S)
        tag.due_time = max(min(tag.next_step_time, tag.next_position_time), earliest_time)
        reports, tag.reports = tag.reports, []
        still_since = self._observe_tag(tag, time, reports, tag.assembly.latest_reports)
        if self._has_offsets:
            reports = [*map(self._subtract_offset, reports)]
        step = Step(tag, time, time - tag.last_step_time, reports, self._presence.liveness.alive)
        tag.last_step_time = time
        self._scheduled_steps.append((step, is_due, still_since))
        if len(self._scheduled_steps) >= _MAX_BATCH_SIZE:
            self._run_steps()

    def handle_unmodelled_report(self, tag: Tag, report: Report) -> None:
        """Put `tag` in the zone of its strongest anchor, or ELSEWHERE if that has none."""
        time = report.time
        if time < tag.next_position_time or tag.is_hidden:
            return
        self._run_steps()
        due_time = compute_next_due_time(tag.next_position_time, time, self._settings.interval_s)
        tag.reset_state()
        tag.next_position_time, tag.reports = due_time, []
        reports = [
            r for r in tag.unmodelled_reports.values() if time - r.time < _UNMODELLED_WINDOW_S
        ]
        zones_dbm = [
            (self._zone_by_anchor.get(r.anchor), max(r.rssi_dbm) - r.offset_db) for r in reports
        ]
        zone, _ = max(zones_dbm, key=lambda item: item[1] + _HYSTERESIS_DB * (item[0] == tag.zone))
        still_since = self._observe_tag(tag, time, [report], tag.unmodelled_reports)
        floor = self._floor_by_zone.get(zone or ELSEWHERE)
        estimate = Estimate(0, None, None, None, floor, zone, len(reports))
        self._emit_estimate(tag, estimate, time, True, still_since)

    def handle_availability(self, tag: Tag, time: float) -> None:
        self._run_steps()  # first, to keep the events in order
        if not tag.is_hidden:
            self._events.append(Availability(tag.name, bool(tag.available), round(time, 3), tag.id))

    def handle_expiry(self, tag: Tag, time: float) -> None:
        self._run_steps()
        is_listed, stationarity = tag.id in self._settings.names, tag.stationarity
        if tag.available and (tag.zone or is_listed):
            self._events.append(_enter_zone(tag, AWAY, float(time)))
        self._discard_tag_state(tag)
        if is_listed and tag.gaps.was_stationary and not tag.gaps.has_faded:
            tag.stationarity = stationarity  # it may only be asleep

    def _adopt_model(self, model: Model | None) -> None:
        self._positioner = (
            create_positioner(model, self.dropped, self.calibration) if model else None
        )
        self._bounds = compute_site_bounds(model.site if model else Site(""))
        self._offsets_db = model.stated_offsets_db if model else {}
        self._has_offsets = (
            any(self._offsets_db.get(key) != 0 for key in model.anchors) if model else False
        )
        self._has_survey = bool(model and model.has_survey)
        self._floor_by_zone = dict(model.list_zones()) if model else {}
        self._zone_by_anchor = {
            normalize_anchor_id(id): anchor.zone
            for id, anchor in (model.site.anchors.items() if model else ())
            if anchor.zone in self._floor_by_zone
        }

    def _subtract_offset(self, report: Report) -> Report:
        """Return `report` on the RSSI scale that the model expects of its anchor."""
        if not (offset_db := self._offsets_db.get(report.anchor, report.offset_db)):
            return report
        rssi_dbm = [
            max(dbm - offset_db, NOT_HEARD_DBM + 1) if dbm > NOT_HEARD_DBM else dbm
            for dbm in report.rssi_dbm
        ]
        return structs.replace(report, rssi_dbm=rssi_dbm)

    def _drain_events(self) -> list[Event]:
        """Run the scheduled steps, and return and clear the pending events."""
        self._run_steps()
        events, self._events = self._events, []
        return events

    def _discard_tag_state(self, tag: Tag) -> None:
        if tag.slot >= 0:
            self._free_slots.append(tag.slot)
        tag.slot, tag.reports, tag.stationarity = -1, [], StationarityDetector()
        tag.correction = tag.restoration = None
        tag.reset_state()
        if tag.id not in self._settings.names:
            self.calibration.tag_gains.pop(tag.id, None)

    def _observe_tag(
        self, tag: Tag, time: float, reports: list[Report], latest_reports: dict[str, Report]
    ) -> float | None:
        """Update the stationarity and gaps of `tag` with new `reports`; return `still_since`."""
        if tag.id not in self._settings.names:
            return tag.stationarity.update(time, reports)
        if (previous_time := tag.gaps.sample_time) and time - previous_time > MAX_TIMEOUT_S:
            tag.stationarity = StationarityDetector()
        still_since = tag.stationarity.update(time, reports)
        tag.gaps.update(time, latest_reports, still_since is not None)
        return still_since

    def _run_steps(self) -> None:
        """Estimate positions for the scheduled steps, and emit their events."""
        if not (scheduled_steps := self._scheduled_steps):
            return
        self._scheduled_steps, steps = [], [step for step, _, _ in scheduled_steps]
        for estimate in self._positioner.estimate_positions(steps) if self._positioner else ():
            step, is_due, still_since = scheduled_steps[estimate.step_index]
            if not step.tag.is_hidden or self._detect_entry(step, estimate):
                self._emit_estimate(step.tag, estimate, step.time, is_due, still_since)

    def _detect_entry(self, step: Step, estimate: Estimate) -> bool:
        """Return whether the hidden tag of `step` has entered the site, and if so reveal it."""
        tag = step.tag
        if estimate.zone is None and not self._is_within_bounds(estimate.x, estimate.y):
            tag.inside_since = None
            return False
        if tag.inside_since is None:
            tag.inside_since = step.time
        tag.is_hidden = not (
            (self._has_survey and step.time - tag.inside_since >= _MIN_ENTRY_DURATION_S)
            or any(
                _MIN_ENTRY_RSSI_DBM <= dbm <= MAX_VALID_RSSI_DBM
                for report in step.reports
                for dbm in report.rssi_dbm
            )
        )
        return not tag.is_hidden

    def _is_within_bounds(self, x: float | None, y: float | None) -> bool:
        """Return whether `x` and `y` are coordinates within the site's bounding box."""
        if x is None or y is None:
            return False
        (min_x, min_y), (max_x, max_y) = self._bounds
        return min_x <= x <= max_x and min_y <= y <= max_y

    def _emit_estimate(
        self, tag: Tag, estimate: Estimate, time: float, is_due: bool, still_since: float | None
    ) -> None:
        """Apply any override of the zone, and emit its change and, if `is_due`, the position."""
        time = round(time * 1e3) / 1e3
        zone, floor, probability = estimate.zone or ELSEWHERE, estimate.floor, estimate.probability
        if correction := tag.correction:
            if correction.applies_to(zone, time, still_since):
                zone, probability = correction.corrected_zone, 1.0
            else:
                tag.correction = None
        if (restoration := tag.restoration) and tag.zone:
            if not (resolved_zone := restoration.resolve_zone(tag.zone, zone, time, still_since)):
                return
            if resolved_zone != zone:
                zone, floor = resolved_zone, self._floor_by_zone.get(resolved_zone, floor)
                probability = None
            elif zone != tag.zone or restoration.is_complete(time):
                tag.restoration = None
            if zone == tag.zone and not restoration.is_restated:
                restoration.is_restated = True
                self._events.append(ZoneChange(tag.name, zone, time, tag.id, zone))
        if zone != tag.zone:
            self._events.append(_enter_zone(tag, zone, time))
        if is_due:
            self._events.append(
                Position(
                    tag.name,
                    time,
                    estimate.x,
                    estimate.y,
                    estimate.accuracy,
                    floor,
                    None if zone == ELSEWHERE else zone,
                    estimate.anchor_count,
                    probability,
                    still_since,
                    tag.id,
                )
            )


def _enter_zone(tag: Tag, zone: str, time: float) -> ZoneChange:
    previous_zone = tag.zone
    dwell_s = round(max(time - tag.zone_entry_time, 0), 1) if previous_zone else None
    tag.zone, tag.zone_entry_time = zone, time
    return ZoneChange(tag.name, zone, time, tag.id, previous_zone, dwell_s)


def compute_next_due_time(due: float, time: float, period_s: float) -> float:
    """Return the due time after `due`, for an event that ran at `time`.

    The mean interval is `period_s`, but periods missed during a gap are skipped.
    """
    return due + period_s if time < due + period_s else time + period_s
