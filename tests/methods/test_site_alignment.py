"""Tests of adapting a model to a site that has changed since training."""

import cmath
import io
import math

import numpy as np
import pytest
from msgspec.structs import replace

from blepos.core.site import Anchor, Floor, Plan, Site, Zone
from blepos.methods.alignment import align_sites
from blepos.storage.model_file import read_model, write_model
from tests.support import ROOT, run_pipeline, simulate_walk

TRANSFORMS = {
    "shifted": lambda z: z + (8 - 6j),
    "rescaled": lambda z: z * 0.5,
    "turned": lambda z: z * cmath.rect(1, 2) + 100,
    "mirrored": lambda z: z.conjugate() + 10j,
}
RECTANGLE = [(0, 0), (8, 0), (8, 6), (0, 6)]


def transform_site(site, change, only_floor=...):
    """Apply `change`, a function of x + iy, to all of `site` or to `only_floor`."""

    def transform_point(xy, floor):
        z = change(complex(*xy)) if only_floor in (..., floor) else complex(*xy)
        return round(z.real, 2), round(z.imag, 2)

    return replace(
        site,
        anchors={
            id: replace(a, **dict(zip("xy", transform_point((a.x, a.y), a.floor), strict=True)))
            for id, a in site.anchors.items()
        },
        zones={
            name: replace(zone, polygon=[transform_point(p, zone.floor) for p in zone.polygon])
            for name, zone in site.zones.items()
        },
        walls=[replace(w, line=[transform_point(p, w.floor) for p in w.line]) for w in site.walls],
    )


def move_anchors(site, *points):
    anchors = zip(site.anchors.items(), points, strict=False)
    moved = {id: replace(anchor, x=x, y=y) for (id, anchor), (x, y) in anchors}
    return replace(site, anchors=site.anchors | moved)


def locate_stationary_tag(model, site, point):
    return run_pipeline(model, simulate_walk(site, lambda _: point, 3, np.random.default_rng(0)))[
        -1
    ]


@pytest.mark.parametrize("change", TRANSFORMS.values(), ids=TRANSFORMS)
def test_model_adapts_to_transformed_site(demo_model, change):
    before = locate_stationary_tag(demo_model, demo_model.site, (13.1, 8.2))
    adapted = demo_model.adapt_to_site(transform_site(demo_model.site, change))
    after = locate_stationary_tag(adapted, demo_model.site, (13.1, 8.2))
    assert before.zone == after.zone == "kitchen"
    # Mirroring puts the grid cells that are centred on a wall on its other side.
    tolerance_m = 0.2 if change is TRANSFORMS["mirrored"] else 0.1
    expected = change(complex(before.x, before.y))
    assert complex(after.x, after.y) == pytest.approx(expected, abs=tolerance_m)
    assert after.accuracy == pytest.approx(before.accuracy * abs(change(1) - change(0)), rel=0.1)


def test_adapted_model_round_trips_to_original_site(demo_model, tmp_path):
    write_model(
        demo_model.adapt_to_site(transform_site(demo_model.site, TRANSFORMS["turned"])),
        f := io.BytesIO(),
    )
    (tmp_path / "model").write_bytes(f.getvalue())
    back = read_model(tmp_path / "model").adapt_to_site(demo_model.site)
    assert back.transform.matrix[0] == pytest.approx(np.eye(3), abs=0.01)


def test_polak_model_adapts_to_translation_and_rejects_moved_anchor():
    model = read_model(ROOT / "tests/formats/polak-forest-1.model")
    adapted = model.adapt_to_site(transform_site(model.site, TRANSFORMS["shifted"]))
    assert adapted.points == pytest.approx(model.points + np.array([8, -6, 0]))
    with pytest.raises(ValueError, match="train again"):
        model.adapt_to_site(move_anchors(model.site, (30, 30)))


def test_adapting_to_moved_anchor_reduces_error(demo_model):
    site = move_anchors(demo_model.site, (8, 5))
    points = [(x + 0.1, y + 0.2) for x in (2, 6, 10, 14) for y in (2, 5, 8)]

    def error_m(model):
        results = (locate_stationary_tag(model, site, point) for point in points)
        return np.mean([math.dist((p.x, p.y), q) for p, q in zip(results, points, strict=True)])

    assert error_m(demo_model.adapt_to_site(site)) < 0.8 * error_m(demo_model)


def test_corrected_coordinate_leaves_radio_map_unchanged(demo_model):
    mistyped = replace(demo_model, site=move_anchors(demo_model.site, (10, 5)))
    assert mistyped.adapt_to_site(demo_model.site).radio is demo_model.radio


@pytest.mark.parametrize("points", [[(15, 0.5), (1, 0.5)], [(3, 3), (9, 1), (2, 7), (12, 9)]])
def test_ambiguous_anchor_moves_are_rejected(demo_model, points):
    with pytest.raises(ValueError, match=r"south-west, south-east.*train again"):
        demo_model.adapt_to_site(move_anchors(demo_model.site, *points))


def test_small_corrections_and_redrawn_zones_give_identity_transform(demo_model):
    site = move_anchors(demo_model.site, (1.3, 0.5), (15, 0.9), (14.6, 9.2))
    site = replace(site, zones=site.zones | {"hall": Zone([(3, 4), (19, 4), (19, 6), (3, 6)])})
    transform, moves = align_sites(demo_model.site, site, demo_model.anchors)
    assert (transform.matrix.tolist(), moves) == ([np.eye(3).tolist()], [])


def make_two_floor_site(names, upstairs_anchor_count=1):
    points = [
        *((names[0], p) for p in RECTANGLE),
        *((names[1], p) for p in RECTANGLE[1:][:upstairs_anchor_count]),
    ]
    return Site(
        "House",
        floors={name: Floor(3 * index) for index, name in enumerate(names)},
        anchors={f"a{n}": Anchor(x=x, y=y, floor=f) for n, (f, (x, y)) in enumerate(points)},
        zones={f"room {n}": Zone(RECTANGLE, name) for n, name in enumerate(names)},
    )


@pytest.mark.parametrize(("upstairs", "change"), [(1, "shifted"), (2, "rescaled"), (3, "turned")])
def test_single_floor_transform_is_detected(upstairs, change):
    site, change = make_two_floor_site(["down", "up"], upstairs), TRANSFORMS[change]
    transform, moves = align_sites(site, transform_site(site, change, "up"), [*site.anchors])
    results = transform.transform_points(np.array([(3.0, 2), (3, 2)]), np.arange(2)) @ [1, 1j]
    assert not moves
    assert results == pytest.approx([3 + 2j, change(3 + 2j)], abs=0.02)


def test_floors_are_matched_by_their_anchors():
    site, renamed = make_two_floor_site(["down", "up"]), make_two_floor_site(["ground", "down"])
    renamed = replace(renamed, floors=renamed.floors | {"cellar": Floor(-3)})
    assert align_sites(site, renamed, [*site.anchors])[0].floor.tolist() == [1, 2]
    with pytest.raises(ValueError, match="floors differ"):
        align_sites(site, Site("Flat", floors={"down": Floor(0)}), [*site.anchors])


def test_plan_determines_transform_without_anchor_coordinates():
    old, new = (Site("S", Plan("p.png", *plan)) for plan in [(0.1, (0, 100)), (0.2, (10, 80))])
    transform, _ = align_sites(old, new, [])
    assert transform.transform_points(np.array([(3.0, 5)]), np.zeros(1, int))[0] == pytest.approx(
        (4, 6)
    )
