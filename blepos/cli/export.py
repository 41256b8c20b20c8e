"""`blepos export`: convert a survey or a recording to a format that other programs read."""

import argparse
import sys
from pathlib import Path

from blepos.cli.formatting import describe_dropped
from blepos.cli.options import add_columns_argument
from blepos.errors import InputError
from blepos.storage.export.log import write_log
from blepos.storage.export.source import ExportSource
from blepos.storage.export.tables import write_features, write_readings
from blepos.storage.site import read_site

_OMITTED_ROW_DESCRIPTIONS = {
    "log": "advertisements that not all four anchors heard",
    "features": "samples that lack a level",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, metavar="FILE_OR_FOLDER", help="a survey or any recording")
    add(
        "--as",
        dest="form",
        required=True,
        choices=("log", "features", "readings"),
        help="the original logger's log, its authors' table of features, or a reading a row",
    )
    add("--output", required=True, type=Path, metavar="PATH", help="a folder for a survey's logs")
    add("--tag", action="append", default=[], metavar="ID", help="only this tag; may be repeated")
    add("--site", type=Path, help="gives the anchors' names, order and numbers, and the floors")
    add_columns_argument(parser)
    add("--keep-incomplete", action="store_true", help="features: leave missing levels empty")
    add("--force", action="store_true", help="replace an existing output")


def main(options: argparse.Namespace) -> None:
    _validate_options(options)
    site = read_site(options.site) if options.site else None
    contents = ExportSource(options.source, site, options.tag, options.columns)
    if options.form == "log":
        counts = write_log(contents, options.output)
    elif options.form == "features":
        counts = write_features(contents, options.output, not options.keep_incomplete)
    else:
        counts = write_readings(contents, options.output)
    lines = [f"Wrote {options.output}: {counts['written']:,} rows."]
    if counts["left_out"]:
        lines.append(f"Left out {counts['left_out']:,} {_OMITTED_ROW_DESCRIPTIONS[options.form]}.")
    lines += [f"Ignored {reason}" for reason in contents.ignored]
    print(*lines, *describe_dropped(contents.dropped), sep="\n", file=sys.stderr)


def _validate_options(options: argparse.Namespace) -> None:
    output, source = options.output.resolve(), options.source.resolve()
    inputs = [source, *([options.site.resolve()] if options.site else [])]
    if output.is_relative_to(source) or any(path.is_relative_to(output) for path in inputs):
        raise InputError(f"{options.output}: overlaps what is being read; choose another place")
    is_empty_directory = output.is_dir() and not any(output.iterdir())
    if output.exists() and not (options.force or is_empty_directory):
        raise InputError(f"{options.output}: already exists; choose another name, or add --force")
    if options.keep_incomplete and options.form != "features":
        raise InputError("--keep-incomplete is for --as features; leave it out")
