"""The simulated rig as the host sees it: bytes in and out. It does no I/O and reads no clock."""

import heapq
import math
import random
from collections.abc import Collection
from itertools import chain, count
from pathlib import Path

from blepos.core.site import Site
from blepos.errors import InputError
from blepos.sim.anchor import SimulatedAnchor, create_running_anchor
from blepos.sim.coordinator import Coordinator
from blepos.sim.faults import FaultInjector, attenuate_reception, compute_antenna_losses
from blepos.sim.playback import LogPlayback
from blepos.sim.self_mode import SelfModeTags, TagReport
from blepos.sim.simulation import Simulation
from blepos.sim.source import TICK_S, Reception, ReceptionSource, format_eui, generate_ticks
from blepos.sim.tags import SimulatedTags
from blepos.sim.uart import FACTORY_BAUD_DIVISOR, QUEUE_FRAMES, Uart, simulate_baud_mismatch
from firmware_protocol import Message, Mode, Report, encode
from firmware_protocol.messages import REPORTS_PER_S

DELIVERY_DELAY_S = (0.006, 0.016)  # from an advertisement to the coordinator


class Simulator(Simulation):
    """A discrete-event simulation of a rig. `anchors` exposes each one's filter, mode and clock."""

    def __init__(
        self,
        source: ReceptionSource,
        anchors: list[SimulatedAnchor],
        faults: Collection[str],
        reports_per_s: float,
        seed: int,
        start_s: float = 0.0,
        self_mode_tags: SelfModeTags | None = None,
    ) -> None:
        super().__init__(source, start_s)
        self.anchors = {anchor.eui: anchor for anchor in anchors}
        self.uart = Uart(reports_per_s / (FACTORY_BAUD_DIVISOR if "wrong-baud" in faults else 1))
        self._anchors, self._self_mode_tags = anchors, self_mode_tags
        self._faults = FaultInjector(faults, anchors, seed)
        self._losses_db = compute_antenna_losses(faults, len(anchors))
        self.coordinator = Coordinator(
            lambda command: self._faults.broadcast_command(command, self.now_s)
        )
        self.coordinator.has_network = "no-network" not in faults
        self._rng = random.Random(f"delivery {seed}")
        self._delivered_s = [0.0] * len(anchors)
        self._ticks, self._sequence = generate_ticks(start_s, source), count()
        self._events: list[tuple[float, int, Reception | Message | None]] = []  # None is a tick
        self._schedule_event(start_s, None)

    @property
    def tags(self) -> list[str]:
        """The tag ids, which are EUIs in self mode. `truth` and the steering methods accept
        either.
        """
        if self._self_mode_tags and any(anchor.mode == Mode.SELF for anchor in self._anchors):
            return self._self_mode_tags.euis
        return self._source.tags

    def advance(self, now_s: float) -> bytes:
        """Advance to `now_s`, and return the UART's output since the last call."""
        while self._events[0][0] <= now_s:
            self.now_s, _, event = heapq.heappop(self._events)
            if event is None:
                self._handle_tick()
            elif isinstance(event, Reception):
                self._handle_reception(event)
            elif frame := self._faults.corrupt_frame(
                encode(event, self.coordinator.hop), self.now_s
            ):
                self.uart.send_frame(frame, self.now_s)
        self.now_s = max(self.now_s, now_s)
        data = self.uart.read_output(self.now_s)
        return simulate_baud_mismatch(data) if "wrong-baud" in self._faults.names else data

    def receive(self, data: bytes) -> None:
        """Process the host's `data` at the time of the last `advance`."""
        if self._faults.names.isdisjoint({"mute", "wrong-baud"}):
            for response in self.coordinator.receive(data, self.now_s):
                self.uart.send_frame(encode(response), self.now_s, is_response=True)

    def _handle_tick(self) -> None:
        until_s = next(self._ticks)
        for message in self._faults.trigger_due_faults(self.now_s):
            self._schedule_event(self.now_s, message)
        for anchor in self._anchors:
            if heartbeat := anchor.poll_heartbeat(self.now_s):
                self._schedule_event(self.now_s, heartbeat)
        filtering = all(anchor.filter_on for anchor in self._anchors)
        address_filter = {anchor.filter_address for anchor in self._anchors} if filtering else None
        unlisted_traffic = self._faults.generate_unlisted_traffic(self.now_s, until_s)
        for reception in chain(
            self._source.generate_receptions(until_s, address_filter), unlisted_traffic
        ):
            self._schedule_event(reception.time_s, reception)
        if self._self_mode_tags:
            is_advertising = [anchor.is_advertising(self.now_s) for anchor in self._anchors]
            for tag_report in self._self_mode_tags.generate_reports(
                self.now_s, until_s, is_advertising
            ):
                self._handle_tag_report(tag_report)
        self._schedule_event(until_s, None)

    def _handle_reception(self, reception: Reception) -> None:
        anchor = self._anchors[reception.anchor]
        attenuated = attenuate_reception(reception, self._losses_db)
        if attenuated and (report := anchor.create_report(attenuated, self.now_s)):
            # Each anchor's reports are delivered in order.
            arrival_s = self.now_s + self._rng.uniform(*DELIVERY_DELAY_S)
            arrival_s = max(arrival_s, self._delivered_s[reception.anchor])
            self._delivered_s[reception.anchor] = arrival_s
            for delay_s, message in self._faults.corrupt_report(anchor, report, self.now_s):
                self._schedule_event(arrival_s + delay_s, message)

    def _handle_tag_report(self, tag_report: TagReport) -> None:
        send_time_s, sender, reception = tag_report
        readings = tuple(reception.channels), tuple(reception.rssi_dbm)
        report = Report(
            sender.eui, reception.address, sender.read_clock_ms(reception.time_s), *readings
        )
        arrival_s = send_time_s + self._rng.uniform(*DELIVERY_DELAY_S)
        for delay_s, message in self._faults.corrupt_report(sender, report, self.now_s):
            self._schedule_event(arrival_s + delay_s, message)

    def _schedule_event(self, time_s: float, event: Reception | Message | None) -> None:
        heapq.heappush(self._events, (max(time_s, self.now_s), next(self._sequence), event))


def simulate_site(
    site: Site,
    tags: int = 3,
    *,
    faults: Collection[str] = (),
    reports_per_s: float = REPORTS_PER_S,
    seed: int = 0,
    anchors: Collection[str] = (),
    start_s: float = 0.0,
    mode: Mode = Mode.REMOTE,
) -> Simulator:
    """Return a rig with `tags` tags moving through `site`, and anchor clocks that were never reset.

    If `anchors` is given, only those are on this coordinator. Simulators with the same `seed`
    receive the same tags.
    """
    max_receptions = QUEUE_FRAMES + math.ceil(reports_per_s * TICK_S) if reports_per_s else None
    source = SimulatedTags(
        site, tags, seed, max_receptions, anchors=anchors, rotating="rotating" in faults
    )
    try:
        euis = [format_eui(anchor) for anchor in source.anchors]
    except ValueError as error:
        raise InputError(
            f"the site {site.name!r}: {error}; give it an id such as 000D6F000E29384D"
        ) from None
    rng = random.Random(f"anchors {seed}" + (euis[0] if anchors else ""))
    simulated_anchors = [create_running_anchor(eui, rng, mode) for eui in euis]
    self_mode_tags = SelfModeTags(site, source, compute_antenna_losses(faults, len(euis)), seed)
    return Simulator(
        source, simulated_anchors, faults, reports_per_s, seed, start_s, self_mode_tags
    )


def simulate_log(
    path: Path, *, faults: Collection[str] = (), reports_per_s: float = REPORTS_PER_S, seed: int = 0
) -> Simulator:
    """Return a rig that plays the log at `path` once, with all clocks starting at its first row."""
    source = LogPlayback(path)
    anchors = [
        SimulatedAnchor(eui, booted_s=-source.first_clock_ms / 1000) for eui in source.anchors
    ]
    return Simulator(source, anchors, faults, reports_per_s, seed)
