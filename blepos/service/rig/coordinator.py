"""Manages one coordinator: keeps its port open, forwards its data and configures its anchors."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import NoReturn

import structlog

import firmware_protocol as wire
from blepos.async_utils import wait_for_first
from blepos.logs import FaultState
from blepos.receivers.inputs import DecodedInput
from blepos.receivers.rig.diagnostics import (
    SATURATION_REMEDY,
    UART_BYTES_PER_S,
    UART_SATURATION_LOAD,
)
from blepos.receivers.rig.receiver import SerialReceiver
from blepos.service.rig.anchor_settings import AnchorSettings, FilterTarget
from blepos.service.rig.command_channel import CommandChannel, CommandError
from blepos.service.rig.port import Port, PortError, PortInUseError
from blepos.service.rig.shared_port import SharedPort
from blepos.service.topics import PortHealth

INACTIVITY_TIMEOUT_S = 20.0  # a healthy rig can pause for 9 s

_REOPEN_DELAY_S = 0.5
_INACTIVITY_CHECK_INTERVAL_S = 5.0

log = structlog.get_logger()


class Coordinator:
    """The connection to one coordinator. `decode_data` receives and decodes each read.

    The service sets `share_port`. Without it, a port that the service holds is accessed through the
    service. If `passive` is true, the anchors are not configured. If `retry` is false, `run` raises
    PortError instead of reopening the port.
    """

    def __init__(
        self,
        config: SerialReceiver,
        target: FilterTarget | None,
        decode_data: Callable[[bytes], DecodedInput],
        *,
        passive: bool = False,
        retry: bool = True,
    ) -> None:
        self.path = config.port
        self.port: Port | SharedPort | None = None
        self.opened = asyncio.Event()
        self.on_input: list[Callable[[DecodedInput], None]] = []
        self.on_change: list[Callable[[bool], None]] = []  # called with whether the port is open
        self.share_port: Callable[[os.stat_result], Coroutine[None, None, NoReturn]] | None = None
        self.command_channel = CommandChannel(self._write_data)
        mode = wire.Mode[config.mode.upper()] if config.mode else None
        self.settings = AnchorSettings(self.command_channel, mode, target)
        self._sync_interval_s, self._decode_data = config.sync_every_s, decode_data
        self._passive, self._retry = passive, retry
        self._byte_count = self._report_count = 0
        self._last_activity_s = 0.0
        self._uart_load_fault = FaultState("the UART is nearly full, so reports are being lost")
        self._inactivity_fault = FaultState(
            "the port is silent, so it is being closed and opened again"
        )

    async def run(self) -> NoReturn:
        port_fault = FaultState("waiting for the serial port")
        while True:
            try:
                with closing(await self._open_port()) as port:
                    if self._retry:
                        log.info("serial port open", port=self.path)
                    port_fault.clear()
                    await self._run_port(port)
            except PortError as error:
                if not self._retry:
                    raise
                port_fault.report_fault(str(error))
            await asyncio.sleep(_REOPEN_DELAY_S)

    def measure_health(self, elapsed_s: float) -> PortHealth:
        """Return the port's health over the last `elapsed_s`, and reset the counters."""
        uart_load, reports_per_s = (
            self._byte_count / UART_BYTES_PER_S / elapsed_s,
            self._report_count / elapsed_s,
        )
        self._byte_count = self._report_count = 0
        if uart_load > UART_SATURATION_LOAD:
            self._uart_load_fault.report_fault(f"{self.path}: {SATURATION_REMEDY}")
        elif uart_load < UART_SATURATION_LOAD / 2:
            self._uart_load_fault.clear()
        is_responsive = self.command_channel.is_responsive if self.port else None
        return PortHealth(
            self.path, bool(self.port), round(reports_per_s, 1), round(uart_load, 2), is_responsive
        )

    async def _open_port(self) -> Port | SharedPort:
        try:
            return Port(self.path)
        except PortInUseError:
            if self.share_port or not (shared_port := await SharedPort.connect(self.path)):
                raise
            return shared_port

    async def _run_port(self, port: Port | SharedPort) -> None:
        coroutines = [port.read_forever(self._on_data)]
        if isinstance(port, Port):  # the service maintains a shared port
            coroutines.append(self._reopen_when_inactive(port))
            if not self._passive:
                coroutines.append(self.settings.enforce_settings(self.path, self._sync_interval_s))
            if self.share_port:
                coroutines.append(self.share_port(port.device))
        self.port = port
        self.opened.set()
        self._notify_port_change(is_open=True)
        try:
            await wait_for_first(*coroutines)
        except PortError:
            self._notify_port_change(is_open=False)
            raise
        finally:
            self.port = None
            self.opened.clear()

    def _notify_port_change(self, is_open: bool) -> None:
        for listener in self.on_change:
            listener(is_open)

    async def _reopen_when_inactive(self, port: Port) -> NoReturn:
        self._last_activity_s = time.monotonic()
        while True:
            await asyncio.sleep(_INACTIVITY_CHECK_INTERVAL_S)
            if time.monotonic() - self._last_activity_s < INACTIVITY_TIMEOUT_S:
                self._inactivity_fault.clear()
            else:
                self._inactivity_fault.report_fault(
                    f"{self.path}: no anchor is reporting; run `blepos doctor`"
                )
                port.reopen()

    def _write_data(self, data: bytes) -> None:
        if not isinstance(self.port, Port):
            raise CommandError("the port is not open; plug the coordinator in")
        self.port.write(data)

    def _on_data(self, data: bytes) -> None:
        decoded = self._decode_data(data)
        self._byte_count += len(data)
        self._report_count += len(decoded.reports)
        if len(decoded.messages) > len(decoded.reports):
            for message in decoded.messages:
                if type(message) is wire.Prompt:
                    self.command_channel.handle_prompt(message)
        if decoded.reports or decoded.liveness_signals:
            self._last_activity_s = time.monotonic()
            self.settings.handle_messages(decoded.messages)
        for listener in self.on_input:
            listener(decoded)
