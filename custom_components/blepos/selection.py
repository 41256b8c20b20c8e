"""The devices that blepos has requested, and the ids by which it identifies them."""

import time
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from bluetooth_data_tools import get_cipher_for_irk, resolve_private_address
from homeassistant.components.bluetooth import BluetoothServiceInfoBleak
from homeassistant.core import HomeAssistant
from homeassistant.helpers import device_registry

from .packets import parse_ibeacon_id

REQUEST_TTL_S = 35.0  # blepos renews its request every 10 s
MAX_SENDERS = 100


class DeviceRequest(NamedTuple):
    """One sender's request for devices, valid until the monotonic time `expiry_s`."""

    ids: frozenset[str]
    include_unlisted: bool  # true while a user is choosing a tag
    has_keys: bool  # whether the sender has IRKs to resolve private addresses
    expiry_s: float


class PrivateDevice(NamedTuple):
    """A device of the Private BLE Device integration."""

    id: str  # the hash of its IRK, as blepos computes it
    name: str | None


class DeviceSelection:
    """The union of the active requests, with a cache of resolved private addresses."""

    def __init__(self, hass: HomeAssistant) -> None:
        self.requests: dict[str, DeviceRequest] = {}  # by sender: service, `doctor` or survey
        self.ids: set[str] = set()
        self.include_unlisted = self.has_keys = False
        self._hass = hass
        self._private_devices: dict[bytes, PrivateDevice] = {}  # by IRK
        self._keys_by_address: dict[str, bytes | None] = {}  # None if no IRK resolves it
        self._confirmed_addresses: set[str] = set()  # private addresses that blepos resolved

    def add_request(self, sender: str, ids: Iterable[str], others: bool, has_keys: bool) -> bool:
        """Store or renew the request of `sender`, and return whether it is new or has changed.

        The parameter names are the JSON keys of the `wanted` message.
        """
        previous_request = self.requests.get(sender)
        if not previous_request and len(self.requests) >= MAX_SENDERS:
            return False
        request = DeviceRequest(frozenset(ids), others, has_keys, time.monotonic() + REQUEST_TTL_S)
        self.requests[sender] = request
        if has_changed := not previous_request or previous_request[:-1] != request[:-1]:
            self._confirmed_addresses.clear()  # a device may no longer be listed
        return has_changed

    def confirm_addresses(self, addresses: Iterable[str]) -> None:
        self._confirmed_addresses.update(addresses)

    def refresh_state(self, present_addresses: set[str]) -> None:
        """Drop expired requests, and cached data of addresses not in `present_addresses`."""
        now_s = time.monotonic()
        self.requests = {sender: r for sender, r in self.requests.items() if r.expiry_s > now_s}
        self.ids = {id for request in self.requests.values() for id in request.ids}
        self.ids |= {id.lower() for id in self.ids}
        self.include_unlisted = any(request.include_unlisted for request in self.requests.values())
        self.has_keys = any(request.has_keys for request in self.requests.values())
        private_devices = _load_private_devices(self._hass)
        cached_addresses = (
            self._keys_by_address.keys() & present_addresses
            if private_devices.keys() == self._private_devices.keys()
            else set()
        )
        self._private_devices, self._keys_by_address = (
            private_devices,
            {address: self._keys_by_address[address] for address in cached_addresses},
        )
        self._confirmed_addresses &= present_addresses if self.has_keys else set()

    def is_requested(self, packet: BluetoothServiceInfoBleak) -> bool:
        ids = [normalize_address(packet.address), *self.get_alternative_ids(packet)]
        if beacon_id := parse_ibeacon_id(packet):  # a UUID alone matches any major and minor
            ids.append(beacon_id.removeprefix("iBeacon:").rsplit("-", 2)[0])
        return packet.address in self._confirmed_addresses or not self.ids.isdisjoint(ids)

    def get_alternative_ids(self, packet: BluetoothServiceInfoBleak) -> list[str]:
        """Return the ids of `packet` other than its address, the most reliable first."""
        private_device = self.resolve_private_device(packet.address)
        return [id for id in (private_device and private_device.id, parse_ibeacon_id(packet)) if id]

    def resolve_private_device(self, address: str) -> PrivateDevice | None:
        """Return the private device whose key resolves `address`, or None."""
        if not (self._private_devices and is_resolvable(address)):
            return None
        if address not in self._keys_by_address:
            matching_keys = (
                k
                for k in self._private_devices
                if resolve_private_address(get_cipher_for_irk(k), address)
            )
            self._keys_by_address[address] = next(matching_keys, None)
        return self._private_devices.get(self._keys_by_address[address] or b"")


def normalize_address(address: str) -> str:
    """Return `address` in blepos's format: lower case, without colons."""
    return address.replace(":", "").lower()


def is_resolvable(address: str) -> bool:
    return len(address) == 17 and address[0] in "4567"  # its top two bits are 01


def _load_private_devices(hass: HomeAssistant) -> dict[bytes, PrivateDevice]:
    """Return the devices of the Private BLE Device integration, by IRK."""
    private_devices, registry = {}, device_registry.async_get(hass)
    entries = hass.config_entries.async_entries("private_ble_device", False, False)
    for entry in entries:
        key = bytes.fromhex(entry.data["irk"])
        # Use only a user-assigned name: the default name contains part of the key.
        devices = device_registry.async_entries_for_config_entry(registry, entry.entry_id)
        name = next((device.name_by_user for device in devices), None)
        private_devices[key] = PrivateDevice(
            "irk:" + sha256(min(key, key[::-1])).hexdigest()[:12], name
        )
    return private_devices
