"""Setting up a household with ESPresense nodes and no files, on a phone."""

import json
import re
import shutil
import stat
import subprocess
import threading
from contextlib import suppress

import pytest
from playwright.sync_api import expect

from blepos.storage.config import read_config
from blepos.storage.site import read_site
from tests.support import wait_until
from tests.web.harness import press_button, submit_dialog

pytestmark = pytest.mark.long

KEYS_TAG_ID = "c0de00000001"
PASSWORD = " 2024#a@b:c "
COMPANION_CONFIG = """
mqtt: {host: 127.0.0.1, port: %d}
floors:
  - id: ground
    name: Ground
    bounds: [[0, 0, 0], [8, 4, 3]]
    rooms:
      - {name: Kitchen, points: [[0, 0], [4, 0], [4, 4], [0, 4]]}
      - {name: Study, points: [[4, 0], [8, 0], [8, 4], [4, 4]]}
nodes:
  - {name: Kitchen, point: [1, 1, 1], floors: [ground]}
  - {name: Study, point: [7, 3, 1], floors: [ground]}
devices:
  - name: "*"
"""


class FakeEspresenseNodes(threading.Thread):
    """A thread that publishes the readings in `rssi_by_zone` five times per second."""

    def __init__(self, web_harness, rssi_by_zone, tag_id=KEYS_TAG_ID):
        super().__init__(daemon=True)
        self._tag_id = tag_id
        self._harness, self.rssi_by_zone, self.stopped = (
            web_harness,
            rssi_by_zone,
            threading.Event(),
        )
        # A concurrent reading would override an `offline` status.
        self._publish_lock = threading.Lock()
        for zone in rssi_by_zone:
            self.publish_status(zone, "online")
        self.start()

    def publish_status(self, zone, status):
        with self._publish_lock:
            self._harness.publish(f"espresense/rooms/{zone}/status", status, retain=True)

    def run(self):
        while not self.stopped.wait(0.2):
            with self._publish_lock:
                for zone, rssi in self.rssi_by_zone.items() if not self.stopped.is_set() else ():
                    reading = {"id": self._tag_id, "mac": self._tag_id, "rssi": rssi, "batt": 12}
                    self._harness.publish(
                        f"espresense/devices/{self._tag_id}/{zone}", json.dumps(reading)
                    )


def test_setup_without_files_gives_zones_and_live_tab_reports_faults(web_harness, phone):
    if not (tool := shutil.which("mosquitto_passwd")):
        pytest.skip("needs mosquitto")
    subprocess.run(
        [tool, "-c", "-b", password_file := web_harness.directory / "logins", "ha", PASSWORD],
        check=True,
    )
    broker = web_harness.start_broker(f"password_file {password_file}\n")
    nodes = FakeEspresenseNodes(web_harness, {"kitchen": -55, "living_room": -85})
    web_harness.start_web_service(bare=True)
    phone.goto(web_harness.web_url)
    connect_to_broker(phone, web_harness)
    config = read_config(web_harness.working_directory / "blepos.toml")
    assert (list(config.mqtt_receivers), config.mqtt.username) == (["espresense"], "ha")
    assert stat.S_IMODE((web_harness.working_directory / "mqtt.password").stat().st_mode) == 0o600
    for exposed_text in (
        json.dumps(web_harness.get_state()),
        web_harness.read_log(),
        (web_harness.working_directory / "blepos.toml").read_text(),
    ):
        assert PASSWORD.strip() not in exposed_text

    expect(phone.locator(".draggable")).to_have_count(2)
    press_button(phone, "Say which room each is in")
    submit_dialog(phone)
    assert not web_harness.get_positions()  # the tag is not listed yet
    press_button(phone, KEYS_TAG_ID, exact=False)
    submit_dialog(phone, name="keys")
    press_button(phone, "Next: Live")
    expect(phone.locator(".room", has_text="kitchen")).to_contain_text("keys")
    expect(phone.get_by_text("battery 12%")).to_be_visible()

    replace_node(phone, web_harness, nodes)
    assert not web_harness.post_json("config", edit="tag", name="keys", was="keys", away_after_s=2)
    nodes.stopped.set()
    expect(phone.locator(".row", has_text="keys")).to_contain_text("s ago: living roomAway")

    for zone in nodes.rssi_by_zone:
        nodes.publish_status(zone, "offline")
    expect(phone.locator(".banner")).to_contain_text("Every receiver is silent")
    expect(phone.locator(".status.bad")).to_have_text("No signal")
    press_button(phone, "Survey")
    press_button(phone, "kitchen", exact=False)
    expect(phone.locator(".card")).to_contain_text("Walk round kitchen")
    broker.kill()
    expect(phone.locator(".banner")).to_contain_text("The MQTT broker cannot be reached")
    # A notice would wrongly blame the tag or a node.
    expect(phone.locator(".notice")).to_have_count(0)
    press_button(phone, "Finish early")
    expect(phone.locator(".notice")).to_contain_text("Nothing was saved. The MQTT broker")
    press_button(phone, "Live")
    expect(phone.locator(".end", has_text="Unknown")).to_have_count(2)
    assert "broker" in web_harness.post_json("survey/begin", tag="keys", zone="kitchen")


def connect_to_broker(phone, web_harness):
    press_button(phone, "Connect")
    dialog = phone.get_by_role("dialog")
    phone.get_by_label("Address").fill(f"127.0.0.1:{web_harness.port}")
    phone.get_by_label("User name").fill("ha")
    for password, expected_text in [
        ("wrong", "check the user name"),
        (PASSWORD, "kitchen, living_room"),
    ]:
        phone.get_by_label("Password").fill(password)
        press_button(phone, "Look for receivers")
        expect(dialog.last).to_contain_text(expected_text)
    press_button(phone, "Listen")
    expect(dialog).to_have_count(0)


def replace_node(phone, web_harness, nodes):
    nodes.rssi_by_zone = {"kitchen": -85, "spare": -55}
    nodes.publish_status("living_room", "offline")
    nodes.publish_status("spare", "online")
    expect(phone.locator(".banner")).to_have_text("1 receiver silent: living_room")
    press_button(phone, "Set up")
    press_button(phone, "Receivers")
    expect(phone.locator(".draggable")).to_have_count(3)
    press_button(phone, "Edit living_room")
    press_button(phone, "Replace it with another…")
    expect(phone.get_by_label("New receiver")).to_have_value("spare")
    press_button(phone, "Replace")
    expect(phone.locator(".draggable")).to_have_count(2)
    assert read_site(web_harness.working_directory / "site.toml").retired == {
        "living_room": "spare"
    }
    press_button(phone, "Live")
    expect(phone.locator(".room", has_text="living room")).to_contain_text("keys")


def test_household_demo_is_accessible_with_token(web_harness, phone):
    options = "--household", "--web", "0.0.0.0:0"
    web_harness.start_blepos("demo", *options, stdout=subprocess.DEVNULL)
    port, token = wait_until(
        lambda: re.search(r":(\d+)/#token=(\S+)\n", web_harness.read_log())
    ).groups()
    web_harness.web_port = int(port)

    def get_stream_status():
        with suppress(ConnectionError):
            return web_harness.get_http_status("GET", "/api/stream")

    assert wait_until(get_stream_status) == 401
    phone.goto(f"http://127.0.0.1:{port}/#token={token}")
    expect(phone.locator(".room .chip")).to_have_count(3)
    assert token not in phone.url


def test_companion_import_alone_gives_zones(web_harness, phone):
    web_harness.start_broker()
    nodes = FakeEspresenseNodes(web_harness, {"kitchen": -90, "study": -50})
    web_harness.start_web_service(bare=True)
    phone.goto(web_harness.web_url)
    for text, expected_text in [
        ("floors: [", "That file"),
        (COMPANION_CONFIG % web_harness.port, "• "),
    ]:
        with phone.expect_file_chooser() as chooser:
            press_button(phone, "Import from", exact=False)
        file = {"name": "config.yaml", "mimeType": "text/yaml", "buffer": text.encode()}
        chooser.value.set_files(file)
        phone.get_by_role("dialog").get_by_role("button", name="Import").tap()
        expect(phone.get_by_role("dialog").last).to_contain_text(expected_text)
        press_button(phone, "Cancel" if expected_text == "That file" else "Close")
    assert list(read_site(web_harness.working_directory / "site.toml").zones) == [
        "Kitchen",
        "Study",
    ]
    wait_until(lambda: any(position["zone"] == "Study" for position in web_harness.get_positions()))
    nodes.stopped.set()
