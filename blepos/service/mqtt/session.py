"""The service's main MQTT session, which its components share."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from blepos.core.records import Position
from blepos.logs import FaultState
from blepos.service.component import Component
from blepos.service.mqtt.broker import Broker
from blepos.service.mqtt.connection import Connection, Handler
from blepos.service.mqtt.outbox import MAX_QUEUE_LENGTH, Outbox
from blepos.service.topics import HEALTH_INTERVAL_S, Message, Topics
from blepos.storage.config import Config

_CHECK_INTERVAL_S = 2.0
_CONFLICT_TIMEOUT_S = 2.5 * HEALTH_INTERVAL_S  # a conflicting process would publish within this


class MqttSession(Component):
    """Bundles the topics, outbox and connection.

    As a component, it compares the retained messages that it sent with those that the broker echoes
    on subscribed topics, and republishes any that differ.
    """

    component_name = "MQTT"

    def __init__(self, config: Config, dropped: Counter[str]) -> None:
        self.topics = Topics(config.mqtt.prefix, config.tags, node=config.node)
        self.outbox = Outbox(dropped)
        self.broker = Broker(config.mqtt)
        self.connection = Connection(
            self.broker, "publishing", self.topics.status, self.outbox, dropped
        )
        self.enqueue_messages = self.outbox.enqueue_messages
        self.denied_topics: list[str] = []  # topics that the broker does not echo
        self._echoed_payloads: dict[str, bytes] = {}  # by retained topic
        self._stale_topics: set[str] = set()
        self._last_conflict_s = -math.inf
        self.connection.on_change.append(lambda _: self._echoed_payloads.clear())
        self.connection.subscribe(self.topics.status.topic, self._handle_status)

    def subscribe(self, pattern: str, handler: Handler) -> None:
        """Register `handler` for `pattern`. Must be called before the service starts."""
        self.connection.subscribe(pattern, self._record_echo)
        self.connection.subscribe(pattern, handler)

    def subscribe_last_positions(self, on_position: Callable[[Position], None]) -> None:
        """Call `on_position` with each listed tag's last position retained by a previous run."""

        def handle_message(message: Message) -> None:
            if message.retain and (tag := self.topics.get_listed_tag(message.topic)):
                with suppress(msgspec.DecodeError, UnicodeError):
                    on_position(
                        replace(msgspec.json.decode(message.payload, type=Position), tag=tag)
                    )

        self.subscribe(self.topics.last_pattern, handle_message)

    def clear_stale_topic(self, topic: str) -> None:
        """Clear a previous run's retained `topic`, once no other running process could own it."""
        if len(self._stale_topics) < MAX_QUEUE_LENGTH:
            self._stale_topics.add(topic)
        self._flush_stale_topics()

    def clear_stale_topics(
        self, pattern: str, is_in_use: Callable[[str], object] = lambda _: False
    ) -> None:
        """Clear a previous run's retained topics that match `pattern`, unless `is_in_use`."""

        def handle_message(message: Message) -> None:
            if message.retain and not is_in_use(message.topic):
                self.clear_stale_topic(message.topic)

        self.subscribe(pattern, handle_message)

    def record_conflict(self) -> None:
        """Record that another process has just published on this process's topics."""
        self._last_conflict_s = time.monotonic()

    async def run(self) -> None:
        access_fault = FaultState("the broker's access list denies our topics")
        previous_mismatches: dict[str, Message] = {}
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            self._flush_stale_topics()
            mismatches = self._find_mismatches()
            persistent_mismatches = [
                message for topic, message in mismatches.items() if topic in previous_mismatches
            ]
            self.denied_topics, previous_mismatches = (
                [m.topic for m in persistent_mismatches if m.topic not in self._echoed_payloads],
                mismatches,
            )
            if self.denied_topics:
                access_fault.report_fault(
                    f"{self.denied_topics[0]} does not come back; let this login read and write it"
                )
            else:
                access_fault.clear()
            # Otherwise two processes would overwrite each other forever.
            if self._is_sole_publisher():
                self.enqueue_messages(
                    message
                    for message in persistent_mismatches
                    if message.topic in self._echoed_payloads
                )

    def _find_mismatches(self) -> dict[str, Message]:
        """Return the sent retained messages that the broker has not echoed unchanged, by topic."""
        connection, outbox = self.connection, self.outbox
        self._echoed_payloads = {
            topic: payload
            for topic, payload in self._echoed_payloads.items()
            if topic in outbox.retained
        }
        return {
            topic: message
            for topic, message in (outbox.retained.items() if connection.connected else ())
            if self._echoed_payloads.get(topic) != message.payload
            and self._record_echo in connection.get_handlers(topic)
            and not outbox.is_pending(topic)
        }

    def _record_echo(self, message: Message) -> None:
        if message.topic in self.outbox.retained:
            self._echoed_payloads[message.topic] = message.payload

    def _handle_status(self, message: Message) -> None:
        if message.retain and message.payload == b"online":  # predates this process's own
            self.record_conflict()

    def _is_sole_publisher(self) -> bool:
        return time.monotonic() - self._last_conflict_s > _CONFLICT_TIMEOUT_S

    def _flush_stale_topics(self) -> None:
        if self._is_sole_publisher():
            stale_topics, self._stale_topics = (
                self._stale_topics - self.outbox.retained.keys(),
                set(),
            )
            self.enqueue_messages(Message(topic, b"", 1, retain=True) for topic in stale_topics)
