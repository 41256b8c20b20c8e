"""`blepos simulate`: a coordinator and its anchors on a pseudo-terminal, or receivers on MQTT."""

import argparse
import asyncio
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import structlog

from blepos.async_utils import run_until_stopped
from blepos.cli.options import (
    parse_non_negative_float,
    parse_non_negative_int,
    parse_positive_float,
)
from blepos.cli.simulate_mqtt import publish_simulation
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.logs import configure_logging
from blepos.service.mqtt.broker import Broker
from blepos.sim.commands import process_commands
from blepos.sim.faults import ALL_FAULTS
from blepos.sim.fleet import Fleet
from blepos.sim.hardware import HARDWARE_FAULTS
from blepos.sim.message_formats import MESSAGE_FORMATS
from blepos.sim.rig import Simulator, simulate_log, simulate_site
from blepos.sim.survey import write_survey
from blepos.sim.terminal import serve_simulator
from blepos.sim.truth import HEADER, write_truth
from blepos.storage.config import MqttConfig, validate_topic_prefix
from blepos.storage.files import check_overwrite_allowed
from blepos.storage.site import read_site
from firmware_protocol import Mode
from firmware_protocol.messages import REPORTS_PER_S

DEFAULT_TAG_COUNT, MAX_TAG_COUNT = 3, 100_000
MAX_DWELL_S = 600
MIN_REPORT_INTERVAL_S = 0.1
MAX_EPOCH_OFFSET_S = 3600  # all the time since the epoch has to be simulated

_STDIN_FILENO = 0

log = structlog.get_logger()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "\n\n".join(
        "\n".join([title, *(f"  {name:14}{text}" for name, text in faults.items())])
        for title, faults in (("faults:", ALL_FAULTS), ("only with --mqtt:", HARDWARE_FAULTS))
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--site", type=Path, help="a site.toml for tags to move through")
    source.add_argument("--log", type=Path, metavar="FILE", help="a rig log to play")
    add = parser.add_argument
    add("--link", type=Path, metavar="PATH", help="where the serial port is to appear")
    add(
        "--tags",
        type=parse_non_negative_int,
        metavar="N",
        help=f"how many tags (default: {DEFAULT_TAG_COUNT})",
    )
    add("--truth", type=Path, metavar="FILE", help="write the true positions, as CSV")
    add(
        "--fault",
        nargs="+",
        action="extend",
        default=[],
        choices=[*ALL_FAULTS, *HARDWARE_FAULTS],
        metavar="NAME",
        help="inject these faults, listed below",
    )
    add(
        "--seconds",
        type=parse_positive_float,
        metavar="S",
        help="stop after this long (default: never)",
    )
    add(
        "--seed",
        type=parse_non_negative_int,
        default=0,
        metavar="N",
        help="of walks, noise, clocks and faults",
    )
    add(
        "--rate",
        type=parse_non_negative_float,
        default=REPORTS_PER_S,
        metavar="N",
        help="reports a second that the UART carries; 0 for no limit (default: %(default)s)",
    )
    add(
        "--steer",
        action="store_true",
        default=None,
        help="move the first tag by lines on standard input: X,Y[,FLOOR], walk X,Y, ZONE or free",
    )
    add("--mode", choices=("remote", "self"), help="the anchors' at the start (default: remote)")
    add = parser.add_argument_group("receivers on MQTT, in place of the rig").add_argument
    add("--mqtt", metavar="URL", help="the broker to publish to")
    add(
        "--as",
        dest="form",
        choices=MESSAGE_FORMATS,
        help="the kind of receiver that each anchor is",
    )
    add(
        "--every",
        type=parse_positive_float,
        metavar="S",
        help="their report interval (default: that of real ones)",
    )
    add("--prefix", help="of the topics (default: that of real ones)")
    add = parser.add_argument_group("several coordinators, with one --seed").add_argument
    add("--anchors", nargs="+", action="extend", metavar="ID", help="only these are on this one")
    add(
        "--epoch",
        type=parse_positive_float,
        metavar="UNIXTIME",
        help="their common time 0 (default: now)",
    )
    add = parser.add_argument_group("survey").add_argument
    add("--survey", type=Path, metavar="FILE", help="write a survey of the site; needs no --link")
    add(
        "--spacing",
        type=parse_positive_float,
        default=1.0,
        metavar="M",
        help="between points (default: 1)",
    )
    add(
        "--dwell",
        type=parse_positive_float,
        default=3.0,
        metavar="S",
        help="at each point (default: 3)",
    )
    add("--force", action="store_true", help="replace an existing survey")


def main(options: argparse.Namespace) -> None:
    _validate_options(options)
    configure_logging()
    if options.log:
        rig_options = {"faults": options.fault, "reports_per_s": options.rate, "seed": options.seed}
        run_until_stopped(
            _run_simulation(simulate_log(options.log, **rig_options), options), options.seconds
        )
        return
    site, mode = read_site(options.site), Mode[(options.mode or "remote").upper()]
    if options.survey:
        write_survey(site, options.survey, options.spacing, options.dwell, options.seed, mode)
        log.info("wrote the survey", path=str(options.survey))
    if options.link or options.mqtt:
        run_until_stopped(
            _run_simulation(_create_simulation(site, mode, options), options), options.seconds
        )


def _create_simulation(site: Site, mode: Mode, options: argparse.Namespace) -> Simulator | Fleet:
    """Return simulated MQTT receivers if `--mqtt` is given, or else a simulated rig."""
    common: dict[str, Any] = {
        "tags": DEFAULT_TAG_COUNT if options.tags is None else options.tags,
        "faults": options.fault,
        "seed": options.seed,
        "anchors": options.anchors or (),
        "start_s": max(time.time() - options.epoch, 0.0) if options.epoch else 0.0,
    }
    if options.mqtt:
        return Fleet(site, options.form, every_s=options.every, prefix=options.prefix, **common)
    return simulate_site(site, reports_per_s=options.rate, mode=mode, **common)


def _validate_options(options: argparse.Namespace) -> None:
    for name in ("tags", "truth", "survey", "steer", "anchors", "epoch", "mode", "mqtt"):
        if options.log and getattr(options, name) is not None:
            raise InputError(f"--{name} needs a site; leave it out, or give --site for --log")
    _validate_mqtt_options(options)
    if not (options.link or options.mqtt) and (
        options.truth or options.steer or not options.survey
    ):
        raise InputError("--link is missing; give a path for the serial port, such as /tmp/rig")
    if options.survey and options.survey.exists() and not options.force:
        raise InputError(f"{options.survey}: already exists; choose another name, or add --force")
    other_paths = [path.resolve() for path in (options.site, options.survey, options.link) if path]
    if options.truth and options.truth.resolve() in other_paths:
        raise InputError(f"{options.truth}: another option uses this path; give --truth its own")
    if options.truth:
        check_overwrite_allowed(options.truth, HEADER.encode(), "a file of true positions")
    if options.dwell > MAX_DWELL_S:
        raise InputError(f"--dwell {options.dwell:g} is over the limit of {MAX_DWELL_S}; give less")
    if (options.tags or 0) > MAX_TAG_COUNT:
        raise InputError(f"--tags {options.tags} is over the limit of {MAX_TAG_COUNT}; give fewer")
    if options.steer and options.tags == 0:
        raise InputError("--steer has no tag to move; give --tags 1 or more")
    if options.epoch and abs(time.time() - options.epoch) > MAX_EPOCH_OFFSET_S:
        raise InputError(
            f"--epoch is over {MAX_EPOCH_OFFSET_S} s from now; take it from `date +%s`"
        )


def _validate_mqtt_options(options: argparse.Namespace) -> None:
    if not options.mqtt:
        if options.form or options.every or options.prefix:
            raise InputError("--as, --every and --prefix need a broker; add --mqtt URL")
        if faults := [name for name in options.fault if name in HARDWARE_FAULTS]:
            raise InputError(f"--fault {faults[0]} is for receivers on MQTT; add --mqtt URL")
    elif not options.form:
        raise InputError(f"--mqtt needs --as; use one of: {', '.join(MESSAGE_FORMATS)}")
    elif options.link or options.mode:
        raise InputError("--link and --mode are the rig's; leave them out, or leave out --mqtt")
    elif options.prefix is not None and (
        message := next(validate_topic_prefix(options.prefix), None)
    ):
        raise InputError(f"--prefix: {message}")
    elif options.every and options.every < MIN_REPORT_INTERVAL_S:
        raise InputError(
            f"--every is under {MIN_REPORT_INTERVAL_S} s, faster than tags advertise; give more"
        )


async def _run_simulation(simulation: Simulator | Fleet, options: argparse.Namespace) -> None:
    """Run `simulation` until cancelled, with the optional truth file and steering input."""
    start_unix_s = options.epoch or time.time()
    if isinstance(simulation, Fleet):
        broker = Broker(MqttConfig(options.mqtt))
        output_coroutine, log_fields = (
            publish_simulation(simulation, broker, start_unix_s),
            {"broker": broker.name},
        )
    else:
        output_coroutine, log_fields = (
            serve_simulator(simulation, options.link, start_unix_s),
            {"link": str(options.link)},
        )
    output_task = asyncio.create_task(output_coroutine)
    await asyncio.sleep(0)
    if output_task.done():  # an invalid --link must not overwrite an earlier run's truth file
        return output_task.result()
    log.info("simulating", **log_fields, tags=len(simulation.tags))
    try:
        with ExitStack() as stack:
            coroutines = []
            if options.truth:
                file = stack.enter_context(options.truth.open("w", newline="", encoding="utf-8"))
                coroutines.append(write_truth(simulation, file, start_unix_s))
            if options.steer:
                coroutines.append(process_commands(simulation, _STDIN_FILENO))
            async with asyncio.TaskGroup() as tasks:
                for coroutine in coroutines:
                    tasks.create_task(coroutine)
                await output_task
    finally:
        loss_fields = (
            {} if isinstance(simulation, Fleet) else {"lost_frames": simulation.uart.lost_frames}
        )
        log.info("stopped", seconds=round(simulation.now_s, 1), **loss_fields)
