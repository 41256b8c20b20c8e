"""Labels, wording and navigation on a phone's screen."""

from itertools import combinations, pairwise

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from blepos.application.model_registry import ModelMetadata, ModelRegistry
from blepos.storage.edits.site import format_site_toml
from blepos.storage.site import read_site
from blepos.storage.training_result import WeakArea
from tests.support import DEMO_MODEL, DEMO_SITE
from tests.web.harness import WebHarness, get_screen_position, press_button

pytestmark = pytest.mark.long

WEAK_AREAS = [WeakArea(2, 2, None, 3.1), WeakArea(3, 2.2, None, 2.8), WeakArea(4, 2, None, 2.4)]
# Returns the texts that the function `name` of `module` draws for `items`.
DRAW_TEXTS_SCRIPT = """async ([module, name, items]) => {
    const { Pen } = await import("./static/map/pen.js");
    const pen = new Pen(document.createElement("canvas"));
    const texts = [];
    pen.context.fillText = (text, left, top) => {
        const half = pen.context.measureText(text).width / 2;
        texts.push({ text, top, left: left - half, right: left + half });
    };
    (await import(`./static/${module}`))[name](pen, items);
    return texts;
}"""
TEXT_BOUNDS_SCRIPT = """(buttons) => buttons.map((button) => {
    const range = document.createRange();
    range.selectNode(button.lastChild);
    const { left, right } = range.getBoundingClientRect();
    return [left, right];
})"""


def start_office(harness, site):
    """Serve the demo model and `site`, with one simulated tag named keys."""
    directory = harness.working_directory
    (directory / "blepos.toml").write_text('[tags.keys]\nid = "c0:de:00:00:00:01"\n')
    (directory / "site.toml").write_text(format_site_toml(site))
    lines = ["Ignored 5 readings; a model of rooms only uses them (--method zones)."]
    metadata = ModelMetadata(mean_m=1.5, p95_m=3, worst_areas=WEAK_AREAS, lines=lines)
    registry = ModelRegistry(directory / "site.model")
    registry.activate_model(registry.add_model(DEMO_MODEL.read_bytes(), metadata))
    harness.start_broker()
    harness.start_steered_simulator("--mqtt", harness.url, "--as", "json", "--every", 0.5)
    harness.start_web_service("--readings")


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    with WebHarness(tmp_path_factory.mktemp("office")) as harness:
        start_office(harness, read_site(DEMO_SITE))
        yield harness


def test_weak_areas_have_large_map_separate_labels_and_list(office, phone):
    phone.goto(office.web_url)
    press_button(phone, "Train")
    expect(phone.locator(".row", has_text="m out")).to_have_count(len(WEAK_AREAS))
    (left, _), (right, _) = (get_screen_position(phone, x, 0) for x in (0, 16))
    assert right - left > 0.75 * phone.viewport_size["width"]
    areas = office.get_state()["models"][0]["result"]["worst_areas"]
    texts = phone.evaluate(DRAW_TEXTS_SCRIPT, ["learning/weak-areas.js", "drawWeakAreas", areas])
    assert len(texts) == len(WEAK_AREAS)
    for a, b in combinations(texts, 2):
        assert abs(a["top"] - b["top"]) > 12 or a["right"] < b["left"] or b["right"] < a["left"]
    expect(phone.get_by_text("Ignored 5 readings")).to_have_text(
        "Ignored 5 readings; a model of rooms only uses them."
    )


def test_step_labels_are_separated(office, phone):
    phone.goto(f"{office.web_url}#tab=setup")
    buttons = phone.locator(".segments button")
    expect(buttons).to_have_count(5)
    for (_, right), (left, _) in pairwise(buttons.evaluate_all(TEXT_BOUNDS_SCRIPT)):
        assert left - right > 16


def test_map_shortens_only_names_that_do_not_fit(office, phone):
    phone.goto(office.web_url)
    phone.get_by_text("1 in range").wait_for()
    get_screen_position(phone, 0, 0)  # waits for the camera
    names = [f"{number}: the wheelchair of the east ward" for number in range(5)] + ["x" * 99]
    marks = [
        {"tag": name, "at": [8, 2 * index], "radius": 1, "hue": 0, "trail": [], "isPast": True}
        for index, name in enumerate(names)
    ]
    texts = phone.evaluate(DRAW_TEXTS_SCRIPT, ["map/tags.js", "drawTags", marks])
    *whole_names, shortened_name = sorted(text["text"] for text in texts)
    assert whole_names == names[:-1]
    assert "…" in shortened_name
    assert all(0 <= text["left"] < text["right"] <= 390 for text in texts)


def test_back_closes_tag_card_before_leaving_tab(office, phone):
    phone.goto(f"{office.web_url}#tab=train")
    press_button(phone, "Live")
    close_button, tag_row = (
        phone.get_by_role("button", name=name).first for name in ("All tags", "keys")
    )
    tag_row.tap()
    close_button.wait_for()
    phone.reload()
    close_button.wait_for()
    phone.go_back()
    expect(phone.get_by_text("1 in range")).to_be_visible()

    tag_row.tap()
    close_button.tap()
    phone.locator("#shield").wait_for(state="detached")
    phone.go_back()  # closing the card removed its history entry
    expect(phone.locator("#nav [aria-current=true]")).to_have_text("Train")


def test_tag_is_not_elsewhere_in_site_without_zones(web_harness, phone):
    start_office(web_harness, replace(read_site(DEMO_SITE), zones={}))
    assert not web_harness.post_json("config", edit="tag", name="keys", was="keys", owner="Parent")
    phone.goto(web_harness.web_url)
    expect(phone.locator(".row", has_text="Parent")).to_contain_text("At home")
    phone.locator(".row", has_text="±").tap()
    expect(phone.get_by_text("19 times in 20")).to_be_visible()
    text = phone.locator("#sheet").inner_text()
    assert "elsewhere" not in text
    assert "no room" not in text
