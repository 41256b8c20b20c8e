"""Encodes messages as the coordinator's UART output."""

from firmware_protocol.messages import READY, Message, Packet, Prompt, pack


def encode(message: Message, hop: tuple[int, int] | None = None) -> bytes:
    """Return the frame of `message`. `hop` is the optional ZigBee link (RSSI, LQI) suffix."""
    if isinstance(message, Prompt):
        text = message.text.encode("ascii")
        return text if message == READY else b"\r\n%s\r\n" % text
    if not isinstance(message, Packet):
        message = Packet(f"UCAST:{message.sender}", pack(message))
    header, payload = message.header.encode("ascii"), message.payload
    separator = b":" if header.startswith(b"RX:") else b"="
    suffix = b",%d,%02X" % hop if hop else b""
    return b"\r\n%s,%02X%s%s%s\r\n" % (header, len(payload), separator, payload, suffix)
