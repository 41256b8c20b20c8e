"""Soak tests in simulated time: 60 days across a clock wrap, and a million unlisted addresses."""

import asyncio
import gc
import logging
import math
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import firmware_protocol as wire
from blepos.core.records import Event, Position
from blepos.logs import configure_logging
from blepos.receivers.inputs import Record
from blepos.receivers.readings import PlainReadings
from blepos.service.component import Component
from blepos.service.daemon import Daemon
from blepos.service.installation import Installation
from blepos.service.mqtt.outbox import Outbox
from blepos.sim.rig import simulate_site
from blepos.storage.config import Config, TagConfig
from blepos.storage.model_file import read_model
from firmware_protocol.messages import CLOCK_PERIOD_MS

MODEL = Path(__file__).parents[2] / "models/demo/demo.model"
DAY_S = 86_400
_READ_S = 0.05
_START_UNIX_S = 1.8e9


class BurstResult(NamedTuple):
    """The listed tags' accuracy during one burst of traffic, and the memory use after it."""

    position_count: int
    mean_error_m: float
    median_error_m: float  # a short burst's mean is dominated by its first position
    allocated_blocks: int
    resident_mb: float


class SoakTest(Component):
    """Repeats a few seconds of three listed tags' traffic, mixed with new unlisted addresses."""

    def __init__(self, burst_s: float, away_after_s: float) -> None:
        self.now_s = 0.0
        self._simulator = simulator = simulate_site(read_model(MODEL).site, 3)
        decoder, ends_s = wire.Decoder(), [n * _READ_S for n in range(round(burst_s / _READ_S))]
        self._reads = [(end_s, decoder.feed(simulator.advance(end_s))) for end_s in ends_s]
        self._unlisted_addresses = count(0x3_0000_0000_0000)
        self._positions: list[Position] = []
        tags = {f"tag {id}": TagConfig(id) for id in simulator.tags}
        self._config = Config(
            str(MODEL),
            away_after_s=away_after_s,
            track_unlisted=True,
            readings=PlainReadings(),
            tags=tags,
        )

    @asynccontextmanager
    async def run_service(self, broker: bool) -> AsyncIterator[None]:
        with (
            patch.object(time, "monotonic", lambda: self.now_s),
            patch.object(time, "time", lambda: _START_UNIX_S + self.now_s),
        ):
            self._daemon = daemon = Daemon(Installation(lambda: self._config))
            daemon.components.add_components([self])
            draining = [_drain_outbox(daemon.mqtt.outbox)] if broker else []
            tasks = asyncio.gather(daemon.pipeline_runner.run(), daemon.monitor.run(), *draining)
            yield
            assert not tasks.done()
            tasks.cancel()
            await asyncio.gather(tasks, return_exceptions=True)

    @property
    def wrap_s(self) -> float:
        """The time at which the first anchor's clock wraps."""
        anchor = next(iter(self._simulator.anchors.values()))
        return anchor.booted_s + CLOCK_PERIOD_MS / 1000 / (1 + anchor.drift_ppm / 1e6)

    async def send_burst(self, start_s: float, unlisted_per_s: float) -> BurstResult:
        self._positions.clear()
        unlisted_count = 0
        for end_s, messages in self._reads:
            self.now_s = start_s + end_s
            reports = [
                self._shift_report(m, start_s) for m in messages if isinstance(m, wire.Report)
            ]
            due_count = int(end_s * unlisted_per_s) - unlisted_count if reports else 0
            reports += [
                reports[-1]._replace(address=next(self._unlisted_addresses))
                for _ in range(due_count)
            ]
            unlisted_count += due_count
            data = b"".join(map(wire.encode, reports))
            self._daemon.inputs.process_record(Record(time.time(), 0, data))
            await asyncio.sleep(0)
        burst_positions = [p for p in self._positions if p.time >= _START_UNIX_S + start_s - 1]
        errors_m = [self._compute_error_m(p, start_s) for p in burst_positions]
        averages_m = statistics.fmean(errors_m), statistics.median(errors_m)
        return BurstResult(len(errors_m), *averages_m, *_measure_memory())

    def _shift_report(self, report: wire.Report, shift_s: float) -> wire.Report:
        clock_ms = self._simulator.anchors[report.sender].read_clock_ms
        timestamp_ms = report.clock_ms + clock_ms(shift_s) - clock_ms(0)
        return report._replace(clock_ms=timestamp_ms % CLOCK_PERIOD_MS)

    def handle_events(self, events: list[Event]) -> None:
        listed = self._config.tags
        self._positions += [e for e in events if isinstance(e, Position) and e.tag in listed]

    def _compute_error_m(self, position: Position, start_s: float) -> float:
        assert position.x is not None and position.y is not None
        id, elapsed_s = position.tag.removeprefix("tag "), position.time - _START_UNIX_S - start_s
        return math.dist((position.x, position.y), self._simulator.truth(id, elapsed_s)[:2])


async def _drain_outbox(outbox: Outbox) -> None:
    async def repeat(get_next: Callable[[], Awaitable[object]]) -> None:
        while True:
            await get_next()

    await asyncio.gather(
        repeat(outbox.get_next_state), repeat(lambda: outbox.get_next_positions(1000))
    )


def _measure_memory() -> tuple[int, float]:
    gc.collect()
    resident_kb = Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]
    return sys.getallocatedblocks(), int(resident_kb) / 1024


async def run_sixty_days(every_s: float, burst_s: float) -> list[BurstResult]:
    """Send a burst every `every_s`. The listed tags never expire, and one burst spans a wrap."""
    soak = SoakTest(burst_s, away_after_s=1.5 * every_s)
    first_s = (soak.wrap_s - burst_s / 2) % every_s
    async with soak.run_service(broker=True):
        return [
            await soak.send_burst(first_s + n * every_s, 5)
            for n in range(int(60 * DAY_S / every_s))
        ]


async def run_address_flood(
    burst_count: int, burst_s: float, unlisted_per_s: float
) -> list[BurstResult]:
    """Send `burst_count` bursts without a broker, so that every queue reaches its limit."""
    soak = SoakTest(burst_s, away_after_s=30)
    async with soak.run_service(broker=False):
        return [await soak.send_burst(n * burst_s, unlisted_per_s) for n in range(burst_count)]


def main() -> None:
    configure_logging(logging.ERROR)
    gc.freeze()
    hours = asyncio.run(run_sixty_days(every_s=3600, burst_s=10))
    for day in (1, 5, 50, 60):
        print(f"end of day {day}: {hours[24 * day - 1]}")
    print(f"worst hour: {max(hours, key=lambda burst: burst.median_error_m)}")
    print(f"260 s with no unlisted devices: {asyncio.run(run_address_flood(13, 20, 0))[-1]}")
    for index, burst in enumerate(asyncio.run(run_address_flood(13, 20, 4000)), start=1):
        print(f"after {index * 80_000} unlisted devices: {burst}")


if __name__ == "__main__":
    main()
