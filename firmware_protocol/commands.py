"""What the host writes to the UART: AT commands, and broadcasts to the anchors."""

import re
import struct
from typing import NamedTuple, Self

from firmware_protocol.messages import Mode

COORDINATOR_EUI = "000D6F000E286A5D"  # compiled into every anchor
MAX_BROADCASTS, BROADCAST_WINDOW_S = 8, 8.0

_COMMAND = struct.Struct("<4sQ")
_ANNOUNCEMENT = re.compile(r"AT\+BCASTB:([0-9A-F]{2}),[0-9A-F]{2}", re.IGNORECASE)
_MAX_LINE_BYTES = 256


class AtCommand(NamedTuple):
    """A command line addressed to the coordinator."""

    text: str

    def encode(self) -> bytes:
        return self.text.encode("ascii") + b"\r"

    @property
    def announced_bytes(self) -> int:
        """The length of the broadcast that this line announces, or 0."""
        match = _ANNOUNCEMENT.fullmatch(self.text)
        return int(match[1], 16) if match else 0


class Command(NamedTuple):
    """A command to all anchors. Write `BROADCAST`, await `READY`, write this, await `OK`."""

    name: str
    argument: int = 0

    def encode(self) -> bytes:
        return _COMMAND.pack(self.name.encode("latin-1") + b"\n", self.argument)

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        """Decode `payload` as an anchor does, without checking its length."""
        name, argument = _COMMAND.unpack_from(payload.ljust(_COMMAND.size, b"\0"))
        return cls(name.decode("latin-1").removesuffix("\n"), argument)


BROADCAST = AtCommand(f"AT+BCASTB:{_COMMAND.size:02X},00")
ASK_EUI = AtCommand("ATS04?")
ASK_NETWORK = AtCommand("AT+N")

FILTER_ON = Command("BFE")
FILTER_OFF = Command("BFD")
RESET_CLOCK = Command("BTR")


def filter_address(address: int) -> Command:
    """Return the command that restricts reports to `address` (with its type) while filtering."""
    return Command("BFA", address)


def set_mode(mode: Mode) -> Command:
    """Return the command that switches the anchors to `mode`."""
    return Command("BSP" if mode == Mode.SELF else "BRP")


class CommandDecoder:
    """Decodes the host's stream as a coordinator does, regardless of how it is chunked."""

    def __init__(self) -> None:
        self._pending = b""
        self._awaited_bytes = 0

    def feed(self, data: bytes) -> list[AtCommand | Command]:
        """Return the commands that `data` completes."""
        self._pending += data
        commands: list[AtCommand | Command] = []
        while len(self._pending) >= self._awaited_bytes:
            if size := self._awaited_bytes:
                commands.append(Command.decode(self._pending[:size]))
                self._pending, self._awaited_bytes = self._pending[size:], 0
            elif b"\r" in self._pending:
                line, _, self._pending = self._pending.partition(b"\r")
                if text := line[-_MAX_LINE_BYTES:].decode("latin-1").strip():
                    commands.append(command := AtCommand(text))
                    self._awaited_bytes = command.announced_bytes
            else:
                self._pending = self._pending[-_MAX_LINE_BYTES:]
                break
        return commands
