"""One process of a multi-process site. It forwards its reports to the workers by shard."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from blepos.async_utils import wait_for_first
from blepos.core.records import OTHER_ANCHORS, Input, Report, Status
from blepos.receivers.forwarded import (
    LEASE_RENEWAL_INTERVAL_S,
    MAX_BATCH_REPORTS,
    encode_batch,
    get_shard_index,
)
from blepos.receivers.inputs import Battery, DecodedInput
from blepos.service.clock import Clock
from blepos.service.component import Component
from blepos.service.installation import Installation
from blepos.service.mqtt.connection import Connection
from blepos.service.mqtt.session import MqttSession
from blepos.service.topics import Message
from blepos.storage.config import MAX_SHARDS

_BATCH_DELAY_S = 0.02  # much shorter than a worker's timeout for an anchor's report


class ClusterNode(Component):
    """Batches local reports, statuses and battery levels, and publishes them to each shard."""

    component_name = "node"

    def __init__(
        self, installation: Installation, mqtt: MqttSession, clock: Clock, dropped: Counter[str]
    ) -> None:
        assert installation.config.node
        self._installation, self._node_config, self._mqtt = (
            installation,
            installation.config.node,
            mqtt,
        )
        self._clock, self._dropped = clock, dropped
        self._shard_count, self._settings = self._node_config.shares, installation.config.settings
        self._pending_reports: list[Report] = []
        self._batteries: dict[str, Battery] = {}
        self._statuses: dict[str, Status] = {}
        self._pending_statuses: dict[str, Status] = {}
        self._is_flush_scheduled = False
        shard_count_message = mqtt.topics.build_shard_count_message(self._shard_count)
        mqtt.subscribe(shard_count_message.topic, self.handle_shard_count)
        if self._node_config.share is not None:
            mqtt.enqueue_messages([shard_count_message])

    async def run(self) -> None:
        mqtt, coroutines = self._mqtt, [self._renew_statuses_periodically()]
        if self._node_config.share == 0:  # a connection can have only one last will
            coroutines.append(
                Connection(mqtt.broker, "the site's status", mqtt.topics.site_status).run()
            )
        await wait_for_first(*coroutines)

    def handle_input(self, decoded: DecodedInput) -> None:
        for battery in () if decoded.traits.is_forwarded else decoded.batteries:
            if battery.tag in self._settings.names:
                self._batteries[battery.tag] = battery

    def handle_reload(self) -> None:
        self._settings = self._installation.config.settings

    def handle_shard_count(self, message: Message) -> None:
        """Adopt the shard count in `message`, so that gateways need no reconfiguration."""
        if message.payload[:9].isdigit() and 1 <= int(message.payload[:9]) <= MAX_SHARDS:
            self._shard_count = int(message.payload[:9])
        elif message.payload:
            self._dropped["malformed_message"] += 1

    def filter_own_shard(self, inputs: Sequence[Input]) -> list[Input]:
        """Return the statuses in `inputs`, and the reports that belong to this worker's shard.

        A gateway sends reports of other shards until it has received a changed shard count.
        """
        shard, shard_count = self._node_config.share, self._node_config.shares
        own_inputs = [
            i
            for i in inputs
            if isinstance(i, Status) or get_shard_index(i.tag, shard_count) == shard
        ]
        self._dropped["wrong_share"] += len(inputs) - len(own_inputs)
        return own_inputs

    def forward_inputs(self, inputs: Sequence[Input]) -> None:
        """Queue the statuses in `inputs`, and the reports of tracked tags, for the workers."""
        for input in inputs:
            if isinstance(input, Status):
                self._update_status(input)
            elif self._settings.is_tracked(input):
                self._pending_reports.append(input)
                self._schedule_flush()
            else:
                self._dropped["unlisted_tag"] += 1

    def _update_status(self, status: Status) -> None:
        """Store `status`. A change is sent immediately, and a renewal with the next flush."""
        if (key := status.anchor) != OTHER_ANCHORS:
            previous, self._statuses[key] = self._statuses.get(key), status
            if not previous or previous.alive != status.alive or previous.until <= status.arrival:
                self._pending_statuses[key] = status
                self._schedule_flush()

    async def _renew_statuses_periodically(self) -> None:
        while True:
            await asyncio.sleep(LEASE_RENEWAL_INTERVAL_S)
            self._pending_statuses |= self._statuses
            self._flush_batches()

    def _schedule_flush(self) -> None:
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            asyncio.get_running_loop().call_later(_BATCH_DELAY_S, self._flush_batches)

    def _flush_batches(self) -> None:
        """Publish the pending data. Reports and battery levels go to one shard, statuses to all."""
        statuses = [*self._pending_statuses.values()]
        reports: dict[int, list[Report]] = defaultdict(list)
        for report in self._pending_reports:
            reports[get_shard_index(report.tag, self._shard_count)].append(report)
        batteries: dict[int, list[Battery]] = defaultdict(list)
        for battery in self._batteries.values():
            batteries[get_shard_index(battery.tag, self._shard_count)].append(battery)
        self._pending_reports, self._pending_statuses, self._batteries, self._is_flush_scheduled = (
            [],
            {},
            {},
            False,
        )
        now, monotonic_s = self._clock.now(), time.monotonic()
        for shard in range(self._shard_count) if statuses else {*reports, *batteries}:
            shard_reports = reports[shard]
            for start in range(0, len(shard_reports) or 1, MAX_BATCH_REPORTS):
                chunk = shard_reports[start : start + MAX_BATCH_REPORTS]
                statuses_and_batteries = (statuses, batteries[shard]) if start == 0 else ((), ())
                batch = encode_batch(
                    self._node_config.name, chunk, now, monotonic_s, *statuses_and_batteries
                )
                self._mqtt.enqueue_messages([self._mqtt.topics.build_batch_message(shard, batch)])
