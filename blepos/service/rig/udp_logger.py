"""Serves the original PC logger's unauthenticated UDP protocol, on the configured address only."""

import asyncio
import ipaddress
import socket
from collections import Counter
from typing import Any, NoReturn
from urllib.parse import urlsplit

import firmware_protocol as wire
from blepos.async_utils import wait_for_first
from blepos.errors import InputError
from blepos.logs import FaultState
from blepos.receivers.inputs import DecodedInput
from blepos.service.component import Component
from blepos.service.rig.anchor_settings import KNOWN_COMMANDS
from blepos.service.rig.command_channel import CommandError
from blepos.service.rig.coordinator import Coordinator
from firmware_protocol.logger import DEBUG, SUBSCRIBE, decode_datagram, encode_datagram

MAX_SUBSCRIBERS = 8
MAX_QUEUED_COMMANDS = 8

_READ_BYTES = 64  # exceeds every valid length, so truncation cannot make a datagram valid
_BIND_RETRY_DELAY_S = 1.0


class UdpLogger(Component):
    """Forwards rig messages to UDP subscribers, and their commands to the anchors."""

    component_name = "logger"

    def __init__(self, listen: str, coordinators: list[Coordinator], dropped: Counter[str]) -> None:
        if not coordinators:
            raise InputError("logger: it passes on what a rig sends; add a [[serial]] port")
        self._listen_address, self._coordinators, self._dropped = listen, coordinators, dropped
        self._family, self._address = _parse_listen_address(listen)
        self._subscribers: set[Any] = set()  # the logger subscribes once, so these never expire
        self._commands = asyncio.Queue[wire.Command](MAX_QUEUED_COMMANDS)
        self._bind_fault = FaultState("waiting for the logger's address")

    def get_failure_cause(self) -> str | None:
        return self._bind_fault.cause

    async def run(self) -> None:
        await wait_for_first(self._receive_datagrams(), self._broadcast_commands())

    async def _receive_datagrams(self) -> NoReturn:
        self._socket = socket.socket(self._family, socket.SOCK_DGRAM)
        with self._socket:
            self._socket.setblocking(False)
            await self._bind_with_retry()
            while True:
                self._handle_datagram(
                    *await asyncio.get_running_loop().sock_recvfrom(self._socket, _READ_BYTES)
                )
                await asyncio.sleep(0)  # during a flood, sock_recvfrom would never yield

    async def _broadcast_commands(self) -> NoReturn:
        fault = FaultState("a command from the logger was not sent")
        while True:
            command = await self._commands.get()
            for coordinator in self._coordinators:
                try:
                    await coordinator.settings.apply_commands(command)
                except CommandError as error:
                    self._dropped["unsent_commands"] += 1
                    fault.report_fault(str(error))

    def handle_input(self, decoded: DecodedInput) -> None:
        for message in decoded.messages if self._subscribers else ():
            if isinstance(message, wire.Report | wire.Heartbeat):
                datagram = encode_datagram(message)
                for subscriber in self._subscribers:
                    try:
                        self._socket.sendto(datagram, subscriber)
                    except OSError:
                        self._dropped["unsent_datagrams"] += 1

    async def _bind_with_retry(self) -> None:
        """Bind the socket, retrying because the address may not be assigned yet at boot."""
        while True:
            try:
                self._socket.bind(self._address)
                return self._bind_fault.clear()
            except OSError as error:
                self._bind_fault.report_fault(
                    f"{self._listen_address}: {error.strerror}; check logger.listen"
                )
                await asyncio.sleep(_BIND_RETRY_DELAY_S)

    def _handle_datagram(self, datagram: bytes, sender: Any) -> None:
        command = decode_datagram(datagram)
        if not isinstance(command, wire.Command):
            self._dropped["bad_datagram"] += 1
        elif command.name == SUBSCRIBE.name:
            if sender in self._subscribers or len(self._subscribers) < MAX_SUBSCRIBERS:
                self._subscribers.add(sender)
            else:
                self._dropped["too_many_subscribers"] += 1
        elif command.name in KNOWN_COMMANDS:
            try:
                self._commands.put_nowait(command)
            except asyncio.QueueFull:
                self._dropped["frequent_request"] += 1
        elif command.name != DEBUG.name:  # anchors ignore DEBUG, so it is not broadcast
            self._dropped["bad_datagram"] += 1


def _parse_listen_address(listen: str) -> tuple[socket.AddressFamily, tuple[str, int]]:
    try:
        url = urlsplit(f"//{listen}")
        host = (url.hostname or "").replace("localhost", "127.0.0.1")
        if (address := ipaddress.ip_address(host)).is_multicast or not url.port:
            raise ValueError
    except ValueError:
        raise InputError(
            f"logger.listen: {listen!r} is not an IP address of this machine and a port; "
            'write it like "192.168.1.5:50000"'
        ) from None
    return socket.AF_INET if address.version == 4 else socket.AF_INET6, (host, url.port)
