"""`blepos anchors`: list the rig's anchors, or set their clocks, filter or mode."""

import argparse
import asyncio
import logging
import sys
from collections import Counter
from pathlib import Path

import msgspec

from blepos.async_utils import wait_for_first
from blepos.cli.formatting import format_table
from blepos.cli.service_options import load_config_from_options
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.logs import configure_logging
from blepos.service.inputs import Inputs
from blepos.service.rig import operations
from blepos.service.rig.coordinator import Coordinator
from blepos.service.topics import ListedAnchor, RigReply
from blepos.storage.config import Config

_OPERATION_SUMMARIES = {
    "list": "listen for 3 s, and show each anchor's mode, rate and clock",
    "sync": "set every anchor's clock to zero",
    "filter": "have the anchors report one tag alone, or all again",
    "mode": "remote: the anchors listen to tags; self: they advertise, and a ZigBee tag listens",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(title="operations", dest="op", metavar="OP", required=True)
    parsers = {
        operation: subparsers.add_parser(operation, help=summary, description=summary)
        for operation, summary in _OPERATION_SUMMARIES.items()
    }
    parsers["filter"].add_argument("tag", help="a listed tag's name, an address, or `off`")
    parsers["mode"].add_argument("mode", choices=["remote", "self"])
    parser.set_defaults(serial=None, config=None, json=False)
    for target_parser in (parser, *parsers.values()):  # accept these before or after the operation
        add = target_parser.add_argument_group(argument_default=argparse.SUPPRESS).add_argument
        add("--serial", action="append", metavar="PORT", help="a coordinator's port")
        add("--config", type=Path, metavar="FILE", help="a blepos.toml, for ports, tags and names")
        add("--json", action="store_true", help="print a line of JSON for each port")


def main(options: argparse.Namespace) -> None:
    configure_logging(logging.WARNING)
    if (
        not (options.serial or options.config)
        or not (config := load_config_from_options(options)).serial
    ):
        raise InputError("there is no rig to ask; give --serial PORT, or a --config that has one")
    fields = {name: value for name, value in vars(options).items() if name in ("tag", "mode")}
    if options.op == "filter" and options.tag in config.tags:  # the service may not list it
        fields["tag"] = config.tags[options.tag].id or config.resolve_tag_id(options.tag)
    try:
        request = msgspec.convert(fields, operations.REQUEST_TYPES[options.op])
    except msgspec.ValidationError as error:
        raise InputError(f"not a tag: {error}") from None
    replies = asyncio.run(
        _send_request_to_all_ports(
            request, config, config.load_site_and_model()[0] if options.op == "list" else None
        )
    )
    for reply in replies:
        if options.json:
            print(msgspec.json.encode(reply).decode())
        elif not reply.error:
            print(f"{reply.port}: {_format_reply(request, reply)}")
    for reply in replies:
        if reply.error:
            print(f"blepos: {reply.port}: {reply.error}", file=sys.stderr)
    if failed_replies := [reply for reply in replies if reply.error]:
        sys.exit(2 if failed_replies[0].bad_request else 1)


async def _send_request_to_all_ports(
    request: operations.Request, config: Config, site: Site | None
) -> list[RigReply]:
    """Execute `request` concurrently on each serial port of `config`; return the replies."""
    serial_config = Config(serial=config.serial, tags=config.tags)
    inputs = Inputs(serial_config, site, lambda _: None, Counter(), passive=True, retry=False)

    async def send_request(radio: Coordinator) -> RigReply:
        await radio.opened.wait()
        return await operations.execute_request(request, radio, config, site)

    return await asyncio.gather(
        *(wait_for_first(radio.run(), send_request(radio)) for radio in inputs.coordinators)
    )


def _format_reply(request: operations.Request, reply: RigReply) -> str:
    """Return the human-readable form of `reply`, the result of `request`."""
    persistence_note = " The service keeps them so until it restarts." if reply.is_managed else ""
    match request:
        case operations.SetFilter(operations.OFF):
            return f"the anchors were told to report every tag.{persistence_note}"
        case operations.SetFilter(tag):
            return f"the anchors were told to report {tag} alone.{persistence_note}"
        case operations.SetMode(mode):
            return f"the anchors were told to be in {mode} mode.{persistence_note}"
        case operations.SyncClocks():
            return "the anchors were told to set their clocks to zero."
    anchors = reply.anchors or []
    # In self mode an anchor has a second row, with no mode, unless the site gives its number.
    heading = f"{sum(anchor.mode is not None for anchor in anchors)} anchors heard"
    if reply.is_managed:
        heading += (
            f"; the service keeps the filter {f'on {reply.filter}' if reply.filter else 'off'}"
        )
    rows = (
        [("id", "name", "mode", "reports/s", "clock"), *map(_format_anchor_row, anchors)]
        if anchors
        else []
    )
    return "\n".join([heading, format_table(rows, text_columns=5)])


def _format_anchor_row(anchor: ListedAnchor) -> tuple[str, str, str, str, str]:
    """Return the table cells of `anchor`: id, name, mode, report rate and clock offset."""
    name = anchor.name if anchor.name != anchor.id else ""
    if not anchor.is_detected:
        return anchor.id, name, "silent", "", ""
    clock = "" if anchor.clock_offset_ms is None else f"{anchor.clock_offset_ms / 1000:+.3f} s"
    return anchor.id, name, anchor.mode or "", f"{anchor.reports_per_s:.1f}", clock
