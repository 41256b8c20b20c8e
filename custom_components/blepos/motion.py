"""Forwards the motion, occupancy and presence sensors of each area to `<prefix>/motion`."""

import re
from collections.abc import Mapping
from typing import Any

from homeassistant.const import (
    ATTR_DEVICE_CLASS,
    ATTR_ENTITY_ID,
    EVENT_STATE_CHANGED,
    STATE_OFF,
    STATE_ON,
    Platform,
)
from homeassistant.core import Event, EventStateChangedData, callback
from homeassistant.helpers import area_registry, device_registry, entity_registry

from .const import UNIQUE_ID_PREFIX
from .transport import Transport

DEVICE_CLASSES = "motion", "occupancy", "presence"

_ENTITY_ID_PATTERN = re.compile(r"\b(?:binary_sensor|sensor|device_tracker)\.\w+")


class MotionForwarder:
    """Publishes each change of a sensor's state or area.

    The service's own entities are excluded, with any sensor that is derived from them, since a
    model would otherwise be trained on its own output.
    """

    def __init__(self, transport: Transport) -> None:
        self.published_states: dict[str, tuple[str, str]] = {}  # area name and state, by entity id
        self._transport, self._hass = transport, transport.hass
        self._entities = entity_registry.async_get(self._hass)
        self._derived_entity_ids: set[str] = set()  # seen to change because of the service

    def start(self) -> None:
        """Listen for changes until the config entry is unloaded."""
        bus, on_unload = self._hass.bus, self._transport.entry.async_on_unload
        on_unload(bus.async_listen(EVENT_STATE_CHANGED, self._handle_state, _is_binary_sensor))
        on_unload(
            bus.async_listen(
                entity_registry.EVENT_ENTITY_REGISTRY_UPDATED,
                self._handle_registry_update,
                _is_binary_sensor,
            )
        )
        for event_type in (
            device_registry.EVENT_DEVICE_REGISTRY_UPDATED,
            area_registry.EVENT_AREA_REGISTRY_UPDATED,
        ):
            on_unload(bus.async_listen(str(event_type), self._handle_registry_update))
        self.publish_all_states()

    def publish_all_states(self) -> None:
        """Publish the state of every sensor, for a service that has missed the changes."""
        for entity_id in self._hass.states.async_entity_ids(Platform.BINARY_SENSOR):
            self._publish_state(entity_id, repeat=True)

    @callback
    def _handle_registry_update(self, event: Event[Any]) -> None:
        if event.data["action"] != "create":
            for entity_id in self._hass.states.async_entity_ids(Platform.BINARY_SENSOR):
                self._publish_state(entity_id)

    @callback
    def _handle_state(self, event: Event[EventStateChangedData]) -> None:
        entity_id, origin = event.data["entity_id"], event.context.origin_event
        # A YAML template declares no sources, but inherits the context of the one that changed.
        if (
            origin
            and origin.event_type == EVENT_STATE_CHANGED
            and origin.data["entity_id"] != entity_id
            and self._depends_on_service(origin.data["entity_id"], set())
        ):
            self._derived_entity_ids.add(entity_id)
        self._publish_state(entity_id)

    def _publish_state(self, entity_id: str, repeat: bool = False) -> None:
        """Publish the state of `entity_id` if it has changed, or if `repeat` is true.

        A sensor that was on is published as off when it leaves its area or becomes unavailable.
        """
        previous, current = self.published_states.pop(entity_id, None), self._read_sensor(entity_id)
        if previous and previous[1] == STATE_ON and not (current and current[0] == previous[0]):
            self._publish_message(entity_id, previous[0], STATE_OFF)
        if current:
            self.published_states[entity_id] = current
            if repeat or current != previous:
                self._publish_message(entity_id, *current)

    def _publish_message(self, entity_id: str, area_name: str, state: str) -> None:
        payload = {"sensor": entity_id, "zone": area_name, "state": state}
        self._transport.publish_in_background("motion", payload)

    def _read_sensor(self, entity_id: str) -> tuple[str, str] | None:
        """Return the area name and state of `entity_id`, or None if it is not to be forwarded."""
        state, entry = self._hass.states.get(entity_id), self._entities.async_get(entity_id)
        if not (
            state
            and entry
            and state.state in (STATE_ON, STATE_OFF)
            and state.attributes.get(ATTR_DEVICE_CLASS) in DEVICE_CLASSES
        ):
            return None
        area_id = entry.area_id
        if not area_id and entry.device_id:
            area_id = self._get_device_area_id(entry)
        area = area_registry.async_get(self._hass).async_get_area(area_id or "")
        if not area or self._depends_on_service(entity_id, set()):
            return None
        return area.name, state.state

    def _get_device_area_id(self, entry: entity_registry.RegistryEntry) -> str | None:
        """Return the area that `entry` inherits from its device."""
        if hasattr(entity_registry, "async_get_effective_area_id"):  # also follows parent devices
            return entity_registry.async_get_effective_area_id(self._hass, entry)
        device = device_registry.async_get(self._hass).async_get(entry.device_id or "")
        return device.area_id if device else None

    def _depends_on_service(self, entity_id: str, visited_ids: set[str]) -> bool:
        """Return whether `entity_id` is the service's, or a group or helper that uses one that is.

        `visited_ids` accumulates the entities that have been examined, to stop at a cycle.
        """
        if entity_id in visited_ids:
            return False
        visited_ids.add(entity_id)
        entry, state = self._entities.async_get(entity_id), self._hass.states.get(entity_id)
        if entity_id in self._derived_entity_ids or (
            entry and entry.platform == "mqtt" and entry.unique_id.startswith(UNIQUE_ID_PREFIX)
        ):
            return True
        config_entry = self._hass.config_entries.async_get_entry(
            (entry and entry.config_entry_id) or ""
        )
        references = (
            state and state.attributes.get(ATTR_ENTITY_ID),
            config_entry and config_entry.options,
        )
        source_ids = _ENTITY_ID_PATTERN.findall(str(references))
        return any(self._depends_on_service(source_id, visited_ids) for source_id in source_ids)


@callback
def _is_binary_sensor(event_data: Mapping[str, Any]) -> bool:
    return bool(event_data["entity_id"].startswith("binary_sensor."))
