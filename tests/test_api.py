"""Tests of the public API that docs/python.md documents."""

import re
import subprocess
import sys
from datetime import datetime

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import blepos
from blepos import InputError, Reading, Tracker, ZoneChange
from blepos.cli import main
from tests.support import DEMO_MODEL, DEMO_SITE, ROOT, filter_positions, run_replay, simulate_walk

KEYS = "fed7cea75cbe"
ANCHOR = "000D6F000E29384D"


@pytest.fixture(scope="module")
def readings(demo_model):
    """Four seconds of readings of a walk from the hall into the kitchen."""
    rng = np.random.default_rng(0)
    return [
        Reading(KEYS, report.anchor, rssi, channel, antenna, time=report.time)
        for report in simulate_walk(demo_model.site, lambda s: (12.5, 5 + s * 0.8), 4, rng)
        for antenna, (channel, rssi) in enumerate(
            zip(report.channels, report.rssi_dbm, strict=True)
        )
    ]


def run_tracker(model, readings, **options):
    tracker = Tracker(model, **options)
    return tracker.push(readings) + tracker.finish()


def run_python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_documented_example_prints_documented_output():
    manual = (ROOT / "docs/python.md").read_text()
    code, printed = re.search(r"```python\n(.*?)```\n```text\n(.*?)```", manual, re.S).groups()
    assert run_python(code) == printed
    assert [name for name in blepos.__all__ if f"| `{name}" not in manual] == []
    assert all(getattr(blepos, name) for name in dir(blepos))
    assert not hasattr(blepos, "Pipeline")


def test_importing_the_package_imports_nothing_else():
    code = "import sys; before = {*sys.modules}; import blepos; print({*sys.modules} - before)"
    assert run_python(code) == "{'blepos'}\n"


def test_push_and_replay_match_replay_command(demo_model, readings, tmp_path):
    late = [replace(r, time=r.time - 1) for r in readings[320:324]]
    stale = [replace(r, time=r.time - 3) for r in readings[560:564]]
    after_a_reset = [replace(r, time=r.time - 100) for r in readings[:160]]
    rows = [*readings[:336], *late, *readings[336:576], *stale, *readings[576:], *after_a_reset]
    lines = [f"{r.time},{r.tag},{r.anchor},{r.rssi},{r.channel},{r.antenna}\n" for r in rows]
    (table := tmp_path / "walk.csv").write_text(
        "time,tag,anchor,rssi,channel,antenna\n" + "".join(lines)
    )

    tracker = Tracker(demo_model)
    pushed = [e for n in range(0, len(rows), 4) for e in tracker.push(rows[n : n + 4])]
    pushed += tracker.finish()
    assert tracker.dropped["stale"] == 1
    assert (KEYS, "kitchen") in get_zone_changes(pushed)
    assert (KEYS, "away") in get_zone_changes(pushed)
    assert pushed == run_tracker(demo_model, iter(rows)) == list(Tracker(demo_model).replay(table))
    assert msgspec.to_builtins(filter_positions(pushed)) == run_replay(table)


def test_equivalent_id_forms_and_numpy_scalars_give_same_events(demo_model, readings):
    equivalent_readings = [
        Reading(
            np.str_("FE:D7:CE:A7:5C:BE"),
            demo_model.site.find_anchor(r.anchor)[0] if n // 16 % 2 else r.anchor.upper().zfill(16),
            np.int8(r.rssi),
            np.int64(r.channel + 37),
            r.antenna,
            time=np.float64(r.time),
        )
        for n, r in enumerate(readings)
    ]
    assert run_tracker(demo_model, equivalent_readings) == run_tracker(demo_model, readings) != []


def test_readings_with_same_time_and_antenna_are_all_counted(demo_model):
    tracker = Tracker(demo_model)
    tracker.push([Reading(KEYS, "nobody's", -60, channel, time=1) for channel in (37, 38, 39)])
    assert tracker.dropped == {"unknown_anchor": 3}


def test_listed_tags_are_named_and_unlisted_tags_are_skipped(demo_model, readings):
    irk, rotating = "irk:ec0234a357c8ad05341010a60a397d9b", "70:81:94:0D:FB:AA"
    two_tag_readings = [reading for r in readings[:16] for reading in (r, replace(r, tag=rotating))]
    assert {e.tag for e in run_tracker(demo_model, two_tag_readings, tags={"phone": irk})} == {
        "phone"
    }
    all_events = run_tracker(demo_model, two_tag_readings, tags={"phone": irk}, track_unlisted=True)
    assert {e.tag for e in all_events} == {"phone", KEYS}


def test_advance_emits_pending_position_then_away_event(demo_model, readings):
    tracker = Tracker(demo_model, away_after_s=5)
    assert tracker.push(readings[:16]) == []
    assert len(filter_positions(tracker.advance(1))) == 1
    assert tracker.advance(4) == tracker.advance(3) == []
    assert get_zone_changes(tracker.advance(7)) == [(KEYS, "away")]


def test_a_site_file_renames_the_zones(readings, tmp_path):
    (site := tmp_path / "site.toml").write_text(DEMO_SITE.read_text().replace("kitchen", "galley"))
    assert run_tracker(blepos.load_model(DEMO_MODEL, site), readings)[-1].zone == "galley"
    with pytest.raises(InputError, match="not a blepos model"):
        blepos.load_model(site)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Reading(KEYS, ANCHOR, "-60", time=9), r"got `str`.*rssi"),
        (Reading(KEYS, ANCHOR, float("nan"), time=9), r"\.rssi"),
        (Reading(KEYS, ANCHOR, -60, 5, time=9), r"value 5.*channel"),
        (Reading(KEYS, ANCHOR, -60, 0, 99, time=9), r"\.antenna"),
        (Reading(" ", ANCHOR, -60, time=9), r"\.tag"),
        (Reading(KEYS, 7, -60, time=9), r"\.anchor"),
        (Reading(KEYS, ANCHOR, -60, time=1.8e12), "not in seconds"),
        (Reading(KEYS, ANCHOR, -60, time=float("nan")), "not in seconds"),
        (Reading(KEYS, ANCHOR, -60, time=datetime(2030, 1, 1)), "not in seconds"),
        ({"tag": KEYS}, "a dict.*blepos.Reading"),
    ],
)
def test_invalid_reading_raises_with_cause_and_discards_batch(demo_model, readings, bad, cause):
    tracker = Tracker(demo_model)
    with pytest.raises(InputError, match=cause):
        tracker.push([*readings[:64], bad])
    assert tracker.finish() == []


def test_batch_sorted_by_anchor_is_rejected(demo_model, readings):
    slow = [replace(r, time=r.time * 10) for r in readings]
    with pytest.raises(InputError, match="sort them by time"):
        Tracker(demo_model).push(sorted(slow, key=lambda r: r.anchor))


def test_invalid_options_raise_with_cause(demo_model):
    for options, cause in [
        ({"interval": -1}, "interval"),
        ({"tags": {"keys": "fe:d7:ce:a7:5c"}}, "not an address"),
        ({"tags": {"keys": "irk:12"}}, "not an IRK"),
        ({"tags": {"keys": 5}}, "got `int`"),
    ]:
        with pytest.raises(InputError, match=cause):
            Tracker(demo_model, **options)
    with pytest.raises(InputError, match="load_model"):
        Tracker("site.model")


def valid_or_arbitrary(*valid_values):
    arbitrary = st.none() | st.floats() | st.integers() | st.text(max_size=3) | st.just([])
    return st.one_of(*[st.sampled_from(valid_values)] * 4, arbitrary)


@settings(max_examples=50)
@given(
    st.lists(
        st.builds(
            Reading,
            valid_or_arbitrary(KEYS),
            valid_or_arbitrary(ANCHOR),
            valid_or_arbitrary(-60),
            valid_or_arbitrary(38),
            time=valid_or_arbitrary(1, 2, 9),
        ),
        max_size=3,
    )
)
def test_arbitrary_readings_give_finite_positions_or_input_error(demo_model, readings):
    try:
        positions = filter_positions(run_tracker(demo_model, readings))
    except InputError:
        return
    assert all(np.isfinite([p.x, p.y, p.accuracy]).all() for p in positions)


def get_zone_changes(events):
    return [(event.tag, event.zone) for event in events if isinstance(event, ZoneChange)]


def test_trained_model_equals_that_of_train_command(tmp_path):
    rows = [
        f"{1000 * index + time},band,{anchor},{-55 - time % 7 - 25 * (anchor != zone)},{zone}\n"
        for index, zone in enumerate(["hall", "study"])
        for time in range(90)
        for anchor in ("hall", "study")
    ]
    (survey := tmp_path / "survey.csv").write_text("time,tag,anchor,rssi,zone\n" + "".join(rows))
    model, result = blepos.train_model(str(survey), tags="band", seed=3)
    assert (result.kind, result.learned) == ("zones", None)
    assert result.hit_rate > 0.9
    blepos.save_model(model, tmp_path / "api.model")
    assert main(["train", str(survey), "--seed", "3", "--output", str(tmp_path / "cli.model")]) == 0
    assert (tmp_path / "api.model").read_bytes() == (tmp_path / "cli.model").read_bytes()
    with pytest.raises(InputError, match=r"survey\.csv"):
        blepos.save_model(model, survey)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "nothing to learn from"),
        ({"site": DEMO_SITE, "method": "zone"}, "'zones'"),
        ({"site": DEMO_SITE, "seed": -1}, ">= 0"),
        ({"site": DEMO_SITE, "learn": [3]}, "argument of train_model"),
    ],
)
def test_invalid_training_arguments_raise_with_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        blepos.train_model(**arguments)
