"""Simulated anchor firmware: clock, address filter, mode and heartbeat."""

import math
import random
from dataclasses import dataclass

from blepos.sim.source import Reception
from firmware_protocol import Command, Heartbeat, Mode, Report
from firmware_protocol.messages import CLOCK_PERIOD_MS

HEARTBEAT_S = 2.0
BOOT_S = 1.4
DRIFT_PPM = 10.0
UPTIME_S = (60.0, 7200.0)
MODE_CHANGE_S = {Mode.REMOTE: 1.8, Mode.SELF: 3.4}


@dataclass
class SimulatedAnchor:
    eui: str
    booted_s: float  # negative if before the simulation's start
    drift_ppm: float = 0.0
    last_sent_s: float = 0.0
    mode: Mode = Mode.REMOTE
    filter_address: int = 0
    filter_on: bool = False
    reset_s: float | None = None  # time of the last `BTR` since boot
    down_until_s: float = -math.inf  # until then it sends nothing and ignores commands

    def read_clock_ms(self, time_s: float) -> int:
        elapsed_s = time_s - (self.booted_s if self.reset_s is None else self.reset_s)
        return round(elapsed_s * 1000 * (1 + self.drift_ppm / 1e6)) % CLOCK_PERIOD_MS

    def execute_command(self, command: Command, now_s: float) -> None:
        if now_s < self.down_until_s:
            return
        match command.name:
            case "BFA":
                self.filter_address = command.argument
            case "BFE" | "BFD":
                self.filter_on = command.name == "BFE"
            case "BTR":
                self.reset_s = now_s
            case "BRP" | "BSP":
                mode = Mode.SELF if command.name == "BSP" else Mode.REMOTE
                if mode != self.mode:
                    self.mode, self.down_until_s = mode, now_s + MODE_CHANGE_S[mode]

    def reboot(self, now_s: float) -> None:
        self.booted_s, self.reset_s, self.down_until_s = now_s, None, now_s + BOOT_S
        self.mode, self.filter_address, self.filter_on = Mode.REMOTE, 0, False

    def create_report(self, reception: Reception, now_s: float) -> Report | None:
        """Return the report for `reception`, or None if filtered, in self mode or down."""
        filtered = self.filter_on and reception.address != self.filter_address
        if filtered or self.mode == Mode.SELF or now_s < self.down_until_s:
            return None
        self.last_sent_s = now_s
        readings = tuple(reception.channels), tuple(reception.rssi_dbm)
        return Report(self.eui, reception.address, self.read_clock_ms(reception.time_s), *readings)

    def is_advertising(self, now_s: float) -> bool:
        return self.mode == Mode.SELF and now_s >= self.down_until_s

    def poll_heartbeat(self, now_s: float) -> Heartbeat | None:
        """Return a heartbeat if one is due at `now_s`."""
        if now_s < max(self.last_sent_s + HEARTBEAT_S, self.down_until_s):
            return None
        self.last_sent_s = now_s
        return Heartbeat(self.eui, self.mode)


def create_running_anchor(
    eui: str, rng: random.Random, mode: Mode = Mode.REMOTE
) -> SimulatedAnchor:
    """Return an anchor with a random uptime and drift, whose clock has never been reset."""
    booted_s, drift_ppm = -rng.uniform(*UPTIME_S), rng.uniform(-DRIFT_PPM, DRIFT_PPM)
    return SimulatedAnchor(eui, booted_s, drift_ppm, -rng.uniform(0, HEARTBEAT_S / 2), mode)
