"""Converts the companion's broker and device settings to the tables of `blepos.toml`."""

import re
from fnmatch import fnmatchcase
from typing import Any

from blepos.core.identity import is_raw_irk_id
from blepos.core.settings import Settings
from blepos.storage.companion.schema import CompanionConfig, Mqtt, NamedEntry, is_true
from blepos.storage.config import TagConfig, validate_tags, validate_topic_prefix
from blepos.storage.default_paths import PASSWORD_NAME

MAX_TAGS = 200

NO_BROKER_NOTE = "mqtt: it names no broker; the add-on finds one, and elsewhere set mqtt.url"

_HOST_PATTERN = re.compile(
    r"(?:\w+://)?(?:([\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d+))?|([0-9a-fA-F:]+))/?"
)
_NAME_TAGS_REMEDY = "name such tags on the page, or under [tags]"


def build_config(companion: CompanionConfig, notes: list[str]) -> dict[str, Any]:
    """Return the tables of `blepos.toml` for `companion`, appending warnings to `notes`."""
    config: dict[str, Any] = {}
    if re.fullmatch(r"[0-9]{1,5}", away_s := companion.away_timeout) and 2 <= int(away_s) <= 86_400:
        config["away_after_s"] = int(away_s)
    elif away_s:
        notes.append("away_timeout: left out, since it is not 2 to 86,400 whole seconds")
    if mqtt := _build_mqtt_table(companion.mqtt, notes):
        config["mqtt"] = mqtt
    config |= {"espresense": {}, "home_assistant": {}}
    if any(validate_topic_prefix(prefix := companion.mqtt.discovery_topic)):
        notes.append("mqtt.discovery_topic: left out, since it is not a topic")
    elif prefix != Mqtt().discovery_topic:
        config["home_assistant"]["prefix"] = prefix
    if (tags := _build_tags_table(companion, notes)) or companion.exclude_devices:
        config["tags"] = tags
    return config


def _build_mqtt_table(mqtt: Mqtt, notes: list[str]) -> dict[str, str]:
    if not mqtt.host.strip():
        notes.append(NO_BROKER_NOTE)
        return {}
    address = _HOST_PATTERN.fullmatch(mqtt.host.strip())
    port = (address and address[2]) or mqtt.port.strip()
    if not address or (port and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16)):
        notes.append("mqtt: left out, since its host or port makes no sense; set mqtt.url")
        return {}
    scheme, host = "mqtts" if is_true(mqtt.ssl) else "mqtt", address[1] or f"[{address[3]}]"
    table = {"url": f"{scheme}://{host}{':' * bool(port)}{port}"}
    if mqtt.username:
        table["username"] = mqtt.username
        if mqtt.password:
            table["password_file"] = PASSWORD_NAME
    if is_true(mqtt.ssl) and (is_true(mqtt.insecure) or mqtt.ca_cert_path):
        notes.append("mqtt: blepos always checks the broker's certificate; set mqtt.ca_file")
    return table


def _build_tags_table(companion: CompanionConfig, notes: list[str]) -> dict[str, dict[str, str]]:
    """Return the `[tags]` table. Entries with a wildcard id or only a name are skipped."""
    tags: dict[str, TagConfig] = {}
    skipped_devices: list[NamedEntry] = []
    for device in companion.devices:
        if not device.id or _is_pattern(device.id) or len(tags) == MAX_TAGS:
            skipped_devices.append(device)
        elif not any(_matches_device(rule, device) for rule in companion.exclude_devices):
            tag = TagConfig(irk=device.id[4:]) if is_raw_irk_id(device.id) else TagConfig(device.id)
            default_name = f"phone {len(tags) + 1}" if tag.irk else device.id
            name = default_name if not device.name or _is_pattern(device.name) else device.name
            name = _to_topic_level(name) or default_name
            name = f"{name} {len(tags) + 1}" if name in tags else name
            if error := next(validate_tags(tags | {name: tag}), None):
                notes.append(f"device {name}: left out; {error}")
            else:
                tags[name] = tag
    if skipped_devices:
        labels = ", ".join(device.id or f"name {device.name}" for device in skipped_devices)
        notes.append(f"devices {labels}: {_NAME_TAGS_REMEDY}")
    return {name: {"irk": t.irk} if t.irk else {"id": t.id or ""} for name, t in tags.items()}


def _is_pattern(text: str) -> bool:
    return bool(set(text) & set("*?["))


def _matches_device(rule: NamedEntry, device: NamedEntry) -> bool:
    """Return whether the id or name pattern of `rule` matches `device`."""
    pairs = (device.id, rule.id), (device.name, rule.name)
    return any(text and fnmatchcase(text.lower(), pattern.lower()) for text, pattern in pairs)


def _to_topic_level(name: str) -> str:
    """Return `name` without the characters that MQTT reserves: `S23+` becomes `S23 Plus`."""
    return " ".join(re.sub("[/#]", " ", name.replace("+", " Plus ")).lstrip("$ ").split())


def describe_tracked_devices(settings: Settings) -> str:
    """Return a sentence on which devices are tracked under `settings`."""
    if settings.track_unlisted:
        return "blepos follows every device that it receives."
    if settings.track_fixed:
        return "Until a tag is named, blepos follows each device in the home that has a lasting id."
    if not settings.names:
        return "blepos follows no device until you name a tag."
    return "blepos follows only the named tags."
