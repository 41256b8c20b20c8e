"""Simulated sites and recordings shared by the tools."""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from blepos.core.pipeline import Pipeline
from blepos.core.records import Event
from blepos.core.site import Anchor, Floor, Point, Site, Wall, Zone
from blepos.receivers.rig.decoder import RigStreamDecoder
from blepos.sim.rig import Simulator

DEMO_SITE = Path(__file__).parents[2] / "models/demo/site.toml"
DEMO_MODEL = DEMO_SITE.with_name("demo.model")
READ_INTERVAL_S = 0.01


def create_large_site() -> Site:
    """Return three floors of 100 × 50 m, each with four wings and 24 halls, and 100 anchors."""
    floors = {f"floor{index}": Floor(3.5 * index) for index in range(3)}
    anchor_positions = [*product(floors, range(5, 100, 9), (8, 25, 42)), ("floor0", 50, 16)]
    anchors = {
        f"000D6F00000001{index:02X}": Anchor(x=x, y=y + 3 * (x % 2), z=2.5, floor=floor)
        for index, (floor, x, y) in enumerate(anchor_positions)
    }
    zones = {
        f"{floor}-wing{x // 25}": Zone([(x, 0), (x + 25, 0), (x + 25, 50), (x, 50)], floor)
        for floor, x in product(floors, range(0, 100, 25))
    }
    across = [[(x, 0.0), (x, 50.0)] for x in (12.5 * bay for bay in range(1, 8))]
    along = [[(0.0, y), (100.0, y)] for y in (17.0, 33.0)]
    walls = [Wall(line, 7, floor) for line, floor in product(across + along, floors)]
    return Site("Large site", floors=floors, anchors=anchors, zones=zones, walls=walls)


def create_house_site() -> Site:
    """Return two floors of 12 × 8 m with nine zones, six of which have a receiver."""
    # The lower left and upper right corners, and the receiver's position.
    rooms: dict[tuple[str, str], tuple[float, float, float, float, Point | None]] = {
        ("ground", "living"): (0, 0, 5, 8, (0.3, 2.5)),
        ("ground", "hall"): (5, 0, 7, 8, None),
        ("ground", "kitchen"): (7, 4, 12, 8, (11.7, 7.0)),
        ("ground", "dining"): (7, 0, 12, 4, (9.0, 0.3)),
        ("upstairs", "bedroom"): (0, 0, 5, 5, (0.3, 1.5)),
        ("upstairs", "bathroom"): (0, 5, 5, 8, None),
        ("upstairs", "landing"): (5, 0, 7, 8, None),
        ("upstairs", "office"): (7, 4, 12, 8, (8.5, 7.7)),
        ("upstairs", "nursery"): (7, 0, 12, 4, (11.7, 1.0)),
    }
    zones, anchors, walls = {}, {}, []
    for (floor, name), (left, low, right, high, receiver_xy) in rooms.items():
        zones[name] = Zone([(left, low), (right, low), (right, high), (left, high)], floor)
        if receiver_xy:
            anchors[name] = Anchor(x=receiver_xy[0], y=receiver_xy[1], z=0.5, floor=floor)
        if left != 5:  # add a door to the hall or landing, and a wall to the adjacent zone
            x, door = right if left < 5 else left, (low + high) / 2
            lines = [[(x, low), (x, door - 0.45)], [(x, door + 0.45), (x, high)]]
            lines += [[(left, low), (right, low)]] * (low > 0)
            walls += [Wall(line, floor=floor) for line in lines]
    floors = {"ground": Floor(0), "upstairs": Floor(2.8)}
    return Site("House", floors=floors, anchors=anchors, zones=zones, walls=walls)


def generate_reads(simulator: Simulator, seconds: float) -> Iterator[tuple[float, bytes]]:
    """Yield (time, bytes) for each simulated port read during `seconds`."""
    for index in range(round(seconds / READ_INTERVAL_S)):
        yield index * READ_INTERVAL_S, simulator.advance(index * READ_INTERVAL_S)


def collect_events(simulator: Simulator, pipeline: Pipeline, seconds: float) -> list[Event]:
    rig = RigStreamDecoder(Counter())
    return pipeline.push(
        report
        for now, data in generate_reads(simulator, seconds)
        for report in rig.extract_reports(rig.decode_messages(data), now)
    )
