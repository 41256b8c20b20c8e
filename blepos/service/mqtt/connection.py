"""A broker connection that reconnects indefinitely, dispatches messages and drains an outbox."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import NoReturn

import structlog
from paho.mqtt.client import topic_matches_sub

from blepos.async_utils import wait_for_first
from blepos.logs import FaultState, call_isolated
from blepos.service.mqtt.broker import Broker
from blepos.service.mqtt.client import Client
from blepos.service.mqtt.outbox import Outbox
from blepos.service.topics import Message, StatusTopic

Handler = Callable[[Message], None]

_RECONNECT_DELAY_S = 1.0
_MAX_UNCONFIRMED_S, _MAX_UNCONFIRMED_MESSAGES = 0.5, 200

log = structlog.get_logger()


class Connection:
    """A self-reconnecting connection to `broker`. `purpose` identifies it in the log.

    `status` is published as `online` while connected, and as `offline` by the last will.
    """

    def __init__(
        self,
        broker: Broker,
        purpose: str,
        status: StatusTopic | None = None,
        outbox: Outbox | None = None,
        dropped: Counter[str] | None = None,
    ) -> None:
        self.connection_count = 0
        self.connected = False
        self.on_change: list[Callable[[bool], None]] = []  # called before any message handler
        self.fault = FaultState("waiting for the broker")
        self._broker, self._status, self._outbox = broker, status, outbox
        self._purpose, self._dropped = purpose, dropped
        self._subscriptions: list[tuple[str, Handler]] = []
        self.get_handlers = lru_cache(maxsize=4096)(self._find_handlers)
        self._status_overwritten = asyncio.Event()
        if status:
            self.subscribe(status.topic, self._handle_status)

    def subscribe(self, pattern: str, handler: Handler) -> None:
        """Register `handler` for `pattern`. Must be called before `run`.

        A received message's `retain` is true if the broker had stored it.
        """
        self._subscriptions.append((pattern, handler))

    async def run(self) -> None:
        will = self._status.offline if self._status else None
        while True:
            try:
                async with self._broker.open_client(
                    will, self._dispatch_message, self._dropped
                ) as client:
                    await self._run_session(client)
            except OSError as error:
                self.fault.report_fault(self._broker.describe_error(error))
            self._set_connected(False)
            await asyncio.sleep(_RECONNECT_DELAY_S)

    async def _run_session(self, client: Client) -> None:
        self._set_connected(True)
        if patterns := list(dict.fromkeys(pattern for pattern, _ in self._subscriptions)):
            for pattern in await client.subscribe_patterns(patterns):
                log.warning("the broker refuses a subscription; check its ACL", topic=pattern)
        coroutines = [client.raise_on_disconnect()]
        if self._status:
            await client.publish(*self._status.online)
            coroutines.append(self._restore_online_status(self._status, client))
        log.info("broker connected", broker=self._broker.name, purpose=self._purpose)
        self.fault.clear()
        self.connection_count += 1
        if outbox := self._outbox:
            outbox.requeue_retained()
            coroutines += [_send_states(outbox, client), _send_positions(outbox, client)]
        try:
            await wait_for_first(*coroutines)
        except asyncio.CancelledError:
            if outbox:  # send the components' shutdown messages
                await asyncio.sleep(0)
                client.send_messages(*outbox.get_pending_states())
            raise

    def _set_connected(self, connected: bool) -> None:
        if connected != self.connected:
            self.connected = connected
            for listener in self.on_change:
                call_isolated(listener, connected)

    def _find_handlers(self, topic: str) -> list[Handler]:
        return [
            handler for pattern, handler in self._subscriptions if topic_matches_sub(pattern, topic)
        ]

    def _dispatch_message(self, message: Message) -> None:
        for handler in self.get_handlers(message.topic):
            call_isolated(handler, message)

    def _handle_status(self, message: Message) -> None:
        if message.payload == b"offline" and not message.retain:
            self._status_overwritten.set()

    async def _restore_online_status(self, status: StatusTopic, client: Client) -> NoReturn:
        """Republish `status` and the retained messages whenever `offline` is received.

        That is the last will of a previous connection, or of a process that overwrote these topics.
        """
        while True:
            await self._status_overwritten.wait()
            self._status_overwritten.clear()
            await client.publish(*status.online)
            if self._outbox:
                self._outbox.requeue_retained()


async def _send_states(outbox: Outbox, client: Client) -> NoReturn:
    while True:
        message = await outbox.get_next_state()
        try:
            await client.publish(*message)
        except BaseException:
            outbox.requeue_state(message)
            raise


async def _send_positions(outbox: Outbox, client: Client) -> NoReturn:
    """Send positions, with a bound on the number and age of unconfirmed messages.

    Data in a socket buffer cannot be discarded, so a hung broker would otherwise get a stale
    backlog.
    """
    while True:
        remaining_count, deadline_s = (
            _MAX_UNCONFIRMED_MESSAGES,
            time.monotonic() + _MAX_UNCONFIRMED_S,
        )
        while remaining_count and time.monotonic() < deadline_s:
            client.send_messages(*(positions := await outbox.get_next_positions(remaining_count)))
            remaining_count -= len(positions)
        await client.wait_for_delivery()
