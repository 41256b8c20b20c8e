"""Reads the scanners' own records, which include the packets that reach no callback.

Home Assistant discards a packet that has only Apple data, unless it is of one of five types, before
its callbacks and its history. Most of an iPhone's packets are of other types.
"""

from collections.abc import Container, Iterator

from bleak.backends.scanner import AdvertisementData
from homeassistant.components import bluetooth
from homeassistant.components.bluetooth import BluetoothServiceInfoBleak as Packet
from homeassistant.core import HomeAssistant

POLL_INTERVAL_S = 0.25  # a record holds only the latest packet of its address
MAX_RECORD_AGE_S = 2.0  # an older record was restored from storage, or predates the polling
SAMPLE_INTERVAL_S, SAMPLE_TTL_S = 5.0, 60.0


class ScannerPoller:
    """Finds the records that changed since the previous poll."""

    def __init__(self, hass: HomeAssistant) -> None:
        self.samples: dict[str, Packet] = {}  # a recent packet of each address
        self._hass = hass
        # The records at the previous poll, by scanner and address.
        self._timestamps: dict[str, dict[str, float]] = {}
        self._advertisements: dict[str, dict[str, AdvertisementData]] = {}
        self._delivered_packets: dict[tuple[str, str], Packet] = {}  # by scanner and address

    def mark_delivered(self, packet: Packet) -> None:
        """Exclude `packet`, which a callback has delivered, from the next poll."""
        self._delivered_packets[packet.source, packet.address] = packet

    def poll_packets(self, subscribed_addresses: Container[str]) -> list[Packet]:
        """Return the new packets that no callback has delivered.

        An address outside `subscribed_addresses` gives one packet per SAMPLE_INTERVAL_S at most.
        """
        now, packets = bluetooth.MONOTONIC_TIME(), []
        for scanner in bluetooth.async_current_scanners(self._hass):
            for address, time in self._find_changed_records(scanner, now):
                sample = self.samples.get(address)
                is_sample_due = not sample or time - sample.time >= SAMPLE_INTERVAL_S
                if (is_sample_due or address in subscribed_addresses) and (
                    record := scanner.get_discovered_device_advertisement_data(address)
                ):
                    packet = self.samples[address] = Packet.from_device_and_advertisement_data(
                        *record, scanner.source, time, scanner.connectable
                    )
                    delivered = self._delivered_packets.get((scanner.source, address))
                    if not delivered or (
                        delivered.time != time and delivered.advertisement is not record[1]
                    ):
                        packets.append(packet)
        self._delivered_packets.clear()
        return packets

    def reset_records(self) -> None:
        """Discard the previous poll's records, while polling is suspended."""
        self._timestamps, self._advertisements, self._delivered_packets = {}, {}, {}

    def expire_samples(self) -> None:
        """Discard the samples that are older than SAMPLE_TTL_S."""
        min_time = bluetooth.MONOTONIC_TIME() - SAMPLE_TTL_S
        self.samples = {a: packet for a, packet in self.samples.items() if packet.time > min_time}

    def _find_changed_records(
        self, scanner: bluetooth.BaseHaScanner, now: float
    ) -> Iterator[tuple[str, float]]:
        """Yield the address and monotonic time of each record of `scanner` that has changed."""
        if isinstance(scanner, bluetooth.BaseHaRemoteScanner):
            previous_timestamps = self._timestamps.get(scanner.source, {})
            timestamps = self._timestamps[scanner.source] = scanner.discovered_device_timestamps
            for address, time in timestamps.items() - previous_timestamps.items():
                if now - time <= MAX_RECORD_AGE_S:
                    yield address, time
            return
        # A local adapter has no timestamps, but each packet replaces the advertisement object.
        records = scanner.discovered_devices_and_advertisement_data
        advertisements = {address: record[1] for address, record in records.items()}
        previous_advertisements = self._advertisements.get(scanner.source, advertisements)
        self._advertisements[scanner.source] = advertisements
        for address, advertisement in advertisements.items():
            if advertisement is not previous_advertisements.get(address):
                yield address, now
