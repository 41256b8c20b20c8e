"""A single broker connection, on aiomqtt."""

import asyncio
import logging
import secrets
import socket
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn, cast, override

import aiomqtt
import paho.mqtt.client as paho
from aiomqtt.exceptions import MqttConnectError

from blepos.logs import call_isolated
from blepos.service.topics import Message

TIMEOUT_S = 5.0
MAX_INCOMING_MESSAGES = 30_000

_KEEPALIVE_S = 5  # a hung broker is detected in twice this, well before tags time out
_DRAIN_INTERVAL_S = 0.02  # messages cost less in batches; an isolated one is not delayed
_CLOSE_TIMEOUT_S = 1.0
_AUTHENTICATION_CODES = 134, 135  # bad user name or password; not authorised

logging.getLogger("mqtt").disabled = True  # aiomqtt's; every error is also raised


class BrokerError(ConnectionError):
    """The broker is unreachable, or the connection was lost."""


class AuthenticationError(BrokerError):
    """The broker rejected the credentials."""


class Client(aiomqtt.Client):
    """An aiomqtt client that passes messages to `on_message`. It does not reconnect.

    A received message's `retain` is true if the broker had stored it. If the queue of incoming
    messages overflows, the oldest are counted in `dropped`.
    """

    def __init__(
        self, on_message: Callable[[Message], None], dropped: Counter[str], **options: Any
    ) -> None:
        super().__init__(
            # Every broker must accept an id of up to 23 letters and digits, but not an empty one.
            identifier=f"blepos{secrets.token_hex(8)}",
            timeout=TIMEOUT_S,
            keepalive=_KEEPALIVE_S,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
            **options,
        )
        self._client.disable_logger()
        self._client.connect_timeout = TIMEOUT_S
        self._message_handler, self._dropped = on_message, dropped
        self._incoming = deque[Message](maxlen=MAX_INCOMING_MESSAGES)
        self._next_drain_s = 0.0
        self._is_aborted = False

    @asynccontextmanager
    async def open_connection(self, will: Message | None) -> AsyncIterator[None]:
        """Connect, and on exit publish `will` and disconnect. Errors are raised as OSError."""
        if will:
            self._client.will_set(*will)
        try:
            await self.__aenter__()
            try:
                yield
            finally:
                with suppress(aiomqtt.MqttError, TimeoutError):
                    async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                        if will:  # the broker discards it at an orderly disconnection
                            await self.publish(*will)
                        await self.__aexit__(None, None, None)
        except aiomqtt.MqttError as error:
            raise _convert_error(error) from None
        finally:
            self.abort_connection()
            self._disconnected.add_done_callback(lambda f: f.cancelled() or f.exception())

    def send_messages(self, *messages: Message) -> None:
        """Send `messages` without waiting, as `publish` does even at QoS 0."""
        for message in messages:
            self._client.publish(*message)

    async def subscribe_patterns(self, patterns: Sequence[str]) -> list[str]:
        """Subscribe to `patterns`, and return those that the broker rejects."""
        codes: Any = await self.subscribe([(pattern, 0) for pattern in patterns])
        return [pattern for pattern, code in zip(patterns, codes, strict=True) if code.is_failure]

    async def wait_for_delivery(self) -> None:
        """Wait until the broker has read everything sent so far."""
        await self.unsubscribe("blepos/none")  # an acknowledged no-op

    async def raise_on_disconnect(self) -> NoReturn:
        """Wait until the connection ends, then raise BrokerError."""
        with suppress(aiomqtt.MqttError):
            await asyncio.shield(self._disconnected)
        raise BrokerError("the connection was lost")

    def abort_connection(self) -> None:
        """End the connection without a DISCONNECT packet, so that the broker publishes the will."""
        self._is_aborted = True
        if sock := self._client.socket():
            with suppress(OSError):  # aiomqtt then reads the end of the stream, and closes it
                socket.socket.shutdown(cast(socket.socket, sock), socket.SHUT_RDWR)

    @override
    def _on_message(self, client: paho.Client, userdata: Any, message: paho.MQTTMessage) -> None:
        """Queue `message`. aiomqtt's own queue costs a task per message, and drops the newest."""
        if not (incoming := self._incoming):
            self._loop.call_at(self._next_drain_s, self._drain_incoming)
        elif len(incoming) == incoming.maxlen:
            self._dropped["unread_messages"] += 1
        incoming.append(Message(message.topic, bytes(message.payload), 0, message.retain))
        if self._pending_publishes and (sock := client.socket()):
            # The broker's Nagle algorithm would hold the PUBACK until our delayed ACK, for 40 ms.
            cast(socket.socket, sock).setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def _drain_incoming(self) -> None:
        self._next_drain_s = self._loop.time() + _DRAIN_INTERVAL_S
        while self._incoming:
            call_isolated(self._message_handler, self._incoming.popleft())

    @override
    def _on_disconnect(self, *arguments: Any, **keywords: Any) -> None:
        if not self._connected.done():  # aiomqtt would wait for a CONNACK until its timeout
            self._loop.call_soon_threadsafe(self._fail_handshake)
        elif not self._connected.cancelled():  # aiomqtt would raise CancelledError in a callback
            super()._on_disconnect(*arguments, **keywords)

    def _fail_handshake(self) -> None:
        if not (self._connected.done() or self._is_aborted):
            self._connected.set_exception(aiomqtt.MqttError("the connection was lost"))

    @override
    def _on_socket_open(self, client: paho.Client, userdata: Any, sock: Any) -> None:
        if self._is_aborted:  # cancellation does not stop the thread that connects
            sock.close()
        else:
            super()._on_socket_open(client, userdata, sock)

    @override
    def _on_socket_register_write(self, client: paho.Client, userdata: Any, sock: Any) -> None:
        """Write in the loop's next iteration, unless `sock` has been closed by then.

        aiomqtt would register its descriptor regardless, when that may belong to another file.
        """

        descriptor = sock.fileno()

        def write_packets() -> None:
            if client.socket() is sock:
                client.loop_write()
            if client.socket() is sock and client.want_write():
                self._loop.add_writer(descriptor, client.loop_write)

        loop = self._loop  # until the CONNACK, this may run in the thread that connects
        (loop.call_soon if self._connected.done() else loop.call_soon_threadsafe)(write_packets)


def _convert_error(error: aiomqtt.MqttError) -> OSError:
    if isinstance(error.__context__, OSError) and not isinstance(error.__context__, TimeoutError):
        return error.__context__
    if isinstance(error, MqttConnectError) and error.rc in _AUTHENTICATION_CODES:
        return AuthenticationError(str(error))
    return BrokerError(str(error))
