"""Asks the household where a tag is or was, stores the answers, and assesses the zones."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from blepos.application.workspace import Workspace
from blepos.core.ids import find_equivalent_name
from blepos.core.records import Event, Report, ZoneInfo
from blepos.core.site import MAX_ZONES, Site
from blepos.errors import InputError
from blepos.logs import FaultState
from blepos.service.clock import Clock
from blepos.service.component import Component
from blepos.service.learning.labels import LabelStore
from blepos.service.learning.question_policy import (
    QuestionHistory,
    VisitTracker,
    format_question,
    is_quiet_time,
)
from blepos.service.learning.scheduler import LearningScheduler
from blepos.service.mqtt.session import MqttSession
from blepos.service.pipeline_runner import PipelineRunner
from blepos.service.topics import Message
from blepos.storage.config import LearningConfig
from blepos.storage.dataset import Dataset, LabelInterval
from blepos.storage.default_paths import QUESTION_HISTORY_NAME
from blepos.storage.edits.names import validate_name
from blepos.storage.edits.versions import write_private_file
from blepos.storage.sample.segment import Segment
from blepos.storage.survey.zones import ZoneNameResolver, normalize_zone_name
from blepos.storage.toml import suggest_name

_ONGOING_LIFETIME_S, _PAST_LIFETIME_S = 1800.0, 6 * 3600.0
_MIN_VISIT_S = 120.0
_MIN_RECORDED_S = 15.0  # the sample discards shorter segments
_CHECK_INTERVAL_S = 10.0
# Fractions of the question interval: the data needed first, and the delays after an empty search.
_MIN_DATA_FRACTION, _MIN_RETRY_FRACTION, _MAX_RETRY_FRACTION = 1 / 3, 1 / 8, 2.0
_MAX_ANSWER_SEGMENTS, _MAX_ANSWER_READINGS = 6, 20_000


class Question(Struct):
    """The payload of the `question` topic."""

    id: int = field(name="question")
    tag: str
    start: float = field(name="from")
    end: float = field(name="to")
    ongoing: bool  # whether it asks where the tag is now
    text: str
    zones: list[str]  # likeliest first
    can_add_zone: bool
    asked: float
    expires: float


class AnswerRequest(Struct, forbid_unknown_fields=True):
    """An answer to the question with the id `question`, by default the open one."""

    zone: Annotated[str, Meta(max_length=200)] | None  # None or empty means "not sure"
    question: int | None = None


class _OpenQuestion(NamedTuple):
    question: Question
    interval: LabelInterval
    segments: list[Segment]  # of `interval`; the sample may evict them before the answer


class QuestionAsker(Component):
    """Keeps at most one question open. `on_change` is called when it or `zone_status` changes.

    `zone_status` is refreshed after each training only if `keeps_zone_status` is set.
    """

    component_name = "questions"

    def __init__(
        self,
        workspace: Workspace,
        clock: Clock,
        mqtt: MqttSession,
        pipeline_runner: PipelineRunner,
        labels: LabelStore,
        learning: LearningScheduler,
    ) -> None:
        self.zone_status: dict[str, Any] | None = None
        self.keeps_zone_status = False
        self.on_change: Callable[[], None] = lambda: None
        self._workspace, self._installation = workspace, workspace.installation
        self._clock, self._mqtt, self._pipeline_runner = clock, mqtt, pipeline_runner
        self._labels, self._learning = labels, learning
        self._topic = f"{self._installation.config.mqtt.prefix}/question"
        self._history_path = workspace.directory / QUESTION_HISTORY_NAME
        self._history, self._visits = QuestionHistory(), VisitTracker()
        self._open: _OpenQuestion | None = None
        self._tag_names = self._installation.config.settings.names
        self._retry_s, self._retry_fraction = -math.inf, _MIN_RETRY_FRACTION  # monotonic
        self._status_due_s = -math.inf  # monotonic
        self._lock, self._wakeup = asyncio.Lock(), asyncio.Event()
        self._fault = FaultState("cannot choose a question")
        mqtt.clear_stale_topics(self._topic, lambda _: self._open)
        clock.on_step.append(self._handle_clock_step)
        learning.on_training_end.append(self._invalidate_zone_status)

    @property
    def question(self) -> Question | None:
        return self._open.question if self._open else None

    def get_failure_cause(self) -> str | None:
        return self._fault.cause if self._installation.config.learning else None

    def handle_events(self, events: list[Event]) -> None:
        if self._installation.config.learning:
            self._visits.handle_events(events, self._tag_names)

    def handle_reload(self) -> None:
        previous_names, self._tag_names = self._tag_names, self._installation.config.settings.names
        self._visits.discard_visits(previous_names.keys() - self._tag_names.keys())
        if not self._installation.config.learning:
            self._visits.discard_visits()
            self.zone_status, self._status_due_s = None, -math.inf
            self._publish_question(None)
        elif self._open:  # its tag or its zones may have been renamed or removed
            question, interval, segments = self._open
            question = self._build_question(
                interval, question.ongoing, question.zones, question.asked
            )
            is_listed = interval.tag in self._tag_names
            self._publish_question(
                _OpenQuestion(question, interval, segments) if is_listed else None
            )
        self._wakeup.set()

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        self._visits.discard_visits(names_by_id)
        if self._open and self._open.interval.tag in names_by_id:
            self._publish_question(None)
        self.zone_status = None
        self.on_change()
        self._invalidate_zone_status()

    async def ask_now(self, _: object = None) -> None:
        """Open a question regardless of the schedule. Raises InputError if none would help."""
        if cause := await self._learning.find_blocker():
            raise InputError(cause)
        async with self._lock:
            if self._open:
                return
            if not (candidates := self._list_candidates(min_visit_s=0)):
                raise InputError("no listed tag is being received; try again when one is")
            await self._request_advice(candidates)
            if not self._open:
                raise InputError(
                    "where the tags are now is known well enough; take one to another room, "
                    "and try again in a minute"
                )

    async def apply_answer(self, request: AnswerRequest) -> None:
        """Store the answer to the open question, and start training on it."""
        if not self._open or request.question not in (None, self._open.question.id):
            raise InputError("that question is no longer open; wait for the next one")
        open_question = question, interval, segments = self._open
        zone = self._resolve_zone(request.zone) if request.zone and request.zone.strip() else None
        self._publish_question(None)  # before the first await, so that a double tap is rejected
        try:
            reports = []
            if question.ongoing:
                current = self._visits.get_current_interval(interval.tag, self._clock.now())
                current_segments = await self._learning.collector.read_segments(current)
                reports = _extract_reports(current_segments, current, zone)
            reports = reports or _extract_reports(segments, interval, zone)
            await self._labels.add_label("answer", reports)
        except OSError:
            self._publish_question(open_question)
            raise
        if zone and question.ongoing:
            with suppress(InputError):  # the tag has just left
                self._pipeline_runner.correct_zone(interval.tag, zone.zone)
        self._retry_s, self._retry_fraction = -math.inf, _MIN_RETRY_FRACTION
        await self._write_history(replace(self._history, unanswered_count=0))

    async def run(self) -> None:
        with suppress(OSError, msgspec.DecodeError):
            self._history = msgspec.json.decode(
                self._history_path.read_bytes(), type=QuestionHistory
            )
        while True:
            self._wakeup.clear()
            timeout_s = None
            if settings := self._installation.config.learning:
                timeout_s = min(_CHECK_INTERVAL_S, settings.question_interval_s / 10)
                self._withdraw_if_stale(settings)
                async with self._lock:
                    await self._check_schedule(settings)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wakeup.wait(), timeout_s)

    def _withdraw_if_stale(self, settings: LearningConfig) -> None:
        if not self._open:
            return
        (question, interval, _), now = self._open, self._clock.now()
        if now > question.expires or (question.ongoing and self._visits.has_left(interval, now)):
            self._publish_question(None)

    async def _check_schedule(self, settings: LearningConfig) -> None:
        """Search for a question if one is due, or else refresh the zones' status if that is."""
        status, now_s = self._learning.status, time.monotonic()
        if not status or status.state in ("stuck", "training"):
            return
        now, interval_s = self._clock.now(), settings.question_interval_s
        recorded_s = self._learning.collector.compute_recorded_s()
        if recorded_s < _MIN_RECORDED_S:
            self._fault.clear()  # an empty sample is no failure
            return
        is_question_due = (
            settings.questions
            and not self._open
            and status.state != "held"
            and now_s >= self._retry_s
            and recorded_s >= _MIN_DATA_FRACTION * interval_s
            and not self._history.compute_delay_s(now, interval_s)
            and not is_quiet_time(now, settings.quiet_hours)
        )
        min_visit_s = min(_MIN_VISIT_S, _MIN_DATA_FRACTION * interval_s)
        if candidates := self._list_candidates(min_visit_s) if is_question_due else []:
            self._retry_s = now_s + self._retry_fraction * interval_s
            self._retry_fraction = min(2 * self._retry_fraction, _MAX_RETRY_FRACTION)
        elif not (self.keeps_zone_status and now_s >= self._status_due_s):
            return
        try:
            await self._request_advice(candidates)
        except (InputError, OSError, msgspec.DecodeError) as error:
            self._fault.report_fault(str(error))

    def _list_candidates(self, min_visit_s: float) -> list[LabelInterval]:
        now = self._clock.now()
        return self._visits.list_current_visits(now, min_visit_s) + self._visits.list_long_visits(
            now
        )

    async def _request_advice(self, candidates: list[LabelInterval]) -> None:
        """Update `zone_status`, and open a question if one of `candidates` is worth asking."""
        long_visits = self._visits.list_long_visits(self._clock.now())
        # The status changes fast while there is little data, and otherwise only with training.
        recorded_s = self._learning.collector.compute_recorded_s()
        self._status_due_s = time.monotonic() + max(recorded_s, _CHECK_INTERVAL_S)
        advice = await self._learning.request_advice(candidates)
        self._fault.clear()
        if not self._installation.config.learning:
            return
        self.zone_status = advice.zone_status
        self.on_change()
        if not (interval := advice.candidate):
            return
        segments = await self._learning.collector.read_segments(interval)
        is_ongoing, now = interval not in long_visits, self._clock.now()
        if segments and interval.tag in self._tag_names:
            self._visits.discard_long_visit(interval)
            await self._write_history(QuestionHistory(now, self._history.unanswered_count + 1))
            question = self._build_question(interval, is_ongoing, advice.zones, now)
            self._publish_question(_OpenQuestion(question, interval, segments))

    def _build_question(
        self, interval: LabelInterval, is_ongoing: bool, ranked_zones: list[str], asked: float
    ) -> Question:
        """Return the question about `interval`, offering the known zones in the ranked order."""
        ranks = {normalize_zone_name(name): rank for rank, name in enumerate(ranked_zones)}
        zones = self._list_zones()
        keys = sorted(zones, key=lambda key: ranks.get(key, math.inf))
        name = self._tag_names.get(interval.tag, interval.tag)
        return Question(
            id=round(asked * 1000),
            tag=name,
            start=round(interval.start, 3),
            end=round(interval.end, 3),
            ongoing=is_ongoing,
            text=format_question(name, interval, is_ongoing),
            zones=[zones[key].zone for key in keys],
            can_add_zone=self._can_add_zone(),
            asked=asked,
            expires=asked + (_ONGOING_LIFETIME_S if is_ongoing else _PAST_LIFETIME_S),
        )

    def _list_zones(self) -> dict[str, ZoneInfo]:
        """Return the zones that can be answered, by normalised name."""
        model, site = self._installation.model, self._installation.site or Site("")
        zones = model.list_zones() if model else []
        if model and not model.has_coordinates:
            zones = [
                *(ZoneInfo(entry.zone) for entry in self._labels.entries if entry.zone),
                *(ZoneInfo(name, zone.floor) for name, zone in site.zones.items()),
                *zones,
            ]
        return {normalize_zone_name(zone.zone): zone for zone in zones}

    def _can_add_zone(self) -> bool:
        """Return whether an answer can add a zone. With coordinates, a zone needs an outline."""
        model = self._installation.model
        return bool(model and not model.has_coordinates and len(self._list_zones()) < MAX_ZONES)

    def _resolve_zone(self, name: str) -> ZoneInfo:
        """Return the known or new zone `name`. Raises InputError if it is invalid."""
        zones = self._list_zones()
        equivalent_key = find_equivalent_name(zones, name) or ""
        if zone := zones.get(normalize_zone_name(name)) or zones.get(equivalent_key):
            return zone
        if not self._can_add_zone():
            remedy = suggest_name(name, [zone.zone for zone in zones.values()])
            raise InputError(f"there is no room {name!r}, and an answer cannot add one; {remedy}")
        zone, path = ZoneInfo(validate_name(name)), self._workspace.survey_path
        try:
            ZoneNameResolver(Site("")).add_zone(zone, path)
        except InputError as error:
            raise InputError(str(error).removeprefix(f"{path}: ")) from None
        return zone

    def _invalidate_zone_status(self) -> None:
        self._status_due_s = -math.inf
        self._wakeup.set()

    def _handle_clock_step(self, step_s: float) -> None:
        self._visits.discard_visits()
        self._publish_question(None)

    async def _write_history(self, history: QuestionHistory) -> None:
        self._history = history
        with suppress(OSError):  # it matters only after a restart
            await asyncio.to_thread(
                write_private_file, self._history_path, msgspec.json.encode(history)
            )

    def _publish_question(self, open_question: _OpenQuestion | None) -> None:
        previous_question, self._open = self.question, open_question
        if self.question != previous_question:
            payload = msgspec.json.encode(self.question) if self.question else b""
            self._mqtt.enqueue_messages([Message(self._topic, payload, 1, retain=True)])
        self.on_change()


def _extract_reports(
    segments: list[Segment], interval: LabelInterval, zone: ZoneInfo | None
) -> list[Report]:
    """Return the reports within `interval` of some evenly spaced `segments`, labelled `zone`."""
    if not segments:
        return []
    count = _MAX_ANSWER_READINGS // max(segment.reading_count for segment in segments)
    indices = np.linspace(0, len(segments) - 1, min(max(count, 2), _MAX_ANSWER_SEGMENTS))
    dataset = Dataset.from_segments(segments[index] for index in np.unique(indices.astype(int)))
    return [
        replace(report, ground_truth=zone)
        for report in dataset.readings.to_reports(dataset.time, interval.tag, dataset.anchors)
        if interval.start <= report.time <= interval.end
    ]
