"""Builds Home Assistant's MQTT discovery messages for devices and their entities."""

import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Literal

import msgspec

from blepos.service.home_assistant.tag_state import TagState
from blepos.service.topics import AnchorHealth, Message, Topics

DeviceKind = Literal["tag", "person", "room", "anchor"]
_Entities = dict[str, Mapping[str, object] | None]

_ANCHOR_EXPIRES_S = 60  # so that a previous run's anchor does not stay connected forever
_BIRTH_TOPIC = "homeassistant/status"  # configured independently of the discovery prefix

# Home Assistant counts a person in `zone.home` from this attribute, which its MQTT tracker leaves
# empty unless it has a latitude and longitude.
_TRACKER_ATTRIBUTES = (
    "{{ {'in_zones': ['zone.home'] if value and value_json.get('presence') == 'home' else []}"
    " | tojson }}"
)
# A zone matches an area by its name or, as `living_room` does, by its id.
_ROOM_ATTRIBUTES = (
    "{% set state = value_json if value else {} %}{% set room = state.get('room') or 'away' %}"
    "{% set area = none if room in ['away', 'elsewhere'] else"
    " [area_id(room), room | slugify] | select('in', areas()) | first | default(none) %}"
    "{% set name = area and area_name(area) %}{{ {'area_id': area, 'area_name': name,"
    " 'floor_id': area and floor_id(name), 'floor_name': area and floor_name(name),"
    " 'presumed_room': state.get('presumed_room'), 'previous_room': state.get('previous_room'),"
    " 'since': state.get('since')} | tojson }}"
)
_COUNT_ATTRIBUTES = (
    "{% set state = value_json if value else {} %}"
    "{{ {'tags': state.get('tags', []), 'people': state.get('people', [])} | tojson }}"
)
_DISABLED_DIAGNOSTIC = frozendict(entity_category="diagnostic", enabled_by_default=False)

_encode_json = msgspec.json.Encoder().encode


class _RetainedConfig(msgspec.Struct):
    state_topic: str
    availability_topic: str | None = None


class Discovery:
    """Builds discovery topics and payloads.

    Each process has its own state topics. A tag's device belongs to the process whose state topic
    it names.
    """

    def __init__(self, discovery_prefix: str, site_prefix: str, topics: Topics) -> None:
        self._site_prefix, self._topics = site_prefix, topics
        self._device_prefix = f"{discovery_prefix}/device"
        self._state_prefix = topics.status.topic.removesuffix("status") + "home_assistant"
        self.birth_topics = {_BIRTH_TOPIC, f"{discovery_prefix}/status"}
        self.device_pattern = self.get_device_topic("+")
        self.state_patterns = [
            f"{site_prefix}{node_level}/home_assistant/+" for node_level in ("", "/node/+")
        ]

    def build_device_id(self, kind: DeviceKind, name: str) -> str:
        """Return an ASCII-only device id: parts of `name` for readability, and a hash for
        uniqueness.
        """
        digest = sha256(_encode_json([self._site_prefix, kind, name])).hexdigest()[:12]
        return "_".join(["blepos", *re.findall("[A-Za-z0-9]+", name[:40]), digest])

    def get_device_topic(self, id: str) -> str:
        return f"{self._device_prefix}/{id}/config"

    def get_state_topic(self, id: str) -> str:
        return f"{self._state_prefix}/{id}"

    def get_owned_device_kind(self, id: str, payload: bytes) -> DeviceKind | None:
        """Return the kind of device in the retained `payload`, or None if it is another process's.

        A person's device is reported as a tag's, since both have a state topic of their own.
        """
        try:
            retained_config = msgspec.json.decode(payload, type=_RetainedConfig)
        except ValueError, RecursionError:
            return None
        parent_topic = retained_config.state_topic.rpartition("/")[0]
        is_owned = retained_config.availability_topic == self._topics.status.topic
        if retained_config.state_topic == self.get_state_topic(id):
            return "tag"
        if f"{parent_topic}/+" == self._topics.occupancy_pattern:
            return "room"
        return "anchor" if is_owned and parent_topic == f"{self._site_prefix}/anchor" else None

    def build_state_message(self, id: str, state: TagState) -> Message:
        return Message(self.get_state_topic(id), _encode_json(state), 1, retain=True)

    def build_tag_config(
        self, name: str, state: TagState, has_floors: bool, has_coordinates: bool
    ) -> Message:
        id = self.build_device_id("tag", name)
        # The `last_*` entities have no availability: they stay valid while the input or service is
        # down.
        statuses = self._topics.status, self._topics.build_availability_message(name, True)
        availability = _build_availability(*({"topic": status.topic} for status in statuses))
        coordinate_options = availability | {
            "unit_of_measurement": "m",
            "enabled_by_default": False,
        }
        diagnostic = {"entity_category": "diagnostic"}
        signal_options = availability | dict(_DISABLED_DIAGNOSTIC)
        entities = self._build_location_entities(id, availability, has_floors) | {
            "x": coordinate_options | {"name": "X"} if has_coordinates else None,
            "y": coordinate_options | {"name": "Y"} if has_coordinates else None,
            "still_since": availability
            | {"name": "Still since"}
            | _build_timestamp_options("still_since"),
            "last_seen": {"name": "Last seen"} | _build_timestamp_options("last_seen"),
            "nearest_anchor": signal_options | {"name": "Nearest receiver", "icon": "mdi:antenna"},
            "rssi": signal_options
            | {"name": "RSSI"}
            | _build_measurement_options("signal_strength", "dBm", decimals=0),
        }
        if state.battery is not None:
            entities["battery"] = diagnostic | _build_measurement_options(
                "battery", "%", decimals=0
            )
        if state.volts is not None:
            entities["volts"] = diagnostic | _build_measurement_options("voltage", "V", decimals=2)
        return self._build_device_config(id, name, "Tag", self.get_state_topic(id), entities)

    def build_person_config(self, name: str, has_floors: bool) -> Message:
        """Return the discovery message for the person `name`."""
        id = self.build_device_id("person", name)
        state_topic = self.get_state_topic(id)
        availability = _build_availability(
            {"topic": self._topics.status.topic}, _build_availability_source(state_topic)
        )
        entities = self._build_location_entities(id, availability, has_floors)
        entities["tag"] = availability | dict(_DISABLED_DIAGNOSTIC) | {"name": "Carried tag"}
        return self._build_device_config(id, name, "Person", state_topic, entities)

    def build_zone_config(self, zone: str, counts_people: bool) -> Message:
        """Return the discovery message for `zone`, which is identical for every worker.

        Its entities count people if `counts_people`, and listed tags otherwise.
        """
        topic, unit = self._topics.get_occupancy_topic(zone), "people" if counts_people else "tags"
        count = f"value_json.get('{unit}', []) | length"
        availability = _build_availability(
            {"topic": self._topics.site_status.topic}, _build_availability_source(topic)
        )
        entities: _Entities = {
            "occupancy": availability | _build_binary_sensor_options("occupancy", count),
            "count": availability
            | _build_attribute_options(topic, _COUNT_ATTRIBUTES)
            | {
                "name": "Count",
                "icon": "mdi:account-multiple",
                "unit_of_measurement": unit,
                "value_template": _build_template(count),
            },
        }
        id = self.build_device_id("room", zone)
        return self._build_device_config(id, zone, "Room", topic, entities)

    def build_anchor_config(self, health: AnchorHealth) -> Message:
        options = {"entity_category": "diagnostic", "expire_after": _ANCHOR_EXPIRES_S}
        return self._build_device_config(
            self.build_device_id("anchor", health.id),
            f"Anchor {health.name}",
            "Anchor",
            self._topics.build_anchor_message(health).topic,
            {
                "connectivity": _build_binary_sensor_options("connectivity", "value_json.alive")
                | options
            },
            self._topics.status.topic,
        )

    def _build_location_entities(
        self, id: str, availability: dict[str, object], has_floors: bool
    ) -> _Entities:
        """Return the entities that a tag and a person share, for the device `id`."""
        topic = self.get_state_topic(id)
        percentage = "(100 * value_json.probability) | round | int"
        return {
            "presence": availability
            | _build_attribute_options(topic, _TRACKER_ATTRIBUTES)
            | {"platform": "device_tracker", "name": None, "source_type": "bluetooth_le"},
            "room": availability
            | _build_attribute_options(topic, _ROOM_ATTRIBUTES)
            | {"name": "Room", "icon": "mdi:floor-plan"},
            "floor": availability | {"name": "Floor", "icon": "mdi:stairs"} if has_floors else None,
            "last_room": {"name": "Last room", "icon": "mdi:map-marker-question"},
            "probability": availability
            | dict(_DISABLED_DIAGNOSTIC)
            | {
                "name": "Room probability",
                "icon": "mdi:percent",
                "unit_of_measurement": "%",
                "value_template": _build_template(
                    f"{percentage} if value_json.get('probability') is number else None"
                ),
            },
        }

    def _build_device_config(
        self,
        id: str,
        name: str,
        model: str,
        state_topic: str,
        entities: _Entities,
        status_topic: str | None = None,
    ) -> Message:
        device = {
            "device": {"identifiers": [id], "name": name, "manufacturer": "blepos", "model": model},
            "origin": {"name": "blepos"},
            **({"availability_topic": status_topic} if status_topic else {}),
            "state_topic": state_topic,
            "components": {key: _build_entity(id, key, entity) for key, entity in entities.items()},
        }
        return Message(self.get_device_topic(id), _encode_json(device), 1, retain=True)


def _build_entity(id: str, key: str, settings: Mapping[str, object] | None) -> dict[str, object]:
    """Return the config of a sensor that reads `key` from the state, overridden by `settings`."""
    if settings is None:  # a config with only a platform removes a previous model's entity
        return {"platform": "sensor"}
    value = _build_template(f"value_json.get('{key}')")
    return {"platform": "sensor", "unique_id": f"{id}_{key}", "value_template": value, **settings}


def _build_template(expression: str) -> str:
    """Return a template for `expression` that tolerates the empty payload of a cleared state."""
    return f"{{{{ ({expression}) if value else None }}}}"


def _build_availability(*sources: dict[str, str]) -> dict[str, object]:
    """Return the options of an entity that is available only while all `sources` are online."""
    return {"availability": sources, "availability_mode": "all"}


def _build_availability_source(topic: str) -> dict[str, str]:
    """Return an availability source that reads the JSON key `available` on `topic`."""
    template = "{{ 'online' if value and value_json.get('available') else 'offline' }}"
    return {"topic": topic, "value_template": template}


def _build_attribute_options(topic: str, template: str) -> dict[str, object]:
    return {"json_attributes_topic": topic, "json_attributes_template": template}


def _build_timestamp_options(key: str) -> dict[str, object]:
    time = f"as_datetime(value_json.{key} | int) if value_json.get('{key}') else None"
    return {"device_class": "timestamp", "value_template": _build_template(time)}


def _build_measurement_options(device_class: str, unit: str, decimals: int) -> dict[str, object]:
    return {
        "device_class": device_class,
        "unit_of_measurement": unit,
        "suggested_display_precision": decimals,
    }


def _build_binary_sensor_options(device_class: str, condition: str) -> dict[str, object]:
    value = _build_template(f"'ON' if {condition} else 'OFF'")
    return {"platform": "binary_sensor", "device_class": device_class, "value_template": value}
