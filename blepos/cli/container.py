"""`blepos container`: the service with its web UI, in a plain container or as an add-on."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict, replace

from blepos.async_utils import run_until_stopped
from blepos.errors import InputError
from blepos.logs import configure_logging
from blepos.receivers.rig.receiver import SerialReceiver
from blepos.service.home_assistant import hot_backup
from blepos.service.home_assistant.supervisor import Supervisor
from blepos.storage.config import Config, HistoryConfig, MqttConfig, WebConfig, read_config
from blepos.storage.default_paths import CONFIG_NAME, apply_default_paths
from blepos.storage.edits.versions import write_private_file
lazy from blepos.cli.components import run_service
lazy from blepos.web.access import IngressWebSettings

DEFAULT_LISTEN_ADDRESS = "0.0.0.0:8099"  # reachable only if the container publishes the port

_CONFIG_HEADER = "# The service. The page keeps your comments when it saves.\n"
_HOUSEHOLD_TABLES = "\n[home_assistant]\n\n[home_assistant_scanners]\n\n[espresense]\n\n[tags]\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--folder", type=Path, default="/config", metavar="DIR", help="its files (%(default)s)")
    add(
        "--web",
        default=DEFAULT_LISTEN_ADDRESS,
        metavar="HOST:PORT",
        help="the page's address (%(default)s)",
    )
    add("--mqtt", metavar="URL", help="the broker, unless the configuration names one")
    add(
        "--backup-hook",
        choices=("pre", "post"),
        help="only snapshot the history before a backup of DIR, or delete the snapshot after it",
    )


def main(options: argparse.Namespace) -> None:
    configure_logging()
    if options.backup_hook == "pre":
        hot_backup.begin_backup(options.folder, _find_history_path(options.folder))
    elif options.backup_hook == "post":
        hot_backup.end_backup(options.folder)
    else:
        token = os.environ.get("SUPERVISOR_TOKEN")
        start_service(options, Supervisor(token) if token else None)


def start_service(options: argparse.Namespace, supervisor: Supervisor | None) -> None:
    """Create a default configuration file if none exists, then run the service.

    `supervisor` is None unless the container is a Home Assistant add-on.
    """
    if not (path := options.folder / CONFIG_NAME).exists():
        # Else the web UI asks.
        has_broker = _resolve_broker(MqttConfig(), options, supervisor) != MqttConfig()
        write_private_file(path, (_CONFIG_HEADER + _HOUSEHOLD_TABLES * has_broker).encode())
    hot_backup.install_restored_snapshot(options.folder, _find_history_path(options.folder))
    run_until_stopped(run_service(lambda: load_config(options, supervisor), path))


def load_config(options: argparse.Namespace, supervisor: Supervisor | None) -> Config:
    """Read the configuration file and apply the overrides from `options` and `supervisor`."""
    config = read_config(options.folder / CONFIG_NAME)
    config.web = web = replace(config.web or WebConfig(), listen=options.web)
    config.mqtt = _resolve_broker(config.mqtt, options, supervisor)
    if supervisor:
        config.web = IngressWebSettings(**asdict(web), ingress_peer=supervisor.ingress_peer)
        if port := supervisor.read_serial_port():
            first_serial = config.serial[0] if config.serial else SerialReceiver(port)
            config.serial[:1] = [replace(first_serial, port=port)]
    return apply_default_paths(config, options.folder)


def _find_history_path(directory: Path) -> Path:
    """Return the history's path. An invalid configuration in `directory` gives the default path."""
    with suppress(InputError, OSError):
        if history := read_config(directory / CONFIG_NAME).history:
            return Path(history.file)
    return directory / HistoryConfig().file


def _resolve_broker(
    mqtt: MqttConfig, options: argparse.Namespace, supervisor: Supervisor | None
) -> MqttConfig:
    """Return `mqtt` with the first available broker: the file's, `--mqtt`, or `supervisor`'s."""
    # The default URL means unset: a container's loopback has no broker.
    if mqtt.url != MqttConfig().url:
        return mqtt
    if options.mqtt:
        return replace(mqtt, url=options.mqtt)
    return supervisor.apply_broker_credentials(mqtt) if supervisor else mqtt
