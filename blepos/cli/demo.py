"""Simulator → pseudo-terminal or broker → service → broker → subscriber, all in one process."""

import argparse
import asyncio
import logging
import math
import shutil
import sys
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from rich.live import Live
from rich.table import Table
from rich.text import Text

from blepos.async_utils import run_until_stopped
from blepos.cli import components, simulate_mqtt
from blepos.cli.options import parse_positive_float
from blepos.cli.web_options import add_web_argument
from blepos.core.records import Location, Position, ZoneInfo
from blepos.errors import InputError
from blepos.logs import configure_logging
from blepos.service.mqtt.broker import Broker
from blepos.service.mqtt.embedded_broker import reserve_port, run_embedded_broker
from blepos.service.topics import Message
from blepos.sim.household import HouseholdFleet
from blepos.sim.rig import Simulator, simulate_site
from blepos.sim.simulation import Simulation
from blepos.sim.terminal import serve_simulator
from blepos.storage.config import Config, MqttConfig, WebConfig, read_config
from blepos.storage.default_paths import (
    CONFIG_NAME,
    MODEL_NAME,
    SITE_NAME,
    apply_default_paths,
)
from blepos.storage.edits.site import format_site_toml
from blepos.storage.edits.toml_editor import TomlEditor
from blepos.storage.model_file import read_model
from blepos.storage.site import read_site
from blepos.web.access import AccessControl

TAG_NAMES = ("keys", "trolley", "badge", "laptop")
HOUSEHOLD_TAG_NAMES = ("keys", "my phone", "partner's watch")

_HOUSEHOLD_SITE_PATH = Path(__file__).with_name("household.toml")
_HOUSEHOLD_TOML = """[espresense]

[learning]
question_interval_minutes = 1.5
quiet_hours = []

[people.Me]
tags = ["my phone"]

[people.Partner]
tags = ["partner's watch"]
"""
_MOTION_SENSOR_ZONES = ("living room", "kitchen", "hall")
_KEYS_POSITION = (10.0, 7.0)  # in the study, which has neither a node nor a motion sensor
_NODE_REPORT_INTERVAL_S = 1.0  # typical of nodes configured for lighting
_SETTLING_TIME_S = 0.3  # lets reports from the tag's previous position arrive
_MAX_WALK_DURATION_S = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--household", action="store_true", help="a flat with two people, not the rig")
    add("--seconds", type=parse_positive_float, metavar="N", help="stop then, not at Ctrl-C")
    add_web_argument(parser, "where the page listens; 0.0.0.0:8080 lets a phone in")


def main(options: argparse.Namespace) -> None:
    configure_logging(logging.ERROR)
    with TemporaryDirectory(prefix="blepos-demo-") as directory:
        run_until_stopped(_run_demo(Path(directory), options), options.seconds)


async def _run_demo(directory: Path, options: argparse.Namespace) -> None:
    port, config_path, web = (
        reserve_port(),
        directory / CONFIG_NAME,
        _choose_web_address(options.web, directory),
    )
    broker = Broker(MqttConfig(f"mqtt://127.0.0.1:{port}"))
    simulation: Simulation
    if options.household:
        simulation = fleet = _set_up_household(directory, broker)
        run_simulation = partial(simulate_mqtt.publish_simulation, fleet, broker, time.time())
    else:
        simulation = rig = _set_up_office(directory, broker)
        run_simulation = partial(serve_simulator, rig, directory / "rig")

    def load_config() -> Config:
        return apply_default_paths(
            msgspec.structs.replace(read_config(config_path), web=web), directory
        )

    print(f"To listen too: mosquitto_sub -h 127.0.0.1 -p {port} -t 'blepos/#' -v", file=sys.stderr)
    messages = asyncio.Queue[Message]()
    async with (
        run_embedded_broker(port),
        broker.open_client(on_message=messages.put_nowait) as subscriber,
        asyncio.TaskGroup() as tasks,
    ):
        await subscriber.subscribe("blepos/position/+")
        start_time = time.time()
        tasks.create_task(run_simulation())
        tasks.create_task(
            components.run_service(load_config, config_path, partial(_move_tag, simulation))
        )
        if sys.stdout.isatty():
            await _show_table(_iter_payloads(messages), simulation, start_time)
        else:
            async for payload in _iter_payloads(messages):
                print(payload.decode(), flush=True)


async def _iter_payloads(messages: asyncio.Queue[Message]) -> AsyncIterator[bytes]:
    while True:
        yield (await messages.get()).payload


def _choose_web_address(listen: str | None, directory: Path) -> WebConfig:
    """Print the web UI's URL and return settings with its actual port.

    If `listen` is not given and the default port is in use, any free port is chosen.
    """
    access = AccessControl(web := WebConfig(listen or WebConfig().listen), directory)
    try:
        probe = access.bind_socket()
    except InputError:
        if listen:
            raise
        return _choose_web_address("127.0.0.1:0", directory)
    with probe:
        port = probe.getsockname()[1]
    print(f"The map is at {access.link}", file=sys.stderr)
    return WebConfig(f"{web.listen.rpartition(':')[0] or '127.0.0.1'}:{port}")


def _set_up_office(directory: Path, broker: Broker) -> Simulator:
    """Copy the demo's model and site into `directory`, and return the rig simulator.

    The web UI may modify the copies.
    """
    site = read_model(_find_demo_model()).site
    shutil.copyfile(_find_demo_model(), directory / MODEL_NAME)
    (directory / SITE_NAME).write_text(format_site_toml(site), "utf-8")
    rig = simulate_site(site, len(TAG_NAMES))
    _write_config(
        directory, broker, '[[serial]]\nport = "rig"\n', dict(zip(TAG_NAMES, rig.tags, strict=True))
    )
    return rig


def _set_up_household(directory: Path, broker: Broker) -> HouseholdFleet:
    """Copy the household site into `directory`, and return its simulated receivers.

    There is no survey: the model is built from the zone of each node.
    """
    shutil.copyfile(_HOUSEHOLD_SITE_PATH, directory / SITE_NAME)
    names = HOUSEHOLD_TAG_NAMES
    site = read_site(_HOUSEHOLD_SITE_PATH)
    fleet = HouseholdFleet(site, len(names), _MOTION_SENSOR_ZONES, _NODE_REPORT_INTERVAL_S)
    fleet.hold(fleet.tags[0], *_KEYS_POSITION)
    _write_config(directory, broker, _HOUSEHOLD_TOML, dict(zip(names, fleet.tags, strict=True)))
    return fleet


def _write_config(
    directory: Path, broker: Broker, inputs_toml: str, tag_ids: dict[str, str]
) -> None:
    """Write a configuration with `broker`, `inputs_toml`, a history and `tag_ids` by name."""
    editor = TomlEditor(inputs_toml)
    editor.set_value(("mqtt", "url"), broker.name)
    editor.set_value(("history",), {})
    for name, id in tag_ids.items():
        editor.set_value(("tags", name, "id"), id)
    (directory / CONFIG_NAME).write_text(editor.text, "utf-8")


async def _move_tag(
    simulator: Simulation, tag: str, target: Location | ZoneInfo | None, walk: bool
) -> None:
    """Move the simulated `tag` to the survey label `target`, or release it if that is None.

    With `walk`, the tag walks to a position; otherwise it is moved instantly.
    """
    if tag not in simulator.tags:
        return
    if target is None:
        simulator.release(tag)
    elif walk and isinstance(target, Location):
        await asyncio.sleep(min(simulator.walk(tag, target.x, target.y), _MAX_WALK_DURATION_S))
    else:
        if isinstance(target, ZoneInfo):
            simulator.wander(tag, target.zone)
        else:
            simulator.hold(tag, target.x, target.y)
        await asyncio.sleep(_SETTLING_TIME_S)


def _find_demo_model() -> Path:
    """Return the demo model's path: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "models/demo/demo.model"
    return installed if installed.exists() else package.parent / "models/demo/demo.model"


async def _show_table(
    payloads: AsyncIterator[bytes], simulator: Simulation, start_time: float
) -> None:
    """Display the positions in `payloads` and their true errors in a live table."""
    rows: dict[str, list[str]] = {}
    position_count, total_error_m, within_accuracy_count = 0, 0.0, 0
    with Live(auto_refresh=False) as screen:
        async for payload in payloads:
            position = msgspec.json.decode(payload, type=Position)
            if (tag := position.id) not in simulator.tags:
                continue
            if position.x is None or position.y is None or position.accuracy is None:
                rows[position.tag] = [position.zone or ""]  # a zone-only model
            else:
                x, y, _ = simulator.truth(tag, position.time - start_time)
                error_m = math.hypot(position.x - x, position.y - y)
                position_count, total_error_m = position_count + 1, total_error_m + error_m
                within_accuracy_count += error_m <= position.accuracy
                values_m = position.x, position.y, position.accuracy, error_m
                rows[position.tag] = [
                    position.zone or "",
                    *(f"{value:.1f} m" for value in values_m),
                ]
            error_summary = (
                f"mean error {total_error_m / position_count:.1f} m, "
                f"{within_accuracy_count / position_count:.0%} within accuracy. "
                if position_count
                else ""
            )
            table = Table(
                title="Simulated tags, as an MQTT subscriber sees them",
                caption=f"{error_summary}Ctrl-C stops.",
            )
            table.add_column("tag")
            table.add_column("zone", min_width=9)
            for heading in ("x", "y", "accuracy", "true error") if position_count else ():
                table.add_column(heading, justify="right", min_width=6)
            for name in sorted(rows):
                table.add_row(Text(name), *map(Text, rows[name]))
            screen.update(table, refresh=True)
