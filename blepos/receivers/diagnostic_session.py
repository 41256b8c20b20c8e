"""Collects one input's traffic for a limited time and diagnoses it for `doctor`. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterator

from blepos.core.site import Site
from blepos.receivers.diagnostics import Diagnostic, format_anchor, format_anchors, format_count
from blepos.receivers.health import AnchorHealthMonitor
from blepos.receivers.inputs import DecodedInput

_MAX_TAGS = 10_000


class DiagnosticSession:
    """Statistics of one input since `start_time`.

    `description` names the receivers in messages. The input decoder counts rejected input in
    `dropped`.
    """

    def __init__(self, start_time: float, description: str) -> None:
        self.start_time, self.duration_s, self.description = start_time, 0.0, description
        self.health_monitor, self.dropped = AnchorHealthMonitor(), Counter[str]()
        self.tag_report_counts = Counter[str]()
        self.max_rssi_dbm: dict[str, float] = {}  # by tag
        self.advertised_names: dict[str, str] = {}

    @property
    def anchors(self) -> Collection[str]:
        """The keys of the detected anchors."""
        return self.health_monitor.anchors

    def handle_input(self, decoded: DecodedInput) -> None:
        """Add the reports, liveness signals and advertised names of `decoded` to the statistics."""
        # A session is short, so one status message or heartbeat confirms an anchor.
        self.health_monitor.confirm_anchors(signal.anchor for signal in decoded.liveness_signals)
        self.health_monitor.handle_input(decoded)
        for report in decoded.reports:
            if (tag := report.tag) in self.tag_report_counts or len(
                self.tag_report_counts
            ) < _MAX_TAGS:
                self.tag_report_counts[tag] += 1
                rssi_dbm = max(report.rssi_dbm)
                self.max_rssi_dbm[tag] = max(rssi_dbm, self.max_rssi_dbm.get(tag, rssi_dbm))
        self.advertised_names.update(
            pair for pair in decoded.advertised_names if pair[0] in self.tag_report_counts
        )

    def end_session(self, now: float) -> None:
        self.duration_s = now - self.start_time

    def get_diagnostics(self, site: Site | None) -> Iterator[Diagnostic]:
        """Yield the results of the checks. Each receiver type overrides this method."""
        yield from ()


class BrokerDiagnosticSession(DiagnosticSession):
    """The checks that apply to every MQTT receiver type."""

    def get_diagnostics(self, site: Site | None) -> Iterator[Diagnostic]:
        receivers = self.health_monitor.anchors
        if not receivers:
            cause = (
                f"no {self.description} were found in {self.duration_s:.0f} s, by a status or a "
                "reading"
            )
            remedy = "check that they use this broker and prefix, and that this login may read them"
            yield Diagnostic("wrong", "receivers", cause, remedy)
        offline_keys = {key for key, health in receivers.items() if health.online is False}
        reporting_keys = {key for key, health in receivers.items() if health.report_count}
        if reporting_keys:
            cause = (
                f"{format_count(len(reporting_keys), 'receiver')} sent readings: "
                f"{format_anchors(reporting_keys, site)}"
            )
            yield Diagnostic("ok", "receivers", cause)
        for key in sorted(offline_keys):
            remedy = "check its power and Wi-Fi; if it is gone for good, clear its retained status"
            yield Diagnostic("wrong", "offline", f"{format_anchor(key, site)} is offline", remedy)
        if idle_keys := receivers.keys() - reporting_keys - offline_keys:
            yield Diagnostic(
                "note" if reporting_keys else "wrong",
                "readings",
                f"{format_anchors(idle_keys, site)}: online, but no readings in "
                f"{self.duration_s:.0f} s",
                "put a tag near, and listen longer. Receivers drop phones whose address rotates, "
                "unless they have the IRK",
            )
        if malformed_count := self.dropped["malformed_message"]:
            cause = (
                f"{format_count(malformed_count, 'message')} on the receivers' topics made no sense"
            )
            yield Diagnostic("note", "messages", cause, "check what else publishes there")
        if self.dropped["unnamed_receiver"]:
            cause = (
                "a receiver publishes with an empty name, so its readings go unused; ESPresense "
                "does this if the room's name has no ASCII letters or digits"
            )
            remedy = "on the receiver's own page, give it a room name that has letters from a to z"
            yield Diagnostic("wrong", "names", cause, remedy)
        if stale_count := self.dropped["stale"]:
            cause = f"{format_count(stale_count, 'reading')} had a `time` that was not current"
            remedy = "send each reading as it is measured, and set the receiver's clock"
            yield Diagnostic("note", "messages", cause, remedy)
