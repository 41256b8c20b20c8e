"""The simulated coordinator's responses to the host's commands."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator

from firmware_protocol import READY, Command, Prompt
from firmware_protocol.commands import (
    BROADCAST_WINDOW_S,
    COORDINATOR_EUI,
    MAX_BROADCASTS,
    AtCommand,
    CommandDecoder,
)

OK = Prompt("OK")
UNKNOWN_COMMAND = Prompt("ERROR:02")
BAD_PARAMETER = Prompt("ERROR:05")
TOO_MANY_BROADCASTS = Prompt("ERROR:A1")
NOT_JOINED = Prompt("ERROR:93")
NETWORK = Prompt("+N=COO,20,3,5A17,3C9E41D07B62A8F5")
NO_NETWORK = Prompt("+N=NoPAN")

_REGISTER = re.compile(r"ATS([0-9A-F]{2})([0-9A-F])?(?:\?|=([0-9A-F]{1,16})(?::.*)?)")
_EUI_REGISTER, _PROMPT_REGISTER, _HOP_BIT = "04", "0F", 6
_HOP = (-52, 0xFF)


class Coordinator:
    def __init__(self, broadcast: Callable[[Command], None]) -> None:
        self.registers = {_EUI_REGISTER: COORDINATOR_EUI, "00": "7FEF", "12": "0C10"}
        self.hop: tuple[int, int] | None = None  # the RSSI and LQI appended to each payload
        self.has_network = True
        self._broadcast = broadcast
        self._decoder = CommandDecoder()
        self._broadcast_times_s = deque([-math.inf] * MAX_BROADCASTS, maxlen=MAX_BROADCASTS)

    def receive(self, data: bytes, now_s: float) -> Iterator[Prompt]:
        """Process the host's `data` at `now_s`, and yield the responses."""
        for command in self._decoder.feed(data):
            if isinstance(command, AtCommand):
                yield from self._handle_at_command(command)
            elif not self.has_network:
                yield NOT_JOINED
            elif now_s - self._broadcast_times_s[0] < BROADCAST_WINDOW_S:
                yield TOO_MANY_BROADCASTS
            else:
                self._broadcast_times_s.append(now_s)
                self._broadcast(command)
                yield OK

    def _handle_at_command(self, command: AtCommand) -> list[Prompt]:
        text = command.text.upper()
        if command.announced_bytes:
            return [READY]
        if text == "AT":
            return [OK]
        if text == "AT+N":
            return [NETWORK if self.has_network else NO_NETWORK, OK]
        if match := _REGISTER.fullmatch(text):
            return self._access_register(*match.groups())
        return [BAD_PARAMETER if text.startswith(("ATS", "AT+BCASTB")) else UNKNOWN_COMMAND]

    def _access_register(self, register: str, bit: str | None, value: str | None) -> list[Prompt]:
        """Read `register`, or write `value` to it. With `bit`, access only that bit."""
        content = self.registers.get(register, "0000")
        bits, shift = int(content, 16), int(bit or "0", 16)
        if value is None:
            return [Prompt(str(bits >> shift & 1) if bit else content), OK]
        if register == _EUI_REGISTER or (bit and value not in ("0", "1")):
            return [BAD_PARAMETER]
        if bit:
            value = f"{bits & ~(1 << shift) | int(value) << shift:04X}"
        self.registers[register] = value
        if register == _PROMPT_REGISTER:
            self.hop = _HOP if int(value, 16) >> _HOP_BIT & 1 else None
        return [OK]
