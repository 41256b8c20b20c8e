"""Reconstructs the events of all of a site's workers from their MQTT messages."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from blepos.core.records import AWAY, Availability, Event, Position, ZoneChange
from blepos.core.site import MAX_COORDINATE_M
from blepos.receivers.forwarded import get_shard_index
from blepos.service.clock import Clock
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.mqtt.connection import Connection
from blepos.service.mqtt.session import MqttSession
from blepos.service.topics import Message, ZoneEvent
from blepos.storage.history.journal import Journal

_MAX_SKEW_S = 3600.0  # a larger skew means that the worker's clock is not set
_MAX_NODES = 2000


class _ShardAssignment(msgspec.Struct, rename={"shard": "share", "shard_count": "shares"}):
    """The shard fields of a process's health message."""

    shard: int | None = None
    shard_count: int | None = None


class EventRelay(Component):
    """Feeds `journal` from the broker. A tag has a gap while the broker or its worker is down."""

    def __init__(
        self, installation: Installation, clock: Clock, mqtt: MqttSession, journal: Journal
    ) -> None:
        self._installation, self._clock, self._journal = installation, clock, journal
        self._topics = mqtt.topics
        self._assignments: dict[str, _ShardAssignment] = {}  # by node name
        self._offline_nodes: set[str] = set()
        self._connection = connection = Connection(mqtt.broker, "the history")
        connection.on_change.append(lambda _: journal.interrupt_visits(clock.now()))
        prefix = installation.config.mqtt.prefix
        # Subscribe in this order, to recognise a dead worker's retained messages as stale.
        connection.subscribe(mqtt.topics.peers_pattern, self._handle_health)
        connection.subscribe(mqtt.topics.nodes_status_pattern, self._handle_status)
        for kind, parse_event in [
            ("available", self._parse_availability),
            ("zone", self._parse_away_zone),
            ("event", _parse_zone_change),
            ("position", _parse_position),
        ]:
            connection.subscribe(
                f"{prefix}/{kind}/+", partial(self._handle_tag_message, parse_event)
            )

    async def run(self) -> None:
        await self._connection.run()

    def _handle_tag_message(
        self, parse_event: Callable[[str, bytes], Event | None], message: Message
    ) -> None:
        if not (name := self._topics.get_listed_tag(message.topic)):
            return
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            event, now = parse_event(name, message.payload), self._clock.now()
            if event and abs(event.time - now) < _MAX_SKEW_S:
                self._journal.handle_events([event])
                if message.retain and self._is_orphan(event.id):
                    self._journal.handle_events([Availability(name, False, event.time, event.id)])

    def _parse_availability(self, name: str, payload: bytes) -> Event:
        id = self._installation.config.resolve_tag_id(name)
        return Availability(name, payload == b"online", self._clock.now(), id)

    def _parse_away_zone(self, name: str, payload: bytes) -> Event | None:
        """Return a ZoneChange if `payload` is `away`, as a tag that is absent sends no event."""
        id = self._installation.config.resolve_tag_id(name)
        return ZoneChange(name, AWAY, self._clock.now(), id) if payload == AWAY.encode() else None

    def _handle_health(self, message: Message) -> None:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            if (node := _get_node_name(message)) in self._assignments or len(
                self._assignments
            ) < _MAX_NODES:
                self._assignments[node] = msgspec.json.decode(
                    message.payload, type=_ShardAssignment
                )

    def _handle_status(self, message: Message) -> None:
        if message.payload == b"online":
            self._offline_nodes.discard(_get_node_name(message))
        elif len(self._offline_nodes) < _MAX_NODES:
            self._offline_nodes.add(_get_node_name(message))
            names, now = self._installation.config.settings.names, self._clock.now()
            orphaned_ids = filter(self._is_orphan, names)
            self._journal.handle_events(
                Availability(names[id], False, now, id) for id in orphaned_ids
            )

    def _is_orphan(self, id: str) -> bool:
        """Return whether tag `id` has known workers, and all of them are offline."""
        workers = {
            node
            for node, assignment in self._assignments.items()
            if assignment.shard_count
            and get_shard_index(id, assignment.shard_count) == assignment.shard
        }
        return bool(workers) and workers <= self._offline_nodes


def _get_node_name(message: Message) -> str:
    return message.topic.split("/")[-2]


def _parse_zone_change(name: str, payload: bytes) -> Event:
    event = msgspec.json.decode(payload, type=ZoneEvent)
    return ZoneChange(name, event.entered, event.time, event.id)


def _parse_position(_: str, payload: bytes) -> Event | None:
    position = msgspec.json.decode(payload, type=Position)
    lengths_m = position.x, position.y, position.accuracy
    return position if all(abs(m or 0) <= MAX_COORDINATE_M for m in lengths_m) else None
