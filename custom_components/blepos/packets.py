"""Parsers for the iBeacon id and the battery state in advertisements."""

import struct
from uuid import UUID

from homeassistant.components.bluetooth import BluetoothServiceInfoBleak

_APPLE_COMPANY_ID = 0x004C
_BATTERY_SERVICE_UUID, _BTHOME_SERVICE_UUID, _EDDYSTONE_SERVICE_UUID = (
    f"0000{short}-0000-1000-8000-00805f9b34fb" for short in ("180f", "fcd2", "feaa")
)


def parse_ibeacon_id(packet: BluetoothServiceInfoBleak) -> str | None:
    data = packet.manufacturer_data.get(_APPLE_COMPANY_ID, b"")
    if len(data) < 22 or data[:2] != b"\x02\x15":
        return None
    uuid, major, minor = struct.unpack_from(">16sHH", data, 2)
    return f"iBeacon:{UUID(bytes=uuid)}-{major}-{minor}"


def parse_battery(packet: BluetoothServiceInfoBleak) -> dict[str, int]:
    """Return {"battery": percent} or {"millivolts": value}, or {} if `packet` has neither."""
    data = packet.service_data
    percent = data.get(_BATTERY_SERVICE_UUID) or _parse_bthome_battery(
        data.get(_BTHOME_SERVICE_UUID, b"")
    )
    if len(percent) == 1 and percent[0] <= 100:
        return {"battery": percent[0]}
    frame = data.get(_EDDYSTONE_SERVICE_UUID, b"")
    if len(frame) >= 4 and frame[:2] == b"\x20\x00" and any(frame[2:4]):  # unencrypted TLM
        return {"millivolts": int.from_bytes(frame[2:4])}
    return {}


def _parse_bthome_battery(data: bytes) -> bytes:
    """Return the battery byte of the BTHome payload `data`, or b"" if it has none.

    Objects are ordered by id: the packet number (0), then the battery (1).
    """
    if not data or data[0] >> 5 != 2 or data[0] & 1:  # not version 2, or encrypted
        return b""
    objects = data[7:] if data[0] & 2 else data[1:]  # skip the optional MAC address
    objects = objects[2:] if objects[:1] == b"\x00" else objects
    return objects[1:2] if objects[:1] == b"\x01" else b""
