"""Each scanner's name, area and liveness."""

from typing import TypedDict

from homeassistant.components import bluetooth
from homeassistant.core import HomeAssistant
from homeassistant.helpers import area_registry, device_registry, floor_registry

# A proxy that loses power stays registered for a minute or more. The outage is detected sooner if
# at least this many devices stop being received together, which one departing tag cannot explain.
_MIN_DEVICES_FOR_OUTAGE, _INACTIVITY_TIMEOUT_S = 4, 10.0
_UNREGISTERED_AFTER_S = 150.0  # a proxy still registered after this is idle, not offline


class Scanner(TypedDict):
    id: str
    name: str
    area: str | None
    floor: str | None
    level: int | None  # the level of its floor
    alive: bool


def get_current_scanners(hass: HomeAssistant) -> dict[str, Scanner]:
    return {s.source: _describe_scanner(hass, s) for s in bluetooth.async_current_scanners(hass)}


def get_scanner_diagnostics(hass: HomeAssistant) -> list[dict[str, object]]:
    """Return the type and state of each scanner, without its address, name or area."""
    return [
        {
            "type": type(scanner).__name__,
            "alive": _is_alive(scanner),
            "has_area": _describe_scanner(hass, scanner)["area"] is not None,
            "mode": scanner.current_mode and scanner.current_mode.value,
            "device_count": len([*scanner.discovered_addresses]),
            "last_detection_age_s": round(scanner.time_since_last_detection(), 1),
        }
        for scanner in bluetooth.async_current_scanners(hass)
    ]


def _describe_scanner(hass: HomeAssistant, scanner: bluetooth.BaseHaScanner) -> Scanner:
    devices = _get_scanner_devices(hass, scanner.source)
    names = [*(device.name_by_user for device in devices), *(device.name for device in devices)]
    area_id = next((device.area_id for device in devices if device.area_id), "")
    area = area_registry.async_get(hass).async_get_area(area_id)
    floor = floor_registry.async_get(hass).async_get_floor((area and area.floor_id) or "")
    return Scanner(
        id=scanner.source,
        name=next(filter(None, names), scanner.name),
        area=area.name if area else None,
        floor=floor.name if floor else None,
        level=floor.level if floor else None,
        alive=_is_alive(scanner),
    )


def _get_scanner_devices(hass: HomeAssistant, source: str) -> list[device_registry.BaseDeviceEntry]:
    """Return the registry devices of the scanner `source`, with the proxy's own device first.

    Its Bluetooth device holds only a one-time copy of the area.
    """
    registry = device_registry.async_get(hass)
    entry = hass.config_entries.async_entry_for_domain_unique_id(bluetooth.DOMAIN, source)
    bluetooth_devices = (
        device_registry.async_entries_for_config_entry(registry, entry.entry_id) if entry else []
    )
    proxies = [registry.async_get(device.via_device_id or "") for device in bluetooth_devices]
    return [*filter(None, proxies), *bluetooth_devices]


def _is_alive(scanner: bluetooth.BaseHaScanner) -> bool:
    """Return whether `scanner` appears to be receiving."""
    if not isinstance(scanner, bluetooth.BaseHaRemoteScanner):
        return scanner.scanning
    # A remote scanner's `scanning` is also false when no device is advertising, so it is not used.
    if not _INACTIVITY_TIMEOUT_S < scanner.time_since_last_detection() < _UNREGISTERED_AFTER_S:
        return True
    times = scanner.discovered_device_timestamps.values()
    last_detection_time = max(times, default=0.0)
    return (
        sum(last_detection_time - time < _INACTIVITY_TIMEOUT_S for time in times)
        < _MIN_DEVICES_FOR_OUTAGE
    )
