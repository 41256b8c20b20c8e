"""`blepos replay`: run a recording through the pipeline and output its positions."""

import argparse
import csv
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import msgspec

from blepos.cli.formatting import describe_dropped
from blepos.cli.options import add_columns_argument, parse_non_negative_float
from blepos.cli.service_options import (
    add_config_arguments,
    add_model_arguments,
    load_config_from_options,
)
from blepos.cli.time_range_options import add_time_range_arguments, parse_time_range
from blepos.cli.web_options import add_web_argument, resolve_web_settings
from blepos.core.method import Model
from blepos.core.people import PeopleTracker
from blepos.core.records import Position
from blepos.errors import InputError
from blepos.receivers.health import get_anchor_labels
from blepos.storage.config import Config
from blepos.storage.files import escape_csv_cell
from blepos.storage.history.times import parse_time
from blepos.storage.recording_date import MIN_DATED_TIME_S, MODIFICATION_DATE
from blepos.storage.recordings import read_initial_state, read_inputs
from blepos.storage.replay import (
    ReplayBatch,
    create_replay_pipeline,
    filter_replay,
    replay_recording,
)
lazy from blepos.async_utils import run_until_stopped
lazy from blepos.logs import configure_logging
lazy from blepos.service.mqtt.playback import publish_replay
lazy from blepos.storage.history.backfill import record_history
lazy from blepos.storage.history.journal import Journal
lazy from blepos.storage.history.writer import HistoryWriter
lazy from blepos.web.replay import ReplayWebUi

REPLAY_PREFIX = "blepos-replay"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        type=Path,
        help="a rig log, readings table, wide table, serial dump, capture, or a folder of them",
    )
    add_config_arguments(parser)
    add_model_arguments(parser)
    add("--site", help="a site.toml, whose zones, names and plans replace the model's")
    add_columns_argument(parser)
    add(
        "--date",
        metavar="DAY",
        help="the day of a recording that has no dates, as 2025-03-30, or `modified` for the day "
        "on which the file was last written (default: a date in the file's or its folder's name)",
    )
    add_time_range_arguments(parser)
    add("--format", choices=("jsonl", "csv"), default="jsonl", help="of standard output")
    add("--history", type=Path, metavar="DB", help="also add what happened to this history")
    add(
        "--speed",
        type=parse_non_negative_float,
        default=1.0,
        metavar="X",
        help="with --mqtt or --web, this many times the recording's pace (1); 0 for no pauses",
    )
    add_web_argument(parser, "show it on the page's map, from when a browser opens that")


def main(options: argparse.Namespace) -> None:
    config = load_config_from_options(options)
    config.site = options.site or config.site
    if not (model := config.load_site_and_model()[1]):
        raise InputError("replay needs a model; give --model, or a --config that names one")
    tracking_settings = config.settings
    tag_ids = {config.resolve_tag_id(config.add_tag(tag)) for tag in options.tag}
    # Unselected tags are still tracked, because anchor drift is estimated from all tags.
    settings = replace(tracking_settings, names=config.settings.names)
    pipeline = create_replay_pipeline(model, settings, read_initial_state(options.file))
    pipeline.register_tags(settings.names)
    date = options.date
    if date not in (None, MODIFICATION_DATE):
        date = parse_time(date, time.time())
    recording = read_inputs(
        options.file,
        model.site,
        pipeline.dropped,
        config.build_identities(),
        options.columns,
        model.anchors,
        date,
    )
    batches = replay_recording(pipeline, settings, recording, options.file)
    if tag_ids or options.start is not None or options.end is not None:
        batches = filter_replay(batches, tag_ids, *parse_time_range(options), options.file)
    first_batch = next(batches)  # reject an unreadable file before any output
    batches = chain([first_batch], batches)
    with ExitStack() as stack:
        if options.history:
            batches = _write_through_history(batches, options.history, config, model, stack)
        if options.mqtt is not None or options.web is not None:
            _publish_replay(batches, config, model, options)
        else:
            _print_positions(batches, options)
    if first_batch.now < MIN_DATED_TIME_S:
        print(
            "The recording has no date, so `time` is its own clock in seconds. Give --date.",
            file=sys.stderr,
        )
    for line in describe_dropped(pipeline.dropped):
        print(line, file=sys.stderr)
    if pipeline.unknown_anchors:
        unknown_labels = sorted(
            get_anchor_labels(key, model.site)[0] for key in pipeline.unknown_anchors
        )
        print(f"Anchors not in the model: {', '.join(unknown_labels)}", file=sys.stderr)


def _write_through_history(
    batches: Iterator[ReplayBatch],
    path: Path,
    config: Config,
    model: Model,
    stack: ExitStack,
) -> Iterator[ReplayBatch]:
    """Return an iterator over `batches` that also writes them to the history at `path`.

    It stores the tags and people of `config`, or all tags if none is listed. Nothing expires.
    """

    def report_overlap() -> None:
        if seconds := round(writer.overlap_s):
            print(
                f"{path} had {seconds:,} s of these tags already, and kept them.", file=sys.stderr
            )

    writer = stack.enter_context(closing(HistoryWriter(path)))
    writer.update_names({}, [zone_info.zone for zone_info in model.list_zones()])
    stack.callback(report_overlap)
    journal = Journal(config.settings.names or None, PeopleTracker(config.tags_by_person))
    return stack.enter_context(closing(record_history(writer, journal, batches)))


def _publish_replay(
    batches: Iterator[ReplayBatch], config: Config, model: Model, options: argparse.Namespace
) -> None:
    """Send `batches` to the MQTT broker, the web UI or both."""

    # Unless --prefix is given, a replay must not publish on the live site's topics.
    config.mqtt.prefix = options.prefix or REPLAY_PREFIX
    retain = options.prefix is not None
    publish_to_broker = partial(publish_replay, config=config, speed=options.speed, retain=retain)
    if options.web is None:
        return run_until_stopped(publish_to_broker(batches))

    configure_logging()
    directory = options.config.parent if options.config else Path()
    web_ui = ReplayWebUi(resolve_web_settings(options, config), directory, config, model)
    consumer = None if options.mqtt is None else publish_to_broker
    return run_until_stopped(
        web_ui.serve_replay(options.file.name, batches, options.speed, consumer)
    )


def _print_positions(batches: Iterator[ReplayBatch], options: argparse.Namespace) -> None:
    """Write the positions in `batches` to standard output, in the requested format."""
    positions = ([e for e in batch.events if type(e) is Position] for batch in batches)
    try:
        (_write_csv if options.format == "csv" else _write_json_lines)(positions)
    except BrokenPipeError:
        if options.history:  # complete the history even though the reader closed the pipe
            deque(batches, maxlen=0)
        raise


def _write_json_lines(batches: Iterable[list[Position]]) -> None:
    encoder = msgspec.json.Encoder()
    for positions in batches:
        sys.stdout.buffer.write(encoder.encode_lines(positions))


def _write_csv(batches: Iterable[list[Position]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(Position.__struct_fields__)
    for positions in batches:
        writer.writerows(map(escape_csv_cell, msgspec.structs.astuple(p)) for p in positions)
