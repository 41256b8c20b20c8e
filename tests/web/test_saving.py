"""Saves from the web UI: comment preservation, version history, undo and reloading."""

import itertools
import math
import shutil
import signal
import stat
import subprocess
import sys
import tomllib

import pytest

from blepos.core.records import Location, Report, ZoneInfo
from blepos.core.site import MAX_ZONES
from blepos.receivers.home_assistant import Scanner
from blepos.service.home_assistant.areas import CopyScanners
from blepos.storage.config import read_config
from blepos.storage.edits.site import PutFloor
from blepos.storage.edits.toml_editor import TomlEditor
from blepos.storage.edits.versions import VersionStore
from blepos.storage.site import read_site
from blepos.storage.survey.directory import SurveyDirectory
from blepos.storage.survey.relabel import FloorTransform, commit_relabelling, stage_relabelling
from tests.support import COMMAND, DEMO_MODEL, DEMO_SITE, wait_until
from tests.web.harness import WebHarness, make_image

CONFIG = """# mine
[[serial]]
port = "rig"  # the blue one

[tags.keys]  # on the hook
id = "c0:de:00:00:00:01"
"""
pytestmark = pytest.mark.long

KILL_AT_STEP_SCRIPT = """
import os, sys
from pathlib import Path
from blepos.storage.edits.versions import VersionStore
steps = iter(range(int(sys.argv[2]), -1, -1))
def fatal(call):
    return lambda *arguments: call(*arguments) if next(steps) else os.kill(os.getpid(), 9)
os.fchmod, os.fsync, os.replace = map(fatal, (os.fchmod, os.fsync, os.replace))
VersionStore(Path(sys.argv[1]), 5).replace_file(b"new")
"""


@pytest.fixture(scope="module")
def configured_harness(tmp_path_factory):
    with WebHarness(tmp_path_factory.mktemp("furnished")) as web_harness:
        (web_harness.working_directory / "blepos.toml").write_text(CONFIG)
        (web_harness.working_directory / "blepos.toml").chmod(0o640)
        shutil.copy(DEMO_SITE, web_harness.working_directory / "site.toml")
        shutil.copy(DEMO_MODEL, web_harness.working_directory / "site.model")
        web_harness.steer = web_harness.start_steered_simulator(
            "--link", web_harness.serial_link, "--tags", 1
        )
        web_harness.start_web_service()
        yield web_harness


def extract_comments(text):
    return [line.partition("#")[2] for line in text.splitlines() if "#" in line]


def wait_for_stream_state(web_harness, condition):
    """Read the event stream until the accumulated state satisfies `condition`, and return it."""
    state, frames = {}, web_harness.iter_frames()

    def is_condition_met():
        frame = next(frames)
        state.update(frame["state"], tags=frame["tags"])
        return condition(state)

    wait_until(is_condition_met, timeout_s=60)
    return state


def test_edits_preserve_comments_and_can_be_undone(configured_harness):
    path, triangle = configured_harness.working_directory / "site.toml", [[0, 0], [1, 0], [1, 1]]
    original, name = path.read_text(), 'a "b".c]'
    assert not configured_harness.post_json(
        "site", edit="anchor", id="d6f000e29384d", name="door", x=1.5, y=1
    )
    assert not configured_harness.post_json(
        "site", edit="zone", name=name, was="hall", polygon=triangle
    )
    assert "taken" in configured_harness.post_json(
        "site", edit="zone", name="office", polygon=triangle
    )
    removal = configured_harness.save_change("site", edit="remove_zone", name="kitchen")
    assert set(read_site(path).zones) == {name, "office", "workshop", "meeting"}
    assert not configured_harness.post_json("undo", change=removal)
    assert "changed elsewhere" in configured_harness.post_json("undo", change=removal)
    assert read_site(path).anchors["000D6F000E29384D"].x == 1.5
    assert extract_comments(path.read_text()) == extract_comments(original)
    assert original in [file.read_text() for file in VersionStore(path, 1).list_versions().values()]
    assert {name, "kitchen"} <= {
        zone["name"] for zone in configured_harness.get_state()["site"]["zones"]
    }


def test_external_edit_causes_conflict_and_is_reloaded(configured_harness):
    path, base_version = (
        configured_harness.working_directory / "site.toml",
        configured_harness.get_state()["versions"]["site"],
    )
    path.write_text(path.read_text().replace("Demo office", "By hand"))
    assert "changed elsewhere" in configured_harness.post_json(
        f"site?seen={base_version}", edit="name", name="Mine"
    )
    state = configured_harness.get_state()
    assert state["site"]["name"] == "By hand"
    assert not configured_harness.post_json(
        f"site?seen={state['versions']['site']}", edit="name", name="Mine"
    )


def test_tag_rename_takes_effect_immediately(configured_harness):
    path = configured_harness.working_directory / "blepos.toml"
    wait_for_stream_state(configured_harness, lambda state: "keys" in state["tags"])
    assert "no / +" in configured_harness.post_json("config", edit="tag", name="a/b", was="keys")
    assert not configured_harness.post_json("config", edit="tag", name="fob", was="keys")
    assert "keys" not in next(configured_harness.iter_frames())["tags"]
    wait_for_stream_state(configured_harness, lambda state: state["tags"].get("fob"))
    assert read_config(path).tags["fob"].id == "c0:de:00:00:00:01"
    assert extract_comments(path.read_text()) == extract_comments(CONFIG)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_model_is_trained_without_survey_and_previous_model_is_restorable(configured_harness):
    shutil.rmtree(configured_harness.working_directory / "survey", ignore_errors=True)
    assert not configured_harness.post_json("train/start")
    assert "under way" in configured_harness.post_json("train/start")
    assert not configured_harness.post_json("train/stop")
    assert not configured_harness.post_json("train/start")
    state = wait_for_stream_state(
        configured_harness, lambda s: not s["training"] and s["models"][0]["result"]
    )
    new_model, old_model = state["models"]
    assert (new_model["in_use"], old_model["in_use"], state["training_fault"]) == (
        True,
        False,
        None,
    )
    assert (
        configured_harness.working_directory / "site.model"
    ).read_bytes() != DEMO_MODEL.read_bytes()
    assert not configured_harness.post_json("train/restore", number=old_model["number"])
    assert (
        configured_harness.working_directory / "site.model"
    ).read_bytes() == DEMO_MODEL.read_bytes()
    wait_for_stream_state(
        configured_harness, lambda state: [m["in_use"] for m in state["models"]] == [False, True]
    )


def survey_point(web_harness, x, y, **extra_fields):
    tag = web_harness.get_state()["listed"][0]["name"]
    assert not web_harness.post_json(
        "survey/begin", tag=tag, at={"x": x, "y": y}, seconds=0.5, **extra_fields
    )
    wait_for_stream_state(web_harness, lambda state: not state["take"])


def test_site_transform_is_applied_to_survey_and_model(configured_harness):
    survey, path = (
        SurveyDirectory(configured_harness.working_directory / "survey"),
        configured_harness.working_directory / "site.toml",
    )
    configured_harness.steer("3.5,2.5")
    survey_point(configured_harness, 3.5, 2.5)
    configured_harness.upload_plan(make_image((800, 500)))
    original = read_site(path)

    def is_at(x, y, floor):
        def has_nearby_tag(state):
            return any(
                p and p["floor"] == floor and math.dist((p["x"], p["y"]), (x, y)) < 4
                for p in state["tags"].values()
            )

        return survey.list_entries()[-1].positions == [
            Location(x, y, floor)
        ] and wait_for_stream_state(configured_harness, has_nearby_tag)

    changes = [configured_harness.save_change("site", edit="fit_plan", origin=[-20, 0], stretch=2)]
    assert is_at(47, 5, None)
    changes.append(
        configured_harness.save_change("site", edit="floor", name="up", z=3, first="down")
    )
    changes.append(
        configured_harness.save_change("site", edit="floor", was="down", name="ground", z=0.5)
    )
    assert is_at(47, 5, "ground")
    assert read_site(path).floors["ground"].plan.metres_per_pixel == 0.04
    assert "remove those first" in configured_harness.post_json(
        "site", edit="remove_floor", name="ground"
    )

    survey_point(configured_harness, 1, 1, floor="up")
    removal = configured_harness.save_change("site", edit="remove_floor", name="up")
    assert is_at(47, 5, "ground")
    assert not configured_harness.post_json("undo", change=removal)
    assert survey.list_entries()[-1].positions == [Location(1, 1, "up")]
    for change in reversed(changes):
        assert not configured_harness.post_json("undo", change=change)
    assert read_site(path) == original
    assert is_at(3.5, 2.5, None)


def test_zone_rename_updates_survey_and_anchor_zone(configured_harness):
    survey, anchor = (
        SurveyDirectory(configured_harness.working_directory / "survey"),
        "000D6F000E29384D",
    )
    writer = survey.create_entry("zone")
    writer.write([Report(0, 0, "t", "a", (0,), (-60,), ZoneInfo("Workshop"))])
    writer.close(finished=True)
    assert not configured_harness.post_json("site", edit="anchor", id=anchor, zone="workshop")
    assert not configured_harness.post_json("site", edit="zone", was="workshop", name="shed")
    assert survey.undo_entry().zone == ZoneInfo("shed")
    assert (
        read_site(configured_harness.working_directory / "site.toml").anchors[anchor].zone == "shed"
    )


def test_external_survey_file_blocks_site_transform(configured_harness):
    (external_file := configured_harness.working_directory / "survey" / "mine.csv").parent.mkdir(
        exist_ok=True
    )
    external_file.write_text("time,tag,anchor,rssi,x,y\n0,t,a,-60,0,0\n")
    configured_harness.upload_plan(make_image())
    before = (configured_harness.working_directory / "site.toml").read_text()
    assert "mine.csv" in configured_harness.post_json("site", edit="fit_plan", stretch=2)
    assert (configured_harness.working_directory / "site.toml").read_text() == before
    external_file.unlink()


def test_interrupted_save_leaves_site_and_survey_consistent(tmp_path):
    writer = (survey := SurveyDirectory(tmp_path)).create_entry("point")
    writer.write([Report(0, 0, "t", "a", (0,), (-60,), Location(1, 1), mean_over_s=15)])
    writer.close(finished=True)
    for site_on_disk, x in [(b"old", 1), (b"new", 3)]:
        stage_relabelling(survey, FloorTransform(None, (0, 0), 3), b"new")
        commit_relabelling(survey, site_on_disk)
        assert survey.list_entries()[0].positions == [Location(x, x)]
    assert survey.list_entries()[0].path.read_text().endswith(",15\n")


def test_incompatible_model_is_removed_only_on_request_and_restored_by_undo(web_harness):
    (web_harness.working_directory / "site.toml").write_text(DEMO_SITE.read_text())
    shutil.copy(DEMO_MODEL, web_harness.working_directory / "site.model")
    web_harness.start_web_service()
    ids = list(read_site(DEMO_SITE).anchors)
    moves = ({"edit": "anchor", "id": id, "x": 30 + n * n, "y": 4} for n, id in enumerate(ids))
    rejected_move = next(move for move in moves if web_harness.post_json("site", **move))
    assert web_harness.get_state()["model"]
    change = web_harness.save_change("site?lose_model=1", **rejected_move)
    assert not web_harness.get_state()["model"]
    assert not web_harness.post_json("undo", change=change)
    assert web_harness.get_state()["model"]


def test_edit_that_cannot_be_loaded_is_not_saved(web_harness):
    site_path, config_path = (
        web_harness.working_directory / f"{n}.toml" for n in ("site", "blepos")
    )
    anchors = "".join(f'anchors.a{n}.zone = "room {n}"\n' for n in range(MAX_ZONES))
    site_path.write_text(site_text := f'name = "x"\n{anchors}')
    config_path.write_text(config_text := 'site = "site.toml"\n')
    web_harness.start_web_service()
    assert "100 zones" in web_harness.post_json("site", edit="anchor", id="b", zone="attic")
    assert site_path.read_text() == site_text

    config_path.write_text(config_text := f'{config_text}mqtt.ca_file = "missing.pem"\n')
    assert "certificates" in web_harness.post_json("site", edit="name", name="y")
    assert "certificates" in web_harness.post_json("config", edit="tag", name="keys", id="1")
    assert (site_path.read_text(), config_path.read_text()) == (site_text, config_text)


def test_scanner_areas_beyond_zone_limit_are_left_unset():
    scanners = [Scanner(f"s{n}", f"proxy {n}", True, f"room {n}") for n in range(MAX_ZONES + 1)]
    CopyScanners(scanners, {}, True).apply(site := TomlEditor('name = "x"\n'))
    assert ["zone" in anchor for anchor in site.get("anchors").values()] == [True] * MAX_ZONES + [
        False
    ]


def test_floor_with_slash_in_its_name_can_be_edited():
    site = TomlEditor('floors."Loft / Attic".z = 3\n')
    PutFloor("Loft / Attic", 4, was="Loft / Attic").apply(site)
    PutFloor("Loft", was="Loft / Attic").apply(site)
    assert site.data == {"floors": {"Loft": {"z": 4}}}


def test_edit_with_model_flag_writes_site_file_and_omits_model_key(web_harness):
    shutil.copy(DEMO_MODEL, model := web_harness.directory / "mine.model")
    web_harness.start_web_service("--model", model)
    assert not web_harness.post_json("site", edit="name", name="Mine")
    site, original = read_site(web_harness.working_directory / "site.toml"), read_site(DEMO_SITE)
    assert (site.name, site.anchors, site.walls) == ("Mine", original.anchors, original.walls)
    assert tomllib.loads((web_harness.working_directory / "blepos.toml").read_text()) == {
        "site": "site.toml"
    }


def test_sigkill_at_any_save_step_loses_no_data(tmp_path):
    outcomes = set()
    for step in itertools.count():
        (directory := tmp_path / str(step)).mkdir()
        (path := directory / "site.toml").write_text("old")
        result = subprocess.run([sys.executable, "-c", KILL_AT_STEP_SCRIPT, path, str(step)])
        outcomes.add(
            tuple(f.read_text() for f in (*VersionStore(path, 5).list_versions().values(), path))
        )
        if result.returncode != -signal.SIGKILL:
            break
    assert outcomes == {("old",), ("old", "old"), ("old", "new")}


def test_first_and_latest_versions_are_retained(tmp_path):
    versions = VersionStore(tmp_path / "site.toml", retained_count=2)
    for number in range(6):
        versions.replace_file(b"%d" % number)
    assert [file.read_text() for file in versions.list_versions().values()] == ["0", "3", "4"]


def test_web_modules_are_not_imported_when_web_ui_is_disabled(web_harness):
    options = "--serial", web_harness.serial_link, "--mqtt", web_harness.url
    web_harness.start_process(sys.executable, "-X", "importtime", *COMMAND[1:], "run", *options)
    wait_until(lambda: "no such port" in web_harness.read_log())
    assert "blepos.service.daemon" in web_harness.read_log()
    assert [
        n for n in ("aiohttp", "tomlkit", "PIL", "blepos.web") if n in web_harness.read_log()
    ] == []
