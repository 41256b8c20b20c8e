"""`[learning]`: collects unlabelled data, retrains periodically and publishes the status."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal

import msgspec
import structlog

from blepos.application.model_registry import ModelMetadata, RegisteredModel
from blepos.core.method import Model
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.estimation.anchor_change import AnchorChange
from blepos.logs import FaultState
from blepos.receivers.inputs import DecodedInput
from blepos.service.clock import Clock
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.learning import policy
from blepos.service.learning.collector import SampleCollector
from blepos.service.learning.trainer import Trainer
from blepos.service.mqtt.session import MqttSession
from blepos.service.topics import Message
from blepos.storage.advice import Advice
from blepos.storage.dataset import LabelInterval
from blepos.storage.retention import WallClockWatch
from blepos.storage.survey.labels import LabelEntry, is_label_file

RESTORE_HOLD_S = 7 * 86_400.0  # a restored model is not replaced automatically for this long
_INITIAL_DELAY_S = 3600.0  # data collection time before the first training
_DEBOUNCE_S = 600.0  # after startup or an edit, since more tend to follow
_CORRECTION_DELAY_S = 10.0  # until a correction is complete, and can no longer be replaced
_MAX_WRITE_INTERVAL_S = 6 * 3600.0
_CHECK_INTERVAL_S = 60.0
_CHANGE_REPORT_DURATION_S = 7 * 86_400.0  # how long an anchor change stays in the status

LearningState = Literal["gathering", "training", "held", "stuck"]

log = structlog.get_logger()


class LearningStatus(msgspec.Struct):
    """The payload of the `learning` topic."""

    state: LearningState
    hours: float  # duration of the RSSI data in the sample
    next: float | None  # time of the next training
    last: float | None  # time of the last training
    replaced: bool  # whether the last training produced the active model
    cause: str | None  # why training is blocked, or why the last one failed
    findings: list[str]
    changes: list[str]  # descriptions of anchor changes


class RestoreRequest(msgspec.Struct, forbid_unknown_fields=True):
    number: int | None = None  # defaults to the predecessor of the active model


class LearningScheduler(Component):
    """Schedules training. Without `[learning]`, `status` is None and it only undoes removed labels.

    The schedule is on the monotonic clock, so setting the wall clock does not affect it.
    """

    component_name = "learning"

    def __init__(
        self, installation: Installation, clock: Clock, mqtt: MqttSession, trainer: Trainer
    ) -> None:
        self.status: LearningStatus | None = None
        self.on_status: Callable[[], None] = lambda: None
        self.on_training_end: list[Callable[[], None]] = []
        self._installation, self._clock, self._mqtt = installation, clock, mqtt
        self._trainer, self.collector = trainer, SampleCollector(trainer.sample_path)
        self._topic = f"{installation.config.mqtt.prefix}/learning"
        self._wakeup, self._wall_clock = asyncio.Event(), WallClockWatch()
        self._training_task: asyncio.Task[None] | None = None
        self._earliest_training_s = self._requested_training_s = self._last_write_s = math.inf
        self._last_training_s = self._hold_end_s = -math.inf
        self._restore_time: float | None = None  # the one that `_hold_end_s` is derived from
        self._may_use_removed_labels = True
        self._latest_metadata: ModelMetadata | None = None
        self._last_error: str | None = None
        self._changes: list[AnchorChange] = []
        self._site_crc = trainer.site_crc
        self._blocked_fault = FaultState("learning is stuck")
        self._is_enabled = False
        self._update_collected_tags()
        clock.on_step.append(self._handle_clock_step)

    def get_failure_cause(self) -> str | None:
        if not self._is_enabled:
            return None
        # Without a listed tag or a model the setup is incomplete, which is not a failure.
        is_set_up = self._installation.config.tags and self._installation.model
        return (self._blocked_fault.cause if is_set_up else None) or self._last_error

    def handle_input(self, decoded: DecodedInput) -> None:
        if self._is_enabled and (changes := self.collector.handle_input(decoded)):
            self._report_changes(self._changes + changes)
            self._schedule_training(_DEBOUNCE_S)

    def handle_reload(self) -> None:
        self._update_collected_tags()
        if self._site_crc != (site_crc := self._trainer.site_crc):
            self._site_crc = site_crc
            self._schedule_training(_DEBOUNCE_S)
        self._wakeup.set()

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        self.collector.discard_pending_tags(names_by_id)

    def handle_label_changes(self, added: list[LabelEntry], removed: list[LabelEntry]) -> None:
        """Schedule the training that applies the `added` labels and undoes the `removed` ones."""
        kinds = {entry.kind for entry in added if entry.zone}
        if "correction" in kinds:
            self._schedule_training(_CORRECTION_DELAY_S)
        self._may_use_removed_labels |= bool(removed)
        if "answer" in kinds or (removed and self._training_task):
            self._requested_training_s = -math.inf
            if self._training_task:  # its inputs are out of date
                self._training_task.cancel()
        self._wakeup.set()

    async def find_blocker(self) -> str | None:
        """Return why automatic training is impossible, or None."""
        if not self._installation.config.learning:
            return "learning is off; add [learning] to the configuration"
        return self._find_blocker(await self._read_active_entry())

    async def train_now(self, _: object = None) -> None:
        """Request immediate training, even if the active model was restored. Does not wait."""
        if cause := await self.find_blocker():
            raise InputError(cause)
        self._schedule_training(-math.inf)

    async def request_advice(self, candidates: list[LabelInterval]) -> Advice:
        """Return the zones' status and the best of `candidates`, given all the data so far."""
        model, active_entry = self._installation.model, await self._read_active_entry()
        if not (model and await self.write_sample()):
            raise InputError("too little has been recorded; try again in a minute")
        survey = self._select_survey_files(model, active_entry)
        return await self._trainer.request_advice(survey, candidates)

    async def stop_training(self) -> None:
        if task := self._training_task:
            task.cancel()
            await asyncio.wait([task])

    async def restore_model(self, request: RestoreRequest) -> None:
        await self.stop_training()
        await self._trainer.restore_model(request.number)

    def record_training_result(self, metadata: ModelMetadata) -> None:
        """Record the `metadata` of a finished training run, whether manual or automatic."""
        reported_changes, self._latest_metadata = (
            self._latest_metadata.changes if self._latest_metadata else [],
            metadata,
        )
        if metadata.learned is not None:
            self.collector.pending_changes += [
                change for change in metadata.changes if change.since is not None
            ]
            self._report_changes(
                [
                    change
                    for change in metadata.changes
                    if change.kind != "added" or change not in reported_changes
                ]
            )
        for listener in self.on_training_end:
            listener()
        self._wakeup.set()

    async def delete_sample(self, _: object = None) -> None:
        await self.stop_training()
        await self.collector.delete_sample()
        self._wakeup.set()

    async def write_sample(self, for_training: bool = False) -> bool:
        """Write the sample to disk, and return whether it contains any unlabelled data."""
        if self._is_enabled:
            self._last_write_s, site = time.monotonic(), self._installation.site
            await self.collector.write_sample(site, self._clock.now(), for_training)
        return self._is_enabled and self.collector.stored_summary.duration_s > 0

    async def run(self) -> None:
        try:
            while True:
                self._wakeup.clear()
                await self._set_enabled(enabled=self._installation.config.learning is not None)
                if self._may_use_removed_labels:
                    await self._undo_removed_labels()
                if self._is_enabled:
                    await self._check_schedule()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wakeup.wait(), self._compute_timeout_s())
        finally:
            await self.stop_training()
            await self.write_sample()

    @property
    def _training_interval_s(self) -> float:
        settings = self._installation.config.learning
        return settings.every_hours * 3600 if settings else math.inf

    def _update_collected_tags(self) -> None:
        self.collector.tags = set(self._installation.config.settings.names)

    def _compute_timeout_s(self) -> float | None:
        """Return the time until the schedule must next be checked, or None if learning is off."""
        requested_delay_s = self._requested_training_s - time.monotonic()
        timeout_s = min(_CHECK_INTERVAL_S, self._training_interval_s)
        timeout_s = min(requested_delay_s, timeout_s) if requested_delay_s > 0 else timeout_s
        return timeout_s if self._is_enabled else None

    def _schedule_training(self, delay_s: float) -> None:
        """Request training within `delay_s`. With −inf, it also replaces a restored model."""
        due_s = time.monotonic() + min(delay_s, self._training_interval_s)
        self._requested_training_s = min(self._requested_training_s, due_s)
        self._wakeup.set()

    def _handle_clock_step(self, _: float) -> None:
        if step_s := self._wall_clock.measure_step_s(self._clock.now()):
            self.collector.shift_pending_data(step_s)
            self._wakeup.set()

    def _convert_to_monotonic(self, past_time: float) -> float:
        """Return the Unix time `past_time` on the monotonic clock. A future time counts as now."""
        return time.monotonic() - max(self._clock.now() - past_time, 0)

    async def _read_active_entry(self) -> RegisteredModel | None:
        return await asyncio.to_thread(self._trainer.registry.get_active_model)

    async def _set_enabled(self, enabled: bool) -> None:
        if enabled and not self._is_enabled:
            await self.collector.load_sample()
            last_time = self.collector.stored_summary.last_training_time
            self._last_training_s = (
                self._convert_to_monotonic(last_time) if last_time else -math.inf
            )
            delay_s = min(_DEBOUNCE_S if last_time else _INITIAL_DELAY_S, self._training_interval_s)
            self._last_write_s, self._requested_training_s = time.monotonic(), math.inf
            self._earliest_training_s = self._last_write_s + delay_s
        elif self._is_enabled and not enabled:
            await self.stop_training()
            await self.write_sample()
            self._publish_status(None)
        self._is_enabled = enabled

    async def _undo_removed_labels(self) -> None:
        """If the active model learned from a removed label, replace it, and then train again."""
        self._may_use_removed_labels, trainer = False, self._trainer
        models = await asyncio.to_thread(trainer.registry.list_models)
        metadata, survey = (
            next((m.result for m in models if m.in_use), None),
            trainer.list_survey_files(),
        )
        if not (metadata and policy.uses_removed_labels(metadata, survey)):
            return
        await self.stop_training()
        if earlier := policy.find_model_without_removed_labels(models, metadata, survey):
            with suppress(InputError):  # the site has changed since, so only training can undo it
                await trainer.reinstate_model(earlier)
        if model := self._installation.model:
            self._start_training(model, await self._read_active_entry(), is_forced=True)

    async def _check_schedule(self) -> None:
        """Start training or write the sample if either is due, and publish the status."""
        active_entry = await self._read_active_entry()
        if (restore_time := active_entry.restored if active_entry else None) != self._restore_time:
            self._restore_time = restore_time
            restore_s = self._convert_to_monotonic(restore_time) if restore_time else -math.inf
            self._hold_end_s = restore_s + RESTORE_HOLD_S
        if blocker := self._find_blocker(active_entry):
            self._blocked_fault.report_fault(blocker)
        else:
            self._blocked_fault.clear()
        now_s, model = time.monotonic(), self._installation.model
        if (
            now_s >= (due_s := self._compute_due_s())
            and model
            and not (blocker or self._training_task)
        ):
            self._start_training(model, active_entry, is_forced=due_s == -math.inf)
        elif now_s - self._last_write_s > _MAX_WRITE_INTERVAL_S:
            await self.write_sample()
        self._publish_status(self._build_status(active_entry, blocker))

    def _compute_due_s(self) -> float:
        """Return the monotonic time of the next training."""
        if self._requested_training_s == -math.inf:
            return -math.inf
        regular_s = max(
            self._last_training_s + self._training_interval_s, self._earliest_training_s
        )
        return max(min(regular_s, self._requested_training_s), self._hold_end_s)

    def _build_status(
        self, active_entry: RegisteredModel | None, blocker: str | None
    ) -> LearningStatus:
        active_metadata = active_entry.result if active_entry else None
        metadata, site = (
            self._latest_metadata or active_metadata,
            self._installation.site or Site(""),
        )
        now, now_s = self._clock.now(), time.monotonic()
        idle_state: LearningState = "held" if now_s < self._hold_end_s else "gathering"
        is_idle, has_trained = (
            not (blocker or self._training_task),
            self._last_training_s > -math.inf,
        )
        return LearningStatus(
            state="stuck" if blocker else "training" if self._training_task else idle_state,
            hours=round(self.collector.compute_recorded_s() / 3600, 1),
            next=round(now + max(self._compute_due_s() - now_s, 0)) if is_idle else None,
            last=round(now + self._last_training_s - now_s) if has_trained else None,
            replaced=bool(metadata and metadata.by_itself and metadata == active_metadata),
            cause=blocker or self._last_error,
            findings=metadata.learning if metadata else [],
            changes=[change.format_message(site) for change in self._changes],
        )

    def _find_blocker(self, active_entry: RegisteredModel | None) -> str | None:
        config, model, trainer = self._installation.config, self._installation.model, self._trainer
        metadata = active_entry.result if active_entry else None
        return policy.find_blocker(
            config, model, metadata, trainer.list_survey_files(), trainer.survey_path
        )

    def _select_survey_files(self, model: Model, active_entry: RegisteredModel | None) -> list[str]:
        metadata = active_entry.result if active_entry else None
        return policy.select_survey_files(self._trainer.list_survey_files(), model, metadata)

    def _start_training(
        self, model: Model, active_entry: RegisteredModel | None, is_forced: bool
    ) -> None:
        def handle_end(_: object) -> None:
            self._training_task = None
            self._wakeup.set()

        self._last_training_s, self._requested_training_s = time.monotonic(), math.inf
        self._training_task = asyncio.create_task(
            self._run_training(model, active_entry, is_forced)
        )
        self._training_task.add_done_callback(handle_end)

    async def _run_training(
        self, model: Model, active_entry: RegisteredModel | None, is_forced: bool
    ) -> None:
        trainer, active_metadata = self._trainer, active_entry.result if active_entry else None
        method = "forest" if model.has_coordinates else "zones"

        def should_activate(metadata: ModelMetadata) -> bool:
            if trainer.registry.get_active_model() == active_entry:
                return policy.should_activate(metadata, active_metadata)
            if is_forced:  # a user activated another model meanwhile, which may lack a label
                self._schedule_training(0)
            return False

        try:
            survey = self._select_survey_files(model, active_entry)
            has_sample = await self.write_sample(for_training=True)
            has_labels = any(map(is_label_file, survey))
            if has_sample or has_labels or policy.uses_removed_labels(active_metadata, survey):
                metadata = await trainer.train_model(survey, method, has_sample, should_activate)
                self.record_training_result(metadata)
                log.info("trained", learned=metadata.learned, findings=metadata.learning)
            self._last_error = None
        except (InputError, OSError, msgspec.DecodeError) as error:
            self._last_error = str(error)
            log.error("learning failed; the model stays as it was", cause=self._last_error)

    def _report_changes(self, changes: list[AnchorChange]) -> None:
        changes = [
            change
            for change in changes
            if (change.since or math.inf) > self._clock.now() - _CHANGE_REPORT_DURATION_S
        ]
        for change in changes:
            if change not in self._changes:
                description = change.format_message(self._installation.site or Site(""))
                log.warning("an anchor has changed", change=description)
        self._changes = changes

    def _publish_status(self, status: LearningStatus | None) -> None:
        if status != self.status:
            self.status, payload = status, msgspec.json.encode(status) if status else b""
            self._mqtt.enqueue_messages([Message(self._topic, payload, retain=True)])
            self.on_status()
