"""The layout that the service sends to Home Assistant's dashboard card."""

import base64
import io
import json
import random
import signal

import pytest
from PIL import Image

from blepos.errors import InputError
from blepos.storage.edits.plan_images import encode_thumbnail
from tests.support import wait_until

SITE = """
name = "Home"
floors.down.z = 0
floors.down.plan = {image = "down.png", metres_per_pixel = 0.01, origin_pixel = [100, 900]}
floors.up = {z = 3, plan = {image = "blepos.toml", metres_per_pixel = 0.01}}
anchors.a = {zone = "hall", floor = "down"}
anchors.b = {zone = "attic", floor = "up"}
"""
CONFIG = """
site = "site.toml"
readings = {}
home_assistant = {}
tags = {phone.id = "c0de00000001", cat.id = "c0de00000002"}
"""


def test_layout_is_sent_only_on_request_and_then_after_reloads(harness):
    def get_layouts():
        return [json.loads(payload) for payload in harness.get_payloads("blepos/layout")]

    (harness.directory / "site.toml").write_text(SITE)
    Image.new("P", (2400, 1000)).save(harness.directory / "down.png")
    harness.start_broker()
    daemon = harness.start_service(config=CONFIG, model=None, serial=False)
    harness.wait_for_health()
    assert get_layouts() == []

    harness.publish("blepos/scanners/layout_request", "{}")
    (layout,) = wait_until(get_layouts)
    upper_floor, lower_floor = layout["floors"]
    assert upper_floor == {
        "name": "up",
        "zones": [{"name": "attic", "polygon": None}],
        "plan": None,
    }
    assert lower_floor["plan"]["box"] == [-1, 9, 24, 10]
    image_data = base64.b64decode(lower_floor["plan"]["image"].partition(",")[2])
    assert Image.open(io.BytesIO(image_data)).size == (1200, 500)
    assert [occupant["name"] for occupant in layout["occupants"]] == ["phone", "cat"]

    (harness.directory / "blepos.toml").write_text(CONFIG + 'people.Ann.tags = ["phone"]')
    daemon.send_signal(signal.SIGHUP)
    occupants = wait_until(lambda: get_layouts()[1:])[0]["occupants"]
    assert [(o["name"], o["is_person"]) for o in occupants] == [("Ann", True), ("cat", False)]


def test_thumbnail_fits_size_limit_and_has_no_metadata(tmp_path):
    exif = Image.Exif()
    exif[0x010E] = "private description"
    noise = Image.frombytes("L", (600, 400), random.Random(0).randbytes(600 * 400))
    noise.save(path := tmp_path / "plan.jpg", exif=exif)
    data, original_size = encode_thumbnail(path, 20_000)
    assert (original_size, len(data) <= 20_000, b"private" in data) == ((600, 400), True, False)
    with pytest.raises(InputError, match=r"missing\.png: missing"):
        encode_thumbnail(tmp_path / "missing.png", 20_000)
