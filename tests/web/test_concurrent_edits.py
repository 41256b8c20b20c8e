"""Edits and undos in a browser, while another client changes the site."""

import pytest
from playwright.sync_api import expect

from blepos.storage.site import read_site
from tests.web.harness import drag_on_map, press_button, submit_dialog

pytestmark = pytest.mark.long

SITE = """name = "Flat"
anchors.a = { x = 1, y = 2, zone = "hall" }
walls = [
  { line = [[0, 0], [8, 0]] },
  { line = [[4, 0], [4, 4]] },
  { line = [[0, 4], [8, 4]] },
]
doors = [{ at = [4, 2] }, { at = [2, 4] }]

[zones]
hall = { polygon = [[0, 0], [4, 0], [4, 4], [0, 4]] }  # by the front door
den = { polygon = [[4, 0], [8, 0], [8, 4], [4, 4]] }
"""


@pytest.fixture
def site_path(web_harness, phone):
    (path := web_harness.working_directory / "site.toml").write_text(SITE)
    web_harness.service = web_harness.start_web_service()
    phone.goto(f"{web_harness.web_url}#tab=setup")
    return path


def test_removal_acts_on_chosen_wall_and_its_door(web_harness, phone, site_path):
    press_button(phone, "Walls")
    press_button(phone, "Edit wall 2")
    assert not web_harness.post_json("site", edit="remove_wall", was={"line": [[0, 0], [8, 0]]})
    press_button(phone, "Remove")
    expect(phone.locator("#toast")).to_contain_text("Removed the wall")
    site = read_site(site_path)
    assert [wall.line for wall in site.walls] == [[(0, 4), (8, 4)]]
    assert [door.at for door in site.doors] == [(2, 4)]

    press_button(phone, "Edit wall 1")
    assert not web_harness.post_json("site", edit="wall", line=[[0, 0], [0, 4]])
    assert not web_harness.post_json("site", edit="remove_wall", was={"line": [[0, 4], [8, 4]]})
    for _ in range(2):
        with phone.expect_response("**/api/site?*"):
            press_button(phone, "Remove")
        expect(phone.get_by_role("dialog")).to_contain_text("moved or removed meanwhile")
    assert len(read_site(site_path).walls) == 1


def test_undo_merges_with_other_edits_and_never_skips_a_step(web_harness, phone, site_path):
    undo_button = phone.get_by_role("button", name="Undo the last change")

    def rename_hall():
        press_button(phone, "Rooms")
        press_button(phone, "Edit hall")
        submit_dialog(phone, name="lobby")

    press_button(phone, "Receivers")
    drag_on_map(phone, (1, 2), (6, 2))
    expect(phone.locator("#toast")).to_contain_text("Placed")
    assert read_site(site_path).anchors["a"].zone == "den"

    rename_hall()
    assert not web_harness.post_json("site", edit="anchor", id="b", zone="lobby")
    undo_button.tap()
    expect(phone.locator("#toast")).to_contain_text("Undone")
    site = read_site(site_path)
    assert ([*site.zones], site.anchors["b"].zone) == (["hall", "den"], "hall")
    assert "}  # by the front door\nden" in site_path.read_text()

    rename_hall()
    assert not web_harness.post_json("site", edit="remove_zone", name="lobby")
    undo_button.tap()
    expect(phone.locator("#toast")).to_contain_text("changed elsewhere")
    expect(undo_button).to_be_disabled()
    assert read_site(site_path).anchors["a"].zone == "den"


def test_undo_is_disabled_after_restart(web_harness, phone, site_path):
    undo_button = phone.get_by_role("button", name="Undo the last change")
    press_button(phone, "Walls")
    press_button(phone, "Edit door 1")
    submit_dialog(phone, width_m=2)
    expect(undo_button).to_be_enabled()
    web_harness.service.terminate()
    web_harness.service.wait(30)
    web_harness.start_web_service()
    expect(undo_button).to_be_disabled()
