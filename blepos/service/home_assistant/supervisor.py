"""Reads the broker credentials and add-on options from Home Assistant's Supervisor."""

from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from blepos.errors import InputError
from blepos.storage.config import MqttConfig
from blepos.storage.edits.versions import write_private_file

_TIMEOUT_S = 10
_MAX_RESPONSE_BYTES = 100_000

log = structlog.get_logger()


class _MqttService(Struct):
    host: str
    port: int
    ssl: bool = False
    username: str | None = None
    password: str | None = None


class _ServiceResponse(Struct):
    data: _MqttService | None = None


class _Options(Struct):
    serial_port: str | None = None


@dataclass(frozen=True)
class Supervisor:
    """A client of the Supervisor. The defaults are the same for every add-on."""

    token: str = field(repr=False)
    host: str = "supervisor"
    ingress_peer: str = "172.30.32.2"
    data_directory: Path = Path("/data")  # private to the add-on

    def apply_broker_credentials(self, mqtt: MqttConfig) -> MqttConfig:
        """Return `mqtt` with the broker add-on's URL and credentials.

        Without a broker add-on, `mqtt` is returned unchanged, and the web UI prompts for a broker.
        """
        if not (service := self._fetch_mqtt_service()):
            log.warning("no broker add-on; install Mosquitto and restart, or name one on the page")
            return mqtt
        write_private_file(
            password_path := self.data_directory / "mqtt.password",
            (service.password or "").encode(),
        )
        return replace(
            mqtt,
            url=f"{'mqtts' if service.ssl else 'mqtt'}://{service.host}:{service.port}",
            username=service.username,
            password_file=str(password_path) if service.password else None,
        )

    def read_serial_port(self) -> str | None:
        path = self.data_directory / "options.json"
        try:
            return msgspec.json.decode(path.read_bytes(), type=_Options).serial_port
        except ValueError as error:
            raise InputError(f"{path}: {error}; save the add-on's configuration again") from None

    def _fetch_mqtt_service(self) -> _MqttService | None:
        connection = HTTPConnection(self.host, timeout=_TIMEOUT_S)
        try:
            headers = {"Authorization": f"Bearer {self.token}"}
            connection.request("GET", "/services/mqtt", headers=headers)
            if (response := connection.getresponse()).status == 400:  # "Service not enabled"
                return None
            if response.status != 200:
                raise ValueError(f"status {response.status}")
            return msgspec.json.decode(
                response.read(_MAX_RESPONSE_BYTES), type=_ServiceResponse
            ).data
        except (OSError, HTTPException, ValueError) as error:
            cause = f"the Supervisor did not give the broker's login ({error})"
            raise InputError(f"{cause}; start the add-on again") from None
        finally:
            connection.close()
