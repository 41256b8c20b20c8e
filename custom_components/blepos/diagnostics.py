"""The diagnostics download. It has counts and states only: no keys, addresses, names or areas."""

from typing import Any

from homeassistant.components import mqtt
from homeassistant.core import HomeAssistant

from . import BleposConfigEntry
from .card import LAYOUT_CACHE
from .scanners import get_scanner_diagnostics


async def async_get_config_entry_diagnostics(
    hass: HomeAssistant, entry: BleposConfigEntry
) -> dict[str, Any]:
    """Return the state of the forwarders of `entry`."""
    return {
        "broker_connected": mqtt.is_connected(hass),
        "scanners": get_scanner_diagnostics(hass),
        "forwarding": entry.runtime_data.forwarder.get_diagnostics(),
        "motion_sensor_count": len(entry.runtime_data.motion.published_states),
        "layout_received": entry.data["prefix"] in hass.data[LAYOUT_CACHE].layouts,
    }
