"""`blepos survey`: record a tag's RSSI at known positions or in known zones."""

import argparse
import asyncio
import logging
import sys
from pathlib import Path

from blepos.application.survey.coverage import SPACING_M, plan_grid
from blepos.async_utils import run_until_stopped
from blepos.cli.options import make_coordinates_parser, parse_positive_float
from blepos.cli.service_options import (
    add_config_arguments,
    add_input_arguments,
    load_config_from_options,
)
from blepos.cli.terminal_survey import TerminalSurvey
from blepos.core.records import AWAY, ELSEWHERE, Location, ZoneInfo
from blepos.core.site import Site, Zone
from blepos.errors import InputError
from blepos.logs import configure_logging
from blepos.storage.config import Config
from blepos.storage.site import read_site
from blepos.storage.survey.directory import SurveyDirectory
from blepos.storage.toml import suggest_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With none of --at, --zone and --undo, it guides you through a grid."
    add = parser.add_argument
    add("--tag", help="the tag in your hand: its id, or its name in the configuration")
    add("--output", type=Path, default=Path("survey"), metavar="DIR", help="default: survey")
    add("--site", type=Path, help="the site's TOML file, for its anchors, floors and zones")
    add("--floor", metavar="NAME", help="on a site of several floors")
    add(
        "--seconds",
        type=parse_positive_float,
        metavar="S",
        help="at least this long (5 at a point, 60 in a zone); slow receivers take longer",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--at", type=make_coordinates_parser(2), metavar="X,Y", help="add the point where you stand"
    )
    add("--zone", metavar="NAME", help="add a zone, while you walk round it")
    add("--undo", action="store_true", help="set the newest point or zone aside")
    add(
        "--area", type=make_coordinates_parser(4), metavar="X,Y,X,Y", help="two corners of the grid"
    )
    add = parser.add_argument
    add(
        "--spacing",
        type=parse_positive_float,
        default=SPACING_M,
        metavar="M",
        help="of the grid (2)",
    )
    add_config_arguments(parser)
    add_input_arguments(parser)


def main(options: argparse.Namespace) -> None:
    directory = SurveyDirectory(options.output)
    if options.undo:
        print(f"Set {directory.undo_entry().path.name} aside.", file=sys.stderr)
        return
    configure_logging(logging.WARNING)
    config = load_config_from_options(options)
    site = read_site(options.site) if options.site else config.load_site_and_model()[0]
    targets = _build_targets(options, site)
    tag = config.add_tag(_select_tag(options.tag, config))
    surveyor = TerminalSurvey(config, site, directory, tag, options.seconds)
    is_single_target = options.at or options.zone is not None
    run_until_stopped(_run_survey(surveyor, targets, guided=not is_single_target))
    if surveyor.interrupted:
        advice = "" if is_single_target else " The same command goes on from here."
        print(f"Stopped. What was heard is kept in {directory.path}.{advice}", file=sys.stderr)
        raise KeyboardInterrupt


async def _run_survey(
    surveyor: TerminalSurvey, targets: list[Location] | list[ZoneInfo], guided: bool
) -> None:
    async with asyncio.TaskGroup() as tasks:
        input_task = tasks.create_task(surveyor.inputs.run())
        await (
            surveyor.run_guided_survey(targets) if guided else surveyor.record_target(targets[0])
        )
        input_task.cancel()


def _select_tag(requested_tag: str | None, config: Config) -> str:
    """Return `requested_tag`, or the only tag in `config` if it is None."""
    if requested_tag is None and len(config.tags) != 1:
        remedy = ", ".join(config.tags) or "`blepos doctor` lists those that are heard"
        raise InputError(f"--tag is missing; name the tag that you carry ({remedy})")
    return next(iter(config.tags)) if requested_tag is None else requested_tag


def _build_targets(
    options: argparse.Namespace, site: Site | None
) -> list[Location] | list[ZoneInfo]:
    """Return the labels to survey: one zone, one point, or the points of a grid."""
    floor, floors = options.floor, site.floors if site else {}
    if site and floor is not None and floor not in floors:
        raise InputError(f"--floor: the site has no {floor!r}; {suggest_name(floor, floors)}")
    if options.zone is not None:
        if (zone := options.zone.strip()).lower() in ("", AWAY, ELSEWHERE):
            raise InputError(f"--zone: {zone!r} has another meaning in topics; choose another name")
        return [ZoneInfo(zone, floor)]
    if floors and floor is None and (options.at or options.area):
        raise InputError(f"--floor is missing; use one of: {', '.join(floors)}")
    if options.at:
        x, y = options.at
        return [Location(x, y, floor)]
    if options.area:
        x0, y0, x1, y1 = options.area
        area = Site("", zones={"": Zone([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])})
        points = [point._replace(floor=floor) for point in plan_grid(area, options.spacing)]
    else:
        points = [
            p for p in plan_grid(site or Site(""), options.spacing) if floor in (None, p.floor)
        ]
    if not points:
        raise InputError(
            "there is no grid to walk; give --area, or a --site with zones or placed anchors, "
            "or add one point with --at X,Y"
        )
    return points
