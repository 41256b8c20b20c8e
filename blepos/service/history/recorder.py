"""Records and expires the history. Disk errors never stop or delay positioning."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import product
from operator import methodcaller
from pathlib import Path

import structlog
from msgspec.structs import astuple, replace

from blepos.async_utils import wait_for_first
from blepos.core.people import PeopleTracker, PersonState
from blepos.core.records import Event
from blepos.errors import InputError
from blepos.service.clock import Clock
from blepos.service.component import Component, OptionalComponent
from blepos.service.installation import Installation
from blepos.service.mqtt.session import MqttSession
from blepos.service.topics import ComponentFailure
from blepos.storage.default_paths import CONFIG_NAME
from blepos.storage.history.journal import MAX_FLUSH_INTERVAL_S, Journal
from blepos.storage.history.settings import (
    get_purge_interval_s,
    resolve_history_settings,
    store_history_settings,
)
from blepos.storage.retention import WallClockWatch
lazy from blepos.service.history.relay import EventRelay
lazy from blepos.storage.history.store import HistoryStore, Operation
lazy from blepos.storage.history.timeline import ClockStep
lazy from blepos.storage.survey.relabel import FloorTransform, LabelTransform, RenameFloor

# Each changed tag costs one or two pages of SD card writes, so the write interval grows with their
# number.
_CHECK_INTERVAL_S, _WRITE_DELAY_PER_TAG_S = 2.0, 2.0

log = structlog.get_logger()


class HistoryRecorder(Component):
    """Makes all of the service's changes to the history.

    With `[history]` off it records nothing, but still expires, relabels and deletes existing data.
    In a multi-process site, it reads the events from the broker. `get_state_events` and `people`
    give the current state when recording is switched on.
    """

    component_name = "history"

    def __init__(
        self,
        installation: Installation,
        clock: Clock,
        mqtt: MqttSession,
        dropped: Counter[str],
        get_state_events: Callable[[], list[Event]],
        people: Mapping[str, PersonState],
    ) -> None:
        self._installation, self._clock, self._dropped = installation, clock, dropped
        self._get_state_events, self._people = get_state_events, people
        self._config_path = installation.config_path or Path(CONFIG_NAME)
        self._tags_by_person: Mapping[str, Sequence[str]] = installation.config.tags_by_person
        self._relay_people = PeopleTracker({}) if installation.config.node else None
        self._journal, self._wall_clock = Journal({}, self._relay_people), WallClockWatch()
        self._relay = OptionalComponent(
            lambda: True if self._relay_people and installation.config.history else None,
            lambda _: EventRelay(installation, clock, mqtt, self._journal),
            component_name=self.component_name,
        )
        self.settings = resolve_history_settings(installation.config, self._config_path)
        self._is_recording = bool(installation.config.history)
        self._store: HistoryStore | None = None
        self._store_lock = asyncio.Lock()
        self._operations: list[Operation] = []
        self._pending_relabels: list[LabelTransform] = []
        self._write_requested = asyncio.Event()
        self.handle_reload()

    def handle_events(self, events: list[Event]) -> None:
        if self._is_recording and not self._relay_people:
            self._journal.handle_events(events)

    def handle_people(self, states: list[PersonState]) -> None:
        if self._is_recording and not self._relay_people:
            self._journal.handle_people(states)

    def handle_reload(self) -> None:
        config, now = self._installation.config, self._clock.now()
        was_recording, self._is_recording = self._is_recording, bool(config.history)
        self.settings = resolve_history_settings(config, self._config_path)
        names = config.settings.names if config.history else {}
        self._journal.set_tag_names(names, config.people if config.history else (), now)
        self._operations += self._journal.drain_entries(now)
        self._queue_relabels()
        self._queue_person_renames(config.tags_by_person)
        if self._relay_people:
            self._relay_people.reconfigure(config.tags_by_person)
        self._relay.handle_reload()
        if config.history:
            site, model = self._installation.site, self._installation.model
            zones = (
                [z.zone for z in model.list_zones()] if model else [*(site.zones if site else ())]
            )
            self._operations.append(lambda writer: writer.update_names(names, zones))
            if not names:
                log.warning("the history holds only listed tags, and there are none; add [tags]")
            if not was_recording:
                self.handle_events([replace(e, time=now) for e in self._get_state_events()])
                self.handle_people([replace(state, time=now) for state in self._people.values()])
        self._write_requested.set()

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        self._journal.forget_tags(names_by_id)

    def get_failure_cause(self) -> str | None:
        return self._store.failure_cause if self._store and self._is_recording else None

    def get_failures(self) -> list[ComponentFailure]:
        return [*super().get_failures(), *self._relay.get_failures()]

    def schedule_relabel(self, relabel: LabelTransform) -> None:
        """Apply `relabel` to the history at the next reload. Any thread may call this."""
        self._pending_relabels.append(relabel)

    async def delete_tags(self, ids: Collection[str]) -> None:
        """Delete the stored data of the tags `ids`. Call `forget_tags` first."""
        await self._write_operations()
        async with self._store_lock:
            if self._store:
                await asyncio.to_thread(self._store.delete_tags, ids, self._clock.now())

    async def run(self) -> None:
        self._clock.on_step.append(self._handle_clock_step)
        try:
            await wait_for_first(self._write_periodically(), self._relay.run())
        finally:
            self._journal.interrupt_visits(now := self._clock.now())
            self._clock.on_step.remove(self._handle_clock_step)
            self._operations += self._journal.drain_entries()
            self._queue_relabels()
            if store := self._store:
                await asyncio.to_thread(store.close, self._take_operations(), now)

    async def _write_periodically(self) -> None:
        last_write_s = -math.inf
        while True:
            pending_count = self._journal.pending_tag_count
            pending_count += self._store.backlog if self._store else 0
            delay_s = min(
                pending_count * _WRITE_DELAY_PER_TAG_S or math.inf,
                MAX_FLUSH_INTERVAL_S,
                get_purge_interval_s(self.settings),
            )
            if self._write_requested.is_set() or time.monotonic() - last_write_s >= delay_s:
                self._write_requested.clear()
                last_write_s = time.monotonic()
                await self._write_operations()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._write_requested.wait(), _CHECK_INTERVAL_S)

    async def _write_operations(self) -> None:
        async with self._store_lock:
            store, now = self._store, self._clock.now()
            if store and (store.settings, store.is_recording) != (
                self.settings,
                self._is_recording,
            ):
                is_same_file = store.settings.file == self.settings.file
                operations = self._take_operations() if is_same_file else []
                await asyncio.to_thread(store.close, operations, now)
                self._store = None
            if not self._store:
                self._store = await asyncio.to_thread(self._create_store)
            now = self._clock.now()
            operations = self._take_operations() + self._journal.drain_entries(now)
            if self._store:
                has_lost_points = await asyncio.to_thread(
                    self._store.apply_operations, operations, now
                )
                if has_lost_points:
                    self._journal.reset_last_points()

    def _create_store(self) -> HistoryStore | None:
        """Return a store for the current settings, or None if this process has no history."""
        installation, directory = self._installation, self._config_path.parent
        if not self._is_recording:
            is_owner = installation.config_path and not installation.config.node
            if not (is_owner and Path(self.settings.file).is_file()):
                return None
        elif installation.config_path:
            with suppress(InputError, OSError):  # a read-only directory
                store_history_settings(self.settings, directory)
        return HistoryStore(self.settings, directory, self._is_recording, self._dropped)

    def _take_operations(self) -> list[Operation]:
        operations, self._operations = self._operations, []
        return operations

    def _queue_relabels(self) -> None:
        while self._pending_relabels:
            relabel = self._pending_relabels.pop(0)
            if isinstance(relabel, FloorTransform):
                operation = methodcaller("transform_floor", *astuple(relabel))
            elif isinstance(relabel, RenameFloor):
                operation = methodcaller("rename_floor", relabel.old, relabel.new)
            else:
                operation = methodcaller("rename_zone", relabel.old, relabel.new)
                self._journal.rename_zone(relabel.old, relabel.new)
            self._operations.append(operation)
            self._journal.reset_last_points()

    def _queue_person_renames(self, tags_by_person: Mapping[str, Sequence[str]]) -> None:
        """Treat a new person who has the same tags as a removed one as a rename."""
        previous, self._tags_by_person = self._tags_by_person, tags_by_person
        for old, new in product(previous.keys() - tags_by_person, tags_by_person.keys() - previous):
            if previous[old] and set(previous[old]) == set(tags_by_person[new]):
                self._operations.append(methodcaller("rename_person", old, new))

    def _handle_clock_step(self, step_s: float) -> None:
        now = self._clock.now()
        self._journal.interrupt_visits(now - step_s, resume=now)
        self._operations += self._journal.drain_entries()
        if (wall_step_s := self._wall_clock.measure_step_s(now)) and self._is_recording:
            log.info("the clock was set", seconds=round(wall_step_s))
            self._operations.append(ClockStep(now, wall_step_s))
            self._write_requested.set()
