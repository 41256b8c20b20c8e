"""The wire protocol of the BLE positioning rig of Polak et al. (2021), with no I/O.

`Decoder` and `encode` handle the coordinator's side of the UART, `commands` the host's side, and
`logger` the PC logger's datagrams and file format.
"""

from firmware_protocol.commands import Command
from firmware_protocol.decoder import Decoder
from firmware_protocol.encoder import encode
from firmware_protocol.messages import (
    NOT_HEARD_DBM,
    READY,
    Heartbeat,
    Message,
    Mode,
    Packet,
    Prompt,
    Report,
)

__all__ = [
    "NOT_HEARD_DBM",
    "READY",
    "Command",
    "Decoder",
    "Heartbeat",
    "Message",
    "Mode",
    "Packet",
    "Prompt",
    "Report",
    "encode",
]
