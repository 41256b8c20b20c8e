"""Stores and enforces the desired mode and address filter of one coordinator's anchors."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

import firmware_protocol as wire
from blepos.core.ids import format_address
from blepos.logs import FaultState
from blepos.service.rig.command_channel import CommandChannel, CommandError
from blepos.service.rig.configuration_drift import ConfigurationDriftDetector
from firmware_protocol import Command, Mode, commands

MODE_CHANGE_S = 4.0  # the anchors' radios restart, and drop commands during that time
SEARCH_TIMEOUT_S = 10.0

_INITIAL_SEARCH_TIMEOUT_S = 1.0
_RETRY_DELAY_S = 10.0
_SETTLING_S = 1.0  # reports sent before a command are still in transit
_MODE_BY_COMMAND = {commands.set_mode(mode).name: mode for mode in Mode}
_FILTER_ADDRESS = commands.filter_address(0).name
_FILTER_STATE_BY_COMMAND = {commands.FILTER_ON.name: True, commands.FILTER_OFF.name: False}

KNOWN_COMMANDS = {
    *_MODE_BY_COMMAND,
    *_FILTER_STATE_BY_COMMAND,
    _FILTER_ADDRESS,
    commands.RESET_CLOCK.name,
}


class FilterTarget(NamedTuple):
    """The tag to filter for. Anchors also match the address type, which users rarely know."""

    id: str
    address: int | None = None  # including the address type
    display_name: str = ""  # as the user entered it


class _AddressSearch:
    """Determines the address type of tag `id` from received reports."""

    def __init__(self, id: str) -> None:
        self.address: int | None = None
        self.found = asyncio.Event()
        self._id = id

    def handle_messages(self, messages: Sequence[wire.Message]) -> None:
        for message in messages:
            if type(message) is wire.Report and format_address(message.address) == self._id:
                if message.address == self.address:  # require two, since noise can corrupt the type
                    self.found.set()
                elif not self.found.is_set():
                    self.address = message.address

    async def wait_for_address(self, timeout_s: float) -> int | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.found.wait()
        return self.address if self.found.is_set() else None


class AnchorSettings:
    """The anchors' desired state. They lose it at a reboot and never acknowledge commands."""

    def __init__(
        self, command_channel: CommandChannel, mode: Mode | None, target: FilterTarget | None
    ) -> None:
        self.mode = mode  # None leaves the mode unchanged
        self.drift_detector = ConfigurationDriftDetector()
        self._command_channel, self._target, self._is_filtering = (
            command_channel,
            target,
            target is not None,
        )
        self._search = _AddressSearch(target.id) if target and target.address is None else None
        self._lock, self._resync_requested = asyncio.Lock(), asyncio.Event()
        self._clock_reset_s: float | None = None
        self._settled_s = math.inf

    @property
    def filtered_tag(self) -> str | None:
        return self._target.id if self._is_filtering and self._target else None

    async def apply_commands(self, *command_list: Command) -> None:
        """Broadcast `command_list`, and enforce the resulting state from now on."""
        async with self._lock:
            await self._send_and_store_commands(*command_list)

    async def set_filter(self, target: FilterTarget) -> None:
        """Enable the filter for `target`, after searching for its address type if unknown."""
        async with self._lock:
            address = (
                target.address if target.address is not None else await self._find_address(target)
            )
            await self._send_and_store_commands(
                commands.filter_address(address), commands.FILTER_ON
            )

    async def enforce_settings(self, port: str, interval_s: float) -> NoReturn:
        """Broadcast all settings now, every `interval_s`, and at any configuration drift."""
        fault = FaultState("the anchors cannot be set up; positioning goes on without that")
        while True:
            try:
                async with self._lock:
                    self._resync_requested.clear()
                    await self._send_commands(*self._build_sync_commands())
            except CommandError as error:
                fault.report_fault(f"{port}: {error}")
                await asyncio.sleep(_RETRY_DELAY_S)
                continue
            fault.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(interval_s):
                    await self._resync_requested.wait()

    def handle_messages(self, messages: Sequence[wire.Message]) -> None:
        """Request a resync if `messages` end the address search or show configuration drift."""
        if search := self._search:
            search.handle_messages(messages)
            if search.found.is_set() and self._target and not self._lock.locked():
                self._target, self._search = self._target._replace(address=search.address), None
                self._resync_requested.set()
        now_s = time.monotonic()
        filter_address = self._target.address if self._is_filtering and self._target else None
        clock_s = None if self._clock_reset_s is None else now_s - self._clock_reset_s
        drifted_senders = self.drift_detector.detect_drift(
            messages, now_s, self.mode, filter_address, clock_s
        )
        is_settled = now_s > self._settled_s and not (
            self._lock.locked() or self._resync_requested.is_set()
        )
        if drifted_senders and is_settled and self.drift_detector.register_attempt(drifted_senders):
            self._resync_requested.set()

    def _build_sync_commands(self) -> list[Command]:
        command_list = [] if self.mode is None else [commands.set_mode(self.mode)]
        if self._search or not self._is_filtering:  # a previous run's filter would hide tags
            command_list.append(commands.FILTER_OFF)
        elif self._target and self._target.address is not None:
            command_list += [commands.filter_address(self._target.address), commands.FILTER_ON]
        return [*command_list, commands.RESET_CLOCK]

    async def _find_address(self, target: FilterTarget) -> int:
        previous_search, self._search = self._search, (search := _AddressSearch(target.id))
        try:
            if (address := await search.wait_for_address(_INITIAL_SEARCH_TIMEOUT_S)) is None:
                await self._send_commands(commands.FILTER_OFF)
                address = await search.wait_for_address(SEARCH_TIMEOUT_S)
        finally:
            self._search = previous_search
        if address is None:
            self._resync_requested.set()  # restores the previous filter
            raise CommandError(
                f"{target.display_name} was not heard in {SEARCH_TIMEOUT_S:g} s with the "
                "filter off; switch it "
                "on near an anchor in remote mode, or give its address's type as a 13th digit, in "
                "front"
            )
        return address

    async def _send_and_store_commands(self, *command_list: Command) -> None:
        for command in command_list:
            await self._send_commands(command)
            self.mode = _MODE_BY_COMMAND.get(command.name, self.mode)
            if command.name == _FILTER_ADDRESS:
                self._target = FilterTarget(format_address(command.argument), command.argument)
                self._is_filtering, self._search = self._is_filtering and not self._search, None
            elif command.name in _FILTER_STATE_BY_COMMAND:
                self._is_filtering, self._search = _FILTER_STATE_BY_COMMAND[command.name], None

    async def _send_commands(self, *command_list: Command) -> None:
        for command in command_list:
            await self._command_channel.broadcast_command(command)
            if command.name == commands.RESET_CLOCK.name:
                self._clock_reset_s = time.monotonic()
            elif command.name in _MODE_BY_COMMAND:
                await asyncio.sleep(MODE_CHANGE_S)
            self._settled_s = time.monotonic() + _SETTLING_S
