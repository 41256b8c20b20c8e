"""Publishes the health of the service and of its anchors."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from blepos.core.ids import normalize_anchor_id
from blepos.core.method import DRIFT_ALARM_DB
from blepos.core.site import Site
from blepos.logs import FAULT_COUNTS, FaultState
from blepos.receivers.health import (
    RIG_TIMEOUT_S,
    AnchorHealthMonitor,
    AnchorState,
    get_anchor_labels,
)
from blepos.receivers.inputs import DecodedInput
from blepos.service.clock import Clock
from blepos.service.component import Component
from blepos.service.inputs import Inputs
from blepos.service.installation import Installation
from blepos.service.mqtt.session import MqttSession
from blepos.service.pipeline_runner import PipelineRunner
from blepos.service.topics import HEALTH_INTERVAL_S, AnchorHealth, ComponentFailure, Health

MAX_UNKNOWN_ANCHORS = 50  # that are published although neither the site nor the model has them
_MIN_UNKNOWN_REPORTS = 3  # unless it has a status or heartbeats


class ServiceCounters(NamedTuple):
    has_model: bool
    tag_count: int
    position_count: int
    broker_connection_count: int
    dropped: Counter[str]


class Monitor(Component):
    """Measures and publishes health. `health` and `anchors` hold the last published values."""

    component_name = "monitor"

    def __init__(
        self,
        installation: Installation,
        clock: Clock,
        dropped: Counter[str],
        inputs: Inputs,
        pipeline_runner: PipelineRunner,
        mqtt: MqttSession,
        get_service_failures: Callable[[], list[ComponentFailure]],
    ) -> None:
        self.get_service_failures = get_service_failures
        self.anchor_tracker = AnchorHealthMonitor()
        self.health: Health | None = None
        self.anchors: dict[str, AnchorHealth] = {}  # by anchor key
        self._installation, self._clock, self._dropped = installation, clock, dropped
        self._inputs, self._pipeline_runner, self._mqtt = inputs, pipeline_runner, mqtt
        self._started_s = self._measured_s = time.monotonic()
        self.start_time = round(clock.now(), 3)
        self._remote_anchor_tracker, self._expired_remote_anchors = (
            AnchorHealthMonitor(),
            set[str](),
        )
        clock.on_step += [
            self.anchor_tracker.apply_clock_step,
            self._remote_anchor_tracker.apply_clock_step,
        ]
        if not installation.config.node:  # otherwise the topics may belong to another process
            mqtt.clear_stale_topics(mqtt.topics.anchor_pattern)
        self._model_mismatch_fault = FaultState("the anchors' RSSI no longer matches the model")
        self._inactivity_faults: dict[str, FaultState] = defaultdict(
            lambda: FaultState("an anchor is silent")
        )
        self._drift_faults: dict[str, FaultState] = defaultdict(
            lambda: FaultState("an anchor's RSSI has drifted from the survey")
        )

    @property
    def needs_broker(self) -> bool:
        """Whether any input arrives through the broker."""
        return self._inputs.connection is not None

    @property
    def is_broker_connected(self) -> bool:
        return all(
            connection.connected
            for connection in (self._mqtt.connection, self._inputs.connection)
            if connection
        )

    def get_counters(self) -> ServiceCounters:
        """Return the current counters. Those in `health` can be several seconds old."""
        return ServiceCounters(
            self._installation.model is not None,
            self._pipeline_runner.pipeline.tag_count,
            self._pipeline_runner.position_count,
            self._mqtt.connection.connection_count,
            self._dropped,
        )

    def get_failure_causes(self) -> list[str]:
        """Return the reasons why the service is unhealthy. One inactive anchor is not a reason."""
        failures = [str(failure) for failure in self.get_service_failures()]
        if not self.health:
            return ["starting", *failures]
        causes = [] if self.is_broker_connected else ["the broker is not connected"]
        if self._mqtt.denied_topics:
            causes.append("the broker's access list denies our topics")
        for number, port in enumerate(self.health.serial, start=1):
            if not port.connected:
                causes.append(f"serial port {number} is not open")
        if self.anchors and not any(anchor.alive for anchor in self.anchors.values()):
            causes.append("every anchor is silent")
        return causes + failures

    def handle_input(self, decoded: DecodedInput) -> None:
        (
            self._remote_anchor_tracker if decoded.traits.is_forwarded else self.anchor_tracker
        ).handle_input(decoded)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            if (
                is_due := not self.health
                or time.monotonic() - self._measured_s >= HEALTH_INTERVAL_S
            ):
                self._publish_service_health()
            self._publish_anchor_health(include_unchanged=is_due)
            self._publish_expired_remote_anchors()

    def _publish_service_health(self) -> None:
        installation, now_s = self._installation, time.monotonic()
        elapsed_s, self._measured_s = now_s - self._measured_s, now_s
        self.anchor_tracker.measure_rates(elapsed_s, self._clock.now())
        pipeline, node = self._pipeline_runner.pipeline, installation.config.node
        drifted = {k: db for k, db in self._get_drift_db().items() if abs(db) >= DRIFT_ALARM_DB}
        self.health = Health(
            time=round(self._clock.now(), 3),
            started=self.start_time,
            uptime_s=round(now_s - self._started_s),
            model=installation.config.model,
            shard=node.share if node else None,
            shard_count=node.shares if node and installation.config.is_worker else None,
            broker_connections=self._mqtt.connection.connection_count,
            serial=[port.measure_health(elapsed_s) for port in self._inputs.coordinators],
            tags=pipeline.tag_count,
            positions=self._pipeline_runner.position_count,
            drifted=[get_anchor_labels(key, installation.site)[0] for key in drifted],
            faults=dict(FAULT_COUNTS),
            dropped=dict(+self._dropped),
            failed_components=self.get_service_failures(),
        )
        self._add_suspected_changes(self.health)
        self._mqtt.enqueue_messages([self._mqtt.topics.build_health_message(self.health)])
        for key in self._drift_faults.keys() - drifted:
            del self._drift_faults[key]
        for key in drifted:
            name = get_anchor_labels(key, installation.site)[1]
            self._drift_faults[key].report_fault(
                f"{name}: was it moved? If so, survey and train again"
            )

    def _add_suspected_changes(self, health: Health) -> None:
        """Set `health.swapped` or `health.suspects` from the calibration, and log the cause."""
        if not (suspects := self._pipeline_runner.pipeline.calibration.suspects):
            self._model_mismatch_fault.clear()
            return
        ids, names = zip(
            *(get_anchor_labels(k, self._installation.site) for k in suspects.anchors), strict=True
        )
        if suspects.swapped:
            health.swapped, cause = list(ids), f"{' and '.join(names)} seem to have changed places"
        else:
            health.suspects, cause = (
                list(ids),
                f"some of {', '.join(names)} have changed; it is not clear which",
            )
        self._model_mismatch_fault.report_fault(cause)

    def _publish_expired_remote_anchors(self) -> None:
        """Publish forwarded anchors whose status has expired, which a dead gateway cannot do."""
        now, site, local_anchors = (
            self._clock.now(),
            self._installation.site,
            self.anchor_tracker.anchors,
        )
        remote_anchors = self._remote_anchor_tracker.anchors
        expired_keys = {
            key
            for key, anchor_state in remote_anchors.items()
            if anchor_state.status_until < now and key not in local_anchors
        }
        for key in expired_keys - self._expired_remote_anchors:
            health = _build_anchor_health(key, remote_anchors[key], now, None, None, site)
            self._mqtt.outbox.enqueue_ordered([self._mqtt.topics.build_anchor_message(health)])
        self._expired_remote_anchors = expired_keys

    def _publish_anchor_health(self, include_unchanged: bool) -> None:
        """Publish anchors that are new or whose liveness changed, or all if `include_unchanged`."""
        installation, now = self._installation, self._clock.now()
        site_anchors = installation.site.anchors if installation.site else ()
        known_keys = {*map(normalize_anchor_id, site_anchors), *installation.anchors}
        # In a multi-process site, no process knows which anchors it should expect.
        if not installation.config.node and self._get_uptime_s() > RIG_TIMEOUT_S:
            self.anchor_tracker.confirm_anchors(sorted(known_keys))
        for key in installation.site.get_replacement_keys() if installation.site else ():
            self.anchor_tracker.remove_anchor(key)  # its status is still retained on the broker
        anchor_states = self._select_anchors(known_keys, now)
        for key in self.anchors.keys() - anchor_states.keys():
            self._inactivity_faults.pop(key, None)
            stale_message = self._mqtt.topics.build_anchor_message(self.anchors.pop(key))
            self._mqtt.enqueue_messages([stale_message._replace(payload=b"")])
        anchors_to_publish = {
            key: anchor_state
            for key, anchor_state in anchor_states.items()
            if include_unchanged
            or key not in self.anchors
            or self.anchors[key].alive != anchor_state.is_alive(now)
        }
        if not anchors_to_publish:
            return
        drift_db, offsets_ms = self._get_drift_db(), self._inputs.decoder.get_clock_offsets_ms()
        for key, anchor_state in anchors_to_publish.items():
            health = _build_anchor_health(
                key, anchor_state, now, offsets_ms.get(key), drift_db.get(key), installation.site
            )
            self.anchors[key] = health
            self._mqtt.enqueue_messages([self._mqtt.topics.build_anchor_message(health)])
            if health.alive:
                self._inactivity_faults[key].clear()
            # Otherwise the broker is the cause.
            elif self.is_broker_connected or not self.needs_broker:
                self._inactivity_faults[key].report_fault(f"{health.name}: check its power")

    def _select_anchors(self, known_keys: set[str], now: float) -> dict[str, AnchorState]:
        """Return the anchors that get a retained topic: `known_keys`, and a few active others."""
        states = self.anchor_tracker.anchors
        unknown_keys = [
            key
            for key, state in states.items()
            if key not in known_keys
            and (
                key in self.anchors
                or state.status_alive is not None
                or state.total_report_count >= _MIN_UNKNOWN_REPORTS
            )
        ]
        unknown_keys.sort(key=lambda k: (not states[k].is_alive(now), k not in self.anchors))
        selected_keys = known_keys.union(unknown_keys[:MAX_UNKNOWN_ANCHORS])
        return {key: state for key, state in states.items() if key in selected_keys}

    def _get_uptime_s(self) -> float:
        return time.monotonic() - self._started_s

    def _get_drift_db(self) -> dict[str, float]:
        return self._pipeline_runner.pipeline.get_anchor_offsets_db()


def _build_anchor_health(
    key: str,
    anchor_state: AnchorState,
    now: float,
    offset_ms: float | None,
    drift_db: float | None,
    site: Site | None,
) -> AnchorHealth:
    return AnchorHealth(
        *get_anchor_labels(key, site),
        alive=anchor_state.is_alive(now),
        last_heard=_round_optional(anchor_state.last_seen, 3),
        reports_per_s=round(anchor_state.reports_per_s, 1),
        loss=_round_optional(anchor_state.loss, 3),
        clock_offset_ms=_round_optional(offset_ms, 0),
        drift_db=_round_optional(drift_db, 1),
        drifted=abs(drift_db or 0) >= DRIFT_ALARM_DB,
    )


def _round_optional(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)
