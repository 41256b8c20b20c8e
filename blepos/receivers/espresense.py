"""ESPresense nodes, versions 3 and 4."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field

from blepos.core.identity import NODE_BEACON_PREFIX, is_shared_id, validate_identity
from blepos.core.ids import is_probably_rotating
from blepos.core.records import Report
from blepos.core.site import Site
from blepos.receivers.diagnostic_session import BrokerDiagnosticSession, DiagnosticSession
from blepos.receivers.diagnostics import Diagnostic, format_anchors
from blepos.receivers.inputs import DecodedInput, ReceiverTraits, Record
from blepos.receivers.payloads import (
    MAX_RSSI_DBM,
    Id,
    LenientJsonDecoder,
    MessageDecoder,
    Percent,
    Rssi,
    make_advertised_names,
    make_batteries,
)
from blepos.receivers.receiver import Decoder, Receiver, UnrelatedMessageError

MEAN_OVER_S = 15.0  # version 4's averaging window, fixed at compile time
FAST_SKIP_MS = 1000  # minimum interval between a node's messages for one tag; default 5000

_SLOW_INTERVAL_S = 3.0  # only the default `skip_ms` or a slow tag gives this mean interval

_NODE_PREFIX = "node:"

_IdKind = Literal["unique", "shared", "node", "node_beacon"]


class _Message(Struct, gc=False):
    rssi: Rssi | None = None
    rx_adj: Rssi | None = field(default=None, name="rxAdj")
    id: Id | None = None
    mac: Id | None = None
    name: str | None = None
    batt: Percent | None = None
    millivolts: Annotated[float, Meta(ge=0, le=100_000)] = field(default=0, name="mV")


_decode = LenientJsonDecoder(_Message).decode


@lru_cache(maxsize=4096)
def _parse_device(raw_id: str, mac: str | None) -> tuple[str, str, _IdKind]:
    """Return the device's id, its address (or "") and the kind of id."""
    id, address = validate_identity(raw_id), validate_identity(mac) if mac else ""
    if id.startswith((_NODE_PREFIX, NODE_BEACON_PREFIX)):
        return id, address, "node" if id.startswith(_NODE_PREFIX) else "node_beacon"
    # ESPresense uses a bare address as the id only if it is static, but a phone's rotating address
    # may follow a vendor prefix.
    return id, address, "shared" if is_shared_id(id) or id.startswith("samsung:") else "unique"


class _Decoder(MessageDecoder):
    def decode_message(self, record: Record, segments: list[str], payload: bytes) -> DecodedInput:
        """Decode a message from `espresense/devices/<id>/<room>`."""
        message, now, context = _decode(payload), record.arrival, self.context
        id, address, kind = _parse_device(message.id or segments[-2], message.mac)
        if message.rssi is None or kind == "node_beacon":
            raise UnrelatedMessageError
        # Version 4 averages the RSSI and subtracts `rxAdj`, which other programs may retune.
        if not -MAX_RSSI_DBM <= (rssi_dbm := message.rssi + (message.rx_adj or 0)) <= MAX_RSSI_DBM:
            raise ValueError("the RSSI is outside the valid dBm range")
        mean_over_s = 0.0 if message.rx_adj is None else MEAN_OVER_S
        report = Report(
            now, now, id, context.resolve_anchor(segments[-1]), (0,), (rssi_dbm,), None, mean_over_s
        )
        report.offset_db = message.rx_adj or 0.0
        if kind == "node":
            report.tag = context.resolve_anchor(id.removeprefix(_NODE_PREFIX))
            return DecodedInput(record, [], anchor_reports=[report])
        report.tag = tag = context.identities.resolve_id(id, address, now)
        if kind == "shared" and not context.identities.is_listed(tag):
            report.rotates = not address or is_probably_rotating(address)
            if context.identities.is_listed(id):
                context.dropped["shared_id"] += 1
        if message.batt is None and not (message.millivolts or message.name):
            return DecodedInput(record, [report])
        batteries_found = make_batteries(tag, message.batt, message.millivolts / 1000)
        return DecodedInput(
            record,
            [report],
            batteries=batteries_found,
            advertised_names=make_advertised_names(tag, message.name),
        )


class _DiagnosticSession(BrokerDiagnosticSession):
    """Also infers each node's `skip_ms`, which is not published, from its report interval."""

    def __init__(self, start_time: float, description: str) -> None:
        super().__init__(start_time, description)
        self._link_report_counts = Counter[tuple[str, str]]()

    def handle_input(self, decoded: DecodedInput) -> None:
        super().handle_input(decoded)
        self._link_report_counts.update(
            (r.anchor, r.tag) for r in decoded.reports if r.tag in self.tag_report_counts
        )

    def get_diagnostics(self, site: Site | None) -> Iterator[Diagnostic]:
        yield from super().get_diagnostics(site)
        # Subtract one, because the first message may have arrived immediately.
        fast_keys = {
            key
            for (key, _), report_count in self._link_report_counts.items()
            if (report_count - 1) * _SLOW_INTERVAL_S > self.duration_s
        }
        if (
            slow_keys := {key for key, _ in self._link_report_counts} - fast_keys
        ) and self.duration_s >= 2 * _SLOW_INTERVAL_S:
            yield Diagnostic(
                "note",
                "pace",
                f"{format_anchors(slow_keys, site)}: about one level in 5 s, as by default, "
                "so rooms come late",
                f"publish {FAST_SKIP_MS} to espresense/rooms/*/skip_ms/set, and 0 to "
                "espresense/rooms/*/max_distance/set; then survey and train again",
            )


class Espresense(Receiver):
    """The `[espresense]` table."""

    prefix: str = "espresense"

    code: ClassVar[int] = 0xFFFF
    description: ClassVar[str] = "ESPresense nodes"
    traits: ClassVar[ReceiverTraits] = ReceiverTraits(listen_s=15)  # one reading per 5 s by default
    decoder_class: ClassVar[type[Decoder]] = _Decoder
    session_class: ClassVar[type[DiagnosticSession]] = _DiagnosticSession

    def get_reading_topics(self, service_prefix: str) -> list[str]:
        return [f"{self.prefix}/devices/+/+"]

    def get_state_topics(self, service_prefix: str) -> list[str]:
        return [f"{self.prefix}/rooms/+/status"]
