"""`blepos history`: query the history database, or delete a tag's data."""

import argparse
import csv
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from blepos.cli.formatting import format_table
from blepos.cli.installation_options import add_config_argument, resolve_config_path
from blepos.cli.time_range_options import add_time_range_arguments, parse_time_range
from blepos.core.identity import normalize_identity
from blepos.core.ids import escape_control_characters
from blepos.errors import InputError
from blepos.storage.config import Config, read_config
from blepos.storage.default_paths import CONFIG_NAME
from blepos.storage.files import escape_csv_cell
from blepos.storage.history.reader import HistoryQuery, HistoryReader, read_history
from blepos.storage.history.settings import resolve_history_settings
from blepos.storage.history.times import format_iso_time, parse_time
lazy from blepos.service.history.forget import forget_tags

_QUERY_DESCRIPTIONS = {
    "at": "where each tag was at a time",
    "visits": "each visit to a zone",
    "dwell": "the time spent in each zone",
    "track": "the path",
    "forget": "remove all that is kept of the tags or people that --tag names",
}
_POSITION_COLUMNS = "tag", "time", "zone", "floor", "x", "y", "accuracy"
_TIME_COLUMNS = "time", "entered", "left"
_TEXT_COLUMNS = "tag", "zone", "floor", "day", *_TIME_COLUMNS
_ROWS_PER_PAGE = 1000  # the header is repeated for each page, which bounds memory use


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "question",
        choices=_QUERY_DESCRIPTIONS,
        help="; ".join(
            f"{name}: {description}" for name, description in _QUERY_DESCRIPTIONS.items()
        ),
    )
    # With nargs="*", argparse would reject a time that follows an option.
    add("time", nargs="+", metavar="TIME", help="for `at`, as for --from (now)").required = False
    source_group = parser.add_mutually_exclusive_group()
    source_group.add_argument("--file", type=Path, metavar="DB", help="a history")
    add_config_argument(source_group)
    add_time_range_arguments(parser)
    add("--zone", action="append", default=[], help="only this zone; may be repeated")
    add("--daily", action="store_true", help="for `dwell`: a row for each day")
    format_group = parser.add_mutually_exclusive_group()
    format_group.add_argument("--json", action="store_true", help="JSON Lines, with Unix times")
    format_group.add_argument("--csv", action="store_true", help="for a spreadsheet")


def main(options: argparse.Namespace) -> None:
    _validate_options(options)
    path, config, config_path = _locate_history(options)
    if options.question == "forget":
        tags = ", ".join(map(normalize_identity, options.tag))
        messages = forget_tags(options.tag, path, config, config_path)
        print(f"Forgot {tags}.", *messages, "Backups are not changed.", sep="\n", file=sys.stderr)
    else:
        _print_query_result(path, options)


def _print_query_result(path: Path, options: argparse.Namespace) -> None:
    query = HistoryQuery(options.tag, options.zone, *parse_time_range(options))
    with read_history(path) as history:
        columns, rows = _execute_query(history, query, options)
        write_rows = _write_json if options.json else _write_csv if options.csv else _write_table
        if not write_rows(columns, iter(rows)):
            extent = " to ".join(map(format_iso_time, history.get_time_range() or ()))
            print(f"Nothing matches; {path} covers {extent or 'no time'}.", file=sys.stderr)


def _validate_options(options: argparse.Namespace) -> None:
    has_span = options.start is not None or options.end is not None
    if options.time and options.question != "at":
        raise InputError(f"`{options.question}` takes no {options.time[0]!r}; use --from and --to")
    if options.question == "at" and has_span:
        raise InputError("`at` takes one time; for a span, ask for `visits` or `track`")
    if options.daily and options.question != "dwell":
        raise InputError("--daily is for `dwell`; leave it out")
    if options.question == "forget" and (has_span or options.zone or not options.tag):
        raise InputError("`forget` removes all of a tag; give --tag, and no --zone, --from or --to")


def _locate_history(options: argparse.Namespace) -> tuple[Path, Config, Path | None]:
    """Return the database's path, the configuration and its path.

    The last is None for a `--file` that is not an installation's history. A database may exist even
    if `[history]` is off.
    """
    if options.file:
        config_path = options.file.parent / CONFIG_NAME
        if options.question == "forget" and config_path.exists():
            config = read_config(config_path)
            if Path(resolve_history_settings(config, config_path).file) == options.file:
                return options.file, config, config_path
        return options.file, Config(), None
    if not ((path := resolve_config_path(options)).exists() or options.config):
        raise InputError(f"there is no {path} here; give --config FILE or --file DB")
    config = read_config(path)
    return Path(resolve_history_settings(config, path).file), config, path


def _execute_query(
    history: HistoryReader, query: HistoryQuery, options: argparse.Namespace
) -> tuple[Sequence[str], Iterable[msgspec.Struct]]:
    """Run `query` on `history` and return the column names and the rows."""
    match options.question:
        case "at":
            timestamp = parse_time(" ".join(options.time or ["now"]), time.time())
            return _POSITION_COLUMNS, history.query_locations(timestamp, query)
        case "visits":
            return ("tag", "zone", "entered", "left", "seconds", "cut"), history.query_visits(query)
        case "dwell":
            columns = "tag", *["day"] * options.daily, "zone", "seconds", "visits"
            return columns, history.query_dwell_times(query, daily=options.daily)
    return _POSITION_COLUMNS, history.query_track(query)


def _paginate_rows(rows: Iterator[msgspec.Struct]) -> Iterator[list[msgspec.Struct]]:
    return iter(lambda: list(islice(rows, _ROWS_PER_PAGE)), [])


def _write_json(_: Sequence[str], rows: Iterator[msgspec.Struct]) -> int:
    """Write `rows` as JSON Lines. Return 0 if there were none."""
    return sum(
        map(sys.stdout.buffer.write, map(msgspec.json.Encoder().encode_lines, _paginate_rows(rows)))
    )


def _write_csv(columns: Sequence[str], rows: Iterator[msgspec.Struct]) -> int:
    """Write `columns` of `rows` as CSV. Return 0 if there were no rows."""
    (writer := csv.writer(sys.stdout, lineterminator="\n")).writerow(columns)
    formatters: list[Callable[[Any], object]] = [
        _format_csv_time if c in _TIME_COLUMNS else escape_csv_cell for c in columns
    ]
    return sum(
        writer.writerow(
            [
                format_cell(getattr(row, name))
                for name, format_cell in zip(columns, formatters, strict=True)
            ]
        )
        for row in rows
    )


def _format_csv_time(seconds: float | None) -> str | None:
    return None if seconds is None else format_iso_time(seconds)


def _write_table(columns: Sequence[str], rows: Iterator[msgspec.Struct]) -> int:
    """Print `rows` as tables, omitting empty optional `columns`. Return the row count."""
    row_count = 0
    for page in _paginate_rows(rows):
        visible_columns = [
            c
            for c in columns
            if c in ("zone", "left") or any(getattr(r, c) is not None for r in page)
        ]
        heading = [{"seconds": "time spent", "cut": ""}.get(name, name) for name in visible_columns]
        body = [
            [_format_cell(name, getattr(row, name)) for name in visible_columns] for row in page
        ]
        print(
            format_table(
                [heading, *body],
                text_columns=sum(name in _TEXT_COLUMNS for name in visible_columns),
            )
        )
        row_count += len(page)
    return row_count


def _format_cell(column: str, value: Any) -> str:
    if value is None:
        return {"zone": "(not known)", "left": "(still there)"}.get(column, "")
    if column in _TIME_COLUMNS:
        return format_iso_time(value, " ")
    if column == "seconds":
        minutes, seconds = divmod(round(value), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if column == "cut":
        return "then a gap" if value else ""
    return escape_control_characters(str(value))
