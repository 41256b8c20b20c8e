"""An in-process MQTT broker on the loopback interface, for hosts without Mosquitto."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from amqtt.broker import Broker

logging.getLogger("amqtt").setLevel(logging.CRITICAL)  # it logs every disconnection
logging.getLogger("transitions").setLevel(logging.CRITICAL)

_reserved_sockets: list[socket.socket] = []


def reserve_port() -> int:
    """Return a free TCP port. It stays bound against reassignment, but a server can use it."""
    _reserved_sockets.append(reserved_socket := socket.socket())
    reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved_socket.bind(("127.0.0.1", 0))
    return int(reserved_socket.getsockname()[1])


@asynccontextmanager
async def run_embedded_broker(port: int) -> AsyncIterator[None]:
    broker = Broker(
        {
            "listeners": {"default": {"type": "external"}},
            "plugins": {
                "amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}
            },
        }
    )
    await broker.start()
    try:
        # amqtt leaves some transports open, and its own TCP listener would wait for them forever.
        handle_client = partial(broker.stream_connected, listener_name="default")
        server = await asyncio.start_server(handle_client, "127.0.0.1", port)
        try:
            yield
        finally:
            server.close()
            server.abort_clients()
    finally:
        await broker.shutdown()
