"""Reads from the broker the events of listed tags that another worker positions."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from blepos.core.records import Availability, Event, Position, ZoneChange
from blepos.service.clock import Clock
from blepos.service.installation import Installation
from blepos.service.mqtt.session import MqttSession
from blepos.service.topics import Message


def subscribe_remote_tags(
    installation: Installation,
    mqtt: MqttSession,
    clock: Clock,
    on_events: Callable[[list[Event]], None],
) -> None:
    """Call `on_events` with the zones and availability of the other shards' listed tags.

    It also gets every position of the tags that people carry, and of the rest one every 30 s.
    """

    def handle_message(parse_event: Callable[[str, bytes], Event], message: Message) -> None:
        tag = mqtt.topics.get_listed_tag(message.topic)
        if tag and message.payload and not installation.config.is_local_tag(tag):
            with suppress(ValueError, RecursionError):
                on_events([parse_event(tag, message.payload)])

    def parse_position(tag: str, payload: bytes) -> Event:
        return replace(msgspec.json.decode(payload, type=Position), tag=tag)

    def parse_zone(tag: str, payload: bytes) -> Event:
        return ZoneChange(tag, payload.decode(), round(clock.now(), 3))

    def parse_availability(tag: str, payload: bytes) -> Event:
        return Availability(tag, payload == b"online", round(clock.now(), 3), "")

    topics, people = mqtt.topics, installation.config.people.values()
    for pattern, parse_event in [
        *((topics.get_position_topic(tag), parse_position) for p in people for tag in p.tags),
        (topics.last_pattern, parse_position),
        (topics.zone_pattern, parse_zone),
        (topics.availability_pattern, parse_availability),
    ]:
        mqtt.subscribe(pattern, partial(handle_message, parse_event))
