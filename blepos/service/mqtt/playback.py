"""Publishes a replayed recording's events to a broker, with their original timing."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable
from itertools import chain

from blepos.core.people import PeopleTracker
from blepos.core.records import CLOCK_RESET_S, Event, Position
from blepos.errors import InputError
from blepos.service.mqtt.broker import Broker
from blepos.service.topics import Topics
from blepos.storage.config import Config
from blepos.storage.replay import ReplayBatch


async def publish_replay(
    batches: Iterable[ReplayBatch], config: Config, speed: float, retain: bool
) -> None:
    """Publish the events of `batches` at `speed` times real time, or without delay if it is 0."""
    broker, topics = Broker(config.mqtt), Topics(config.mqtt.prefix, config.tags, retain)
    people = PeopleTracker(config.tags_by_person)
    try:
        async with broker.open_session(topics.status) as client:
            async for event in _throttle_events(batches, speed):
                for message in chain(
                    topics.build_state_messages([event]),
                    topics.build_zone_event_messages([event]),
                    map(topics.build_person_message, people.handle_events([event])),
                ):
                    await client.publish(*message)
    except OSError as error:
        raise InputError(broker.describe_error(error)) from None


async def _throttle_events(batches: Iterable[ReplayBatch], speed: float) -> AsyncIterator[Event]:
    latest_event_time, due_s = math.inf, time.monotonic()
    for event in chain.from_iterable(batch.events for batch in batches):
        if speed and isinstance(event, Position):
            if event.time < latest_event_time - CLOCK_RESET_S:
                latest_event_time = event.time
            due_s += max(event.time - latest_event_time, 0) / speed
            latest_event_time = max(event.time, latest_event_time)
        await asyncio.sleep(due_s - time.monotonic())
        yield event
