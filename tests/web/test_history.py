"""The History tab, backups and replays, in a browser."""

import io
import shutil
import time
import zipfile

import pytest
from playwright.sync_api import expect

from blepos import History
from blepos.core.records import ZoneChange
from blepos.storage.history.times import parse_time
from tests.storage.history.helpers import make_position, write_history
from tests.storage.history.test_commands import START_TIME, write_walks
from tests.support import DEMO_MODEL, DEMO_SITE, run_blepos, wait_until
from tests.web.harness import HTML_INJECTION, press_button

pytestmark = pytest.mark.long

CONFIG = f"[tags.keys]\nid = 'k1'\n[tags.'{HTML_INJECTION}']\nid = 'd1'\n"


def get_playback_positions(page):
    """Return the drawn position of each tag during playback, in metres."""
    return page.evaluate(
        """import("./static/history/tab.js").then(({ playedMarks }) =>
            Object.fromEntries(playedMarks().map(({ tag, at }) => [tag, at])))"""
    )


@pytest.fixture
def history_directory(web_harness):
    """An installation in whose history `keys` was in the kitchen for 1 h yesterday.

    It then spent 30 min in the hall, and left.
    """
    shutil.copy(DEMO_MODEL, web_harness.working_directory / "site.model")
    (web_harness.working_directory / "blepos.toml").write_text(CONFIG)
    start = parse_time("yesterday 12:00", time.time())
    write_history(
        web_harness.working_directory / "history.db",
        [
            make_position(start - 86_400, id="d1"),
            make_position(start - 86_000, id="d1"),
            ZoneChange("", "away", start - 85_000, "d1"),
        ],
        [make_position(start, "kitchen", 13.0, 8.0), make_position(start + 3600, "hall", 7.0, 5.0)],
        [
            make_position(start + 5400, "hall", 7.0, 5.0),
            ZoneChange("keys", "away", start + 5430, "k1"),
            make_position(start + 7200, id="stranger"),
        ],
        names={"k1": "keys", "d1": HTML_INJECTION},
    )
    return web_harness.working_directory


def test_history_tab_plays_back_day_and_deletes_tag(web_harness, history_directory, phone):
    web_harness.start_web_service()
    phone.goto(web_harness.web_url)
    press_button(phone, "History")
    keys_timeline, slider = (
        phone.locator(".timeline", has_text="keys"),
        phone.get_by_label("Time", exact=True),
    )
    expect(keys_timeline.locator(".strip i")).to_have_count(3)
    for hours, zone, marks in [
        (12.5, "kitchen", {"keys": [13, 8]}),
        (13.2, "hall", {"keys": [7, 5]}),
        (9, "not known", {}),
    ]:
        slider.fill(str(int(slider.get_attribute("max")) - round((14 - hours) * 3600)))
        expect(keys_timeline).to_contain_text(zone)
        wait_until(lambda marks=marks: get_playback_positions(phone) == marks)

    keys_timeline.get_by_role("button").tap()
    expect(phone.locator(".row", has_text="kitchen").first).to_contain_text("1 h 00 min")
    press_button(phone, "Heat map")
    expect(phone.locator(".heat-key")).to_contain_text("1 h 00 min in a square")
    press_button(phone, "Forget this tag's history")
    press_button(phone, "Forget")
    expect(keys_timeline).to_have_count(0)
    assert History(history_directory / "history.db").tags() == [HTML_INJECTION]

    press_button(phone, "The day before")
    expect(
        phone.locator(".timeline", has_text=HTML_INJECTION).locator("[title=hall]")
    ).to_have_count(1)
    phone.get_by_label("Keep a history").tap()
    expect(phone.get_by_text("forgets after 30 days")).to_be_visible()
    wait_until((history_directory / "history.db.lock").exists)


def test_backup_round_trips_through_web_ui(web_harness, history_directory, phone):
    (history_directory / "mqtt.password").write_text("secret")
    login = "[mqtt]\nusername = 'me'\npassword_file = 'mqtt.password'\n"
    (history_directory / "blepos.toml").write_text(
        f"[history]\n[web]\nhosts = ['old.example']\n{login}{CONFIG}"
    )
    (history_directory / "web.token").write_text(token := "0123456789abcdef")
    web_harness.token, service = token, web_harness.start_web_service()
    phone.goto(f"{web_harness.web_url}#token={token}")
    press_button(phone, "History")
    with phone.expect_download() as download:
        press_button(phone, "Save a backup")
    backup = download.value.path().read_bytes()
    with zipfile.ZipFile(io.BytesIO(backup)) as archive:
        assert not {"mqtt.password", "web.token"} & {*archive.namelist()}
    service.terminate()
    service.wait()

    visits = History(history_directory / "history.db").visits()
    shutil.rmtree(history_directory)
    history_directory.mkdir()
    (history_directory / "blepos.toml").write_text("[history]\n")
    web_harness.start_web_service()
    phone.goto(f"{web_harness.web_url}#token={web_harness.token}")  # a new installation's token
    phone.reload()
    press_button(phone, "History")
    for content, expected_message in [
        (backup[:-99], "not a whole backup"),
        (backup, "broker here stays"),
    ]:
        with phone.expect_file_chooser() as chooser:
            press_button(phone, "Restore a backup")
        chooser.value.set_files({"name": "b.zip", "mimeType": "application/zip", "buffer": content})
        press_button(phone, "Restore")
        expect(phone.get_by_text(expected_message)).to_be_visible()
        phone.keyboard.press("Escape")
    expect(phone.locator(".timeline")).to_have_count(2)
    assert (
        History(history_directory / "history.db").visits() == visits
        and web_harness.get_state()["model"]
    )
    assert "old.example" not in (history_directory / "blepos.toml").read_text()
    assert (history_directory / "before-restore-1/blepos.toml").read_text() == "[history]\n"


def test_replay_handles_gaps_pause_and_restart(web_harness, phone):
    recording = write_walks(
        web_harness.directory / "walks.csv", ("cat", START_TIME), ("cat", START_TIME + 3600)
    )
    (site := web_harness.directory / "site.toml").write_text(
        DEMO_SITE.read_text() + '\n[plan]\nimage = "gone.png"\nmetres_per_pixel = 0.02\n'
    )
    web_harness.start_web_service(
        "--model", DEMO_MODEL, "--site", site, command=("replay", recording)
    )
    phone.goto(web_harness.web_url)
    clock, slider = phone.locator(".clock"), phone.get_by_label("Time", exact=True)
    expect(clock).to_contain_text("of 1:00:30")
    wait_until(lambda: "cat" in get_playback_positions(phone))
    expect(phone.get_by_text("gone.png was not found")).to_be_visible()

    slider.fill("1800")
    expect(clock).to_contain_text("30:01 of")
    assert not get_playback_positions(phone)
    press_button(phone, "Pause")
    slider.fill("3628")
    wait_until(lambda: get_playback_positions(phone).get("cat", [0])[0] > 10)
    press_button(phone, "Play")
    press_button(phone, "Play again")
    wait_until(lambda: get_playback_positions(phone).get("cat", [99])[0] < 6)
    expect(phone.locator("nav button")).to_have_count(0)
    assert (
        web_harness.get_http_status("POST", "/api/backup")
        == web_harness.get_http_status("POST", "/api/site")
        == 404
    )
    assert list(web_harness.working_directory.iterdir()) == []


def test_replay_with_wrong_model_is_rejected_before_serving(tmp_path):
    (table := tmp_path / "other.csv").write_text("time,tag,anchor,rssi\n1,t,other,-60\n")
    result = run_blepos("replay", table, "--model", DEMO_MODEL, "--web", "127.0.0.1:0")
    assert result.returncode == 2 and result.stderr.count("\n") == 1
    assert "none of its anchors is in the model" in result.stderr
