"""`blepos plan`: predict the error of an anchor layout, and propose additional anchors."""

import argparse
import json
import sys
from pathlib import Path
from textwrap import indent

from blepos.cli.formatting import format_table
from blepos.cli.options import parse_non_negative_int, parse_positive_float
from blepos.errors import InputError
from blepos.research.planner.assumptions import ANTENNA_COUNT_BY_KIND, Assumptions
from blepos.storage.site import read_site
lazy from blepos.research.planner import formatting
lazy from blepos.research.planner.forecast import compute_forecast
lazy from blepos.research.planner.html_report import write_plan_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, defaults = parser.add_argument, Assumptions()
    add("--site", required=True, type=Path, help="the site's TOML file")
    add(
        "--add",
        type=parse_non_negative_int,
        default=0,
        metavar="N",
        help="find places for this many more anchors",
    )
    add(
        "--anchors",
        choices=ANTENNA_COUNT_BY_KIND,
        default=defaults.anchors,
        help="rig (the default) has 4 antennas; plain has one, like an ESP32",
    )
    add(
        "--spacing",
        type=parse_positive_float,
        default=defaults.spacing_m,
        metavar="M",
        help="metres between the points of the survey to come (%(default)g)",
    )
    add(
        "--readings",
        type=parse_non_negative_int,
        default=defaults.readings,
        metavar="N",
        help="from each antenna at each of those points (%(default)s)",
    )
    add("--json", action="store_true", help="print the answer as JSON")
    add("--report", type=Path, metavar="DIR", help="also write DIR/index.html, with maps")


def main(options: argparse.Namespace) -> None:
    if not options.readings:
        raise InputError("--readings 0 would be no survey; use 1 or more")
    site = read_site(options.site)
    try:
        plan = compute_forecast(
            site, Assumptions(options.anchors, options.spacing, options.readings), options.add
        )
    except InputError as error:
        raise InputError(f"{options.site}: {error}") from None
    if options.json:
        print(json.dumps(formatting.forecast_to_json(plan), indent=2))
    else:
        print(
            *formatting.describe_predictions(plan), *formatting.describe_assumptions(plan), sep="\n"
        )
        for title, table in formatting.build_terminal_tables(plan):
            print(f"\n{title}:\n{indent(format_table(table), '  ')}")
        print(f"\n{formatting.DISCLAIMER}")
    if options.report:
        print(f"Wrote {write_plan_report(options.report, plan, options.site)}", file=sys.stderr)
