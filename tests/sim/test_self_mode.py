"""Self-positioning mode, from the simulator's bytes and the logger's rows to positions."""

import math
import re
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.cli import main
from blepos.core.ids import normalize_anchor_id, normalize_tag_id
from blepos.core.settings import Settings
from blepos.errors import InputError
from blepos.receivers.rig.decoder import RigStreamDecoder
from blepos.sim.rig import simulate_site
from blepos.storage.model_file import read_model
from blepos.storage.recordings import read_inputs
from blepos.storage.site import read_site
from blepos.storage.tables.rows import LogRowReader
from firmware_protocol import NOT_HEARD_DBM, Heartbeat, Mode, Report
from firmware_protocol.commands import RESET_CLOCK, set_mode
from firmware_protocol.logger import LogRow
from tests.service.conftest import harness  # noqa: F401
from tests.support import run_pipeline, simulate_reads, wait_until

EUI = "000d6f00c0de0001"


@pytest.fixture(scope="module")
def numbered_site(office_site):
    """The office with anchor numbers out of file order, so that no position is correct by
    chance.
    """
    anchors = zip(office_site.anchors.items(), (2, 0, 3, 1), strict=True)
    return replace(office_site, anchors={id: replace(a, number=n) for (id, a), n in anchors})


def collect_live_reports(rig, seconds, site):
    input = RigStreamDecoder(Counter(), site)
    return [
        r
        for now, data in simulate_reads(rig, seconds)
        for r in input.extract_reports(input.decode_messages(data), now)
    ]


def test_in_self_mode_tags_report_and_anchors_send_only_heartbeats(create_host):
    host = create_host(2)
    host.broadcast_commands(set_mode(Mode.SELF))
    host.read_messages(3.5)
    host.broadcast_commands(RESET_CLOCK)
    host.read_messages(0.1)
    messages = host.read_messages(10)
    reports = [message for message in messages if isinstance(message, Report)]
    assert set(messages) - set(reports) == {Heartbeat(eui, Mode.SELF) for eui in host.rig.anchors}
    assert (
        {normalize_tag_id(r.sender) for r in reports} == set(host.rig.tags) == {EUI, EUI[:-1] + "2"}
    )
    assert {(r.address, r.mode) for r in reports} == {(0xA00 + n, 0) for n in range(4)}
    assert min(r.clock_ms for r in reports) > 60_000
    assert 0.8 < len(reports) / (2 * 4 * 10 / 0.105) <= 1


def test_report_is_sent_when_complete_or_after_200_ms(create_host):
    host = create_host(mode=Mode.SELF, faults=["dead-antenna"])
    timed = host.read_timed_reports(10)
    held_s = np.array([arrival_s - report.clock_ms / 1000 for arrival_s, report in timed])
    is_complete = np.array([NOT_HEARD_DBM not in report.rssi_dbm for _, report in timed])
    assert np.ptp(held_s[~is_complete]) < 0.025
    assert 0.05 < np.median(held_s[~is_complete]) - np.median(held_s[is_complete]) < 0.2


@pytest.mark.parametrize("faults", [[], ["late", "split", "loss", "wild-stamp"]])
def test_remote_mode_model_works_in_self_mode_with_numbered_anchors(
    numbered_site, demo_model, faults
):
    rig = simulate_site(numbered_site, 2, mode=Mode.SELF, faults=faults)
    positions = run_pipeline(
        demo_model, collect_live_reports(rig, 15, numbered_site), Settings(interval_s=0)
    )
    assert {position.tag for position in positions} == set(rig.tags)
    assert 0.8 < len(positions) / (2 * 15 / 0.105) < 1.2
    assert np.mean([math.dist((p.x, p.y), rig.truth(p.tag, p.time)[:2]) for p in positions]) < 2


def test_model_from_self_mode_survey_works_for_logs_dumps_and_service(harness, office_site_path):  # noqa: F811
    def run_command(command):
        assert main(command.format(harness.directory, office_site_path).split()) == 0

    unnumbered = re.sub("number = .*", "", office_site_path.read_text())
    (office_site_path := harness.directory / "site.toml").write_text(unnumbered)
    office = read_site(office_site_path)
    run_command("simulate --site {1} --mode self --survey {0}/survey.csv --spacing 2 --dwell 1.5")
    run_command("export {0}/survey.csv --as log --output {0}/logs")
    assert ",A00,A01,A02,A03," in (harness.directory / "logs/dist.1mX1m.txt").read_text()
    run_command("train {0}/logs --site {1} --output {0}/self.model")
    model = read_model(harness.directory / "self.model")

    rig = simulate_site(office, 1, mode=Mode.SELF)
    (harness.directory / "dump").write_bytes(rig.advance(30))
    run_command("export {0}/dump --as log --output {0}/walk.txt")
    for name, tag in (("dump", EUI), ("walk.txt", "self")):
        batches = read_inputs(harness.directory / name, model.site, Counter())
        positions = run_pipeline(model, [report for batch in batches for report in batch])
        assert {position.tag for position in positions} == {tag}
        assert len(positions) > 50
        true_positions = [
            rig.truth(EUI, position.time - positions[0].time)[:2] for position in positions
        ]
        assert (
            np.mean(
                [math.dist((p.x, p.y), t) for p, t in zip(positions, true_positions, strict=True)]
            )
            < 2.5
        )

    harness.start_broker()
    (harness.directory / "orders").write_text("13,8\n")
    with (harness.directory / "orders").open() as commands_file:
        options = "--link", harness.serial_link, "--mode", "self", "--tags", 1, "--steer"
        harness.start_blepos("simulate", "--site", office_site_path, *options, stdin=commands_file)
    harness.start_service(model=harness.directory / "self.model")
    wait_until(
        lambda: any(math.dist((p["x"], p["y"]), (13, 8)) < 2.5 for p in harness.get_positions())
    )
    assert {position["tag"] for position in harness.get_positions()} == {EUI}


def test_log_anchor_numbers_resolve_to_site_anchors(numbered_site):
    row = LogRow(1000, 0xA02, ["A00", "A01", "A02", "A03"], [[0] * 4] * 4, [[-60] * 4] * 4)
    keys = [normalize_anchor_id(id) for id in numbered_site.anchors]
    fields = row.format().strip().split(",")
    assert [r.anchor for r in LogRowReader(numbered_site).read_row(fields)] == [
        keys[n] for n in (1, 3, 0, 2)
    ]
    assert [r.anchor for r in LogRowReader().read_row(fields)] == ["a00", "a01", "a02", "a03"]


def test_eui_variants_normalise_to_one_tag_id():
    spellings = "000D6F00C0DE0001", "D6F00C0DE0001", "00:0d:6f:00:c0:de:00:01", "0d6f00c0de0001"
    assert set(map(normalize_tag_id, spellings)) == {EUI}
    assert (
        normalize_tag_id("1FED7CEA75CBE") == normalize_tag_id("0001FED7CEA75CBE") == "fed7cea75cbe"
    )


@pytest.mark.parametrize(
    ("anchors", "message"),
    [
        ("a.number = 1\nb.number = 1", "b.number: 1 already means a"),
        ("a.number = 1\nA01 = {}", "already means the anchor a"),
        ("a.number = 6", "anchors.a.number"),
    ],
)
def test_duplicate_or_out_of_range_anchor_number_raises_input_error(tmp_path, anchors, message):
    (path := tmp_path / "site.toml").write_text(f'name = "s"\n[anchors]\n{anchors}\n')
    with pytest.raises(InputError, match=message):
        read_site(path)
