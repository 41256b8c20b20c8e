"""Runs the pipeline on the event loop: supplies the time, batches inputs and swaps models."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence

from blepos.core.method import Calibration
from blepos.core.pipeline import Pipeline
from blepos.core.records import Event, Input, Position
from blepos.core.settings import Settings
from blepos.errors import InputError
from blepos.logs import FaultState
from blepos.service.clock import Clock
from blepos.service.installation import Installation

# A batch costs nearly the same whatever its size. After each, the pipeline idles for this multiple
# of the processing time, so that reports accumulate under load and an isolated report is not
# delayed.
_IDLE_RATIO, _MAX_IDLE_S = 8, 0.02
_MQTT_BATCH_DELAY_FACTOR = 5  # MQTT receivers already have seconds of latency
# After positions, it also idles for this fraction of their interval, so that several tags share a
# batch. One tag alone is never delayed by it.
_MIN_IDLE_FRACTION, _MAX_INTERVAL_S = 0.3, 0.5
_MAX_PENDING_INPUTS = 2000


class PipelineRunner:
    """Feeds inputs to `pipeline` in batches, and passes the resulting events to `on_events`."""

    def __init__(
        self,
        installation: Installation,
        clock: Clock,
        dropped: Counter[str],
        calibration: Calibration,
        on_events: Callable[[list[Event]], None],
    ) -> None:
        self.position_count = 0
        self._installation, self._clock, self._on_events = installation, clock, on_events
        self.pipeline = Pipeline(installation.model, self._build_settings(), dropped, calibration)
        self._timer: asyncio.TimerHandle | None = None
        self._pending_inputs: list[Input] = []
        self._idle_until_s = 0.0
        self._batch_delay_factor = (
            1
            if installation.config.serial or installation.config.node
            else _MQTT_BATCH_DELAY_FACTOR
        )
        self._expect_own_tags()
        clock.on_step.append(self._handle_clock_step)

    def apply_reload(self) -> list[Event]:
        """Switch to the reloaded model and settings, and return the events that restate tag state.

        Each tag's next advertisement is positioned with the new model, so the output has no gap.
        """
        state_events = self.pipeline.reconfigure(self._installation.model, self._build_settings())
        self._expect_own_tags()
        return state_events

    def correct_zone(self, name: str, zone: str) -> None:
        """Publish that tag `name` is in `zone`. Raise InputError if it is not detected."""
        self._process_batch()
        try:
            self._emit_events(
                self.pipeline.correct_zone(self._installation.config.resolve_tag_id(name), zone)
            )
        except LookupError:
            raise InputError(f"{name!r} is not being received; try again when it is") from None

    def cancel_correction(self, id: str) -> None:
        """Publish the estimated zone of the tag `id` again, if a correction overrides it."""
        self._process_batch()
        self._emit_events(self.pipeline.cancel_correction(id))

    def push_inputs(self, inputs: Sequence[Input]) -> None:
        """Queue `inputs`, and process the queue now unless the pipeline is idling or can wait."""
        self._pending_inputs += inputs
        if time.monotonic() < self._idle_until_s:
            self._schedule_batch(self._idle_until_s)
        elif len(self._pending_inputs) > _MAX_PENDING_INPUTS or not self.pipeline.can_defer(inputs):
            self._process_batch()

    async def run(self) -> None:
        unknown_anchors_fault = FaultState(
            "some anchors are not in the model; train again to use them"
        )
        while True:
            self._process_batch()
            if self._installation.model and self.pipeline.unknown_anchors:
                unknown_anchors_fault.report_fault(", ".join(sorted(self.pipeline.unknown_anchors)))
            await asyncio.sleep(1)

    def _build_settings(self) -> Settings:
        return self._installation.config.settings.hide_passers_by()

    def _expect_own_tags(self) -> None:
        config = self._installation.config
        self.pipeline.register_tags(map(config.resolve_tag_id, config.local_tag_names))

    def _handle_clock_step(self, step_s: float) -> None:
        inputs, self._pending_inputs = self._pending_inputs, []
        self._emit_events(
            self.pipeline.push(inputs) + self.pipeline.handle_clock_step(self._clock.now(), step_s)
        )

    def _process_batch(self) -> None:
        """Process the pending inputs, and schedule the next run for the pipeline's deadline."""
        start_s, now, pipeline = time.monotonic(), self._clock.now(), self.pipeline
        inputs, self._pending_inputs = self._pending_inputs, []
        if self._timer:
            self._timer.cancel()
            self._timer = None
        position_count = self.position_count
        self._emit_events(pipeline.push(inputs) + pipeline.advance(now))
        end_s = time.monotonic()
        idle_s = self._batch_delay_factor * min((end_s - start_s) * _IDLE_RATIO, _MAX_IDLE_S)
        if self.position_count > position_count:
            interval_s = min(self._installation.config.interval, _MAX_INTERVAL_S)
            idle_s = max(idle_s, _MIN_IDLE_FRACTION * interval_s)
        self._idle_until_s = end_s + idle_s
        if (delay_s := pipeline.deadline - now) < math.inf:
            self._schedule_batch(max(start_s + delay_s, self._idle_until_s))

    def _schedule_batch(self, monotonic_s: float) -> None:
        """Set the timer to `monotonic_s`, unless it is already set to an earlier time."""
        if self._timer and self._timer.when() <= monotonic_s:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_at(monotonic_s, self._process_batch)

    def _emit_events(self, events: list[Event]) -> None:
        if events:
            self.position_count += sum(type(event) is Position for event in events)
            self._on_events(events)
