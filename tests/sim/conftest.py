from pathlib import Path

import pytest

from blepos.core.site import Anchor, Floor, Site, Zone
from blepos.sim.rig import simulate_site
from blepos.storage.site import read_site
from firmware_protocol import Decoder, Report
from firmware_protocol.commands import BROADCAST
from firmware_protocol.logger import LogRow


class SimulatedHost:
    """A host that communicates with a simulator in simulated time."""

    def __init__(self, rig):
        self.rig, self.decoder = rig, Decoder()
        self.anchors = list(rig.anchors.values())

    def read_messages(self, seconds, message_type=object):
        messages = self.decoder.feed(self.rig.advance(self.rig.now_s + seconds))
        return [message for message in messages if isinstance(message, message_type)]

    def read_timed_reports(self, seconds):
        """Return (arrival time, report) pairs for the next `seconds`, at 10 ms resolution."""
        steps = (self.read_messages(0.01, Report) for _ in range(round(seconds * 100)))
        return [(self.rig.now_s, report) for reports in steps for report in reports]

    def broadcast_commands(self, *commands):
        for command in commands:
            self.rig.receive(BROADCAST.encode() + command.encode())


@pytest.fixture(scope="session")
def office_site_path():
    return Path(__file__).parents[2] / "models/demo/site.toml"


@pytest.fixture(scope="session")
def office_site(office_site_path):
    return read_site(office_site_path)


@pytest.fixture(scope="session")
def tower_site():
    """Three floors of 100 x 50 m, with 100 anchors."""
    floors = {name: Floor(3.0 * n) for n, name in enumerate(["ground", "first, east", "top"])}
    names, outline = list(floors), [(0, 0), (100, 0), (100, 50), (0, 50)]
    anchors = {
        f"{0xD6F0000000000 + n:016X}": Anchor(x=n % 10 * 10, y=n // 10 * 5, floor=names[n % 3])
        for n in range(100)
    }
    zones = {name: Zone(outline, name) for name in names}
    return Site("Tower", floors=floors, anchors=anchors, zones=zones)


@pytest.fixture
def create_host(office_site):
    return lambda tags=1, **options: SimulatedHost(simulate_site(office_site, tags, **options))


@pytest.fixture
def write_log(tmp_path, office_site):
    def write(clocks_ms):
        rows = [
            LogRow(
                ms,
                0x1AABBCCDDEEFF,
                office_site.anchors,
                [[0, 1, 2, 0]] * 4,
                [[-40 - n % 50] * 4] * 4,
            )
            for n, ms in enumerate(clocks_ms)
        ]
        path = tmp_path / "dist.1m.txt"
        path.write_bytes("".join(row.format() for row in rows).encode())
        return path

    return write
