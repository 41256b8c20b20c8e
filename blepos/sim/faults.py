"""Injection of the faults that occur on a real rig."""

import math
import random
from collections.abc import Collection, Iterator

from blepos.errors import InputError
from blepos.sim.anchor import SimulatedAnchor
from blepos.sim.privacy import ROTATION_INTERVAL_S
from blepos.sim.propagation import ANTENNAS, CHANNELS
from blepos.sim.receivers import SENSITIVITY_DBM
from blepos.sim.source import Reception
from firmware_protocol import NOT_HEARD_DBM, Command, Message, Packet, Report
from firmware_protocol.commands import RESET_CLOCK
from firmware_protocol.messages import CLOCK_PERIOD_MS, MAGIC

# Transient faults, which positioning must tolerate.
FAULTS = {
    "cut": "2% of frames lose their end",
    "noise": "random bytes come before 2% of frames",
    "garbage": "1% of reports are followed by a heartbeat sent at a report's length",
    "stuck": "after 5 s the last anchor sends that garbage, then nothing ever again",
    "underflow": "the clocks are reset while a report is open, so it reads just below 2^32",
    "wild-stamp": "1% of reports have a stamp that is minutes or hours out",
    "reboot": "the first anchor reboots: 1.4 s of silence, a new clock and no settings",
    "missed-reset": "the second anchor never hears BTR",
    "drift": "the second anchor's clock gains 300 ppm",
    "wrap": "the clocks start 5 to 6 s before they wrap at 2^32",
    "split": "5% of reports come as two, a few ms apart, each with some of the antennas",
    "overflow": "an anchor's send ring overflows, losing 21 reports in a row",
    "loss": "5% of reports are never delivered",
    "pause": "the whole rig is silent, for 3 s and 9 s by turns",
    "late": "2% of reports come 0.1 to 3.1 s late",
    "mute": "the coordinator neither answers nor carries out any command",
    "passers-by": "hundreds of strange addresses fill the UART",
}
# Persistent faults, which need an operator's action.
SETUP_FAULTS = {
    "wrong-baud": "the coordinator is at 19200 baud: noise for frames, and no answers",
    "no-network": "the coordinator has no ZigBee network: no reports, and broadcasts fail",
    "flat-battery": "the last anchor is silent from the start",
    "dead-antenna": "antenna 2 of the first anchor never hears anything",
    "filtered": "the anchors start with their filter on, for an address that is not there",
    "moved": "the second anchor hears everything 10 dB lower",
    "rotating": "the first tag takes a new resolvable private address every "
    f"{ROTATION_INTERVAL_S:g} s",
}
ALL_FAULTS = FAULTS | SETUP_FAULTS

FIRST_FAULT_S, FAULT_INTERVAL_S = 5.0, 20.0  # for scheduled faults
RING_SLOTS = 21
LOSS_PROBABILITY = 0.05
DEAD_ANTENNA, MOVED_LOSS_DB = 2, 10
ABSENT_ADDRESS = 0x1_DEAD_0000_0001

_GARBAGE = MAGIC + b"\0AT+UCASTB:19,000D6F0"
_UNLISTED_DEVICE_COUNT, _NEW_UNLISTED_DEVICES_PER_S, _UNLISTED_REPORTS_PER_S = 300, 10, 400


class FaultInjector:
    """Applies the faults in `names` to all simulator output. With no names it changes nothing."""

    def __init__(self, names: Collection[str], anchors: list[SimulatedAnchor], seed: int) -> None:
        if unknown := sorted(set(names) - set(ALL_FAULTS)):
            valid_names = ", ".join(ALL_FAULTS)
            raise InputError(f"there is no fault {unknown[0]!r}; use one of: {valid_names}")
        self.names = frozenset(names)
        self._anchors = anchors
        self._second_anchor = anchors[:2][-1]
        self._rng = random.Random(f"faults {seed}")
        self._due_s = dict.fromkeys(self.names, FIRST_FAULT_S)
        self._pause_count, self._paused_until_s = 0, 0.0
        self._overflowed_anchor, self._remaining_drop_count = anchors[0], 0
        if "drift" in names:
            self._second_anchor.drift_ppm = 300
        if "wrap" in names:
            for anchor in anchors:
                period_s = CLOCK_PERIOD_MS / 1000 / (1 + anchor.drift_ppm / 1e6)
                anchor.booted_s = FIRST_FAULT_S + self._rng.random() - period_s
        if "flat-battery" in names:
            anchors[-1].down_until_s = math.inf
        if "filtered" in names:
            for anchor in anchors:
                anchor.filter_address, anchor.filter_on = ABSENT_ADDRESS, True

    def trigger_due_faults(self, now_s: float) -> Iterator[Message]:
        """Trigger the faults due at `now_s`, and yield the messages that they cause."""
        if self._consume_if_due("reboot", now_s) and self._anchors[0].down_until_s < math.inf:
            self._anchors[0].reboot(now_s)
        if (
            self._consume_if_due("stuck", now_s)
            and (last_anchor := self._anchors[-1]).down_until_s < math.inf
        ):
            last_anchor.down_until_s = math.inf
            yield _create_garbage_packet(last_anchor.eui)
        if self._consume_if_due("pause", now_s):
            self._paused_until_s = now_s + (3, 9)[self._pause_count % 2]
            self._pause_count += 1

    def broadcast_command(self, command: Command, now_s: float) -> None:
        is_reset = command.name == RESET_CLOCK.name
        for anchor in self._anchors:
            if not (is_reset and anchor is self._second_anchor and "missed-reset" in self.names):
                anchor.execute_command(command, now_s)

    def corrupt_report(
        self, anchor: SimulatedAnchor, report: Report, now_s: float
    ) -> list[tuple[float, Message]]:
        """Return the messages sent instead of `report`, each with its extra delay in seconds."""
        if not self.names:
            return [(0.0, report)]
        if self._consume_if_due("underflow", now_s):
            self.broadcast_command(RESET_CLOCK, now_s + self._rng.uniform(0.001, 0.006))
            report = report._replace(clock_ms=anchor.read_clock_ms(now_s))
        if self._consume_if_due("overflow", now_s):
            self._overflowed_anchor, self._remaining_drop_count = anchor, RING_SLOTS
        if self._remaining_drop_count and anchor is self._overflowed_anchor:
            self._remaining_drop_count -= 1
            return []
        if self._should_inject("loss", LOSS_PROBABILITY):
            return []
        if self._should_inject("wild-stamp", 0.01):
            uptime_ms = self._rng.randrange(600_000, 7_200_000)
            report = report._replace(clock_ms=(report.clock_ms - uptime_ms) % CLOCK_PERIOD_MS)
        delay_s = self._rng.triangular(0.1, 3.1, 1.5) if self._should_inject("late", 0.02) else 0.0
        messages: list[tuple[float, Message]] = [(0.0, report)]
        if self._should_inject("split", 0.05):
            messages = self._split_report(report)
        if self._should_inject("garbage", 0.01):
            messages.append((0.0, _create_garbage_packet(anchor.eui)))
        return [(delay_s + after_s, message) for after_s, message in messages]

    def corrupt_frame(self, frame: bytes, now_s: float) -> bytes:
        """Return the bytes of an anchor's `frame` that reach the UART."""
        if now_s < self._paused_until_s or "no-network" in self.names:
            return b""
        if self._should_inject("cut", 0.02):
            frame = frame[: self._rng.randrange(3, len(frame) - 2)]
        if self._should_inject("noise", 0.02):
            frame = self._rng.randbytes(self._rng.randint(1, 40)) + frame
        return frame

    def generate_unlisted_traffic(self, from_s: float, until_s: float) -> Iterator[Reception]:
        if "passers-by" not in self.names:
            return
        rng = self._rng
        for _ in range(
            math.ceil(_UNLISTED_REPORTS_PER_S * (until_s - from_s) / len(self._anchors))
        ):
            time_s = rng.uniform(from_s, until_s)
            device_index = int(time_s * _NEW_UNLISTED_DEVICES_PER_S) + rng.randrange(
                _UNLISTED_DEVICE_COUNT
            )
            address = 0x3_4000_0000_0000 | (device_index + 1) * 0x9E37_79B9_7F4B % 2**46
            for anchor in range(len(self._anchors)):
                channels = rng.choices(range(CHANNELS), k=ANTENNAS)
                rssi_dbm = rng.choices(range(-95, -70), k=ANTENNAS)
                yield Reception(time_s, anchor, address, channels, rssi_dbm)

    def _split_report(self, report: Report) -> list[tuple[float, Message]]:
        detected_antennas = [
            index for index, dbm in enumerate(report.rssi_dbm) if dbm > NOT_HEARD_DBM
        ]
        if len(detected_antennas) < 2:
            return [(0.0, report)]
        count, after_ms = self._rng.randrange(1, len(detected_antennas)), self._rng.randint(1, 6)
        second_report = report._replace(clock_ms=(report.clock_ms + after_ms) % CLOCK_PERIOD_MS)
        return [
            (0.0, _keep_antennas(report, detected_antennas[:count])),
            (after_ms / 1000, _keep_antennas(second_report, detected_antennas[count:])),
        ]

    def _should_inject(self, name: str, probability: float) -> bool:
        return name in self.names and self._rng.random() < probability

    def _consume_if_due(self, name: str, now_s: float) -> bool:
        if is_due := now_s >= self._due_s.get(name, math.inf):
            self._due_s[name] = now_s + FAULT_INTERVAL_S
        return is_due


def compute_antenna_losses(faults: Collection[str], anchor_count: int) -> list[list[int]]:
    """Return the loss in dB, by anchor and antenna, from the `moved` and `dead-antenna` faults."""
    losses = [[0] * ANTENNAS for _ in range(anchor_count)]
    if "moved" in faults:
        losses[:2][-1][:] = [MOVED_LOSS_DB] * ANTENNAS
    if "dead-antenna" in faults:
        losses[0][DEAD_ANTENNA] = -NOT_HEARD_DBM
    return losses


def attenuate_reception(reception: Reception, losses_db: list[list[int]]) -> Reception | None:
    """Return `reception` attenuated by `losses_db`, or None if no reading remains detectable."""
    if not any(losses := losses_db[reception.anchor]):
        return reception
    rssi_values = [rssi - loss for rssi, loss in zip(reception.rssi_dbm, losses, strict=True)]
    remaining_antennas = [
        antenna for antenna, rssi in enumerate(rssi_values) if rssi >= SENSITIVITY_DBM
    ]
    return (
        _keep_antennas(reception._replace(rssi_dbm=rssi_values), remaining_antennas)
        if remaining_antennas
        else None
    )


def _create_garbage_packet(eui: str) -> Packet:
    return Packet(f"UCAST:{eui}", _GARBAGE)


def _keep_antennas[Readings: (Report, Reception)](
    report: Readings, antennas: list[int]
) -> Readings:
    channels, rssi_dbm = [0] * ANTENNAS, [NOT_HEARD_DBM] * ANTENNAS
    for antenna in antennas:
        channels[antenna], rssi_dbm[antenna] = report.channels[antenna], report.rssi_dbm[antenna]
    return report._replace(channels=tuple(channels), rssi_dbm=tuple(rssi_dbm))
