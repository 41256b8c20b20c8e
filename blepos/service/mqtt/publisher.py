"""Publishes the pipeline's events, and clears the retained topics of unlisted tags."""

import asyncio
from collections.abc import Mapping
from itertools import groupby

from blepos.core.records import Event
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.mqtt.session import MqttSession


class Publisher(Component):
    """Publishes events, and marks this process's tags as unavailable at shutdown."""

    component_name = "publisher"

    def __init__(self, installation: Installation, mqtt: MqttSession) -> None:
        self._installation, self._mqtt = installation, mqtt
        for pattern in mqtt.topics.retained_patterns:
            mqtt.clear_stale_topics(pattern, mqtt.topics.get_listed_tag)

    async def run(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            tags = self._installation.config.local_tag_names
            self._mqtt.enqueue_messages(
                self._mqtt.topics.build_availability_message(tag, False) for tag in tags
            )

    def handle_events(self, events: list[Event]) -> None:
        tags, mqtt = self._installation.config.tags, self._mqtt
        for is_listed, group in groupby(events, lambda event: event.tag in tags):
            mqtt.enqueue_messages(mqtt.topics.build_state_messages(group), high_priority=is_listed)
        if zone_events := list(mqtt.topics.build_zone_event_messages(events)):
            mqtt.outbox.enqueue_ordered(zone_events)

    def forget_tags(self, names_by_id: Mapping[str, str]) -> None:
        self._mqtt.enqueue_messages(self._mqtt.topics.forget_last_positions(names_by_id.values()))

    def handle_reload(self) -> None:
        self._mqtt.enqueue_messages(
            self._mqtt.topics.update_listed_tags(self._installation.config.tags)
        )
