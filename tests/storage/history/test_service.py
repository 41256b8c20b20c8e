"""Tests of history recording by `blepos run`, with a real broker."""

import json
import resource
import signal
import struct
import sys
import time

import pytest

from blepos import History
from blepos.receivers.forwarded import get_shard_index
from tests.storage.history.helpers import make_position, write_history
from tests.support import DEMO_MODEL, run_replay, wait_until

pytestmark = pytest.mark.long

KEYS_ID, DOG_ID = "c0de00000001", "c0de00000002"
CONFIG = f"away_after_s = 600\n[history]\n[tags.keys]\nid = '{KEYS_ID}'\n"
OFFSET_CLOCK_SCRIPT = """
import mmap, runpy, struct, sys, time
file, read_time = open(sys.argv.pop(1), "r+b"), time.time
offset = mmap.mmap(file.fileno(), 8)
time.time = lambda: read_time() + struct.unpack("d", offset)[0]
runpy.run_module("blepos", run_name="__main__")
"""


def read_visits(path, **filters):
    return History(path).visits(**filters) if path.exists() else []


def publish_until(bench, condition, *tags):
    """Publish readings for `tags` until `condition` returns true."""
    wait_until(lambda: bench.publish_until_positioned(*tags) or condition())


def test_history_is_queryable_while_running_and_survives_rename_and_kill(harness, run_cli):
    harness.start_broker()
    db = harness.directory / "history.db"
    service = harness.start_service(
        "--readings", config="track_unlisted = true\nrecord = 'raw'\n" + CONFIG, serial=False
    )
    publish_until(harness, lambda: read_visits(db), KEYS_ID, DOG_ID)
    assert [(v.tag, v.zone, v.left) for v in read_visits(db)] == [("keys", "kitchen", None)]

    (harness.directory / "blepos.toml").write_text(
        renamed_config := CONFIG.replace("tags.keys", "tags.car")
    )
    service.send_signal(signal.SIGHUP)
    publish_until(harness, lambda: read_visits(db)[0].tag == "car", KEYS_ID)
    service.kill()
    service.wait()
    kill_time = time.time()
    (first_visit,) = read_visits(db)
    assert first_visit.cut and first_visit.entered < first_visit.left <= kill_time
    replayed_db, flags = (
        harness.directory / "again.db",
        ("--config", harness.directory / "blepos.toml"),
    )
    run_cli(
        "replay", harness.directory / "raw", "--model", DEMO_MODEL, *flags, "--history", replayed_db
    )
    assert History(replayed_db).track()[0] == History(db).track()[0]

    service = harness.start_service("--readings", config=renamed_config, serial=False)
    publish_until(harness, lambda: len(read_visits(db)) == 2, KEYS_ID)
    harness.publish_until_positioned(KEYS_ID)
    service.terminate()
    assert service.wait() == 0
    assert read_visits(db)[0] == first_visit and read_visits(db)[1].entered > kill_time
    # The last batch was flushed.
    assert read_visits(db)[1].left > harness.get_positions()[-1]["time"] - 0.1
    assert History(db).at(kill_time + 0.1)[0].zone is None
    assert [path.name for path in harness.directory.glob("history.db*")] == ["history.db"]


def test_full_disk_does_not_block_positions_and_history_recovers(harness):
    harness.start_broker()
    db = harness.directory / "history.db"
    service = harness.start_service(
        "--readings", config=CONFIG + f"[tags.dog]\nid = '{DOG_ID}'", serial=False
    )
    publish_until(harness, lambda: read_visits(db), KEYS_ID)
    limits = resource.prlimit(service.pid, resource.RLIMIT_FSIZE)
    # Enough for the log file.
    resource.prlimit(service.pid, resource.RLIMIT_FSIZE, (4000, limits[1]))
    harness.publish_until_positioned(DOG_ID)
    first_position_time = next(p["time"] for p in harness.get_positions() if p["tag"] == "dog")
    publish_until(harness, lambda: "not keeping the history" in harness.read_log(), KEYS_ID, DOG_ID)
    assert History(db).tags() == ["keys"]
    resource.prlimit(service.pid, resource.RLIMIT_FSIZE, limits)
    publish_until(harness, lambda: len(read_visits(db)) == 2, KEYS_ID, DOG_ID)
    assert abs(read_visits(db, tag="dog")[0].entered - first_position_time) < 0.11


def test_one_node_records_all_shards_and_killed_worker_leaves_gap(harness):
    def start_node(name, settings, *flags):
        (path := harness.directory / f"{name}.toml").write_text(
            f"away_after_s = 600\n[node]\nname = '{name}'\n{settings}\n"
            + "".join(f"[tags.of-{shard_index}]\nid = '{id}'\n" for shard_index, id in ids.items())
        )
        return harness.start_blepos("run", "--config", path, "--mqtt", harness.url, *flags)

    harness.start_broker()
    ids = dict(
        sorted({get_shard_index(id, 2): id for id in (f"c0de0000000{n}" for n in range(9))}.items())
    )
    db, model = harness.directory / "history.db", ("--model", DEMO_MODEL)
    start_node("first", "share = 0\nshares = 2\n[history]\n[readings]", *model)
    second_node = start_node("second", "share = 1\nshares = 2", *model)
    publish_until(harness, lambda: len(read_visits(db)) == 2, *ids.values())
    assert {(v.tag, v.zone, v.left) for v in read_visits(db)} == {
        (f"of-{n}", "kitchen", None) for n in ids
    }
    wait_until(lambda: harness.get_payloads("blepos/node/second/health"))
    for kind in ("position", "event"):
        harness.publish(f"blepos/{kind}/of-0", '{"id": 1, "time": "soon"}')
    second_node.kill()
    publish_until(harness, lambda: read_visits(db, tag="of-1")[-1].cut, ids[0])
    assert read_visits(db, tag="of-0")[-1].left is None


def start_with_clock_offset(harness, offset_s, config):
    """Start the service with its wall clock offset; return it, and a function to set the offset."""
    path = harness.directory / "clock"
    path.write_bytes(struct.pack("d", offset_s))
    (config_path := harness.directory / "blepos.toml").write_text(config)
    options = "--config", config_path, "--model", DEMO_MODEL, "--readings", "--mqtt", harness.url
    service = harness.start_process(
        sys.executable, "-c", OFFSET_CLOCK_SCRIPT, path, "run", *options
    )

    def set_offset(offset_s):
        with path.open("r+b") as file:
            file.write(struct.pack("d", offset_s))

    return service, set_offset


@pytest.mark.parametrize("offset_s", [365 * 86_400, -86_400])
def test_start_with_wrong_clock_loses_and_misdates_nothing(harness, offset_s):
    harness.start_broker()
    db, start_time = harness.directory / "history.db", time.time()
    write_history(
        db,
        [make_position(start_time - age_s, id=KEYS_ID) for age_s in (200_000, 60)],
        names={KEYS_ID: "keys"},
    )
    (old_visit,) = read_visits(db)
    service, set_offset = start_with_clock_offset(harness, offset_s, CONFIG)
    publish_until(harness, lambda: len(read_visits(db)) == 2, KEYS_ID)
    set_offset(0)
    publish_until(harness, lambda: len(read_visits(db)) == 3, KEYS_ID)
    service.terminate()
    assert service.wait() == 0
    first_visit, *new_visits = read_visits(db)
    assert first_visit == old_visit and len(new_visits) == 2
    assert all(start_time < visit.entered < visit.left < time.time() for visit in new_visits)


def test_restore_is_refused_under_service_without_history(harness, run_cli):
    harness.start_broker()
    service = harness.start_service("--readings", config="[tags.keys]\nid = 'k1'", serial=False)
    harness.wait_for_health()
    run_cli("backup", backup := harness.directory / "b.zip", "--config", harness.directory)
    arguments = "restore", backup, "--config", harness.directory, "--force"
    assert "is running" in run_cli(*arguments, code=2).err
    service.kill()
    service.wait()
    run_cli(*arguments)


@pytest.mark.parametrize("is_running", [True, False])
def test_forget_leaves_no_trace_of_departed_tag(harness, run_cli, is_running):
    harness.start_broker()
    db = harness.directory / "history.db"
    config = (
        f"record = 'raw'\n{CONFIG}[tags.dog]\nid = '{DOG_ID}'\naway_after_s = 2\n"
        f"[people.Ann]\ntags = ['dog']\n[readings]\n[mqtt]\nurl = '{harness.url}'\n"
    )

    def stop_service():
        service.terminate()
        assert service.wait() == 0

    def assert_no_trace():
        assert History(db).tags() == ["keys"]
        assert {t for t in harness.fetch_retained_messages() if "/last/" in t} == {
            "blepos/last/keys"
        }
        positions = run_replay(harness.directory / "raw")
        assert {position["id"] for position in positions} == {KEYS_ID}
        for path in [*harness.directory.glob("raw/*"), *harness.directory.glob("history.db*")]:
            assert DOG_ID.encode() not in path.read_bytes()

    service = harness.start_service(config=config, serial=False)
    publish_until(harness, lambda: db.exists() and len(History(db).tags()) == 3, KEYS_ID, DOG_ID)
    publish_until(harness, lambda: read_visits(db, tag="Ann")[-1].zone == "away", KEYS_ID)
    last_position = [p for p in harness.get_positions() if p["tag"] == "dog"][-1]
    for name in ("dog", "Ann"):
        assert read_visits(db, tag=name)[-1].entered == pytest.approx(
            last_position["time"], abs=0.2
        )
    if not is_running:
        stop_service()
    run_cli("history", "forget", "--tag", "dog", "--config", harness.directory)
    wait_until(lambda: harness.get_payloads("blepos/last/dog")[-1] == "")
    if is_running:
        harness.publish_until_positioned(KEYS_ID)
        stop_service()
    assert_no_trace()

    away_count = harness.get_payloads("blepos/zone/dog").count("away")
    service = harness.start_service(config=config, serial=False)
    publish_until(
        harness, lambda: harness.get_payloads("blepos/zone/dog").count("away") > away_count, KEYS_ID
    )
    stop_service()
    assert_no_trace()
    assert not list(harness.directory.glob(".*"))


def test_custom_history_expires_and_can_be_forgotten_after_table_is_removed(harness, run_cli):
    harness.start_broker()
    db, config_path = harness.directory / "where.db", harness.directory / "blepos.toml"
    tags = f"[tags.keys]\nid = '{KEYS_ID}'\n[tags.dog]\nid = '{DOG_ID}'\n"
    history = f"[history]\nfile = 'where.db'\nkeep_days = {12 / 86_400}\n"
    service = harness.start_service("--readings", config=history + tags, serial=False)
    publish_until(harness, lambda: len(read_visits(db)) == 2, KEYS_ID, DOG_ID)
    config_path.write_text(tags)
    service.send_signal(signal.SIGHUP)
    wait_until(lambda: all(visit.cut for visit in read_visits(db)))
    run_cli("history", "forget", "--tag", "dog", "--config", config_path)
    assert "keys" in run_cli("history", "visits", "--config", config_path).out
    assert History(db).tags() == ["keys"]
    wait_until(lambda: not read_visits(db))


def test_reload_removes_irk_of_removed_tag_from_versions(harness):
    harness.start_broker()
    config = f"[tags.phone]\nirk = '{(key := bytes(range(40, 56)).hex())}'\n"
    (version_path := harness.directory / "history/blepos.0001.toml").parent.mkdir()
    version_path.write_text(config)
    service = harness.start_service("--readings", config=config, serial=False)
    harness.wait_for_health()
    assert key in version_path.read_text()
    (harness.directory / "blepos.toml").write_text("[tags]")
    service.send_signal(signal.SIGHUP)
    wait_until(lambda: key not in version_path.read_text())


def test_restart_adds_no_visit_to_zone_of_first_reporting_anchor(harness):
    harness.start_broker()
    db = harness.directory / "history.db"
    for visit_count in (1, 2):
        service = harness.start_service("--readings", config=CONFIG, serial=False)
        if visit_count == 2:
            wait_until(lambda: harness.read_log().count('"broker connected"') == 4)
            harness.publish(
                "blepos/reading", json.dumps({"tag": KEYS_ID, "anchor": "south-west", "rssi": -82})
            )
            time.sleep(1)  # the other anchors report later
        publish_until(harness, lambda n=visit_count: len(read_visits(db)) >= n, KEYS_ID)
        service.terminate()
        assert service.wait() == 0
    assert [visit.zone for visit in read_visits(db)] == ["kitchen", "kitchen"]


def test_switching_history_on_records_current_zone_and_rename_keeps_person(harness):
    harness.start_broker()
    db, config = harness.directory / "history.db", CONFIG + "[people.Ann]\ntags = ['keys']\n"
    service = harness.start_service(
        "--readings", config=config.replace("[history]", ""), serial=False
    )
    harness.publish_until_positioned(KEYS_ID)
    assert not db.exists()
    for name in ("Ann", "Anne"):
        (harness.directory / "blepos.toml").write_text(config.replace("Ann", name))
        service.send_signal(signal.SIGHUP)
        expected_names = ["keys", f"person/{name}"]
        publish_until(
            harness, lambda e=expected_names: db.exists() and History(db).tags() == e, KEYS_ID
        )
    assert {visit.zone for visit in read_visits(db)} == {"kitchen"}
