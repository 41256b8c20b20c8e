"""OpenMQTTGateway, and Theengs Gateway, which has the same topics."""

import math
from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct

from blepos.core.identity import NODE_BEACON_PREFIX, normalize_identity, validate_identity
from blepos.core.ids import is_probably_rotating, may_rotate, normalize_anchor_id
from blepos.core.records import Report
from blepos.core.site import MAX_ANCHORS, Site
from blepos.receivers.diagnostic_session import BrokerDiagnosticSession, DiagnosticSession
from blepos.receivers.diagnostics import Diagnostic, format_anchors
from blepos.receivers.inputs import DecodedInput, LivenessSignal, ReceiverTraits, Record
from blepos.receivers.payloads import (
    Id,
    LenientJsonDecoder,
    MessageDecoder,
    Percent,
    Rssi,
    Volts,
    make_advertised_names,
    make_batteries,
)
from blepos.receivers.receiver import Decoder, DecoderContext, Receiver, UnrelatedMessageError

_AWAY_AFTER_S = 150.0  # by default a gateway scans for 10 s in every 65 s, and can miss a scan
_LONG_PAUSE_S = 25.0  # a session may observe only part of the default 55 s pause
_SHORT_PAUSE_S = 4.5  # Theengs pauses for 5 s
_UNDECODED_SEGMENT = "undecoded"  # replaces the device id in a topic
_PUBLIC_MAC_TYPE = 0
_RELAY_WINDOW_S = 2.0  # a round trip through the broker, with a margin for a loaded Pi
_MAX_CACHE_ENTRIES = 10_000

_THEENGS_DEFAULT_NAME = "TheengsGateway"
_SAME_PACKET_S, _MIN_DUPLICATE_DIFFERENCE_DB = 0.02, 6  # one antenna's RSSI varies less
# The scans of two gateways overlap at least a sixth of the time, and then share about half of the
# packets. One gateway's messages arrive this close together only after a network stall.
_MIN_DUPLICATE_COUNT, _MIN_DUPLICATE_FRACTION = 10, 0.03
_DUPLICATE_TIME_CONSTANT_S = 300.0


class _Message(Struct, gc=False):
    rssi: Rssi | None = None
    id: Id | None = None
    mac: Id | None = None
    mac_type: int | None = None
    uuid: Id | None = None
    major: int | None = None
    minor: int | None = None
    name: str | None = None
    batt: Percent | None = None
    volt: Volts | None = None


_decode = LenientJsonDecoder(_Message).decode


class _SharedNameDetector:
    """Detects gateways that share a name: their packets arrive twice, with different RSSI."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, float, bool]] = {}  # time, RSSI, is_isolated
        self._duplicate_count = self._reading_count = 0.0  # both decay exponentially
        self._time = -math.inf

    def is_shared(self, address: str, rssi_dbm: float, now: float) -> bool:
        """Record a reading of `address`, and return whether duplicates exceed the thresholds."""
        previous_time, previous_dbm, was_isolated = self._latest.get(address, (-math.inf, 0, True))
        is_isolated = abs(now - previous_time) > _SAME_PACKET_S
        if len(self._latest) >= _MAX_CACHE_ENTRIES:
            self._latest.clear()
        self._latest[address] = now, rssi_dbm, is_isolated
        decay, self._time = math.exp(-abs(now - self._time) / _DUPLICATE_TIME_CONSTANT_S), now
        is_duplicate = (
            was_isolated
            and not is_isolated
            and abs(rssi_dbm - previous_dbm) >= _MIN_DUPLICATE_DIFFERENCE_DB
        )
        self._duplicate_count, self._reading_count = (
            self._duplicate_count * decay + is_duplicate,
            self._reading_count * decay + 1,
        )
        return self._duplicate_count >= max(
            _MIN_DUPLICATE_COUNT, _MIN_DUPLICATE_FRACTION * self._reading_count
        )


class _Decoder(MessageDecoder):
    status_segment = "LWT"

    def __init__(self, context: DecoderContext) -> None:
        super().__init__(context)
        self._undecoded: dict[tuple[str, float], tuple[str, float]] = {}
        self._shared_name_detector = _SharedNameDetector()

    def decode_message(self, record: Record, segments: list[str], payload: bytes) -> DecodedInput:
        """Decode a message from `home/<gateway>/BTtoMQTT/<device>`."""
        message, now, context = _decode(payload), record.arrival, self.context
        if message.rssi is None:
            raise UnrelatedMessageError
        address = validate_identity(
            message.mac or message.id or _parse_device_segment(segments[-1])
        )
        anchor, beacon = (
            context.resolve_anchor(segments[-3]),
            _get_beacon_id(message) if message.uuid else "",
        )
        if beacon and beacon.startswith(NODE_BEACON_PREFIX):
            raise UnrelatedMessageError
        if segments[-1] == _UNDECODED_SEGMENT:
            self._record_undecoded((address, message.rssi), anchor, now)
        elif self._undecoded and self._is_relayed((address, message.rssi), anchor, now):
            raise UnrelatedMessageError("relayed_message")
        if segments[-3] == _THEENGS_DEFAULT_NAME and self._shared_name_detector.is_shared(
            address, message.rssi, now
        ):
            # Their mixed RSSI values would give arbitrary positions.
            context.dropped["shared_name"] += 1
            return DecodedInput(record, [], liveness_signals=[LivenessSignal(anchor, False)])
        rotates = message.mac_type != _PUBLIC_MAC_TYPE and may_rotate(address)
        # Only some of a tag's packets are iBeacon frames, so a static address is preferred as its
        # id.
        id = beacon if beacon and (rotates or context.identities.is_listed(beacon)) else address
        tag = context.identities.resolve_id(id, address, now)
        if message.mac_type is None:  # OpenMQTTGateway omits it by default, and Theengs always
            rotates = is_probably_rotating(address)
        rotates = rotates and tag == address
        report = Report(now, now, tag, anchor, (0,), (message.rssi,), None, 0.0, rotates)
        if message.batt is None and not (message.volt or message.name):
            return DecodedInput(record, [report])
        batteries_found = make_batteries(tag, message.batt, message.volt)
        return DecodedInput(
            record,
            [report],
            batteries=batteries_found,
            advertised_names=make_advertised_names(tag, message.name),
        )

    def _record_undecoded(self, packet: tuple[str, float], anchor: str, now: float) -> None:
        if len(self._undecoded) >= _MAX_CACHE_ENTRIES:
            self._undecoded.clear()
        self._undecoded[packet] = anchor, now

    def _is_relayed(self, packet: tuple[str, float], anchor: str, now: float) -> bool:
        """Return whether `packet` is another gateway's undecoded packet, republished by Theengs."""
        original = self._undecoded.get(packet)
        return (
            original is not None
            and original[0] != anchor
            and abs(now - original[1]) < _RELAY_WINDOW_S
        )


def _parse_device_segment(segment: str) -> str:
    if segment == _UNDECODED_SEGMENT:
        raise UnrelatedMessageError
    return segment


def _get_beacon_id(message: _Message) -> str:
    """Return the iBeacon id in `message`, or "" if it is invalid."""
    id = normalize_identity(f"{message.uuid}-{message.major}-{message.minor}")
    return id if id.startswith("iBeacon:") else ""


class _DiagnosticSession(BrokerDiagnosticSession):
    """Also checks for slow scans, shared gateway names and relayed packets."""

    def __init__(self, start_time: float, description: str) -> None:
        super().__init__(start_time, description)
        self._scans: dict[str, tuple[float, float]] = {}  # last reading time, longest pause

    def handle_input(self, decoded: DecodedInput) -> None:
        super().handle_input(decoded)
        for report in decoded.reports if len(self._scans) < MAX_ANCHORS else ():
            last_time, pause_s = self._scans.get(report.anchor, (self.start_time, 0))
            self._scans[report.anchor] = report.arrival, max(pause_s, report.arrival - last_time)

    def get_diagnostics(self, site: Site | None) -> Iterator[Diagnostic]:
        is_shared = self.dropped["shared_name"] > 0
        if is_shared:  # the decoder marked it offline, but it is not
            self.health_monitor.remove_anchor(normalize_anchor_id(_THEENGS_DEFAULT_NAME))
        yield from super().get_diagnostics(site)
        yield from self._check_scan_pauses(site)
        remedy = "give each gateway a name of its own in its topics"
        if is_shared:
            cause = "several gateways are named TheengsGateway, so their readings go unused"
            yield Diagnostic("wrong", "names", cause, remedy)
        elif normalize_anchor_id(_THEENGS_DEFAULT_NAME) in self._scans:
            cause = "a gateway has the default name TheengsGateway; two such cannot be told apart"
            yield Diagnostic("note", "names", cause, remedy)
        if relayed_count := self.dropped["relayed_message"]:
            cause = f"{relayed_count:,} packets were passed on by a Theengs that did not hear them"
            yield Diagnostic("ok", "relays", f"{cause}; each counts for the gateway that did")

    def _check_scan_pauses(self, site: Site | None) -> Iterator[Diagnostic]:
        anchors, end_time = self.health_monitor.anchors, self.start_time + self.duration_s
        pauses_s = {
            key: max(pause_s, end_time - last_time)
            for key, (last_time, pause_s) in self._scans.items()
            if key in anchors and anchors[key].online is not False
        }
        if long_pause_keys := {
            key for key, pause_s in pauses_s.items() if pause_s >= _LONG_PAUSE_S
        }:
            cause = (
                f"{format_anchors(long_pause_keys, site)}: slow scans, as by default, so about "
                "one reading a minute"
            )
            remedy = (
                'publish {"adaptivescan":false,"save":true} '
                "to <prefix>/<gateway>/commands/MQTTtoBT/config"
            )
            yield Diagnostic("wrong", "scans", cause, remedy)
        if (
            short_pause_keys := {
                key for key, pause_s in pauses_s.items() if pause_s >= _SHORT_PAUSE_S
            }
            - long_pause_keys
        ):
            cause = (
                f"{format_anchors(short_pause_keys, site)}: pauses of up to "
                f"{max(pauses_s[k] for k in short_pause_keys):.0f} s"
            )
            yield Diagnostic("note", "scans", cause, "shorten the time between its scans")


class OpenMqttGateway(Receiver):
    """The `[openmqttgateway]` table."""

    prefix: str = "home"

    code: ClassVar[int] = 0xFFFE
    description: ClassVar[str] = "OpenMQTTGateway and Theengs gateways"
    # Gateways for radios other than BLE use the same status topic.
    traits: ClassVar[ReceiverTraits] = ReceiverTraits(
        70, _AWAY_AFTER_S, status_confirms_anchor=False
    )
    decoder_class: ClassVar[type[Decoder]] = _Decoder
    session_class: ClassVar[type[DiagnosticSession]] = _DiagnosticSession

    def get_reading_topics(self, service_prefix: str) -> list[str]:
        return [f"{self.prefix}/+/BTtoMQTT/+"]

    def get_state_topics(self, service_prefix: str) -> list[str]:
        return [f"{self.prefix}/+/LWT"]
