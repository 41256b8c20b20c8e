"""A broker's connection settings: address, credentials and TLS."""

import asyncio
import os
import socket
import ssl
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from blepos.errors import InputError
from blepos.service.mqtt.client import TIMEOUT_S, AuthenticationError, Client
from blepos.service.topics import Message, StatusTopic
from blepos.storage.config import MqttConfig

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
# As `LoadCredential=` in blepos.service has them.
_CREDENTIAL_SOURCE_DIRECTORY = Path("/etc/blepos")
_CREDENTIAL_COPY_DIRECTORY = Path("/run/credentials/blepos.service")


class BrokerUrlError(InputError):
    """A broker's URL cannot be parsed."""


class Broker:
    """Validates `config` and opens connections. `name` is the URL without credentials."""

    def __init__(self, config: MqttConfig) -> None:
        # Split at the last @, so that no part of a password can be parsed as the host.
        scheme, _, authority = config.url.partition("://")
        credentials, _, address = authority.rpartition("@")
        try:
            url = urlsplit(f"{scheme}://{address}")
            if url.scheme not in _DEFAULT_PORTS or not url.hostname:
                raise ValueError
            if url.path.strip("/") or {"?", "#"} & set(address):
                raise ValueError
            url.hostname.encode("idna")
            self._host, self._port = url.hostname, url.port or _DEFAULT_PORTS[url.scheme]
        except ValueError:
            raise BrokerUrlError(  # omits the URL, since any part of it may be a password
                "--mqtt or mqtt.url is not a broker's URL; write mqtt://host:port, or "
                "mqtts://host:port for TLS"
            ) from None
        self.name = f"{url.scheme}://{self._host}:{self._port}"
        username, _, password = map(unquote, credentials.partition(":"))
        self._username, self._password = username or config.username, password or None
        if config.password_file and not password:
            self._password = _read_password(Path(config.password_file))
        self._ca_file = config.ca_file
        self._tls_context = _create_tls_context(config) if url.scheme == "mqtts" else None
        if not self._tls_context and (config.ca_file or config.cert_file):
            raise InputError(f"{self.name} has no TLS, yet certificates are set; use mqtts://")

    @asynccontextmanager
    async def open_client(
        self,
        will: Message | None = None,
        on_message: Callable[[Message], None] = lambda _: None,
        dropped: Counter[str] | None = None,
    ) -> AsyncIterator[Client]:
        """Yield a connected client. `will` is published however the connection ends.

        Raises OSError, which `describe_error` converts to a message for the user.
        """
        client = Client(
            on_message,
            Counter() if dropped is None else dropped,
            hostname=self._host,
            port=self._port,
            username=self._username or None,
            password=self._password,
            tls_context=self._tls_context,
        )
        async with client.open_connection(will):
            yield client

    @asynccontextmanager
    async def open_session(self, status: StatusTopic | None) -> AsyncIterator[Client]:
        """Yield a connected client, with `status` set to `online` while it is open."""
        async with self.open_client(status.offline if status else None) as client:
            if status:
                await client.publish(*status.online)
            yield client

    async def find_denied_topics(self, topics: Sequence[str]) -> list[str]:
        """Return the `topics` on which an empty message is not echoed, as an ACL drops it."""
        pending_topics, all_echoed = list(topics), asyncio.Event()

        def handle_echo(message: Message) -> None:
            with suppress(ValueError):
                pending_topics.remove(message.topic)
            if not pending_topics:
                all_echoed.set()

        async with self.open_client(on_message=handle_echo) as client:
            await client.subscribe_patterns(topics)
            for topic in topics:
                await client.publish(topic, b"", qos=1)
            with suppress(TimeoutError):
                async with asyncio.timeout(TIMEOUT_S / 2):
                    await all_echoed.wait()
        return pending_topics

    def describe_error(self, error: BaseException) -> str:
        """Return the cause of the connection `error` and its remedy."""
        if isinstance(error, AuthenticationError):
            return f"{self.name} refused the login; check mqtt.username and mqtt.password_file"
        if isinstance(error, ssl.SSLCertVerificationError):
            remedy = (
                f"check that it is valid, names {self._host} and is signed by {self._ca_file}"
                if self._ca_file
                else "set mqtt.ca_file"
            )
            return f"{self.name} has a certificate that is not trusted ({error}); {remedy}"
        if self._host.endswith(".local") and isinstance(error, socket.gaierror):
            return (
                f"{self.name} cannot be resolved, as .local names cannot be in a container; "
                "give the broker's IP address"
            )
        if "timed out" in str(error):
            return f"{self.name} does not answer; check the address, the network and the broker"
        return (
            f"{self.name} cannot be reached ({error}); check the address and that the broker runs"
        )


def _read_password(path: Path) -> str:
    # systemd's copy of a credential exists only while the service runs.
    if path.parent == _CREDENTIAL_COPY_DIRECTORY and not os.access(path, os.R_OK):
        path = _CREDENTIAL_SOURCE_DIRECTORY / path.name
    try:
        return path.read_text("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not text; save the password there as UTF-8") from None


def _create_tls_context(config: MqttConfig) -> ssl.SSLContext:
    files = [file for file in (config.ca_file, config.cert_file, config.key_file) if file]
    try:
        context = ssl.create_default_context(cafile=config.ca_file)
        if config.ca_file:
            # A CA made as `man mosquitto-tls` describes has no keyUsage extension, which strict
            # mode requires. The chain, the validity period and the host name are still verified.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if config.cert_file:
            context.load_cert_chain(config.cert_file, config.key_file)
    except OSError as error:
        raise InputError(
            f"{', '.join(files)}: cannot be loaded ({error.strerror}); give readable PEM files"
        ) from None
    return context
