"""Detects conflicting processes on the same topics, and shards that have no running worker."""

import asyncio
import time

import msgspec

from blepos.logs import FaultState
from blepos.receivers.forwarded import get_shard_index
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.mqtt.session import MqttSession
from blepos.service.topics import HEALTH_INTERVAL_S, Health, Message

_WORKER_TIMEOUT_S = 3 * HEALTH_INTERVAL_S
_GRACE_PERIOD_S = 3.0  # for retained messages to arrive and other workers to start
_MAX_PEERS = 2000


class PeerMonitor(Component):
    """Tracks other processes by their health and status messages.

    `start_time` distinguishes this process's health messages from another's on the same topic.
    """

    component_name = "peers"

    def __init__(self, installation: Installation, mqtt: MqttSession, start_time: float) -> None:
        self._installation, self._mqtt, self._start_time = installation, mqtt, start_time
        self._conflict_fault = FaultState("two processes have conflicting settings")
        self._workers: dict[str, tuple[Health, float]] = {}  # by topic prefix, with receipt time
        self._offline_prefixes: set[str] = set()
        mqtt.subscribe(mqtt.topics.peers_pattern, self._handle_health)
        if installation.config.node:
            mqtt.subscribe(mqtt.topics.nodes_status_pattern, self._handle_status)

    async def run(self) -> None:
        """Publish the tags of vacant shards as unavailable, which their dead worker cannot do."""
        mqtt, vacancy_fault, connected_since_s = (
            self._mqtt,
            FaultState("a share has no worker"),
            time.monotonic(),
        )
        published_tags: set[str] = set()
        while self._installation.config.node:
            await asyncio.sleep(1)
            if not mqtt.connection.connected:
                published_tags, connected_since_s = set(), time.monotonic()
            elif time.monotonic() - connected_since_s > _GRACE_PERIOD_S:
                shard_count, vacant_shards = self._find_vacant_shards()
                tags = self._installation.config.tags.items()
                orphaned_tags = {
                    name
                    for name, tag in tags
                    if get_shard_index(tag.ids[0], shard_count) in vacant_shards
                }
                mqtt.outbox.enqueue_ordered(
                    mqtt.topics.build_availability_message(tag, False)
                    for tag in orphaned_tags - published_tags
                )
                published_tags = orphaned_tags
                if vacant_shards:
                    vacancy_fault.report_fault(
                        f"start the worker of share {min(vacant_shards)}, of {shard_count}"
                    )
                else:
                    vacancy_fault.clear()

    def _find_vacant_shards(self) -> tuple[int, set[int]]:
        """Return the shard count, and the indices of the shards that have no running worker."""
        node, now_s = self._installation.config.node, time.monotonic()
        assert node
        running_workers = [
            health
            for topic_prefix, (health, received_s) in self._workers.items()
            if topic_prefix not in self._offline_prefixes and now_s - received_s < _WORKER_TIMEOUT_S
        ]
        shard_count = max([node.shares, *(health.shard_count or 1 for health in running_workers)])
        return shard_count, set(range(shard_count)) - {
            node.share,
            *(health.shard for health in running_workers),
        }

    def _handle_status(self, message: Message) -> None:
        topic_prefix = message.topic.rpartition("/")[0]
        if message.payload == b"online":
            self._offline_prefixes.discard(topic_prefix)
        elif len(self._offline_prefixes) < _MAX_PEERS:
            self._offline_prefixes.add(topic_prefix)

    def _handle_health(self, message: Message) -> None:
        try:
            peer = msgspec.json.decode(message.payload, type=Health)
        except msgspec.DecodeError, ValueError, RecursionError:
            return
        if 0 < (peer.shard_count or 0) <= _MAX_PEERS and len(self._workers) < _MAX_PEERS:
            self._workers[message.topic.rpartition("/")[0]] = peer, time.monotonic()
        if not message.retain and (remedy := self._get_conflict_remedy(message.topic, peer)):
            self._mqtt.record_conflict()
            self._conflict_fault.report_fault(f"another publishes {message.topic}; {remedy}")

    def _get_conflict_remedy(self, topic: str, peer: Health) -> str | None:
        """Return the remedy if `peer`, received on `topic`, conflicts with this process, else None.

        Undetected, these configuration errors would duplicate some positions and lose others.
        """
        node = self._installation.config.node
        if topic == self._mqtt.topics.health_topic:
            return (
                None
                if peer.started == self._start_time
                else "give each its own prefix or node.name"
            )
        if not node or node.share is None or peer.shard is None:
            return None
        if peer.shard_count != node.shares:
            return "give every worker the same node.shares"
        return "give each worker its own node.share" if peer.shard == node.share else None
