"""A model with coordinates learns from labels that name only a zone."""

import numpy as np
import pytest

import blepos
from blepos.core.site import Anchor, Site, Zone
from blepos.storage.edits.site import format_site_toml
from blepos.storage.survey.reader import read_labelled_data
from blepos.training.train import select_default_method
from blepos.training.validation import validate_model

ANCHOR_XY = {"a": (0.5, 0.5), "b": (11.5, 0.5), "c": (0.5, 5.5), "d": (11.5, 5.5)}
SITE = Site(
    "Home",
    anchors={name: Anchor(x=x, y=y) for name, (x, y) in ANCHOR_XY.items()},
    zones={
        "west": Zone([(0, 0), (6, 0), (6, 6), (0, 6)]),
        "east": Zone([(6, 0), (12, 0), (12, 6), (6, 6)]),
    },
)
# Furniture shadows the two western anchors at this position, so it resembles the east.
SHADOWED_POSITION, SHADOW_DB = (4.0, 2.0), {"a": -13, "c": -7, "d": -2}


def write_stationary_tag(path, points, seconds, has_labels=True, seed=0):
    """Write a table of a tag that rests for `seconds` at each (position, zone) of `points`."""
    rng, lines = np.random.default_rng(seed), ["time,tag,anchor,rssi" + ",zone" * has_labels]
    for index, (position, zone) in enumerate(points):
        for time in range(1000 * index, 1000 * index + seconds):
            for anchor, xy in ANCHOR_XY.items():
                mean_dbm = -50 - 20 * np.log10(np.hypot(*np.subtract(xy, position)) + 0.5)
                mean_dbm += SHADOW_DB.get(anchor, 0) * (position == SHADOWED_POSITION)
                lines.append(
                    f"{time},keys,{anchor},{rng.normal(mean_dbm, 2):.0f}" + f",{zone}" * has_labels
                )
    path.write_text("\n".join(lines))
    return path


def measure_hit_rate(model, points, path):
    dataset = read_labelled_data(
        [write_stationary_tag(path, points, 40, seed=1)], SITE
    ).to_dataset()
    return validate_model(model, model, dataset).candidate.hit_rate


@pytest.mark.long
@pytest.mark.parametrize("source", ["correction", "answer"])
def test_label_moves_its_position_into_zone_and_leaves_others(tmp_path, source):
    (site := tmp_path / "site.toml").write_text(format_site_toml(SITE))
    shadowed = [(SHADOWED_POSITION, "west")]
    others = [((x, y), "west" if x < 6 else "east") for x in (1, 3, 9, 11) for y in (1, 3, 5)]
    before, _ = blepos.train_model(site=site)
    (survey := tmp_path / "survey").mkdir()
    write_stationary_tag(
        survey / f"0001-{source}.csv", shadowed, 10 if source == "correction" else 60
    )
    model, result = blepos.train_model(survey, site=site)
    assert "It also learned from readings that name only a room: west." in result.lines
    blepos.save_model(model, tmp_path / "site.model")
    after, path = blepos.load_model(tmp_path / "site.model"), tmp_path / "test.csv"
    assert after.has_coordinates
    assert measure_hit_rate(before, shadowed, path) < 0.2
    assert measure_hit_rate(after, shadowed, path) > 0.9
    assert measure_hit_rate(after, others, path) >= measure_hit_rate(before, others, path) - 0.02


@pytest.mark.parametrize(
    ("zones", "zone", "expected"),
    [(SITE.zones, "attic", "forest"), ({}, "attic", "zones"), ({}, "Hall", "forest")],
)
def test_default_method_can_name_labelled_zone_unless_site_has_outlines(
    tmp_path, zones, zone, expected
):
    site = Site("Home", anchors=SITE.anchors | {"a": Anchor(x=0, y=0, zone="hall")}, zones=zones)
    path = write_stationary_tag(tmp_path / "0001-correction.csv", [((1, 1), zone)], 5)
    assert select_default_method(site, read_labelled_data([path], site).to_dataset()) == expected
