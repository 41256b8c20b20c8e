"""Home Assistant's Bluetooth scanners, as the integration in `custom_components/` forwards them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta, Struct

from blepos.core.identity import NODE_BEACON_PREFIX, validate_identity
from blepos.core.ids import is_probably_rotating, may_rotate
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
    make_advertised_names,
    make_batteries,
)
from blepos.receivers.receiver import Decoder, DecoderContext, Receiver, UnrelatedMessageError

MAX_LIST_BYTES = 256_000

_LIST_INTERVAL_S = 5.0

# A proxy that scans for 30 ms in 320 receives a tenth of the packets, and a Shelly about a third.
_MIN_RECEPTION_FRACTION = 0.25
_MIN_EXPECTED_SECONDS = 10  # fewer cannot distinguish those fractions
_MIN_RELIABLE_RSSI_DBM = -85  # weaker packets are lost even by a scanner that always listens
_MAX_DEVICE_RATE_HZ = 2.0  # a faster device is received in most seconds by any scanner
_MAX_LINKS = 20_000


class Scanner(Struct, frozen=True):
    """A Bluetooth scanner, as Home Assistant describes it."""

    id: Id
    name: str
    alive: bool
    area: str | None = None
    floor: str | None = None
    level: Annotated[int, Meta(ge=-1000, le=1000)] | None = None  # the level of its floor


class ScannerList(Struct):
    """The payload of `<prefix>/scanners/list`."""

    scanners: Annotated[list[Scanner], Meta(max_length=MAX_ANCHORS)]
    senders: list[str]  # the clients whose requests are being served


class _Device(Struct, gc=False):
    address: Id
    levels: list[tuple[Id, Rssi]]  # scanner id and RSSI
    ids: list[Id] = []  # an IRK hash, then an iBeacon id
    name: str | None = None
    battery: Percent | None = None
    millivolts: Annotated[float, Meta(ge=0, le=100_000)] = 0


_decode_device = LenientJsonDecoder(_Device, required_field="levels").decode


def get_scanner_topic(prefix: str, name: str) -> str:
    return f"{prefix}/scanners/{name}"


def decode_scanner_list(payload: bytes) -> ScannerList:
    """Decode `payload`. Raises ValueError if it is malformed or exceeds `MAX_LIST_BYTES`."""
    if len(payload) > MAX_LIST_BYTES:
        raise ValueError("the list is too long")
    return msgspec.json.decode(payload, type=ScannerList)


class _Decoder(MessageDecoder):
    def __init__(self, context: DecoderContext) -> None:
        super().__init__(context)
        self._listed_keys: list[str] = []

    def decode_message(self, record: Record, segments: list[str], payload: bytes) -> DecodedInput:
        resolve_anchor, now = self.context.resolve_anchor, record.arrival
        if segments[-1] == "list":
            return DecodedInput(
                record,
                [],
                liveness_signals=self._derive_liveness_signals(decode_scanner_list(payload)),
            )
        device = _decode_device(payload)
        if any(id.startswith(NODE_BEACON_PREFIX) for id in device.ids):
            raise UnrelatedMessageError
        tag = self._choose_tag_id(device, now)
        rotates = is_probably_rotating(tag) and not self.context.identities.is_listed(tag)
        reports = [
            Report(now, now, tag, resolve_anchor(scanner), (0,), (rssi_dbm,), rotates=rotates)
            for scanner, rssi_dbm in device.levels
        ]
        batteries_found = make_batteries(tag, device.battery, device.millivolts / 1000)
        return DecodedInput(
            record,
            reports,
            batteries=batteries_found,
            advertised_names=make_advertised_names(tag, device.name),
        )

    def _derive_liveness_signals(self, scanner_list: ScannerList) -> list[LivenessSignal]:
        alive = {
            self.context.resolve_anchor(scanner.id): scanner.alive
            for scanner in scanner_list.scanners
        }
        previous_keys, self._listed_keys = self._listed_keys, [*alive]
        # The integration is stopping or has restarted, and forwards nothing.
        if not scanner_list.senders:
            return [LivenessSignal(key, False) for key in previous_keys]
        return [LivenessSignal(*item) for item in alive.items()]

    def _choose_tag_id(self, device: _Device, now: float) -> str:
        """Return the tag id of `device`.

        Cheap beacons share one id, so an unlisted beacon is identified by its address if that is
        static.
        """
        identities, address = self.context.identities, validate_identity(device.address)
        ids = list(map(validate_identity, device.ids))
        stable_ids = ids if may_rotate(address) else []
        id = next(filter(identities.is_listed, ids), [*stable_ids, address][0])
        return identities.resolve_id(id, address, now)


@dataclass(slots=True)
class _LinkStatistics:
    """The packets of one device at one scanner."""

    packet_count: int = 0
    rssi_sum_dbm: float = 0.0
    seconds: set[int] = field(default_factory=set)  # those with a packet


class _DiagnosticSession(BrokerDiagnosticSession):
    """Also checks that the integration responds, and each scanner's area and reception rate."""

    def __init__(self, start_time: float, description: str) -> None:
        super().__init__(start_time, description)
        self._scanner_list: ScannerList | None = None
        self._links = defaultdict[tuple[str, str], _LinkStatistics](_LinkStatistics)

    def handle_input(self, decoded: DecodedInput) -> None:
        super().handle_input(decoded)
        for report in decoded.reports:
            if (key := (report.tag, report.anchor)) in self._links or len(self._links) < _MAX_LINKS:
                link = self._links[key]
                link.packet_count += 1
                link.rssi_sum_dbm += report.rssi_dbm[0]
                link.seconds.add(int(report.arrival))
        topic, _, payload = decoded.record.data.partition(b"\0")
        if topic.endswith(b"/list"):
            with suppress(ValueError, RecursionError):
                self._scanner_list = decode_scanner_list(payload)

    def get_diagnostics(self, site: Site | None) -> Iterator[Diagnostic]:
        if not self._scanner_list:
            cause = f"Home Assistant listed no scanners in {self.duration_s:.0f} s"
            remedy = "add the blepos integration there, with this prefix and MQTT on this broker"
            yield Diagnostic("wrong", "integration", cause, remedy)
        elif not self._scanner_list.senders:
            remedy = "let this login write, and Home Assistant's read, <prefix>/scanners/#"
            yield Diagnostic("wrong", "integration", "Home Assistant gets no request", remedy)
        elif not self._scanner_list.scanners:
            remedy = (
                "add a Bluetooth proxy or adapter there. A Shelly's scanner is off by default: "
                "set its Bluetooth scanner mode in the Shelly integration's options"
            )
            yield Diagnostic("wrong", "integration", "Home Assistant has no scanners", remedy)
        else:
            yield from super().get_diagnostics(site)
            for anchor, fraction in sorted(self._estimate_reception_fractions().items()):
                if fraction < _MIN_RECEPTION_FRACTION:
                    cause = (
                        f"{format_anchors([anchor], site)} rarely listens: it received nearby "
                        f"devices {fraction:.0%} as often as all the scanners together"
                    )
                    remedy = (
                        "under esp32_ble_tracker's scan_parameters, set window equal to interval "
                        "if the proxy is on Ethernet; an active connection also slows it"
                    )
                    yield Diagnostic("note", "listening", cause, remedy)
            if unassigned_names := sorted(
                s.name for s in self._scanner_list.scanners if not s.area
            ):
                remedy = "give each the room that it stands in, on its device's page there"
                cause = f"{format_anchors(unassigned_names, None)}: in no area"
                yield Diagnostic("note", "areas", cause, remedy)

    def _estimate_reception_fractions(self) -> dict[str, float]:
        """Return, by anchor key, the seconds in which it received a device over those in which any
        anchor did, summed over the slowly advertising devices that it receives strongly.
        """
        seconds_by_tag, fast_tags = defaultdict[str, set[int]](set), set()
        for (tag, _), link in self._links.items():
            seconds_by_tag[tag] |= link.seconds
            if link.packet_count > _MAX_DEVICE_RATE_HZ * len(link.seconds):
                fast_tags.add(tag)
        received, expected = Counter[str](), Counter[str]()
        for (tag, anchor), link in self._links.items():
            mean_rssi_dbm = link.rssi_sum_dbm / link.packet_count
            if tag not in fast_tags and mean_rssi_dbm >= _MIN_RELIABLE_RSSI_DBM:
                # A link is known only from its first packet, which would bias the fraction upwards.
                received[anchor] += len(link.seconds) - 1
                expected[anchor] += len(seconds_by_tag[tag]) - 1
        return {
            anchor: received[anchor] / count
            for anchor, count in expected.items()
            if count >= _MIN_EXPECTED_SECONDS
        }


class HomeAssistantScanners(Receiver):
    """The `[home_assistant_scanners]` table."""

    code: ClassVar[int] = 0xFFFB
    description: ClassVar[str] = "Home Assistant's Bluetooth scanners"
    traits: ClassVar[ReceiverTraits] = ReceiverTraits(listen_s=15, lease_s=3.2 * _LIST_INTERVAL_S)
    decoder_class: ClassVar[type[Decoder]] = _Decoder
    session_class: ClassVar[type[DiagnosticSession]] = _DiagnosticSession

    def get_reading_topics(self, service_prefix: str) -> list[str]:
        return [get_scanner_topic(service_prefix, name) for name in ("device", "list")]
