"""A real house's recording, played in real time from stub proxies to the Room entities.

Each segment of four people's recordings becomes a tag, and all are played concurrently. The fifth
person's recording is the survey. `-s` prints the metrics; RECORDING_PIECES=15 plays every segment.
"""

import csv
import json
import os
import statistics
from bisect import bisect_right
from collections import defaultdict

import pytest

from tests.in_home_assistant.conftest import FLAGS_ONLY_ADVERTISEMENT
from tests.support import REAL_DATA, run_blepos

SEGMENT_DURATION_S = 120
SEGMENT_COUNT = int(os.environ.get("RECORDING_PIECES", 3))
PROXIES = {
    name: (f"AA:00:00:00:00:0{number}", name)
    for number, name in enumerate(("kitchen", "living", "upstairs"))
}


def read_segments(path):
    """Return up to `SEGMENT_COUNT` evenly spaced complete segments of the recording at `path`."""
    with path.open() as file:
        rows = [
            (float(r["time"]), r["anchor"], int(r["rssi"]), r["zone"]) for r in csv.DictReader(file)
        ]
    segments = defaultdict(list)
    for time, *fields in rows:
        segments[time // SEGMENT_DURATION_S].append((time % SEGMENT_DURATION_S, *fields))
    complete_segments = [*segments.values()][:-1]
    return complete_segments[:: -(-len(complete_segments) // SEGMENT_COUNT)]


def get_zone_at(second, changes):
    index = bisect_right(changes, second, key=lambda change: change[0])
    return changes[index - 1][1] if index else None


def compute_agreement(changes_a, changes_b, segments):
    """Return the fraction of seconds in which `changes_a` and `changes_b` give the same zone.

    Only seconds in which a tag was detected count, excluding its first.
    """
    return statistics.fmean(
        get_zone_at(second, changes_a[tag]) == get_zone_at(second, changes_b[tag])
        for tag, segment in segments.items()
        for second in sorted({int(time) + 1 for time, *_ in segment})[1:]
    )


def format_latency_percentiles(delays_s):
    percentiles = statistics.quantiles(delays_s, n=100)
    return (
        f"median {1000 * percentiles[49]:.0f} ms, 99th percentile {1000 * percentiles[98]:.0f} ms"
    )


def replay_segments(home, segments, model):
    rows = sorted(
        (t, tag, anchor, rssi) for tag in segments for t, anchor, rssi, _ in segments[tag]
    )
    with (table := home.blepos_directory / "recording.csv").open("w") as file:
        csv.writer(file).writerows([("time", "tag", "anchor", "rssi"), *rows])
    zones = defaultdict(list)
    for position in map(
        json.loads, run_blepos("replay", table, "--model", model).stdout.splitlines()
    ):
        zones[position["tag"]].append((position["time"], position["zone"] or "elsewhere"))
    return zones


@pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real recordings")
def test_real_recording_gives_same_zones_as_replay(home):
    survey, *test_recordings = sorted((REAL_DATA / "sphere").glob("person-*.csv"))
    segments = {
        f"tag{n}": segment
        for n, segment in enumerate(p for o in test_recordings for p in read_segments(o))
    }
    addresses = {tag: f"C0:DE:00:00:00:{number:02X}" for number, tag in enumerate(segments)}
    anchors = "".join(f'anchors."{a}".name = "{name}"\n' for name, (a, _) in PROXIES.items())
    (site := home.blepos_directory / "site.toml").write_text(f'name = "House"\n{anchors}')
    trained = run_blepos(
        "train", survey, "--site", site, "--output", model := home.blepos_directory / "m.model"
    )
    assert trained.returncode == 0, trained.stderr
    home.set_up_integrations(PROXIES)
    tags = {tag: f'id = "{address}"' for tag, address in addresses.items()}
    home.write_config(tags, 'model = "m.model"', 'site = "site.toml"')
    home.start_daemon()
    for name in PROXIES:
        home.wait_for_states(f"Anchor {name}", connectivity="on")
    home.advertise_until(
        lambda: all(f"{tag}.room" in home.assistant.get_states() for tag in segments)
    )
    rows = home.assistant.count_state_rows()

    packets = [
        (t, a, addresses[tag], rssi, FLAGS_ONLY_ADVERTISEMENT)
        for tag in segments
        for t, a, rssi, _ in segments[tag]
    ]
    start_time, cpu_s = home.assistant.replay_packets(sorted(packets))

    def get_forwarding_times():
        times = defaultdict(list)
        for message in (m for m in list(home.messages) if m.topic == "blepos/scanners/device"):
            device = json.loads(message.payload)
            times[device["address"]] += [message.timestamp] * len(device["levels"])
        return sum(map(len, times.values())) == len(packets) and times

    arrivals = {
        address: iter(times)
        for address, times in home.advertise_until(get_forwarding_times).items()
    }
    forwarding_latencies_s = [
        next(arrivals[a]) - time for time, _, a in home.assistant.get_attribute("played")
    ]
    names = {home.assistant.get_entity(f"{tag}.room")["id"]: tag for tag in segments}
    entity_changes, entity_latencies_s = {tag: [] for tag in segments}, []
    zones = [m for m in list(home.messages) if m.topic.startswith("blepos/zone/")]
    for time, entity, zone_name in home.assistant.get_attribute("changes"):
        if tag := names.get(entity):
            entity_changes[tag].append((time - start_time, zone_name))
            matching_messages = (
                m
                for m in zones
                if (m.topic, m.payload) == (f"blepos/zone/{tag}", zone_name.encode())
            )
            entity_latencies_s += sorted((time - m.timestamp for m in matching_messages), key=abs)[
                :1
            ]
    truth = {tag: [(t, zone) for t, _, _, zone in segment] for tag, segment in segments.items()}
    replay = replay_segments(home, segments, model)
    accuracy, replay_agreement = (
        compute_agreement(entity_changes, truth, segments),
        compute_agreement(entity_changes, replay, segments),
    )
    print(
        f"\nHome Assistant {home.assistant.get_version()}: {len(segments)} tags, "
        f"{len(packets) / SEGMENT_DURATION_S:.0f} packets a second, "
        f"{cpu_s / SEGMENT_DURATION_S:.1%} of a core\n"
        f"from a proxy to the broker: {format_latency_percentiles(forwarding_latencies_s)}\n"
        "from the zone topic to the Room entity: "
        f"{format_latency_percentiles(entity_latencies_s)}\n"
        f"right room {accuracy:.1%}; in a replay {compute_agreement(replay, truth, segments):.1%}; "
        f"the two agree {replay_agreement:.1%}\n"
        f"{home.assistant.count_state_rows() - rows} rows for "
        f"{sum(map(len, entity_changes.values()))} changes of room"
    )
    assert replay_agreement > 0.8
    assert accuracy > 0.75
