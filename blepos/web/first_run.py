"""HTTP routes that configure the inputs: the broker, serial ports, or an imported site."""

import asyncio
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from blepos.application.inputs import InputSetup, list_serial_ports
from blepos.application.workspace import Workspace
from blepos.errors import InputError
from blepos.receivers.registry import MQTT_RECEIVER_TYPES
from blepos.service.mqtt.broker import Broker, BrokerUrlError
from blepos.service.mqtt.client import AuthenticationError
from blepos.storage.config import MqttConfig
from blepos.storage.edits.inputs import BrokerLogin, ReceiversEdit, SerialPortEdit
from blepos.web.server import WebServer
from blepos.web.setup import SaveOptions, SetupRoutes, parse_save_options, read_upload
lazy from blepos.service.doctor.collection import discover_receivers
lazy from blepos.storage import companion

_DISCOVERY_DURATION_S = 6.0  # nodes and scanners publish every 5 s


class DiscoverReceiversRequest(Struct):
    """A request to detect which types of receiver publish on a broker."""

    login: BrokerLogin | None = None  # None selects the service's configured broker
    seconds: Annotated[float, Meta(gt=0, le=70)] = _DISCOVERY_DURATION_S


class FirstRunRoutes:
    """The routes of `InputSetup`. No broker is contacted until one is specified."""

    def __init__(self, server: WebServer, setup: SetupRoutes, workspace: Workspace) -> None:
        self._setup, self._inputs = setup, InputSetup(workspace)
        self._discovery_lock = asyncio.Lock()
        server.add_json_route("receivers/look", DiscoverReceiversRequest, self._discover_receivers)
        setup.add_save_route("receivers", ReceiversEdit, self._save_receivers)
        server.add_json_route("ports", dict, lambda _: asyncio.to_thread(list_serial_ports))
        setup.add_save_route(
            "port",
            SerialPortEdit,
            lambda edit, options: self._inputs.save_serial_port(edit, options.base_version),
        )
        server.router.add_post("/api/import", self._import_companion_config)

    def describe_inputs(self) -> dict[str, object]:
        """Return the state of the inputs, for the web UI."""
        inputs, config = self._inputs, self._inputs.config
        return {
            "any": config.has_inputs,
            "kinds": [
                {"name": name, "what": kind.description, "on": name in config.mqtt_receivers}
                for name, kind in MQTT_RECEIVER_TYPES.items()
            ],
            "broker": Broker(config.mqtt).name if inputs.has_broker else None,
            "is_fixed": inputs.is_broker_fixed,
            "ports": None if inputs.are_ports_fixed else [serial.port for serial in config.serial],
            "discovery": bool(config.home_assistant),
        }

    async def _discover_receivers(self, request: DiscoverReceiversRequest) -> dict[str, list[str]]:
        mqtt = self._inputs.resolve_broker(request.login)
        broker = _create_broker(mqtt)
        async with self._discovery_lock:
            try:
                async with broker.open_session(None):
                    pass
            except AuthenticationError:
                remedy = "check the user name and the password"
                raise InputError(f"{broker.name} refused the login; {remedy}") from None
            except OSError as error:
                raise InputError(broker.describe_error(error)) from None
            return await discover_receivers(mqtt, request.seconds)

    async def _save_receivers(self, edit: ReceiversEdit, options: SaveOptions) -> str:
        _create_broker(self._inputs.resolve_broker(edit.login))
        return await self._inputs.save_receivers(edit, options.base_version)

    async def _import_companion_config(self, request: web.Request) -> web.Response:
        data = await read_upload(request, companion.MAX_BYTES, "file")
        allow_model_loss = parse_save_options(request).lose_model
        change_id, notes = await self._inputs.import_companion_config(data, allow_model_loss)
        return self._setup.make_save_response(change_id, notes=notes)


def _create_broker(mqtt: MqttConfig) -> Broker:
    """Return the broker of `mqtt`, or raise InputError in the web UI's terms."""
    try:
        return Broker(mqtt)
    except BrokerUrlError:
        raise InputError("that is no address; write host or host:port") from None
