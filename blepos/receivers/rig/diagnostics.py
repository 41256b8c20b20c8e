"""Diagnostics for one coordinator and its anchors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blepos.core.ids import normalize_anchor_id
from blepos.core.site import Site
from blepos.receivers.diagnostics import Diagnostic, format_anchor, format_anchors, format_count
from blepos.receivers.health import RIG_TIMEOUT_S
from blepos.receivers.rig.statistics import RigStatistics
from firmware_protocol import Mode
from firmware_protocol.messages import BAUD

UART_BYTES_PER_S = BAUD / 10
UART_SATURATION_LOAD = 0.85

NO_NETWORK_MESSAGE = (
    "the coordinator has no ZigBee network; plug in the module that the anchors were built for. "
    "Do not form a new network on this one alone: the anchors' firmware cannot join it"
)
POWER_REMEDY = (
    "charge or change its battery, which lasts about a day; if it has power, switch it off and on"
)
SATURATION_REMEDY = (  # measured with tools/crowded_uart.py
    "expect 1.2 times the error with 10 tags, 1.6 with 30 and 2 with 100, passers-by included; "
    "for less, slow the tags down, filter for one, or share the anchors among more coordinators"
)
DISABLE_FILTER_REMEDY = "run `blepos anchors filter off`"

_MIN_TAG_REPORTS = 3
_MAX_NOISE_BYTES = 20  # more than the truncated frame at the start of a session
_MAX_DAMAGED_FRACTION = 0.15
_REPORT_BYTES = 55
_MAX_LOSS_FRACTION = 0.25
_MIN_ANTENNA_TEST_REPORTS = 20
# Above 0 to allow for noise; a working antenna in a deep fade exceeds it.
_DEAD_ANTENNA_FRACTION = 0.005
_MAX_CLOCK_RANGE_MS = 100


class ProbeResult(NamedTuple):
    """The state reported by the coordinator, and by the service if it owns the port."""

    has_network: bool | None = None
    owned_by_service: bool = False  # only the service reports the next two fields
    filter: str | None = None
    unresponsive_anchors: Sequence[str] = ()


class RigDiagnosticSession(RigStatistics):
    """A diagnostic session on one serial port."""

    def __init__(self, start_time: float, description: str) -> None:
        super().__init__(start_time, description)
        self.probe = ProbeResult()
        self.port = ""
        self.error: str | None = None  # from opening or reading the port
        self.requested_filter: str | None = None
        self.needs_commands = False

    @property
    def confirmed_tags(self) -> list[str]:
        """The received tags, without addresses that line noise has corrupted."""
        min_reports = min(_MIN_TAG_REPORTS, self.tag_report_counts.total() / 10)
        return [
            tag
            for tag, report_count in self.tag_report_counts.items()
            if report_count >= min_reports
        ]

    def get_diagnostics(self, site: Site | None) -> Iterator[Diagnostic]:
        if self.error:
            yield Diagnostic.from_error("port", self.error)
            return
        suffix = ", through the running service" * self.probe.owned_by_service
        yield Diagnostic("ok", "port", f"{self.port} is open{suffix}")
        yield _check_coordinator(self)
        if self.anchors:
            for check in (
                _check_anchors,
                _check_modes,
                _check_antennas,
                _check_clocks,
                _check_serial_line,
            ):
                yield from check(self, site)
        elif self.probe.has_network:
            cause = f"no anchor was heard in {self.duration_s:.0f} s"
            remedy = "switch them on: a battery lasts about a day. A sound rig can pause for 9 s"
            yield Diagnostic("wrong", "anchors", cause, remedy)


def _check_coordinator(session: RigDiagnosticSession) -> Diagnostic:
    """Check that the coordinator responds at the expected baud rate and has a network."""
    if has_network := session.probe.has_network:
        return Diagnostic("ok", "network", "the coordinator answers, and has a ZigBee network")
    if has_network is False:
        return Diagnostic.from_error("network", NO_NETWORK_MESSAGE)
    if session.anchors:
        return Diagnostic(
            "wrong" if session.needs_commands else "note",
            "commands",
            "the coordinator does not answer commands, so filter, mode and clocks cannot be set; "
            "positions do not need them",
            "check the wire from the adapter's TX, then plug the coordinator in again",
        )
    baud_remedy = (
        "set the module to 115200 baud: send it ATS12=0C10 from a terminal at 19200, its default"
    )
    if (noise_bytes := session.dropped["noise_bytes"]) > _MAX_NOISE_BYTES:
        cause = (
            f"wrong baud rate, or another device: {noise_bytes:,} bytes came, and none made sense"
        )
        return Diagnostic("wrong", "baud", cause, baud_remedy)
    cause = "nothing comes from the port, and nothing there answers"
    return Diagnostic(
        "wrong", "commands", cause, f"check that it is the coordinator's; if so, {baud_remedy}"
    )


def _check_anchors(session: RigDiagnosticSession, site: Site | None) -> Iterator[Diagnostic]:
    """Report anchors that are inactive, ignore commands or receive no tag."""
    # In self mode an anchor also appears under its number, unless the site maps that number.
    physical_anchors = {
        key: statistics
        for key, statistics in session.anchors.items()
        if statistics.mode is not None
    }
    yield Diagnostic(
        "ok",
        "anchors",
        f"{format_count(len(physical_anchors), 'anchor')} heard: "
        f"{format_anchors(physical_anchors, site)}",
    )
    for key, statistics in physical_anchors.items():
        if (inactive_s := session.active_s - statistics.last_seen_s) > RIG_TIMEOUT_S:
            cause = f"{format_anchor(key, site)} has been silent for the last {inactive_s:.0f} s"
            yield Diagnostic("wrong", "silent", cause, POWER_REMEDY)
    if unresponsive_anchors := session.probe.unresponsive_anchors:
        cause = (
            f"{format_anchors(map(normalize_anchor_id, unresponsive_anchors), site)}: the "
            "service's commands are ignored"
        )
        remedy = "switch it off and on; if that does not help, move it nearer to the coordinator"
        yield Diagnostic(
            "wrong", "commands", f"{cause}, so its clock, filter or mode is wrong", remedy
        )
    idle_anchors = [
        key
        for key, statistics in physical_anchors.items()
        if statistics.mode == Mode.REMOTE and not statistics.report_count
    ]
    if idle_anchors and session.tag_report_counts:
        cause = f"{format_anchors(idle_anchors, site)}: alive, but reporting no tag"
        yield Diagnostic("note", "filter", cause, f"if a tag is near it, {DISABLE_FILTER_REMEDY}")
    elif idle_anchors:
        yield _check_filter(session)


def _check_filter(session: RigDiagnosticSession) -> Diagnostic:
    """Explain why no anchor reports a tag."""
    cause = "the anchors are alive, but report no tag"
    if tag := session.probe.filter:
        cause += f": the service has their filter on {tag}, which hides all others"
        return Diagnostic(
            "wrong", "filter", cause, f"switch that tag on, or {DISABLE_FILTER_REMEDY}"
        )
    if session.probe.owned_by_service:
        return Diagnostic(
            "wrong", "tags", f"{cause}, with the filter off", "switch a tag on near them"
        )
    cause += ": a filter for an absent address hides them all, or none is advertising"
    return Diagnostic(
        "wrong", "filter", cause, f"{DISABLE_FILTER_REMEDY}; if nothing changes, check the tag"
    )


def _check_modes(session: RigDiagnosticSession, site: Site | None) -> Iterator[Diagnostic]:
    """Check that all anchors are in the same mode, and that self mode has a tag."""
    all_statistics = session.anchors.items()
    remote_mode_keys, self_mode_keys = (
        [key for key, statistics in all_statistics if statistics.mode == mode] for mode in Mode
    )
    if remote_mode_keys and self_mode_keys:
        cause = (
            f"{format_anchors(remote_mode_keys, site)} in remote mode, as after a reboot, and "
            "the rest in self mode"
        )
        remedy = "run `blepos anchors mode self`, or `mode remote`; `mode` in [[serial]] keeps it"
        yield Diagnostic("wrong", "mode", cause, remedy)
    elif self_mode_keys and not session.tag_report_counts:
        cause = "the anchors are in self mode, where only a tag with a ZigBee radio is positioned"
        remedy = "switch such a tag on, or run `blepos anchors mode remote`"
        yield Diagnostic("wrong", "mode", f"{cause}, and none was heard", remedy)
    elif self_mode_keys:
        yield Diagnostic("ok", "mode", "the anchors are in self mode")


def _check_antennas(session: RigDiagnosticSession, site: Site | None) -> Iterator[Diagnostic]:
    """Report antennas that miss nearly all advertisements that their anchor receives."""
    testable_anchors = {
        anchor: counts
        for anchor, counts in session.anchors.items()
        if counts.strong_report_count >= _MIN_ANTENNA_TEST_REPORTS
    }
    dead_antennas = [
        (key, antenna, statistics.report_count - received_count, statistics.report_count)
        for key, statistics in testable_anchors.items()
        for antenna, received_count in sorted(statistics.antenna_counts.items())
        if received_count <= _DEAD_ANTENNA_FRACTION * statistics.report_count
    ]
    for key, antenna, missed_count, report_count in dead_antennas:
        cause = (
            f"antenna {antenna} (counting from 0) of {format_anchor(key, site)} is dead: "
            f"it missed {missed_count} of {report_count} advertisements that the others heard"
        )
        remedy = "switch the anchor off and on, then check that antenna's plug and module"
        yield Diagnostic("wrong", "antenna", cause, remedy)
    if testable_anchors and not dead_antennas:
        yield Diagnostic(
            "ok",
            "antenna",
            f"every antenna of {format_count(len(testable_anchors), 'anchor')} works",
        )


def _check_clocks(session: RigDiagnosticSession, site: Site | None) -> Iterator[Diagnostic]:
    """Check that the anchors' clocks agree within `_MAX_CLOCK_RANGE_MS`."""
    if len(offsets_ms := session.get_clock_offsets_ms()) < 2:
        return
    if (range_ms := max(offsets_ms.values()) - min(offsets_ms.values())) < _MAX_CLOCK_RANGE_MS:
        yield Diagnostic("ok", "clocks", f"the clocks agree within {range_ms:.0f} ms")
        return
    outlier_keys = [
        key for key, offset_ms in offsets_ms.items() if abs(offset_ms) >= _MAX_CLOCK_RANGE_MS / 2
    ]
    reason = (
        f"{format_anchors(outlier_keys, site)} rebooted, drifted or missed a reset"
        if 2 * len(outlier_keys) < len(offsets_ms)
        else "they were not reset together"
    )
    cause = f"the clocks are {range_ms / 1000:,.1f} s apart: {reason}. blepos corrects for that"
    remedy = "only the original logger needs `blepos anchors sync`; the service sends it anyway"
    yield Diagnostic("note", "clocks", cause, remedy)


def _check_serial_line(session: RigDiagnosticSession, site: Site | None) -> Iterator[Diagnostic]:
    """Check the UART load, the fraction of damaged bytes and each anchor's report loss."""
    load = session.byte_count / UART_BYTES_PER_S / session.duration_s
    cause = (
        f"the UART is {load:.0%} full, with "
        f"{format_count(len(session.tag_report_counts), 'tag')} heard"
    )
    if is_saturated := load > UART_SATURATION_LOAD:
        yield Diagnostic(
            "note", "uart", f"{cause}, so the tags share what it carries", SATURATION_REMEDY
        )
    else:
        yield Diagnostic("ok", "uart", cause)
    damaged_bytes = max(
        session.dropped["noise_bytes"], session.dropped["bad_frames"] * _REPORT_BYTES
    )
    if damaged_bytes > max(_MAX_DAMAGED_FRACTION * session.byte_count, 2 * _REPORT_BYTES):
        cause = f"{min(damaged_bytes / session.byte_count, 1):.0%} of what arrives is damaged"
        remedy = "check the cable, and that no other program reads the port (`fuser` names it)"
        yield Diagnostic("wrong", "noise", cause, remedy)
    for key, health in session.health_monitor.anchors.items():
        if not is_saturated and health.loss and health.loss > _MAX_LOSS_FRACTION:
            cause = f"{format_anchor(key, site)} loses {health.loss:.0%} of its reports"
            yield Diagnostic(
                "note", "loss", cause, "if that lasts, move it nearer to the coordinator"
            )
