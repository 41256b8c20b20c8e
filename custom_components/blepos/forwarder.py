"""The MQTT protocol with blepos: five topics under `<prefix>/scanners/`, none retained.

    wanted     from blepos, every 10 s: the tracked ids, and whether to send unlisted devices
    list       to blepos, every 5 s: the scanners, and the senders of the active requests
    device     to blepos: the RSSI values of a requested device
    prands     to blepos: the random parts of new resolvable private addresses
    addresses  from blepos: the addresses that its keys generate from those random parts

The last two identify a phone without publishing its key or any unlisted device's address.
"""

import re
from collections import Counter
from datetime import timedelta
from functools import partial
from typing import Any

import probatio
from homeassistant.components import bluetooth
from homeassistant.components.bluetooth import BluetoothServiceInfoBleak as Packet
from homeassistant.core import CALLBACK_TYPE, callback
from homeassistant.helpers.event import async_call_later, async_track_time_interval

from .packets import parse_battery
from .polling import POLL_INTERVAL_S, ScannerPoller
from .scanners import Scanner, get_current_scanners
from .selection import DeviceSelection, is_resolvable, normalize_address
from .transport import Transport

LIST_INTERVAL_S = 5.0
# Packets are batched: one message per packet and scanner would be hundreds per second.
BATCH_DELAY_S, UNLISTED_BATCH_DELAY_S = 0.1, 1.0
MAX_UNLISTED_DEVICES = 300
MAX_PRANDS = 500  # the limit that blepos accepts per message

_INVALID_RSSI_DBM = -127
_ADDRESS_PATTERN = re.compile("[0-9a-f]{12}")
_REQUEST_SCHEMA = probatio.Schema(
    {"sender": str, "ids": [str], "others": bool, "has_keys": bool},
    required=True,
    extra=probatio.REMOVE_EXTRA,
)
_ADDRESSES_SCHEMA = probatio.Schema([str])


class Forwarder:
    """Subscribes to the advertisements of requested devices and publishes them in batches."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._hass = transport, transport.hass
        self._selection, self._poller = DeviceSelection(self._hass), ScannerPoller(self._hass)
        self._packet_counts = Counter[str]()  # by delivery path
        self._scanners: dict[str, Scanner] = {}
        self._subscriptions: dict[str, CALLBACK_TYPE] = {}  # unsubscribe callbacks, by address
        self._pending_packets: dict[str, list[Packet]] = {}
        self._timers: dict[str, CALLBACK_TYPE] = {}
        self._checked_addresses: set[str] = set()  # private addresses that blepos has checked

    async def start(self) -> None:
        hass, transport = self._hass, self._transport
        on_unload = transport.entry.async_on_unload
        await transport.subscribe_json("scanners/wanted", _REQUEST_SCHEMA, self._handle_request)
        await transport.subscribe_json(
            "scanners/addresses", _ADDRESSES_SCHEMA, self._handle_addresses
        )
        passive = bluetooth.BluetoothScanningMode.PASSIVE
        on_unload(
            bluetooth.async_register_callback(
                hass, self._handle_discovery, {"connectable": False}, passive
            )
        )
        for action, interval_s in (
            (self._refresh_subscriptions, LIST_INTERVAL_S),
            (self._poll_scanners, POLL_INTERVAL_S),
        ):
            on_unload(async_track_time_interval(hass, action, timedelta(seconds=interval_s)))
        self._refresh_subscriptions()

    async def stop(self) -> None:
        for cancel in [*self._subscriptions.values(), *self._timers.values()]:
            cancel()
        self._selection.requests.clear()
        self._selection.refresh_state(set())
        await self._transport.publish_json("scanners/list", self._update_scanner_list({}))

    def get_diagnostics(self) -> dict[str, object]:
        """Return counts that describe the requests and the forwarded packets."""
        selection = self._selection
        return {
            "sender_count": len(selection.requests),
            "requested_id_count": len(selection.ids),
            "includes_unlisted": selection.include_unlisted,
            "resolves_private_addresses": selection.has_keys,
            "subscribed_address_count": len(self._subscriptions),
            "packet_counts": dict(self._packet_counts),
        }

    def _handle_request(self, request: dict[str, Any]) -> None:
        if self._selection.add_request(**request):
            self._checked_addresses.clear()
            self._refresh_subscriptions()

    def _handle_addresses(self, addresses: list[str]) -> None:
        """Subscribe to the discovered devices whose addresses are among `addresses`."""
        prands, resolved_addresses = {address[:6] for address in addresses}, set(addresses)
        checked_packets = [
            p for p in self._get_discovered_packets() if normalize_address(p.address)[:6] in prands
        ]
        self._checked_addresses.update(packet.address for packet in checked_packets)
        matched_addresses = [
            packet.address
            for packet in checked_packets
            if normalize_address(packet.address) in resolved_addresses
        ]
        self._selection.confirm_addresses(matched_addresses)
        for address in matched_addresses:
            self._subscribe_to_address(address)

    @callback
    def _refresh_subscriptions(self, _: object = None) -> None:
        """Match the subscriptions to the active requests, and publish the scanner list."""
        self._poller.expire_samples()
        selection, packets = self._selection, self._get_discovered_packets()
        present_addresses = {packet.address for packet in packets}
        selection.refresh_state(present_addresses)
        requested_addresses = {
            _format_mac_address(id) for id in selection.ids if _ADDRESS_PATTERN.fullmatch(id)
        }
        requested_addresses.update(
            packet.address for packet in packets if selection.is_requested(packet)
        )
        if selection.include_unlisted:
            strongest_packets = sorted(packets, key=lambda packet: -packet.rssi)[
                :MAX_UNLISTED_DEVICES
            ]
            requested_addresses.update(packet.address for packet in strongest_packets)
        for address in self._subscriptions.keys() - requested_addresses:
            self._subscriptions.pop(address)()
        for address in requested_addresses:
            self._subscribe_to_address(address)
        self._checked_addresses &= present_addresses
        self._request_resolution(present_addresses)
        self._publish_in_background(
            "list", self._update_scanner_list(get_current_scanners(self._hass))
        )

    @callback
    def _handle_discovery(self, packet: Packet, _: bluetooth.BluetoothChange) -> None:
        """Subscribe to a newly discovered device if it is requested.

        Home Assistant calls this only for a new address or new data, after the per-address
        callbacks.
        """
        if packet.address not in self._subscriptions and self._subscribe_if_requested(packet):
            self._handle_packet(packet)

    @callback
    def _poll_scanners(self, _: object) -> None:
        """Forward the requested packets that Home Assistant passed to no callback."""
        if not self._selection.requests:
            self._poller.reset_records()
            return
        for packet in self._poller.poll_packets(self._subscriptions):
            if packet.address in self._subscriptions or self._subscribe_if_requested(packet):
                self._enqueue_packet(packet, "poll")

    def _subscribe_if_requested(self, packet: Packet) -> bool:
        """Subscribe to the address of `packet` if it is requested, and return whether it is."""
        if is_requested := self._selection.is_requested(packet):
            self._subscribe_to_address(packet.address)
        else:
            self._request_resolution({packet.address})
        return is_requested

    def _subscribe_to_address(self, address: str) -> None:
        if address not in self._subscriptions:
            register = bluetooth.async_register_advertisement_callback
            self._subscriptions[address] = register(self._hass, self._handle_packet, address)

    def _request_resolution(self, addresses: set[str]) -> None:
        """Publish the random parts of the resolvable `addresses` that blepos has not checked."""
        if self._selection.has_keys:
            prands = [
                normalize_address(a)[:6]
                for a in addresses - self._checked_addresses
                if is_resolvable(a)
            ]
            for start in range(0, len(prands), MAX_PRANDS):
                self._publish_in_background("prands", prands[start : start + MAX_PRANDS])

    @callback
    def _handle_packet(self, packet: Packet) -> None:
        self._poller.mark_delivered(packet)
        self._enqueue_packet(packet, "callback")

    def _enqueue_packet(self, packet: Packet, delivery_path: str) -> None:
        """Add `packet` to its address's batch, and schedule a flush if none is pending."""
        if packet.rssi <= _INVALID_RSSI_DBM or packet.rssi >= 0:
            return
        self._packet_counts[delivery_path] += 1
        self._pending_packets.setdefault(packet.address, []).append(packet)
        if packet.address not in self._timers:
            delay_s = (
                BATCH_DELAY_S if self._selection.is_requested(packet) else UNLISTED_BATCH_DELAY_S
            )
            flush = partial(self._flush_packets, packet.address)
            self._timers[packet.address] = async_call_later(self._hass, delay_s, flush)

    @callback
    def _flush_packets(self, address: str, _: object) -> None:
        del self._timers[address]
        packets, phone = (
            self._pending_packets.pop(address),
            self._selection.resolve_private_device(address),
        )
        latest_packet = packets[-1]
        device = {
            "address": address,
            "ids": self._selection.get_alternative_ids(latest_packet),
            "name": (phone and phone.name)
            or (latest_packet.name if latest_packet.name != address else None),
            "levels": [(packet.source, packet.rssi) for packet in packets],
        }
        self._publish_in_background("device", device | parse_battery(latest_packet))

    def _get_discovered_packets(self) -> list[Packet]:
        """Return a packet of each address in Home Assistant's history or a scanner's records."""
        history = bluetooth.async_discovered_service_info(self._hass, connectable=False)
        return [*(self._poller.samples | {packet.address: packet for packet in history}).values()]

    def _update_scanner_list(self, current_scanners_by_id: dict[str, Scanner]) -> dict[str, object]:
        """Update the known scanners and return the `list` payload.

        A disconnected proxy is unregistered by Home Assistant, and is listed as not alive.
        """
        for scanner in self._scanners.values():
            scanner["alive"] = False
        self._scanners |= current_scanners_by_id
        return {"scanners": [*self._scanners.values()], "senders": [*self._selection.requests]}

    def _publish_in_background(self, name: str, payload: object) -> None:
        self._transport.publish_in_background(f"scanners/{name}", payload)


def _format_mac_address(address: str) -> str:
    return bytes.fromhex(address).hex(":").upper()
