"""Edge cases at service shutdown and after an anchor replacement."""

from contextlib import closing

from blepos import History
from blepos.core.records import AWAY, ZoneChange
from blepos.storage.history.journal import Journal
from blepos.storage.history.writer import HistoryWriter
from tests.storage.history.helpers import TAG_NAMES, make_position
from tests.support import DEMO_MODEL, DEMO_SITE

OLD_ANCHOR_ID, NEW_ANCHOR_ID = "000D6F000E29165A", "000D6F000E2900AA"


def test_shutdown_adds_no_visit_for_away_tag(tmp_path):
    journal = Journal(TAG_NAMES)
    journal.handle_events(
        [make_position(90), make_position(100), ZoneChange("keys", AWAY, 130.0, "k1", None)]
    )
    journal.interrupt_visits(200.0, resume=200.0)
    with closing(HistoryWriter(path := tmp_path / "h.db")) as writer:
        writer.write(journal.drain_entries(200.0))
    assert [(v.zone, v.seconds) for v in History(path).visits()] == [("hall", 10), (AWAY, 100)]


def test_unknown_anchor_is_shown_as_full_eui_and_replaces_rejects_names(run_cli, tmp_path):
    (table := tmp_path / "walk.csv").write_text(
        f"time,tag,anchor,rssi\n1,cat,south-west,-60\n1,cat,{NEW_ANCHOR_ID},-70\n"
    )
    replay_arguments = "replay", table, "--model", DEMO_MODEL
    assert f"Anchors not in the model: {NEW_ANCHOR_ID}" in run_cli(*replay_arguments).err
    text = DEMO_SITE.read_text().replace(
        f"{OLD_ANCHOR_ID}]", f'{NEW_ANCHOR_ID}]\nreplaces = "north-east"'
    )
    (site := tmp_path / "site.toml").write_text(text)
    assert (
        f"is a name; write '{OLD_ANCHOR_ID}'"
        in run_cli(*replay_arguments, "--site", site, code=2).err
    )
