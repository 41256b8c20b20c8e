"""`blepos record`: save the input records to a capture file."""

import argparse
import logging
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

from blepos.async_utils import run_until_stopped
from blepos.cli.formatting import describe_dropped
from blepos.cli.options import parse_positive_float
from blepos.cli.service_options import (
    add_config_arguments,
    add_input_arguments,
    load_config_from_options,
)
from blepos.logs import configure_logging
from blepos.receivers.inputs import DecodedInput
from blepos.service.inputs import Inputs
from blepos.service.rig.port import PortError
from blepos.storage.capture import CaptureWriter

_MAX_COUNTED_LINKS = 200_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", required=True, type=Path, metavar="FILE", help="the capture; must be new")
    add(
        "--seconds",
        type=parse_positive_float,
        metavar="S",
        help="stop after this long, not at Ctrl-C",
    )
    add_config_arguments(parser)
    add_input_arguments(parser)


def main(options: argparse.Namespace) -> None:
    configure_logging(logging.WARNING)
    dropped, counts, links = Counter[str](), Counter[str](), set[tuple[str, str]]()

    def write_input(decoded_input: DecodedInput) -> None:
        capture.write(decoded_input.record)
        if decoded_input.record.connected is not None:
            return
        if not counts:
            print(f"Recording to {options.output}; Ctrl-C stops.", file=sys.stderr)
        counts["reports"] += len(decoded_input.reports)
        if len(links) < _MAX_COUNTED_LINKS:
            links.update((report.anchor, report.tag) for report in decoded_input.reports)

    inputs = Inputs(
        load_config_from_options(options), None, write_input, dropped, passive=True, retry=False
    )
    if inputs.connection:
        inputs.subscribe_motion(inputs.connection)
    with closing(CaptureWriter(options.output)) as capture:
        try:
            run_until_stopped(inputs.run(), options.seconds)
        except PortError:
            if not counts:  # an empty capture would block the next attempt
                options.output.unlink()
            raise
    anchor_count, tag_count = (len({link[index] for link in links}) for index in (0, 1))
    qualifier = "over " * (len(links) >= _MAX_COUNTED_LINKS)
    summary = (
        f"{counts['reports']:,} reports of {qualifier}{tag_count} tags from {anchor_count} anchors"
    )
    print(
        f"Wrote {options.output}: {summary}.", *describe_dropped(dropped), sep="\n", file=sys.stderr
    )
