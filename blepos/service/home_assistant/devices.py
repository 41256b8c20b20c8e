"""Synchronises Home Assistant's devices with the listed tags, people, zones and anchors."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from blepos.core.ids import normalize_anchor_id
from blepos.core.people import PersonState
from blepos.core.records import MAX_VALID_RSSI_DBM, Event, Position
from blepos.receivers.health import get_anchor_labels
from blepos.receivers.inputs import DecodedInput
from blepos.service.component import Component
from blepos.service.home_assistant.discovery import DeviceKind, Discovery
from blepos.service.home_assistant.tag_state import TagState, TagStateTracker
from blepos.service.installation import Installation
from blepos.service.monitor import Monitor
from blepos.service.mqtt.session import MqttSession
from blepos.service.topics import Message
from firmware_protocol import NOT_HEARD_DBM

ANCHOR_CLEANUP_DELAY_S = 30.0  # after startup; every live anchor has reported by then

_TICK_S = 1.0


class DevicePublisher(Component):
    """Publishes retained device configs and states. The MQTT session restores any that are lost."""

    component_name = "Home Assistant discovery"

    def __init__(
        self,
        installation: Installation,
        mqtt: MqttSession,
        monitor: Monitor,
        discovery: Discovery,
        owns_people: bool,
    ) -> None:
        """`owns_people` is whether this process computes the people's states."""
        self._installation, self._mqtt, self._monitor = installation, mqtt, monitor
        self._discovery, self._owns_people = discovery, owns_people
        self._tags: dict[str, TagStateTracker] = {}  # this process's tags, by name
        self._people: dict[str, TagStateTracker] = {}  # this process's people, by name
        self._trackers: dict[str, TagStateTracker] = {}  # both, by device id
        self._devices: dict[str, tuple[DeviceKind, str]] = {}  # all of the site's, by device id
        self._name_by_tag_id: dict[str, str] = {}
        self._name_by_anchor_key: dict[str, str] = {}  # of the model's anchors
        self._zones: set[str] = set()
        self._counts_people: bool | None = None  # as of the last occupancy messages
        self._announced_anchor_names: dict[str, str] = {}  # by anchor key
        self._site_anchors: set[str] = set()
        self._retained_anchor_topics: set[str] = set()  # from a previous run
        self.handle_reload()
        for topic in discovery.birth_topics:
            mqtt.subscribe(topic, self._handle_birth_message)
        for pattern in discovery.state_patterns:
            mqtt.subscribe(pattern, self._handle_retained_state)
        mqtt.subscribe(discovery.device_pattern, self._handle_device_config)
        mqtt.subscribe_last_positions(self._restore_last_position)

    def handle_reload(self) -> None:
        installation = self._installation
        config, site, model = installation.config, installation.site, installation.model
        discovery, previous_trackers = self._discovery, self._trackers
        tag_ids = {name: discovery.build_device_id("tag", name) for name in config.tags}
        person_ids = {name: discovery.build_device_id("person", name) for name in config.people}
        self._devices = {id: ("tag", name) for name, id in tag_ids.items()}
        self._devices |= {id: ("person", name) for name, id in person_ids.items()}
        self._name_by_tag_id = dict(config.settings.names)
        self._name_by_anchor_key = {
            key: get_anchor_labels(key, site)[1] for key in installation.anchors
        }

        def reuse_tracker(id: str) -> TagStateTracker:
            return previous_trackers.pop(id, None) or TagStateTracker(id)

        self._tags = {name: reuse_tracker(tag_ids[name]) for name in config.local_tag_names}
        self._people = {
            name: reuse_tracker(id) for name, id in person_ids.items() if self._owns_people
        }
        self._trackers = {t.id: t for t in (*self._tags.values(), *self._people.values())}
        for name, tracker in self._tags.items():
            tracker.not_home_after_s = config.get_not_home_after_s(name)
        for name, tracker in self._people.items():
            if tracker.state.room and not config.people[name].tags:
                tracker.state = TagState(last_room=tracker.state.last_room)
                self._publish_state(tracker)
        for tracker in self._trackers.values():
            self._announce_device(tracker)
        for id in previous_trackers:
            self._clear_topic(discovery.get_device_topic(id))
            self._clear_topic(discovery.get_state_topic(id))
        zones = {zone_info.zone for zone_info in model.list_zones()} if model else set()
        for zone in self._zones - zones:
            self._clear_topic(discovery.get_device_topic(discovery.build_device_id("room", zone)))
        for zone in zones:
            self._publish_if_changed(discovery.build_zone_config(zone, bool(config.people)))
        anchors = set(map(normalize_anchor_id, site.anchors if site else ()))
        for key in self._site_anchors - anchors:
            self._remove_anchor(key)
        self._zones, self._site_anchors = zones, anchors

    def handle_events(self, events: list[Event]) -> None:
        for event in events:
            if (tag := self._tags.get(event.tag)) and tag.apply_event(event) and tag.state.room:
                self._publish_state(tag)

    def handle_people(self, states: list[PersonState]) -> None:
        for state in states:
            if person := self._people.get(state.name):
                person.not_home_after_s = self._installation.config.get_not_home_after_s(state.tag)
                if person.apply_person_state(state):
                    self._publish_state(person)

    def handle_input(self, decoded: DecodedInput) -> None:
        for report in decoded.reports:
            if (
                (tag := self._tags.get(self._name_by_tag_id.get(report.tag, "")))
                and (anchor := self._name_by_anchor_key.get(report.anchor))
                and NOT_HEARD_DBM < (rssi_dbm := max(report.rssi_dbm)) <= MAX_VALID_RSSI_DBM
            ):
                tag.signals.add_reading(anchor, rssi_dbm, report.arrival)
        for battery in decoded.batteries:
            if tag := self._tags.get(self._name_by_tag_id.get(battery.tag, "")):
                now = decoded.record.arrival
                has_changed = tag.update_measurement("battery", battery.percent, now)
                if tag.update_measurement("volts", battery.volts, now) or has_changed:
                    self._announce_device(tag)
                    self._publish_state(tag)

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        for name in names_by_id.values():
            owner = self._people.get(self._installation.config.get_owner(name) or "")
            if owner and owner.state.tag == name:
                owner.state = TagState()
            for tracker in filter(None, (self._tags.get(name), owner)):
                tracker.forget_past()
                self._publish_state(tracker)

    async def run(self) -> None:
        started_s = time.monotonic()
        while True:
            counts_people = bool(self._installation.config.people)
            await asyncio.sleep(_TICK_S)
            if counts_people != self._counts_people:
                self._counts_people = counts_people
                self._republish_occupancy()
            for tracker in self._trackers.values():
                if tracker.advance_timeout(_TICK_S, round(time.time(), 3)):
                    self._publish_state(tracker)
            for key, anchor in self._monitor.anchors.items():
                should_announce = anchor.alive or key in self._site_anchors
                if should_announce and self._announced_anchor_names.get(key) != anchor.name:
                    self._announced_anchor_names[key] = anchor.name
                    self._publish_if_changed(self._discovery.build_anchor_config(anchor))
            for key in self._announced_anchor_names.keys() - self._monitor.anchors.keys():
                self._remove_anchor(key)
            if (
                self._retained_anchor_topics
                and time.monotonic() - started_s > ANCHOR_CLEANUP_DELAY_S
            ):
                self._clear_stale_anchors()

    def _republish_occupancy(self) -> None:
        """Repeat each zone's state: Home Assistant does not apply a new template to an old one."""
        retained = self._mqtt.outbox.retained
        topics = map(self._mqtt.topics.get_occupancy_topic, self._zones)
        self._mqtt.enqueue_messages([retained[topic] for topic in topics if topic in retained])

    def _handle_birth_message(self, message: Message) -> None:
        if message.payload == b"online" and not message.retain:
            self._mqtt.outbox.requeue_retained()

    def _handle_device_config(self, message: Message) -> None:
        id = message.topic.split("/")[-2]
        kind = (
            self._discovery.get_owned_device_kind(id, message.payload) if message.retain else None
        )
        if kind == "anchor":
            self._retained_anchor_topics.add(message.topic)
        # A tag that is still listed has moved to another worker, which will adopt its device.
        elif (kind == "tag" and id not in self._devices) or (kind == "room" and self._zones):
            self._mqtt.clear_stale_topic(message.topic)

    def _handle_retained_state(self, message: Message) -> None:
        """Restore a tag's state from a previous run, or from the worker that owned the tag."""
        if not message.retain:
            return
        id = message.topic.rpartition("/")[2]
        tracker = self._trackers.get(id)
        is_own_topic = message.topic == self._discovery.get_state_topic(id)
        if tracker:
            with suppress(ValueError, RecursionError):
                previous_state = msgspec.json.decode(message.payload, type=TagState)
                # A person's availability is in the state, so the retained one must be replaced.
                keep_retained = is_own_topic and self._devices[id][0] == "tag"
                self._restore_state(tracker, previous_state, keep_retained)
        if bool(tracker) != is_own_topic:
            self._mqtt.clear_stale_topic(message.topic)

    def _restore_last_position(self, position: Position) -> None:
        """Restore from `position`, which is retained more often than the state."""
        if tracker := self._tags.get(position.tag):
            last_state = TagState(last_room=position.zone, last_seen=position.time)
            self._restore_state(tracker, last_state, keep_retained=True)

    def _restore_state(
        self, tracker: TagStateTracker, previous_state: TagState, keep_retained: bool
    ) -> None:
        """Merge `previous_state` into the state of `tracker`.

        If `keep_retained`, the broker's state matches the retained zone, so it is kept until the
        tag has a zone.
        """
        if tracker.restore_state(previous_state):
            self._announce_device(tracker)
            if tracker.state.presence or not keep_retained:
                self._publish_state(tracker)

    def _publish_state(self, tracker: TagStateTracker) -> None:
        self._mqtt.enqueue_messages(
            [self._discovery.build_state_message(tracker.id, tracker.state)]
        )

    def _announce_device(self, tracker: TagStateTracker) -> None:
        site, model = self._installation.site, self._installation.model
        has_coordinates = not model or model.has_coordinates
        has_floors = bool(site and site.floors)
        if model and not has_coordinates:
            has_floors = any(zone_info.floor for zone_info in model.list_zones())
        kind, name = self._devices[tracker.id]
        self._publish_if_changed(
            self._discovery.build_person_config(name, has_floors)
            if kind == "person"
            else self._discovery.build_tag_config(name, tracker.state, has_floors, has_coordinates)
        )

    def _clear_stale_anchors(self) -> None:
        """Remove a previous run's anchors, except those of the site or the model."""
        model = self._installation.model
        if keys := {*self._site_anchors, *(model.anchors if model else ())}:
            for topic in self._retained_anchor_topics - set(map(self._get_anchor_topic, keys)):
                self._mqtt.clear_stale_topic(topic)
        self._retained_anchor_topics.clear()

    def _remove_anchor(self, key: str) -> None:
        self._announced_anchor_names.pop(key, None)
        self._clear_topic(self._get_anchor_topic(key))

    def _get_anchor_topic(self, key: str) -> str:
        return self._discovery.get_device_topic(
            self._discovery.build_device_id("anchor", get_anchor_labels(key, None)[0])
        )

    def _publish_if_changed(self, device: Message) -> None:
        if self._mqtt.outbox.retained.get(device.topic) != device:
            self._mqtt.enqueue_messages([device])

    def _clear_topic(self, topic: str) -> None:
        self._mqtt.enqueue_messages([Message(topic, b"", 1, retain=True)])
