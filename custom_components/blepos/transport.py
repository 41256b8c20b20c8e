"""JSON messages to and from the service, through Home Assistant's MQTT integration."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import probatio
from homeassistant.components import mqtt
from homeassistant.config_entries import ConfigEntry
from homeassistant.const import CONF_PREFIX
from homeassistant.core import HomeAssistant, callback
from homeassistant.exceptions import HomeAssistantError
from homeassistant.helpers.json import json_bytes
from homeassistant.util.json import json_loads

MAX_MESSAGE_BYTES = 1_000_000

_LOGGER = logging.getLogger(__name__)


class Transport:
    """Publishes and subscribes under the topic prefix of `entry`, until `entry` is unloaded."""

    def __init__(self, hass: HomeAssistant, entry: ConfigEntry[Any]) -> None:
        self.hass, self.entry, self.prefix = hass, entry, entry.data[CONF_PREFIX]

    async def subscribe_json(
        self,
        subtopic: str,
        schema: probatio.Schema,
        handler: Callable[[Any], None],
        max_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        """Pass to `handler` each payload on `subtopic` that matches `schema`.

        Retained messages, and those over `max_bytes`, are ignored.
        """

        @callback
        def handle_message(message: mqtt.ReceiveMessage) -> None:
            if message.retain or len(message.payload) > max_bytes:
                return
            try:
                content = schema(json_loads(message.payload))
            except ValueError, probatio.Invalid:
                _LOGGER.debug("Ignoring an invalid message on %s", message.topic)
            else:
                handler(content)

        topic = f"{self.prefix}/{subtopic}"
        self.entry.async_on_unload(
            await mqtt.async_subscribe(self.hass, topic, handle_message, 0, None)
        )

    def publish_in_background(self, subtopic: str, payload: object) -> None:
        """Publish `payload` on `subtopic` without waiting for the broker."""
        self.entry.async_create_background_task(
            self.hass, self.publish_json(subtopic, payload), subtopic
        )

    async def publish_json(self, subtopic: str, payload: object) -> None:
        """Publish `payload` on `subtopic`, or drop it if the broker is disconnected."""
        # The MQTT integration reports broker outages, and a delayed measurement is useless.
        with suppress(HomeAssistantError):
            await mqtt.async_publish(self.hass, f"{self.prefix}/{subtopic}", json_bytes(payload))
