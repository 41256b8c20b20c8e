"""The MQTT contract: every topic, with its payload, QoS and retain flag."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from blepos.core.people import PersonState
from blepos.core.records import AWAY, Availability, Event, Position, ZoneChange
from blepos.storage.config import NodeConfig

LAST_POSITION_INTERVAL_S = 30.0
HEALTH_INTERVAL_S = 5.0

_UNSAFE_CHARACTERS = re.compile(r"[/+#%\x00-\x1f\x7f-\x9f\ufdd0-\ufdef\ufffe-\U0010ffff]")
_encode_json = msgspec.json.Encoder().encode


class Message(NamedTuple):
    topic: str
    payload: bytes
    qos: int = 1
    retain: bool = False


class StatusTopic(NamedTuple):
    """A topic whose payload is `online` or `offline`."""

    topic: str
    retain: bool = True

    @property
    def online(self) -> Message:
        return Message(self.topic, b"online", 1, self.retain)

    @property
    def offline(self) -> Message:
        return Message(self.topic, b"offline", 1, self.retain)


class AnchorHealth(msgspec.Struct):
    id: str
    name: str
    alive: bool
    last_heard: float | None
    reports_per_s: float
    loss: float | None
    clock_offset_ms: float | None
    drift_db: float | None
    drifted: bool


class ZoneEvent(msgspec.Struct):
    tag: str
    id: str
    time: float
    left: str | None  # null if the previous zone is unknown, as after startup
    entered: str
    seconds: float | None  # time spent in the previous zone


class Occupancy(msgspec.Struct):
    count: int  # of `tags`
    tags: list[str]
    people: list[str] = []
    available: bool = True  # False while the receivers cannot show who is in the zone


class PortHealth(msgspec.Struct):
    port: str
    connected: bool
    reports_per_s: float
    uart_load: float
    answers_commands: bool | None


class ComponentFailure(msgspec.Struct, frozen=True):
    """A component that is enabled and not working."""

    component: str
    cause: str

    def __str__(self) -> str:
        return f"the {self.component} component is not working: {self.cause}"


class Health(msgspec.Struct, rename={"shard": "share", "shard_count": "shares"}):
    time: float
    started: float
    uptime_s: float
    model: str | None
    shard: int | None
    shard_count: int | None
    broker_connections: int
    serial: list[PortHealth]
    tags: int
    positions: int
    drifted: list[str]
    faults: dict[str, int]
    dropped: dict[str, int]
    swapped: list[str] = []  # two anchors whose RSSI suggests that they were exchanged
    suspects: list[str] = []  # some of these changed, but the RSSI does not identify which
    failed_components: list[ComponentFailure] = []


class ListedAnchor(msgspec.Struct, rename={"is_detected": "heard"}):
    id: str
    name: str
    is_detected: bool
    mode: str | None = None
    reports_per_s: float = 0.0
    clock_offset_ms: int | None = None


class RigReply(
    msgspec.Struct,
    omit_defaults=True,
    rename={"is_managed": "kept", "noncompliant_anchors": "disobedient"},
):
    """The result of a request at one coordinator."""

    port: str
    error: str | None = None
    bad_request: bool = False  # whether the error is in the request rather than the rig
    is_managed: bool = False  # whether the service holds the port and enforces mode and filter
    mode: str | None = None
    filter: str | None = None
    noncompliant_anchors: list[str] = []  # anchors that ignore the service's commands
    network: bool | None = None
    anchors: list[ListedAnchor] | None = None


class Response(msgspec.Struct, omit_defaults=True):
    ok: bool
    id: str | int | float | None = None  # copied from the request
    error: str | None = None
    ports: list[RigReply] = []


class Topics:
    """Builds the topic names and messages under `prefix`.

    Only the state of `listed_tags` is retained, and none if `retain` is false. With `node`, the
    process's status, health, request and response topics are under `<prefix>/node/<name>`.
    """

    def __init__(
        self,
        prefix: str,
        listed_tags: Collection[str],
        retain: bool = True,
        node: NodeConfig | None = None,
    ) -> None:
        self._prefix, self._retain = prefix, retain
        self._tag_names, self._tag_by_topic_level = (
            set(listed_tags),
            {escape_topic_level(tag): tag for tag in listed_tags},
        )
        self._process_prefix = f"{prefix}/node/{node.name}" if node else prefix
        self._latest_positions: dict[str, Position] = {}
        self._published_last_positions: dict[str, Position] = {}
        self.status = StatusTopic(f"{self._process_prefix}/status", retain)
        self.site_status = StatusTopic(f"{prefix}/status", retain)
        self.health_topic = f"{self._process_prefix}/health"
        self.peers_pattern = f"{prefix}/node/+/health" if node else self.health_topic
        self.nodes_status_pattern = f"{prefix}/node/+/status"
        self.last_pattern = f"{prefix}/last/+"
        self.anchor_pattern = f"{prefix}/anchor/+"
        self.zone_pattern, self.occupancy_pattern = f"{prefix}/zone/+", f"{prefix}/occupancy/+"
        self.availability_pattern, self.person_pattern = (
            f"{prefix}/available/+",
            f"{prefix}/person/+",
        )
        self.request_pattern = f"{self._process_prefix}/request/+"
        self.retained_patterns = [f"{prefix}/{kind}/+" for kind in ("zone", "last", "available")]

    def build_health_message(self, health: Health) -> Message:
        return Message(self.health_topic, _encode_json(health), 1, self._retain)

    def build_anchor_message(self, health: AnchorHealth) -> Message:
        topic = f"{self._prefix}/anchor/{escape_topic_level(health.id)}"
        return Message(topic, _encode_json(health), 1, self._retain)

    def build_response_message(self, operation: str, response: Response) -> Message:
        return Message(
            f"{self._process_prefix}/response/{escape_topic_level(operation)}",
            _encode_json(response),
        )

    def build_shard_count_message(self, count: int) -> Message:
        return Message(f"{self._prefix}/shares", b"%d" % count, 1, retain=True)

    def build_batch_message(self, shard: int, payload: bytes) -> Message:
        return Message(f"{self._prefix}/reports/{shard}", payload, qos=0)

    def update_listed_tags(self, listed_tags: Collection[str]) -> list[Message]:
        """Adopt `listed_tags`, and return messages that clear the removed tags' retained topics."""
        removed_tags, self._tag_names = self._tag_names - set(listed_tags), set(listed_tags)
        self._tag_by_topic_level = {escape_topic_level(tag): tag for tag in listed_tags}
        self.forget_last_positions(removed_tags)
        return [
            Message(pattern.replace("+", escape_topic_level(tag)), b"", 1, retain=True)
            for tag in sorted(removed_tags)
            for pattern in self.retained_patterns
        ]

    def forget_last_positions(self, tags: Collection[str]) -> list[Message]:
        """Discard the last positions of `tags`, and return the messages that clear them."""
        for tag in tags:
            self._latest_positions.pop(tag, None)
            self._published_last_positions.pop(tag, None)
        topics = (self.last_pattern.replace("+", escape_topic_level(tag)) for tag in tags)
        return [Message(topic, b"", 1, retain=True) for topic in topics]

    def get_listed_tag(self, topic: str) -> str | None:
        """Return the listed tag that the last level of `topic` names, or None."""
        return self._tag_by_topic_level.get(topic.rpartition("/")[2])

    def get_position_topic(self, tag: str) -> str:
        return f"{self._prefix}/position/{escape_topic_level(tag)}"

    def get_person_topic(self, name: str) -> str:
        return f"{self._prefix}/person/{escape_topic_level(name)}"

    def get_occupancy_topic(self, zone: str) -> str:
        return f"{self._prefix}/occupancy/{escape_topic_level(zone)}"

    def build_person_message(self, state: PersonState) -> Message:
        return Message(self.get_person_topic(state.name), _encode_json(state), 1, self._retain)

    def build_occupancy_message(self, zone: str, occupancy: Occupancy) -> Message:
        return Message(self.get_occupancy_topic(zone), _encode_json(occupancy), 1, self._retain)

    def build_zone_event_messages(self, events: Iterable[Event]) -> Iterator[Message]:
        """Yield a message for each zone transition in `events`.

        A tag that is still away, or that was only renamed, has no transition.
        """
        for event in events:
            if isinstance(event, ZoneChange) and event.zone != (event.left or AWAY):
                payload = _encode_json(
                    ZoneEvent(
                        event.tag, event.id, event.time, event.left, event.zone, event.seconds
                    )
                )
                yield Message(f"{self._prefix}/event/{escape_topic_level(event.tag)}", payload)

    def build_zone_message(self, tag: str, zone: str) -> Message:
        return Message(
            f"{self._prefix}/zone/{escape_topic_level(tag)}",
            zone.encode(),
            1,
            self._should_retain(tag),
        )

    def build_availability_message(self, tag: str, available: bool) -> Message:
        status = StatusTopic(
            f"{self._prefix}/available/{escape_topic_level(tag)}", self._should_retain(tag)
        )
        return status.online if available else status.offline

    def _should_retain(self, tag: str) -> bool:
        """Return whether to retain the topics of `tag`. Unlisted tags are unbounded in number."""
        return self._retain and tag in self._tag_names

    def build_state_messages(self, events: Iterable[Event]) -> Iterator[Message]:
        """Yield the `position`, `last`, `zone` and `available` messages for `events`."""
        for event in events:
            tag = event.tag
            if isinstance(event, Position):
                yield Message(self.get_position_topic(tag), _encode_json(event), qos=0)
                if tag in self._tag_names:
                    self._latest_positions[tag], last_published = (
                        event,
                        self._published_last_positions.get(tag),
                    )
                    if (
                        not last_published
                        or last_published.zone != event.zone
                        or abs(event.time - last_published.time) >= LAST_POSITION_INTERVAL_S
                    ):
                        yield self._build_last_position_message(tag)
                continue
            if isinstance(event, Availability):
                yield self.build_availability_message(tag, event.available)
            else:
                yield self.build_zone_message(tag, event.zone)
            is_inactive = (
                event.zone == AWAY if isinstance(event, ZoneChange) else not event.available
            )
            if is_inactive and tag in self._latest_positions:
                yield self._build_last_position_message(tag)

    def _build_last_position_message(self, tag: str) -> Message:
        position = self._published_last_positions[tag] = self._latest_positions[tag]
        return Message(
            f"{self._prefix}/last/{escape_topic_level(tag)}",
            _encode_json(position),
            1,
            self._retain,
        )


@lru_cache(maxsize=4096)
def escape_topic_level(tag: str) -> str:
    """Truncate and percent-encode the untrusted `tag`, so that it is exactly one topic level."""
    return _UNSAFE_CHARACTERS.sub(lambda match: quote(match[0], safe=""), tag[:200])
