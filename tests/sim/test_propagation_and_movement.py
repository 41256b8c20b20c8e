"""Propagation, walks and surveys."""

import csv

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.core.site import Anchor, Floor, Site, Wall, Zone
from blepos.errors import InputError
from blepos.sim.propagation import Propagation
from blepos.sim.survey import write_survey
from blepos.sim.walkers import WalkerFactory

OPEN_FIELD_SITE = Site("Field", anchors={"a": Anchor(x=0, y=0, z=1)})
ANGLES = np.linspace(0, 2 * np.pi, 2000, endpoint=False)
UNIT_CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def sample_walks(site, tags=4, seconds=200):
    times_s = np.arange(0, seconds, 0.1)
    return np.array(
        [
            [*map(walker.get_position, times_s)]
            for walker in WalkerFactory(site, seed=0).create_walkers(tags)
        ]
    )


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_path_loss_and_shadowing_match_parameters():
    near, far = (
        Propagation(OPEN_FIELD_SITE).compute_mean_rssi(UNIT_CIRCLE * radius_m)
        for radius_m in (10, 100)
    )
    assert near.mean() == pytest.approx(-60.8, abs=1)
    assert near.mean() - far.mean() == pytest.approx(17.1, abs=1)
    assert far.std() == pytest.approx(2.1, abs=0.3)
    assert abs(np.diff(near, axis=0)).max() < 0.5


def test_fading_differs_by_cell_and_decorrelates_within_10_cm():
    propagation = Propagation(OPEN_FIELD_SITE)

    def compute_fading_db(shift_m):
        xy = UNIT_CIRCLE * 50 + (shift_m, 0)
        return propagation.levels_dbm(xy) - propagation.compute_mean_rssi(xy)[..., None, None]

    unshifted_db = compute_fading_db(0)
    assert unshifted_db.shape == (2000, 1, 4, 3)
    assert unshifted_db.mean() == pytest.approx(0, abs=0.2)
    assert np.sqrt(unshifted_db.var(axis=(2, 3), ddof=1).mean()) == pytest.approx(5.9, abs=0.2)
    assert np.corrcoef(unshifted_db.ravel(), compute_fading_db(0.005).ravel())[0, 1] > 0.85
    assert abs(np.corrcoef(unshifted_db.ravel(), compute_fading_db(0.1).ravel())[0, 1]) < 0.1


def test_wall_attenuates_only_paths_that_cross_it():
    walled = replace(OPEN_FIELD_SITE, walls=[Wall([(5, -1), (5, 1)], loss_db=7)])
    xy = np.array([(4.0, 0), (6, 0), (6, 3)])
    loss_db = Propagation(OPEN_FIELD_SITE).compute_mean_rssi(xy) - Propagation(
        walled
    ).compute_mean_rssi(xy)
    assert loss_db.ravel() == pytest.approx([0, 7, 0])


def test_each_floor_crossed_attenuates_by_15_db():
    floors = {"top": Floor(6), "low": Floor(0), "middle": Floor(3)}
    propagation = Propagation(
        Site("House", floors=floors, anchors={"a": Anchor(x=0, y=0, floor="top")})
    )
    means_dbm = [
        propagation.compute_mean_rssi(UNIT_CIRCLE * 100, floor).mean() for floor in range(3)
    ]
    assert means_dbm[0] - np.array(means_dbm) == pytest.approx([0, -15, -30], abs=1)


def test_rssi_is_independent_of_other_anchors_and_origin():
    moved = replace(
        OPEN_FIELD_SITE, anchors={"b": Anchor(x=0, y=0), "a": Anchor(x=5e6, y=5e6, z=1)}
    )
    levels_dbm = Propagation(moved).levels_dbm(UNIT_CIRCLE * 9 + 5e6)[:, 1:]
    np.testing.assert_allclose(
        levels_dbm, Propagation(OPEN_FIELD_SITE).levels_dbm(UNIT_CIRCLE * 9), atol=0.1
    )


def test_tags_pause_and_reach_every_zone_through_doors(office_site):
    xy = sample_walks(office_site)
    speeds_m_s = np.linalg.norm(np.diff(xy, axis=1), axis=-1) / 0.1
    assert 0.15 < (speeds_m_s == 0).mean() < 0.6
    assert 0.8 < np.median(speeds_m_s[speeds_m_s > 0]) <= speeds_m_s.max() < 1.21
    assert not any(
        wall.intersects_segments(xy[:, 1:], xy[:, :-1]).any() for wall in office_site.walls
    )
    inside = np.array(
        [
            zone.compute_signed_distance_m(xy.reshape(-1, 2)) >= 0
            for zone in office_site.zones.values()
        ]
    )
    assert inside.any(axis=0).all()
    assert inside.any(axis=1).all()


def test_wall_without_detour_is_crossed():
    x = sample_walks(replace(OPEN_FIELD_SITE, walls=[Wall([(0.1, -9), (0.1, 9)])]), tags=1)[..., 0]
    assert -2 < x.min() < 0 < 0.2 < x.max() < 2


def test_tags_do_not_move_between_disconnected_zones():
    zones = {str(x): Zone([(x, 0), (x + 2, 0), (x + 2, 2), (x, 2)]) for x in (0, 10)}
    assert np.ptp(sample_walks(replace(OPEN_FIELD_SITE, zones=zones)), axis=1).max() < 2


def test_discarded_walk_history_is_reproduced(office_site):
    (walker,) = WalkerFactory(office_site, seed=0).create_walkers(1)
    position = walker.get_position(20)
    walker.get_position(5000)
    assert walker.get_position(20) == position


def test_survey_matches_propagation_model_for_any_seed(office_site, tmp_path):
    write_survey(office_site, path := tmp_path / "survey.csv", spacing_m=2, seconds=1, seed=7)
    rows, propagation = read_csv_rows(path), Propagation(office_site)
    assert ",".join(rows[0]) == "time,tag,anchor,rssi,channel,antenna,x,y"
    assert (np.diff([float(row["time"]) for row in rows]) >= 0).all()
    xy = np.array([(row["x"], row["y"]) for row in rows], dtype=float)
    assert set(xy[:, 0]) == {1, 3, 5, 7, 9, 11, 13, 15}
    errors_db = [
        int(row["rssi"])
        - cells[propagation.anchors.index(row["anchor"]), int(row["antenna"]), int(row["channel"])]
        for row, cells in zip(rows, propagation.levels_dbm(xy), strict=True)
    ]
    assert np.sqrt(np.mean(np.square(errors_db))) < 1.1


def test_survey_covers_every_floor(tower_site, tmp_path):
    write_survey(tower_site, path := tmp_path / "survey.csv", spacing_m=25, seconds=0.2)
    assert {row["floor"] for row in read_csv_rows(path)} == set(tower_site.floors)


def test_too_small_spacing_raises_input_error(office_site, tmp_path):
    with pytest.raises(InputError, match="use a larger spacing"):
        write_survey(office_site, tmp_path / "survey.csv", spacing_m=0.001)
