"""A site's anchors simulated as MQTT receivers. It does no I/O and reads no clock."""

import random
import re
from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

import msgspec

from blepos.core.ids import format_address
from blepos.core.records import Report
from blepos.core.site import Site
from blepos.errors import InputError
from blepos.sim import privacy
from blepos.sim.faults import LOSS_PROBABILITY, attenuate_reception, compute_antenna_losses
from blepos.sim.hardware import HARDWARE_FAULTS, ReceiverHardware
from blepos.sim.message_formats import MESSAGE_FORMATS, ReceiverInfo, TopicPayload
from blepos.sim.simulation import Simulation
from blepos.sim.source import Reception, generate_ticks
from blepos.sim.tags import SimulatedTags

FLEET_FAULTS = ("flat-battery", "loss", "moved", "rotating", *HARDWARE_FAULTS)
AUXILIARY_INTERVAL_S = 5.0

_TOPIC_LEVEL = re.compile(r"[^/+#\x00-\x1f\x7f-\x9f]{1,200}")


class Publication(NamedTuple):
    time_s: float
    receiver: str
    topic: str
    payload: bytes


class Fleet(Simulation):
    """Simulated MQTT receivers. `form` is a key of `MESSAGE_FORMATS`.

    If `every_s` is given, their reporting policy is time-scaled to repeat at that interval.
    """

    def __init__(
        self,
        site: Site,
        form: str,
        tags: int = 3,
        *,
        every_s: float | None = None,
        prefix: str | None = None,
        faults: Collection[str] = (),
        seed: int = 0,
        anchors: Collection[str] = (),
        start_s: float = 0.0,
    ) -> None:
        super().__init__(SimulatedTags(site, tags, seed, anchors=anchors), start_s)
        names = self._source.anchors
        if invalid := [name for name in names if not _TOPIC_LEVEL.fullmatch(name)]:
            raise InputError(f"the anchor {invalid[0]!r} cannot be in a topic; use no / + # in ids")
        if invalid := sorted(set(faults) - set(FLEET_FAULTS)):
            valid_names = ", ".join(FLEET_FAULTS)
            raise InputError(
                f"receivers on MQTT have no fault {invalid[0]!r}; use one of: {valid_names}"
            )
        self._format, self._faults, self._seed = MESSAGE_FORMATS[form], faults, seed
        self._prefix = prefix or self._format.prefix
        self._policy, self._time_scale = self._format.create_policy(seed, every_s)
        self._auxiliary_interval_s, self._next_auxiliary_s = (
            min(every_s or AUXILIARY_INTERVAL_S, AUXILIARY_INTERVAL_S),
            start_s,
        )
        self._receivers = {
            name: ReceiverInfo(name, index, names[(index + 1) % len(names)])
            for index, name in enumerate(names)
        }
        self.status_topics = {
            name: f"{self._prefix}/{self._format.format_status_topic(receiver)}"
            for name, receiver in self._receivers.items()
        }
        self._losses_db = compute_antenna_losses(faults, len(names))
        self._hardware = ReceiverHardware(faults, names, seed)
        self.offline_receivers = set(names[-1:] if "flat-battery" in faults else ())
        self._rng = random.Random(f"fleet {seed}")
        self._ticks, self._generated_until_s = generate_ticks(start_s, self._source), start_s
        self._pending: deque[Publication] = deque()

    def advance(self, now_s: float) -> list[Publication]:
        """Return the messages published from the last call until `now_s`, excluding statuses."""
        while self._generated_until_s <= now_s:
            until_s = next(self._ticks)
            self._pending += self._generate_auxiliary_messages(self._generated_until_s)
            self._pending += self._generate_readings(until_s)
            self._generated_until_s = until_s
        self.now_s = max(self.now_s, now_s)
        due = []
        while self._pending and self._pending[0].time_s <= now_s:
            due.append(self._pending.popleft())
        return [
            publication for publication in due if publication.receiver not in self.offline_receivers
        ]

    def _generate_auxiliary_messages(self, time_s: float) -> Iterator[Publication]:
        if time_s >= self._next_auxiliary_s:
            self._next_auxiliary_s = time_s + self._auxiliary_interval_s
            for name, receiver in self._receivers.items():
                yield from (
                    self._create_publication(name, time_s, message)
                    for message in self._format.generate_auxiliary_messages(receiver)
                )

    def _generate_readings(self, until_s: float) -> Iterator[Publication]:
        receptions = sorted(self._source.generate_receptions(until_s, None))
        reports = [report for reception in receptions if (report := self._create_report(reception))]
        reports = self._hardware.process_reports(reports)
        for report in self._policy.process_reports(reports) if self._policy else reports:
            if "loss" in self._faults and self._rng.random() < LOSS_PROBABILITY:
                continue
            time_s, private_address = report.time / self._time_scale, None
            if "rotating" in self._faults and report.tag == self.tags[0]:
                private_address = format_address(privacy.get_rotating_address(time_s, self._seed))
            message = self._format.format_reading(
                self._receivers[report.anchor], report, private_address
            )
            yield self._create_publication(report.anchor, time_s, message)

    def _create_report(self, reception: Reception) -> Report | None:
        """Return `reception` as a report on the policy's scaled clock, or None if undetectable."""
        if not (attenuated := attenuate_reception(reception, self._losses_db)):
            return None
        time, anchor = attenuated.time_s * self._time_scale, self._source.anchors[attenuated.anchor]
        return Report(
            time,
            time,
            format_address(attenuated.address),
            anchor,
            attenuated.channels,
            attenuated.rssi_dbm,
        )

    def _create_publication(
        self, receiver: str, time_s: float, message: TopicPayload
    ) -> Publication:
        topic, payload = message
        return Publication(
            time_s, receiver, f"{self._prefix}/{topic}", msgspec.json.encode(payload)
        )
