"""A TCP proxy that simulates network faults between a browser and the service."""

import socket
import threading
from contextlib import suppress

from tests.web.harness import TOKENS_BY_PORT


class UnreliableProxy:
    """A proxy to the local `port` that can be paused or disconnected.

    While paused, it buffers data and delivers it later, even if the sender has timed out.
    """

    def __init__(self, port):
        self._port, self._sockets, self._is_disconnected = port, [], False
        self._forwarding_enabled = threading.Event()
        self._forwarding_enabled.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        proxy_port = self._listener.getsockname()[1]
        self.proxy_url = f"http://127.0.0.1:{proxy_port}/"
        TOKENS_BY_PORT[proxy_port] = TOKENS_BY_PORT.get(port)
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def pause_forwarding(self):
        self._forwarding_enabled.clear()

    def drop_connections(self):
        self._is_disconnected = True
        while self._sockets:
            with suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def resume_forwarding(self):
        self._is_disconnected = False
        self._forwarding_enabled.set()

    def close(self):
        self.drop_connections()
        self._forwarding_enabled.set()
        with self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._proxy_connection, args=self._listener.accept(), daemon=True
                ).start()

    def _proxy_connection(self, client_socket, _):
        with (
            client_socket,
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self._port)) as server_socket,
        ):
            if not self._is_disconnected:
                self._sockets += client_socket, server_socket
                (
                    response_thread := threading.Thread(
                        target=self._forward_bytes, args=(server_socket, client_socket), daemon=True
                    )
                ).start()
                self._forward_bytes(client_socket, server_socket)
                response_thread.join()

    def _forward_bytes(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65_536):
                self._forwarding_enabled.wait()
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
