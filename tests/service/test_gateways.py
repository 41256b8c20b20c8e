"""One site with several coordinators, in one process or in several connected by the broker."""

import time

import pytest

from blepos.core.records import Report
from blepos.receivers.forwarded import encode_batch, get_shard_index
from tests.support import DEMO_MODEL, DEMO_SITE, wait_until

pytestmark = pytest.mark.long

TAGS = [f"c0de0000000{number}" for number in range(1, 6)]


def start_coordinators(harness, demo_model):
    """Start two simulators with two anchors each and the same tags, and return their port paths."""
    ids, epoch = list(demo_model.site.anchors), time.time()
    links = [harness.directory / name for name in ("west", "east")]
    for link, anchors in zip(links, (ids[:2], ids[2:]), strict=True):
        flags = "--site", DEMO_SITE, "--link", link, "--tags", len(TAGS), "--epoch", epoch
        harness.start_blepos("simulate", *flags, "--anchors", *anchors)
    return links


def start_node(harness, name, settings, *flags):
    (path := harness.directory / f"{name}.toml").write_text(f'[node]\nname = "{name}"\n{settings}')
    return harness.start_blepos("run", "--config", path, "--mqtt", harness.url, *flags)


def wait_for_four_anchor_positions(harness):
    harness.messages.clear()
    wait_until(
        lambda: {p["tag"] for p in harness.get_positions() if p["anchors"] == 4} == set(TAGS)
    )


def test_one_service_merges_reports_from_two_ports(harness, demo_model):
    harness.start_broker()
    west, east = start_coordinators(harness, demo_model)
    flags = "--serial", west, "--serial", east, "--model", DEMO_MODEL, "--mqtt", harness.url
    harness.start_blepos("run", *flags)
    wait_for_four_anchor_positions(harness)


def test_forwarded_tags_are_sharded_across_workers(harness, demo_model):
    def start_worker(shard):
        return start_node(
            harness, f"worker-{shard}", f"share = {shard}\nshares = 2", "--model", DEMO_MODEL
        )

    assert {get_shard_index(tag, 2) for tag in TAGS} == {0, 1}
    harness.start_broker()
    for link in start_coordinators(harness, demo_model):
        start_node(harness, link.name, "", "--serial", link)
    first_worker, second_worker = start_worker(0), start_worker(1)
    wait_for_four_anchor_positions(harness)
    wait_until(
        lambda: (
            len(harness.get_anchor_health()) == 4
            and harness.get_payloads("blepos/node/worker-1/health")
        )
    )
    statuses = {
        topic: text
        for topic, text in harness.fetch_retained_messages().items()
        if "status" in topic
    }
    names = "west", "east", "worker-0", "worker-1"
    topics = ["blepos/status", *(f"blepos/node/{name}/status" for name in names)]
    assert statuses == dict.fromkeys(topics, "online")

    second_worker.kill()
    wait_until(lambda: harness.get_payloads("blepos/node/worker-1/status")[-1:] == ["offline"])
    harness.messages.clear()
    wait_until(lambda: len(harness.get_positions()) > 10)
    assert {get_shard_index(position["tag"], 2) for position in harness.get_positions()} == {0}
    start_worker(1)
    wait_for_four_anchor_positions(harness)

    first_worker.kill()
    for topic in ("blepos/status", "blepos/node/worker-0/status"):
        wait_until(lambda topic=topic: harness.get_payloads(topic) == ["offline"])


def test_worker_ignores_tags_of_other_shards(harness, demo_model):
    harness.start_broker()
    start_node(harness, "worker", "share = 0\nshares = 2", "--model", DEMO_MODEL)
    wait_until(lambda: harness.read_log().count("broker connected") == 3)
    reports = [Report(0, 0, tag, demo_model.anchors[0], (0,), (-60,)) for tag in TAGS]
    harness.publish(
        "blepos/reports/0", encode_batch("a gateway that has just started", reports, 0, 0)
    )
    expected_tags = {tag for tag in TAGS if get_shard_index(tag, 2) == 0}
    wait_until(lambda: {position["tag"] for position in harness.get_positions()} >= expected_tags)
    assert {position["tag"] for position in harness.get_positions()} == expected_tags


def test_conflicting_node_settings_are_logged(harness):
    harness.start_broker()
    for name, shard_config in (("a", "shares = 2"), ("b", "shares = 2"), ("c", "shares = 3")):
        start_node(harness, name, f"share = 1\n{shard_config}")
    harness.start_blepos("run", "--config", harness.directory / "c.toml", "--mqtt", harness.url)
    for remedy in ("no model", "its own node.share", "the same node.shares", "or node.name"):
        wait_until(lambda remedy=remedy: remedy in harness.read_log())
