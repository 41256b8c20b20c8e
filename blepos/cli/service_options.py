"""Command-line options that override settings of the configuration file."""

import argparse
from pathlib import Path

from msgspec.structs import replace

from blepos.cli.options import parse_non_negative_float
from blepos.errors import InputError
from blepos.receivers.registry import MQTT_RECEIVER_TYPES
from blepos.receivers.rig.receiver import SerialReceiver
from blepos.storage.config import Config, read_config, validate_topic_prefix
from blepos.storage.default_paths import apply_default_paths


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="a blepos.toml; flags win over it")
    add("--mqtt", metavar="URL", help="the broker: mqtt://host:port, or mqtts:// for TLS")
    add("--prefix", help="the first level of every topic")


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("inputs").add_argument
    add("--serial", action="append", metavar="PORT", help="a coordinator's port; may be repeated")
    for name, receiver_type in MQTT_RECEIVER_TYPES.items():
        add(
            _format_flag(name),
            action="store_true",
            help=f"listen to {receiver_type.description} on the broker",
        )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a model file from `blepos train`")
    add(
        "--interval",
        type=parse_non_negative_float,
        metavar="S",
        help="seconds between a tag's positions (0.5); 0 gives one for every advertisement",
    )


def load_config_from_options(options: argparse.Namespace) -> Config:
    """Read `--config`, if given, and apply those of this module's flags that are in `options`."""
    flags = {name: value for name, value in vars(options).items() if value is not None}
    config = read_config(options.config) if options.config else Config()
    config.model = flags.get("model", config.model)
    config.interval = flags.get("interval", config.interval)
    config.mqtt.url = flags.get("mqtt", config.mqtt.url)
    config.mqtt.prefix = flags.get("prefix", config.mqtt.prefix)
    for message in validate_topic_prefix(config.mqtt.prefix):
        raise InputError(message)
    if ports := flags.get("serial"):
        # --serial replaces a configured coordinator's port and preserves its other settings.
        configured_ports = iter(config.serial)
        config.serial = [
            replace(next(configured_ports, SerialReceiver(port)), port=port) for port in ports
        ]
    for name, receiver_type in MQTT_RECEIVER_TYPES.items():
        if flags.get(name) and not getattr(config, name):
            setattr(config, name, receiver_type())
    # With the web UI enabled, inputs can be configured later.
    has_web_ui = "web" in options and (config.web or options.web is not None)
    if "serial" in options and not (config.has_inputs or has_web_ui):
        raise InputError(
            "there is nothing to listen to; give --serial PORT, "
            f"{', '.join(map(_format_flag, MQTT_RECEIVER_TYPES))}"
            ", or a --config with such a table"
        )
    writes_files = config.web or config.learning
    return apply_default_paths(config, options.config.parent) if writes_files else config


def _format_flag(table: str) -> str:
    """Return the command-line flag for the configuration table named `table`."""
    return "--" + table.replace("_", "-")
