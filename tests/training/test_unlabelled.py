"""Training on unlabelled data from simulated days. `tools/weeks.py` simulates whole weeks."""

import json
from itertools import permutations

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.cli import main
from blepos.core.records import Report
from blepos.core.site import Anchor, Site
from blepos.estimation.anchor_change import AnchorChange
from blepos.service.learning.anchor_links import WINDOW_S, AnchorLinkMonitor
from blepos.storage.dataset import Dataset
from blepos.storage.edits.site import format_site_toml
from blepos.storage.survey.reader import read_labelled_data
from blepos.training.anchor_change.correction import correct_anchor_changes
from blepos.training.anchor_change.segments import StationarySegments
from blepos.training.anchor_change.vacated_zone import add_vacated_zone
from blepos.training.radio_map.train import train_unsurveyed_map
from blepos.training.radio_map.unlabelled.refine import refine_map
from tools.common.household import DAY_S, FIRST_DAY, Household
from tools.common.sites import create_house_site

pytestmark = pytest.mark.long

SITE = create_house_site()
ZONED_SITE = Site("", anchors={name: Anchor(zone=name) for name in SITE.anchors})
BATHROOM_ANCHOR = Anchor(x=0.3, y=7.0, z=0.5, floor="upstairs")


@pytest.fixture
def simulated_house():
    return Household(SITE)


@pytest.fixture(scope="module")
def unsurveyed_model():
    return train_unsurveyed_map(SITE)


def simulate_day(simulated_house, day_index, hours=4, **options):
    track = simulated_house.simulate_resident(
        FIRST_DAY + day_index * DAY_S, hours * 3600, options.pop("avoiding", ())
    )
    return [*simulated_house.generate_segments(track, options.pop("tag", "person"), **options)]


def install_anchors(simulated_house, **anchors):
    simulated_house.update_anchors(replace(SITE, anchors=SITE.anchors | anchors))


def swap_anchors(simulated_house):
    install_anchors(
        simulated_house, kitchen=SITE.anchors["bedroom"], bedroom=SITE.anchors["kitchen"]
    )


def summarise_changes(changes):
    return [(change.kind, *change.anchors) for change in changes]


def measure_map_error_db(model, simulated_house):
    """Return the map's error in the differences between anchors, as the tag gain is unknown."""
    cell_points = model.grid.points
    nodes = np.c_[simulated_house.xy, simulated_house.floor * cell_points[:, 2].max()][
        : -len(simulated_house.garden_nodes) : 7
    ]
    nearest = np.linalg.norm(nodes[:, None] - cell_points, axis=2).argmin(axis=1)
    true_dbm = simulated_house.rssi_dbm[: -len(simulated_house.garden_nodes) : 7].mean(axis=(2, 3))
    columns = [simulated_house.anchors.index(key) for key in model.anchors]
    return (model.radio.rssi_dbm[nearest] - true_dbm[:, columns]).std(axis=1).mean()


def test_unsurveyed_map_learns_offsets_and_new_anchor_despite_outdoor_data(
    simulated_house, unsurveyed_model
):
    install_anchors(simulated_house, bathroom=BATHROOM_ANCHOR)
    simulated_house.rssi_dbm[:, :4] += np.array([5, -5, 0, -4])[:, None, None]
    outdoor_segments = simulated_house.generate_segments(
        simulated_house.simulate_stationary_tag(FIRST_DAY, 7200, simulated_house.garden_nodes, 30),
        "dog",
    )
    refined = refine_map(
        unsurveyed_model,
        Dataset.from_segments([*simulate_day(simulated_house, 0), *outdoor_segments]),
    )
    assert refined.model.anchors == [*unsurveyed_model.anchors, "bathroom"]
    assert measure_map_error_db(refined.model, simulated_house) < 0.75 * measure_map_error_db(
        unsurveyed_model, simulated_house
    )


def test_stationary_tag_leaves_model_unchanged(simulated_house, unsurveyed_model):
    keys = simulated_house.simulate_stationary_tag(
        FIRST_DAY, DAY_S / 2, simulated_house.zone_nodes["hall"][:1], DAY_S
    )
    refined = refine_map(
        unsurveyed_model, Dataset.from_segments(simulated_house.generate_segments(keys, "keys"))
    )
    assert refined.model is unsurveyed_model


def test_model_selection_keeps_accurate_map(simulated_house, unsurveyed_model):
    cell_points = unsurveyed_model.grid.points
    nodes = np.c_[simulated_house.xy, simulated_house.floor * cell_points[:, 2].max()]
    nearest = np.linalg.norm(nodes[:, None] - cell_points, axis=2).argmin(axis=1)
    simulated_house.rssi_dbm[:] = unsurveyed_model.radio.rssi_dbm[nearest, :, None, None]
    refined = refine_map(unsurveyed_model, Dataset.from_segments(simulate_day(simulated_house, 0)))
    assert (refined.is_improved, refined.position_count > 50) == (False, True)


@pytest.mark.parametrize(
    "after_change",
    [
        lambda simulated_house: simulate_day(simulated_house, 1, gain_offset_db=-10),
        lambda simulated_house: simulate_day(simulated_house, 1, failed_anchors=["kitchen"]),
        lambda simulated_house: simulate_day(
            simulated_house, 1, avoiding=["living", "hall", "kitchen", "dining"]
        ),
        lambda simulated_house: simulated_house.generate_segments(
            simulated_house.simulate_stationary_tag(
                FIRST_DAY + DAY_S, 9000, simulated_house.garden_nodes, 30
            ),
            "person",
        ),
    ],
    ids=["a weak battery", "a dead receiver", "all day upstairs", "all day in the garden"],
)
def test_no_anchor_change_is_detected_for_unrelated_causes(simulated_house, after_change):
    assert (
        correct_anchor_changes(
            ZONED_SITE,
            None,
            Dataset.from_segments(
                [*simulate_day(simulated_house, 0), *after_change(simulated_house)]
            ),
        ).changes
        == []
    )


def test_swap_is_detected_and_corrected_in_site_unless_already_edited(simulated_house):
    before = simulate_day(simulated_house, 0)
    swap_anchors(simulated_house)
    unlabelled = Dataset.from_segments(before + simulate_day(simulated_house, 1))
    (change,) = (corrected := correct_anchor_changes(ZONED_SITE, None, unlabelled)).changes
    assert (change.kind, change.anchors) == ("swapped", ("bedroom", "kitchen"))
    assert 0 <= change.since - FIRST_DAY - DAY_S < 3600
    assert corrected.site.anchors["kitchen"].zone == "bedroom"
    unlabelled.changes, unlabelled.relocation_times = [change], {"kitchen": change.since + 60}
    assert (
        correct_anchor_changes(ZONED_SITE, None, unlabelled).site,
        correct_anchor_changes(ZONED_SITE, None, unlabelled).changes,
    ) == (ZONED_SITE, [change])


def test_zone_of_moved_anchor_is_preserved(simulated_house):
    before = simulate_day(simulated_house, 0)
    install_anchors(simulated_house, dining=BATHROOM_ANCHOR)
    corrected = correct_anchor_changes(
        ZONED_SITE,
        None,
        Dataset.from_segments(before + simulate_day(simulated_house, 1)),
        add_vacated_zone,
    )
    assert summarise_changes(corrected.changes) == [("moved", "dining")]
    assert corrected.site.anchors["dining"].zone is None
    assert [room.zone for room in corrected.survey.zones] == ["dining"]
    assert corrected.unlabelled.anchors.index("dining") not in corrected.survey.readings.anchor


def test_offset_of_half_the_anchors_is_attributed_only_with_known_tag_gain(
    simulated_house, tmp_path
):
    simulated_house.write_survey(path := tmp_path / "survey.csv", by_zone=True)
    before = simulate_day(simulated_house, 0)
    simulated_house.rssi_dbm[:, [0, 2, 4]] -= 10
    after_change, attenuated_anchors = (
        simulate_day(simulated_house, 1),
        ("dining", "living", "office"),
    )
    survey = read_labelled_data([path], SITE).to_zone_survey()
    assert summarise_changes(
        correct_anchor_changes(SITE, survey, Dataset.from_segments(after_change)).changes
    ) == [("unclear", *attenuated_anchors)]
    changes = correct_anchor_changes(
        SITE, survey, Dataset.from_segments(before + after_change)
    ).changes
    assert summarise_changes(changes) == [("shifted", key) for key in attenuated_anchors]
    assert -11 < changes[0].db < -5  # underestimated, because the weakest packets are lost


def test_survey_after_change_overrides_older_unlabelled_data(simulated_house, tmp_path):
    unlabelled = Dataset.from_segments(simulate_day(simulated_house, -3))
    install_anchors(simulated_house, dining=BATHROOM_ANCHOR)
    simulated_house.write_survey(path := tmp_path / "survey.csv", by_zone=True)
    corrected = correct_anchor_changes(
        SITE, survey := read_labelled_data([path], SITE).to_zone_survey(), unlabelled
    )
    assert (summarise_changes(corrected.changes), corrected.survey) == (
        [("moved", "dining")],
        survey,
    )
    assert (
        np.mean(corrected.unlabelled.readings.anchor == unlabelled.anchors.index("dining")) < 0.001
    )


def test_zone_correction_constrains_map_refinement(simulated_house, unsurveyed_model, tmp_path):
    simulated_house.rssi_dbm[:, :4] += np.array([8, -8, 0, -6])[:, None, None]
    unlabelled = Dataset.from_segments(simulate_day(simulated_house, 0))
    correction_reports = simulated_house.generate_reports(
        simulated_house.simulate_stationary_tag(
            FIRST_DAY, 10, simulated_house.zone_nodes["bathroom"], 10
        ),
        "correction",
    )
    rows = (f"{r.time},{r.tag},{r.anchor},{r.rssi_dbm[0]},bathroom\n" for r in correction_reports)
    (correction := tmp_path / "correction.csv").write_text(
        "".join(["time,tag,anchor,rssi,zone\n", *rows])
    )
    # Not through `train`: its validation rejects this refinement, which adds false changes.
    zone_labels = read_labelled_data([correction], SITE).to_dataset().select_zone_labelled()
    results = [refine_map(unsurveyed_model, unlabelled, labels) for labels in (None, zone_labels)]
    assert all(result.is_improved for result in results)
    assert 0.05 < abs(np.subtract(*(result.model.radio.rssi_dbm for result in results))).max() < 5


def test_stationary_tag_has_much_less_weight_than_moving_tag(simulated_house):
    keys = simulated_house.generate_segments(
        simulated_house.simulate_stationary_tag(
            FIRST_DAY, 4 * 3600, simulated_house.zone_nodes["hall"][:1], DAY_S
        ),
        "keys",
    )
    stationary_weight, moving_weight = (
        StationarySegments.from_unlabelled(Dataset.from_segments(s)).compute_weights().sum()
        for s in (keys, simulate_day(simulated_house, 0))
    )
    assert 8 * stationary_weight < moving_weight


def test_single_coordinate_point_still_trains_zone_model(tmp_path, capsys):
    (site := tmp_path / "site.toml").write_text(format_site_toml(ZONED_SITE))
    (point := tmp_path / "point.csv").write_text("time,tag,anchor,rssi,x,y\n0,t,kitchen,-60,1,1\n")
    arguments = point, "--site", site, "--output", tmp_path / "model", "--json"
    assert main(["train", *map(str, arguments)]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["result"]["kind"] == "zones"


LINK_RSSI_DBM = {"ab": -60, "ac": -72, "ad": -85, "bc": -82, "bd": -70, "cd": -62}


def detect_link_changes(*periods):
    """Return the changes detected over `periods`, each a window count and an RSSI function."""
    monitor, rng, changes, time = AnchorLinkMonitor({}), np.random.default_rng(0), [], 0.0
    for window_count, get_rssi in periods:
        for _ in range(window_count * 20):
            time += WINDOW_S / 20
            changes += monitor.process_reports(
                Report(time, time, a, b, [0], [get_rssi(a, b) + rng.normal(0, 2)])
                for a, b in permutations("abcd", 2)
            )
    return changes


def get_baseline_rssi(a, b):
    return LINK_RSSI_DBM["".join(sorted(a + b))]


def get_swapped_rssi(a, b):
    return get_baseline_rssi(*(a + b).translate(str.maketrans("ab", "ba")))


@pytest.mark.parametrize(
    ("after_change", "expected_changes"),
    [
        (get_swapped_rssi, [("swapped", "a", "b")]),
        (lambda a, b: get_baseline_rssi(a, b) - 10 * ("a" in a + b), [("shifted", "a")]),
        (
            lambda a, b: (
                -145 - get_baseline_rssi(a, b) + 8 if "a" in a + b else get_baseline_rssi(a, b)
            ),
            [("moved", "a")],
        ),
        (lambda a, b: get_baseline_rssi(a, b) - 10 * ({a, b} == {"a", "b"}), []),
        (lambda a, b: get_baseline_rssi(a, b) - 10, [("unclear", *"abcd")]),
    ],
    ids=["swapped", "covered", "moved", "a door", "all at once"],
)
def test_inter_anchor_links_report_each_change_once(after_change, expected_changes):
    assert (
        summarise_changes(detect_link_changes((5, get_baseline_rssi), (9, after_change)))
        == expected_changes
    )


def test_temporary_obstruction_is_not_reported_as_change():
    assert (
        detect_link_changes(
            (5, get_baseline_rssi),
            (1, lambda a, b: get_baseline_rssi(a, b) - 12 * ("a" in a + b)),
            (5, get_baseline_rssi),
        )
        == []
    )


def test_unclear_change_message_states_ambiguity():
    assert "cannot tell which" in AnchorChange("unclear", ("a", "b"), db=-10).format_message(
        ZONED_SITE
    )
