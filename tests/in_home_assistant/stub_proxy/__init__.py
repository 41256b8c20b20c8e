"""A stub of an ESPHome proxy with a light, which registers its scanner as ESPHome does."""

from homeassistant.components import bluetooth
from homeassistant.helpers import device_registry


async def async_setup_entry(hass, entry):
    device = device_registry.async_get(hass).async_get_or_create(
        config_entry_id=entry.entry_id,
        identifiers={("stub_proxy", entry.data["address"])},
        name=entry.title,
        suggested_area=entry.data["area"],
    )
    entry.runtime_data = scanner = bluetooth.BaseHaRemoteScanner(entry.data["address"], entry.title)
    entry.async_on_unload(scanner.async_setup())
    entry.async_on_unload(
        bluetooth.async_register_scanner(
            hass, scanner, 0, "stub_proxy", "ESP32", entry.entry_id, device.id
        )
    )
    await hass.config_entries.async_forward_entry_setups(entry, ["light"])
    return True


async def async_unload_entry(hass, entry):
    return await hass.config_entries.async_unload_platforms(entry, ["light"])
