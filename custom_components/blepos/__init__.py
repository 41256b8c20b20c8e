"""Forwards Bluetooth advertisements and motion to blepos over MQTT, and serves a dashboard card."""

from typing import NamedTuple

from homeassistant.components import mqtt
from homeassistant.config_entries import ConfigEntry
from homeassistant.core import HomeAssistant, callback
from homeassistant.exceptions import ConfigEntryNotReady
from homeassistant.helpers import config_validation
from homeassistant.helpers.typing import ConfigType

from .card import LAYOUT_CACHE, register_card
from .const import DOMAIN
from .forwarder import Forwarder
from .motion import MotionForwarder
from .transport import Transport

CONFIG_SCHEMA = config_validation.config_entry_only_config_schema(DOMAIN)


class RuntimeData(NamedTuple):
    forwarder: Forwarder
    motion: MotionForwarder


type BleposConfigEntry = ConfigEntry[RuntimeData]


async def async_setup(hass: HomeAssistant, _config: ConfigType) -> bool:
    await register_card(hass)
    return True


async def async_setup_entry(hass: HomeAssistant, entry: BleposConfigEntry) -> bool:
    if not await mqtt.async_wait_for_mqtt_client(hass):
        raise ConfigEntryNotReady("The MQTT integration is not running")
    transport, layout_cache = Transport(hass, entry), hass.data[LAYOUT_CACHE]
    motion = MotionForwarder(transport)

    @callback
    def handle_service_status(message: mqtt.ReceiveMessage) -> None:
        if message.payload == b"online":
            motion.publish_all_states()
            layout_cache.request_layouts()

    entry.runtime_data = RuntimeData(Forwarder(transport), motion)
    await layout_cache.add_transport(transport)
    await entry.runtime_data.forwarder.start()
    motion.start()
    entry.async_on_unload(
        await mqtt.async_subscribe(
            hass, f"{transport.prefix}/status", handle_service_status, 0, None
        )
    )
    return True


async def async_unload_entry(hass: HomeAssistant, entry: BleposConfigEntry) -> bool:
    await entry.runtime_data.forwarder.stop()
    return True
