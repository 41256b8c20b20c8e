"""Rig operations, requested by `blepos anchors`, through the service's socket, or over MQTT."""

import asyncio
import time
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.receivers.health import get_anchor_labels
from blepos.receivers.rig.statistics import RigStatistics
from blepos.service.clock import Clock
from blepos.service.inputs import parse_filter_target
from blepos.service.rig.command_channel import CommandError
from blepos.service.rig.coordinator import Coordinator
from blepos.service.rig.shared_port import SharedPort
from blepos.service.topics import ListedAnchor, RigReply
from blepos.storage.config import Config
from firmware_protocol import Mode, commands

MAX_REQUEST_BYTES = 1024
LIST_DURATION_S = 3.0
OFF = "off"


class _Request(Struct, tag_field="op", forbid_unknown_fields=True):
    pass


class ListAnchors(_Request, tag="list"):
    pass


class ProbeNetwork(_Request, tag="probe"):
    """Query whether the coordinator has a ZigBee network."""


class SyncClocks(_Request, tag="sync"):
    pass


class SetFilter(_Request, tag="filter"):
    tag: Annotated[str, Meta(max_length=200)]  # or OFF


class SetMode(_Request, tag="mode"):
    mode: Literal["remote", "self"]


Request = ListAnchors | ProbeNetwork | SyncClocks | SetFilter | SetMode
REQUEST_TYPES: dict[str, type[Request]] = {
    kind.__struct_config__.tag: kind for kind in get_args(Request)
}


async def execute_request(
    request: Request, coordinator: Coordinator, config: Config, site: Site | None
) -> RigReply:
    """Execute `request` on the local port, or through the service if that holds the port.

    A failure is returned in the reply's `error`.
    """
    if isinstance(coordinator.port, SharedPort):
        return await _execute_via_service(coordinator.port, request, coordinator.path, site)
    reply, settings = RigReply(coordinator.path), coordinator.settings
    try:
        match request:
            case _ if not coordinator.port:
                raise CommandError("the port is not open; plug the coordinator in")
            case ListAnchors():
                reply.anchors = await _list_anchors(coordinator, site)
            case ProbeNetwork():
                reply.network = await coordinator.command_channel.has_network()
            case SyncClocks():
                await settings.apply_commands(commands.RESET_CLOCK)
            case SetFilter(tag) if tag == OFF:
                await settings.apply_commands(commands.FILTER_OFF)
            case SetFilter(tag):
                await settings.set_filter(parse_filter_target(config, tag))
            case SetMode(mode):
                await settings.apply_commands(commands.set_mode(Mode[mode.upper()]))
    except (CommandError, InputError) as error:
        reply.error, reply.bad_request = str(error), isinstance(error, InputError)
    if coordinator.share_port:  # only the service enforces the anchors' settings
        reply.is_managed, reply.mode, reply.filter = (
            True,
            _format_mode(settings.mode),
            settings.filtered_tag,
        )
        reply.noncompliant_anchors = settings.drift_detector.get_noncompliant_anchors(
            time.monotonic()
        )
    return reply


async def _execute_via_service(
    port: SharedPort, request: Request, path: str, site: Site | None
) -> RigReply:
    reply = msgspec.json.decode(
        await port.send_request(msgspec.json.encode(request)), type=RigReply
    )
    reply.port = path
    if site and reply.anchors is not None:
        reply.anchors = _merge_site_anchors(reply.anchors, site)
    return reply


async def _list_anchors(coordinator: Coordinator, site: Site | None) -> list[ListedAnchor]:
    statistics = RigStatistics(Clock().now())
    coordinator.on_input.append(statistics.handle_input)
    try:
        await asyncio.sleep(LIST_DURATION_S)
    finally:
        coordinator.on_input.remove(statistics.handle_input)
    offsets_ms = {key: round(ms) for key, ms in statistics.get_clock_offsets_ms().items()}
    anchors = [
        ListedAnchor(
            *get_anchor_labels(key, None),
            is_detected=True,
            mode=_format_mode(anchor_statistics.mode),
            reports_per_s=round(anchor_statistics.report_count / LIST_DURATION_S, 1),
            clock_offset_ms=offsets_ms.get(key),
        )
        for key, anchor_statistics in statistics.anchors.items()
    ]
    return _merge_site_anchors(anchors, site) if site else anchors


def _merge_site_anchors(anchors: list[ListedAnchor], site: Site) -> list[ListedAnchor]:
    """Return `anchors` with their names from `site`, plus the site's undetected anchors."""
    by_key = {normalize_anchor_id(anchor.id): anchor for anchor in anchors}
    for key in map(normalize_anchor_id, site.anchors):
        id, name = get_anchor_labels(key, site)
        by_key.setdefault(key, ListedAnchor(id, name, is_detected=False)).name = name
    return list(by_key.values())


def _format_mode(mode: Mode | None) -> str | None:
    return None if mode is None else mode.name.lower()
