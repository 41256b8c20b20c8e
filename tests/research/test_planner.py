"""The anchor placement planner and the `plan` command."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from blepos.cli import main
from blepos.core.site import Anchor, Floor, Site, Wall, Zone
from blepos.research.planner.assumptions import Assumptions
from blepos.research.planner.forecast import compute_forecast
from blepos.research.planner.formatting import describe_assumptions, forecast_to_json

pytestmark = pytest.mark.long


def make_rectangular_zone(left, right, depth=6, floor=None):
    return Zone([(left, 0), (right, 0), (right, depth), (left, depth)], floor)


WEST_ANCHORS = {"a": Anchor(x=0.2, y=0.2), "b": Anchor(x=0.2, y=5.8), "c": Anchor(x=4, y=3)}
HALL_SITE = Site(
    "Hall",
    anchors=WEST_ANCHORS,
    zones={"west": make_rectangular_zone(0, 8), "east": make_rectangular_zone(8, 16)},
)


@cache
def forecast_hall(add=0, **assumptions):
    return compute_forecast(HALL_SITE, Assumptions(**assumptions), add)


def run_plan_command(tmp_path, text, *arguments):
    (site := tmp_path / "site.toml").write_text(text)
    return main(["plan", "--site", str(site), *map(str, arguments)])


SITE_TOML = """
name = "<b>Room</b> $x^$"
zones.room.polygon = [[0, 0], [6, 0], [6, 5], [0, 5]]
anchors.a = {x = 0, y = 0}
anchors.lost = {}
"""


def test_area_without_anchors_has_highest_error():
    plan = forecast_hall()
    assert plan.current.zones["east"].mean_m > 1.3 * plan.current.zones["west"].mean_m
    assert plan.space.grid_cells[plan.current.mean_m.argmax(), 0] > 8
    assert (plan.current.p95_m > plan.current.mean_m).all()


def test_added_anchors_go_to_uncovered_area_and_reduce_error():
    plan = forecast_hall(add=2)
    (first, after_one), (second, after_two) = plan.added
    assert min(first.x, second.x) > 6
    assert abs(first.y - second.y) > 3
    assert plan.current.errors.mean_m > 1.1 * after_one.mean_m > 1.1**2 * after_two.mean_m
    assert plan.current.errors == pytest.approx(forecast_hall().current.errors, rel=1e-3)


def test_suggested_position_has_predicted_error_and_outperforms_alternatives():
    def compute_error_with(anchor):
        site = structs.replace(HALL_SITE, anchors=WEST_ANCHORS | {"new": anchor})
        return compute_forecast(site, Assumptions()).current.errors.mean_m

    [(best, predicted)] = forecast_hall(add=1).added
    assert compute_error_with(best) == pytest.approx(predicted.mean_m, rel=1e-3)
    assert predicted.mean_m < min(compute_error_with(Anchor(x=x, y=3)) for x in (2, 6, 15))


def test_single_antenna_receivers_have_higher_error_than_rig():
    assert (
        forecast_hall(anchors="plain").current.errors.mean_m
        > 1.15 * forecast_hall().current.errors.mean_m
    )


def test_denser_and_longer_survey_reduces_error():
    error_m = {(e.spacing_m, e.readings): e.errors.mean_m for e in forecast_hall().efforts}
    assert error_m[1, 10] < error_m[2, 10] < error_m[4, 10]
    assert error_m[1, 10] < error_m[1, 3] < error_m[1, 1]
    assert error_m[2, 10] == pytest.approx(forecast_hall().current.errors.mean_m)


def test_error_behind_opaque_wall_equals_prior_error():
    site = structs.replace(HALL_SITE, walls=[Wall([(8, -1), (8, 7)], loss_db=80)])
    plan = compute_forecast(site, Assumptions(), add=1)
    # The mean distance from the centre of an 8 × 6 m rectangle.
    assert plan.current.zones["east"].mean_m == pytest.approx(2.7, abs=0.3)
    assert plan.added[0][0].x > 8


def test_next_anchor_is_added_on_floor_without_anchors():
    site = Site(
        "House",
        floors={"up": Floor(3), "down": Floor(0)},
        anchors={id: structs.replace(anchor, floor="down") for id, anchor in WEST_ANCHORS.items()},
        zones={
            "down": make_rectangular_zone(0, 6, floor="down"),
            "up": make_rectangular_zone(0, 20, floor="up"),
        },
    )
    plan = compute_forecast(site, Assumptions(), add=1)
    assert plan.current.zones["up"].mean_m > plan.current.zones["down"].mean_m
    assert plan.current.errors.right_floor > 0.95
    assert plan.added[0][0].floor == "up"


L_SHAPED_POLYGON = [(0, 0), (10, 0), (10, 4), (4, 4), (4, 10), (0, 10)]


@pytest.mark.parametrize("has_walls", [False, True])
def test_positions_are_inside_building_when_site_has_no_zones(has_walls):
    corners = [(0.2, 0.2), (9.8, 0.2), (9.8, 3.8), (0.2, 9.8)]
    anchors = {f"a{n}": Anchor(x=x, y=y) for n, (x, y) in enumerate(corners)}
    site = Site(
        "Flat", anchors=anchors, walls=[Wall([*L_SHAPED_POLYGON, L_SHAPED_POLYGON[0]])] * has_walls
    )
    result = forecast_to_json(compute_forecast(site, Assumptions(), add=1))
    positions = result["weakest"], result["with_added"]["weakest"], *result["added"]
    xy = np.array([(position["x"], position["y"]) for position in positions])
    assert (
        Zone(L_SHAPED_POLYGON if has_walls else corners).compute_signed_distance_m(xy) > -0.01
    ).all()


@pytest.mark.parametrize(
    ("corners", "expected_area"),
    [([(0, 0), (5, 0), (5, 4), (0, 4)], "between the anchors"), ([(0, 0), (5, 3)], "all of it")],
)
def test_mean_error_covers_same_area_as_weakest_point(corners, expected_area):
    site = Site("Flat", anchors={f"a{n}": Anchor(x=x, y=y) for n, (x, y) in enumerate(corners)})
    plan = compute_forecast(site, Assumptions())
    indoor_map_m = plan.current.mean_m[plan.space.indoors]
    assert plan.current.errors.mean_m == pytest.approx(indoor_map_m.mean(), rel=0.1)
    assert plan.current.errors.mean_m < indoor_map_m.max()
    description = " ".join(describe_assumptions(plan))
    assert "a margin of 2 m" in description
    assert expected_area in description


def test_headline_names_position_and_zone_of_next_anchor(tmp_path, capsys):
    text = """name = "Flat"
anchors = { a = { x = 0.5, y = 0.5 }, b = { x = 0.5, y = 3.5 } }
zones.hall.polygon = [[0, 0], [3, 0], [3, 4], [0, 4]]
zones.den.polygon = [[3, 0], [10, 0], [10, 4], [3, 4]]"""
    assert run_plan_command(tmp_path, text, "--add", 1) == 0
    headline = capsys.readouterr().out.splitlines()[0]
    assert re.fullmatch(r"Put the next anchor at \([\d.]+, [\d.]+\) in den\.", headline)


def test_site_without_anchors_gets_well_separated_anchors(tmp_path, capsys):
    text = 'name = "New"\nzones.all.polygon = [[0, 0], [8, 0], [8, 6], [0, 6]]'
    assert run_plan_command(tmp_path, text, "--add", 3, "--json") == 0
    result = json.loads(capsys.readouterr().out)
    xy = np.array([(anchor["x"], anchor["y"]) for anchor in result["added"]])
    assert np.linalg.norm(xy - np.roll(xy, 1, axis=0), axis=1).min() > 2.5
    assert result["with_added"]["mean_m"] < 0.6 * result["mean_m"]


def test_command_prints_summary_and_writes_escaped_html_report(tmp_path, capsys):
    assert (
        run_plan_command(tmp_path, SITE_TOML, "--add", 1, "--report", tmp_path / "new" / "plan")
        == 0
    )
    output = capsys.readouterr().out
    assert "Predicted error" in output
    assert "for want of x and y: lost" in output
    html = (tmp_path / "new" / "plan" / "index.html").read_text()
    assert html.count("<img") == 5
    assert "&lt;b&gt;Room" in html
    assert "<b>" not in html


@pytest.mark.parametrize(
    ("text", "arguments", "remedy"),
    [
        ('name = "x"', [], "give it zones"),
        ('name = "x"\nzones.a.polygon = [[0, 0], [9, 0], [9, 9]]', [], "--add 4"),
        ('name = "x"\nzones.a.polygon = [[0, 0], [9000, 0], [9, 9]]', [], "in metres"),
        ('name = "x"\nzones.a.polygon = [[0, 0], [1, 1], [2, 2]]', [], "too small"),
        (SITE_TOML, ["--spacing", 1e-300], "--spacing 0.5 or more"),
        (SITE_TOML, ["--spacing", 50], "smaller --spacing"),
        (SITE_TOML, ["--readings", 0], "1 or more"),
        (SITE_TOML, ["--add", 1000], "in rounds"),
        (SITE_TOML, ["--report", Path(__file__)], "give --report a folder"),
    ],
)
def test_invalid_input_exits_2_with_remedy(tmp_path, capsys, text, arguments, remedy):
    assert run_plan_command(tmp_path, text, *arguments) == 2
    assert remedy in capsys.readouterr().err
