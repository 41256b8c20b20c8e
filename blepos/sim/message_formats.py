"""The topics and payloads of simulated MQTT receivers."""

import re
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from blepos.core.records import Report
from blepos.sim.privacy import IRK
from blepos.sim.reporting import REPORT_INTERVAL_S, REPORTING_POLICIES, ReportingPolicy, ScanPolicy
from firmware_protocol import NOT_HEARD_DBM

RX_ADJ_DB = (0, 2)  # cycled over the nodes; the second has been retuned by another program

_FIRST_CHANNEL = 37
_AT_1_M_DBM, _ABSORPTION = -65, 2.7  # for a node's distance estimate, which blepos ignores
_UNLISTED_ADDRESS = "5a5a00000001"  # appears in messages that are not readings

TopicPayload = tuple[str, object]  # a topic below the prefix, and its JSON payload


class ReceiverInfo(NamedTuple):
    name: str
    number: int
    neighbour: str  # the next receiver's name


class MessageFormat:
    """blepos's JSON format. Its receivers have four antennas and report every advertisement."""

    prefix: ClassVar[str] = "blepos"

    def create_policy(
        self, seed: int, every_s: float | None
    ) -> tuple[ReportingPolicy | None, float]:
        """Return the reporting policy, and the factor by which its clock runs faster."""
        return (ScanPolicy(seed, every_s, 0.0) if every_s else None), 1.0

    def format_status_topic(self, receiver: ReceiverInfo) -> str:
        return f"reading/{receiver.name}/status"

    def format_reading(
        self, receiver: ReceiverInfo, report: Report, private_address: str | None
    ) -> TopicPayload:
        """Return the message for `report`. `private_address` is a rotating tag's current
        address.
        """
        source = {"tag": private_address or report.tag, "anchor": receiver.name}
        if len(report.rssi_dbm) == 1:
            return "reading", source | {"rssi": report.rssi_dbm[0]}
        readings = enumerate(zip(report.channels, report.rssi_dbm, strict=True))
        return "reading", [
            source | {"rssi": dbm, "channel": _FIRST_CHANNEL + channel, "antenna": antenna}
            for antenna, (channel, dbm) in readings
            if dbm > NOT_HEARD_DBM
        ]

    def generate_auxiliary_messages(self, receiver: ReceiverInfo) -> Iterator[TopicPayload]:
        """Yield the messages other than readings that a real receiver publishes."""
        yield from ()


class _SlowReceiverFormat(MessageFormat):
    def __init__(self, default_policy: str, scalable_policy: str, period_s: float) -> None:
        """Take two keys of `REPORTING_POLICIES`; `period_s` is the period of `scalable_policy`."""
        self._default_policy, self._scalable_policy, self._period_s = (
            default_policy,
            scalable_policy,
            period_s,
        )

    def create_policy(
        self, seed: int, every_s: float | None
    ) -> tuple[ReportingPolicy | None, float]:
        if every_s is None:
            return REPORTING_POLICIES[self._default_policy](seed), 1.0
        return REPORTING_POLICIES[self._scalable_policy](seed), self._period_s / every_s


class _EspresenseFormat(_SlowReceiverFormat):
    prefix = "espresense"

    def format_status_topic(self, receiver: ReceiverInfo) -> str:
        return f"rooms/{_slugify_name(receiver.name)}/status"

    def format_reading(
        self, receiver: ReceiverInfo, report: Report, private_address: str | None
    ) -> TopicPayload:
        id = f"irk:{IRK}" if private_address else report.tag
        payload = self._build_payload(
            receiver, id, private_address or report.tag, report.rssi_dbm[0]
        )
        return _format_device_topic(id, receiver), payload | (
            {"irk": IRK} if private_address else {}
        )

    def generate_auxiliary_messages(self, receiver: ReceiverInfo) -> Iterator[TopicPayload]:
        node = f"node:{_slugify_name(receiver.neighbour)}"
        yield (
            _format_device_topic(node, receiver),
            self._build_payload(receiver, node, "5a5a00000002", -70),
        )
        yield (
            _format_device_topic(_UNLISTED_ADDRESS, receiver),
            {"mac": _UNLISTED_ADDRESS, "id": _UNLISTED_ADDRESS, "distance": 9.5},
        )
        yield f"{_format_device_topic(_UNLISTED_ADDRESS, receiver)}/rssi", -88
        yield f"rooms/{_slugify_name(receiver.name)}/telemetry", {"ip": "192.0.2.1", "rssi": -58}

    def _build_payload(
        self, receiver: ReceiverInfo, id: str, mac: str, dbm: float
    ) -> dict[str, object]:
        adjustment_db = RX_ADJ_DB[receiver.number % len(RX_ADJ_DB)]
        distance_m = round(10 ** ((_AT_1_M_DBM - dbm + adjustment_db) / (10 * _ABSORPTION)), 2)
        common = {"mac": mac, "id": id, "distance": distance_m, "int": 105}
        if self._default_policy == "espresense-v3":
            return common | {"rssi@1m": _AT_1_M_DBM + adjustment_db, "rssi": dbm, "raw": distance_m}
        adjusted = {"rssi": round(dbm - adjustment_db, 2), "rxAdj": adjustment_db}
        return common | {"rssi@1m": _AT_1_M_DBM, **adjusted, "rssiVar": 3.1, "var": 0.4}


class _OpenMqttGatewayFormat(_SlowReceiverFormat):
    """OpenMQTTGateway with `randommacs` enabled, which forwards private addresses unchanged."""

    prefix = "home"

    def format_status_topic(self, receiver: ReceiverInfo) -> str:
        return f"{receiver.name}/LWT"

    def format_reading(
        self, receiver: ReceiverInfo, report: Report, private_address: str | None
    ) -> TopicPayload:
        return _format_gateway_message(
            receiver, private_address or report.tag, rssi=report.rssi_dbm[0]
        )

    def generate_auxiliary_messages(self, receiver: ReceiverInfo) -> Iterator[TopicPayload]:
        yield _format_gateway_message(receiver, _UNLISTED_ADDRESS, state="offline")
        yield f"{receiver.name}/BTtoMQTT/{_UNLISTED_ADDRESS.upper()}/rssi", -88
        yield f"{receiver.name}/BTtoMQTT", {"interval": 55555, "adaptivescan": True}
        yield f"{receiver.name}/SYStoMQTT", {"uptime": 120, "rssi": -58}


class _TheengsFormat(_OpenMqttGatewayFormat):
    """Theengs with the IRK in its `identities`, which reports a rotating tag's identity address."""

    def format_reading(
        self, receiver: ReceiverInfo, report: Report, private_address: str | None
    ) -> TopicPayload:
        return super().format_reading(receiver, report, None)

    def generate_auxiliary_messages(self, receiver: ReceiverInfo) -> Iterator[TopicPayload]:
        yield _format_gateway_message(receiver, _UNLISTED_ADDRESS, presence="absent")


MESSAGE_FORMATS: dict[str, MessageFormat] = {
    "espresense": _EspresenseFormat("espresense", "espresense", REPORT_INTERVAL_S),
    "espresense-fast": _EspresenseFormat("espresense-fast", "espresense", REPORT_INTERVAL_S),
    "espresense-v3": _EspresenseFormat("espresense-v3", "espresense-v3", REPORT_INTERVAL_S),
    # When time-scaled, the default scan would be too short to receive an advertisement.
    "openmqttgateway": _OpenMqttGatewayFormat("openmqttgateway", "openmqttgateway-fast", 1.1),
    "theengs": _TheengsFormat("theengs", "theengs", 12.0),
    "json": MessageFormat(),
}


def _slugify_name(name: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "_", name.lower())


def _format_device_topic(id: str, receiver: ReceiverInfo) -> str:
    return f"devices/{id}/{_slugify_name(receiver.name)}"


def _format_gateway_message(receiver: ReceiverInfo, address: str, **fields: object) -> TopicPayload:
    id = bytes.fromhex(address).hex(":").upper()
    return f"{receiver.name}/BTtoMQTT/{address.upper()}", {"id": id, **fields}
