"""Configuration of the inputs: the broker and its receivers, serial ports, and imported sites."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from blepos.application.workspace import Workspace
from blepos.errors import InputError
from blepos.receivers.registry import MQTT_RECEIVER_TYPES
from blepos.storage.config import Config, MqttConfig, read_config
from blepos.storage.default_paths import PASSWORD_NAME
from blepos.storage.edits.inputs import BrokerLogin, MergeTablesEdit, ReceiversEdit, SerialPortEdit
from blepos.storage.edits.versions import write_private_file
lazy from blepos.storage import companion

_SERIAL_PORT_DIRECTORY = Path("/dev/serial/by-id")  # stable across reboots, unlike ttyUSB0


class InputSetup:
    """Edits the inputs of `workspace`. Each save returns a change id, and restarts the service."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self.config = workspace, workspace.installation.config
        path, mqtt = workspace.config_path, self.config.mqtt
        saved_config = read_config(path) if path.exists() else Config()
        # A command-line flag, or Home Assistant's Supervisor, overrides the file.
        self.is_broker_fixed = mqtt.url != saved_config.mqtt.url
        self.are_ports_fixed = self.config.serial != saved_config.serial
        self.has_broker = self.config.has_inputs or mqtt.url != MqttConfig().url

    def resolve_broker(self, login: BrokerLogin | None) -> MqttConfig:
        """Return the settings for `login`, or those of the configured broker if it is None."""
        if not (login or self.has_broker):
            raise InputError("give the broker's address")
        return login.build_config() if login else self.config.mqtt

    async def save_receivers(self, edit: ReceiversEdit, base_version: str | None) -> str:
        if unknown := set(edit.kinds) - set(MQTT_RECEIVER_TYPES):
            raise InputError(f"there is no kind of receiver {unknown.pop()!r}")
        edit.is_first = not self.config.has_inputs
        with self._stage_password(edit.login.password if edit.login else None):
            return await self._workspace.edit_config(edit, base_version, restart=True)

    async def save_serial_port(self, edit: SerialPortEdit, base_version: str | None) -> str:
        if edit.port or edit.index is None:
            other_ports = [s.port for i, s in enumerate(self.config.serial) if i != edit.index]
            path = self._workspace.directory / (edit.port or "")
            await asyncio.to_thread(_validate_serial_port, path, other_ports)
        edit.is_first = not self.config.has_inputs
        return await self._workspace.edit_config(edit, base_version, restart=True)

    async def import_companion_config(
        self, data: bytes, allow_model_loss: bool
    ) -> tuple[str, list[str]]:
        """Save the ESPresense-companion config.yaml in `data` as the site.

        Return the change id, and notes on what was not imported.
        """
        imported = await asyncio.to_thread(companion.convert_companion_config, data, "That file")
        tables, notes = (
            dict(imported.config),
            [note for note in imported.notes if note != companion.NO_BROKER_NOTE],
        )
        if self.has_broker and tables.pop("mqtt", None):
            notes.append("The file's broker was left out, since blepos has one already.")
        if not (self.has_broker or "mqtt" in tables):
            del tables["espresense"]  # else the service would connect to the default broker
            notes.append("The file names no broker. Press Connect, and give it.")
        with self._stage_password(imported.password if "mqtt" in tables else None):
            change_id = await self._workspace.replace_site(
                imported.site_toml, MergeTablesEdit(tables), allow_model_loss
            )
        return change_id, [*notes, companion.describe_tracked_devices(self.config.settings)]

    @contextmanager
    def _stage_password(self, password: str | None) -> Iterator[None]:
        """Write `password` to its file, and restore any previous contents if the block raises."""
        path = self._workspace.directory / PASSWORD_NAME
        previous_contents = path.read_bytes() if password and path.exists() else None
        if password:
            write_private_file(path, f"{password}\n".encode())
        try:
            yield
        except Exception:
            if previous_contents is not None:
                write_private_file(path, previous_contents)
            raise


def list_serial_ports() -> list[str]:
    """Return the serial port paths. None is opened, since another program may own it."""
    return sorted(map(str, _SERIAL_PORT_DIRECTORY.glob("*")))


def _validate_serial_port(path: Path, other_ports: list[str]) -> None:
    if not path.is_char_device():
        raise InputError(f"there is no serial port at {path}; is it plugged in?")
    if path.resolve() in {Path(port).resolve() for port in other_ports}:
        raise InputError("blepos listens to that port already")
