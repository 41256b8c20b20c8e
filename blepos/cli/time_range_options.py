"""The `--tag`, `--from` and `--to` options."""

import argparse
import math
import time

from blepos.errors import InputError
from blepos.storage.history.times import format_iso_time, parse_time


def add_time_range_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tag", action="append", default=[], help="only this tag, by name or id; may be repeated")
    add("--from", dest="start", metavar="TIME", help="as 2025-03-30T14:00 or 'yesterday 14:00'")
    add("--to", dest="end", metavar="TIME", help="the same; a day alone means its start")


def parse_time_range(options: argparse.Namespace) -> tuple[float, float]:
    """Return `--from` and `--to` in Unix seconds; an omitted bound is infinite."""
    now = time.time()
    start = -math.inf if options.start is None else parse_time(options.start, now)
    end = math.inf if options.end is None else parse_time(options.end, now)
    if end <= start:
        raise InputError(
            f"--to, {format_iso_time(end)}, is not after --from, {format_iso_time(start)}; "
            "for a whole day, give the next day as --to"
        )
    return start, end
