"""The HTML evaluation report."""

import re
import shutil
from dataclasses import replace
from html import unescape

import numpy as np
import pytest
from matplotlib.figure import Figure
from msgspec import structs
from PIL import Image

from blepos.core.site import Anchor, Floor, Plan, Site, Zone
from blepos.errors import InputError
from blepos.research.evaluation.outcome import Outcome, Ranking
from blepos.research.report import charts, write_report
from blepos.research.report.document import write_document
from blepos.research.report.error_maps import find_worst_estimates
from blepos.research.report.floor_plans import FloorPlans
from blepos.research.report.reference_map import ReferenceMap
from blepos.research.report.residuals import Residuals
from blepos.sim.propagation import Propagation
from blepos.sim.survey import write_survey
from blepos.storage.survey.reader import read_surveys

pytestmark = pytest.mark.long

SPECIAL_CHARACTERS_NAME = '<img src="x.png"> $\\oops$ 門'
RECTANGLE = [(0, 0), (8, 0), (8, 6), (0, 6)]
SITE = Site(
    "House <script>",
    floors={
        "down": Floor(0, Plan("plan.png", 0.1, (0, 60))),
        "<up>": Floor(3, Plan("lost.png", 1)),
    },
    anchors={
        "a": Anchor(SPECIAL_CHARACTERS_NAME, 0, 0, floor="down"),
        "b": Anchor("kitchen", 8, 0, floor="down"),
        "c": Anchor(None, 8, 6, floor="down"),
        "d": Anchor(None, 0, 6, floor="<up>"),
    },
    zones={"low": Zone(RECTANGLE, "down"), "high": Zone(RECTANGLE, "<up>")},
)
# The site as given to the report: one anchor has no coordinates, and another has no readings.
CONFIGURED_SITE = structs.replace(SITE, anchors=SITE.anchors | {"c": Anchor(), "dead": Anchor()})
OUTLIER_ROW = 20


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    home = tmp_path_factory.mktemp("site")
    Image.new("L", (80, 60), 200).save(home / "plan.png")
    write_survey(SITE, home / "survey.csv", spacing_m=1.5, seconds=2)
    return home


@pytest.fixture(scope="module")
def survey(site_directory):
    return read_surveys([site_directory / "survey.csv"], CONFIGURED_SITE)


@pytest.fixture(scope="module")
def outcome(survey):
    """Small errors, except for one estimate that 20 dB of excess RSSI moves to the kitchen
    anchor.
    """
    truth = survey.points.repeat(3, axis=0)
    estimate = truth + np.random.default_rng(0).normal(0, 0.3, truth.shape) * (1, 1, 0)
    rssi_dbm = Propagation(SITE).compute_mean_rssi(truth[:, :2], truth[:, 2].astype(int))
    rssi_dbm = np.c_[rssi_dbm, np.full(len(truth), np.nan)]
    rssi_dbm[OUTLIER_ROW, 1] += 20
    estimate[OUTLIER_ROW] = 8, 0, 0
    estimate[-1] = np.nan
    return Outcome(
        SPECIAL_CHARACTERS_NAME, truth, estimate, np.full(len(truth), 0.7), rssi_dbm, 1.0, 1, 1.0
    )


@pytest.fixture(scope="module")
def report_path(site_directory, survey, outcome):
    no_estimates = replace(outcome, method="mute", estimate=outcome.estimate * np.nan)
    worse = replace(
        outcome,
        method="worse",
        estimate=outcome.estimate + np.array([3, 0, 0]),
        radius_m=outcome.radius_m * np.nan,
    )
    extra_arguments = {"refusals": ["odd cannot run: it is odd"], "options": {"--gain": "-8"}}
    outcomes = [worse, no_estimates, outcome]
    return write_report(
        site_directory / "out",
        CONFIGURED_SITE,
        site_directory / "site.toml",
        survey,
        outcomes,
        SPECIAL_CHARACTERS_NAME,
        **extra_arguments,
    )


@pytest.fixture(scope="module")
def expectation(survey):
    return ReferenceMap(CONFIGURED_SITE, survey)


def parse_tables(report_path):
    return [
        [
            [unescape(cell) for cell in re.findall("<t[dh]>(.*?)</t[dh]>", row)]
            for row in table.split("</tr>")[:-1]
        ]
        for table in re.findall("<table>(.*?)</table>", report_path.read_text())
    ]


def test_methods_are_ranked_and_method_without_estimates_is_listed(report_path):
    assert [row[0] for row in parse_tables(report_path)[0]] == [
        "method",
        SPECIAL_CHARACTERS_NAME,
        "worse",
    ]
    assert "Gave no answer at all: mute." in report_path.read_text()


def test_summary_gives_best_method_and_worst_area(report_path, outcome):
    best, weakest = map(
        unescape, re.findall('<p class="verdict">(.*?)</p>', report_path.read_text())
    )
    assert best.startswith(f"The best method is “{SPECIAL_CHARACTERS_NAME}”")
    x, y = map(float, re.search(r"round \((.*), (.*)\) in low on down", weakest).groups())
    assert np.hypot(*(outcome.truth[OUTLIER_ROW, :2] - (x, y))) <= 2


def test_method_that_skips_difficult_samples_is_not_ranked_first(outcome):
    def make_outcome(method, errors_m):
        errors_m = np.resize(errors_m, len(outcome.truth))[:, None]
        return replace(outcome, method=method, estimate=outcome.truth + errors_m * (1, 0, 0))

    nan = np.nan
    errors_by_method = {"rare": [0, nan, nan, nan], "picky": [2, 2, 2, nan], "all": [1, 1, 1, 9]}
    ranking = Ranking.from_outcomes([make_outcome(*entry) for entry in errors_by_method.items()])
    assert [ranked.method for ranked in ranking.outcomes] == ["all", "picky", "rare"]
    assert ranking.mean_m == pytest.approx({"all": 1, "picky": 2})


def test_floor_plan_draws_zone_labels_inside_polygons(tmp_path):
    l_shaped_zone = Zone([(0, 0), (9, 0), (9, 2), (2, 2), (2, 9), (0, 9)], "down")
    site = structs.replace(SITE, zones={"ell": l_shaped_zone, "high": SITE.zones["high"]})
    axes = Figure().add_subplot()
    FloorPlans(site, tmp_path / "site.toml", np.zeros((1, 2))).draw_background(axes, 0)
    [name] = axes.texts
    assert name.get_text() == "ell"
    assert l_shaped_zone.compute_signed_distance_m(np.array([name.get_position()])) > 0.5


def test_worst_estimate_lists_outlier_anchor(report_path):
    _, _, anchor, fault, *_ = parse_tables(report_path)[1][1]
    assert anchor == "kitchen"
    assert 14 < int(fault.removesuffix(" dB too strong")) < 26


def test_outlier_anchor_is_ranked_least_reliable(report_path):
    assert parse_tables(report_path)[-1][1][0] == "kitchen"


def test_report_lists_missing_plans_anchors_and_methods(report_path):
    text = report_path.read_text()
    assert "lack the plan lost.png" in text
    assert "plan.png" not in text
    assert "Heard nothing in the survey: dead." in text
    assert "odd cannot run: it is odd." in text
    assert "<dt>--gain</dt><dd>-8</dd>" in text
    assert "c, on down (no coordinates" in text


def test_low_tag_gain_is_not_attributed_to_anchor(expectation, outcome):
    rssi_dbm = expectation.predict_rssi(outcome.truth) - 10
    rssi_dbm[OUTLIER_ROW, 2] = np.nan
    residuals = Residuals(expectation, replace(outcome, level_dbm=rssi_dbm))
    assert residuals.find_outlier(0) is None
    anchor, residual_db = residuals.find_outlier(OUTLIER_ROW)
    assert (expectation.anchors[anchor].name, np.isnan(residual_db)) == ("c", True)


def test_worst_estimates_have_distinct_positions(outcome):
    worst = find_worst_estimates(outcome, 8)
    assert worst[0] == OUTLIER_ROW
    assert len(np.unique(outcome.truth[worst], axis=0)) == 8


def test_error_cdf_counts_missing_estimates_as_failures(outcome):
    estimate = outcome.truth.copy()
    estimate[::2] = np.nan
    [line] = charts.plot_error_cdfs([replace(outcome, estimate=estimate)]).axes[0].lines
    assert line.get_ydata() == pytest.approx(0.5)


def test_floor_plan_image_uses_configured_origin_and_scale(tmp_path):
    image = Image.new("L", (100, 50), 255)
    image.paste(0, (0, 0, 50, 25))
    image.save(tmp_path / "plan.png")
    site = Site("Room", Plan("plan.png", 0.1, (10, 40)))
    axes = Figure().add_subplot()
    FloorPlans(site, tmp_path / "site.toml", np.zeros((1, 2))).draw_background(axes, 0)
    [drawn_image] = axes.images
    assert drawn_image.get_extent() == pytest.approx([-1, 9, -1, 4])
    assert drawn_image.origin == "upper"
    assert drawn_image.get_array()[0, 0, 3] > drawn_image.get_array()[-1, 0, 3] == 0


def test_report_write_is_atomic_and_overwrites_only_reports(tmp_path):
    for title in "first", "second":
        with write_document(tmp_path, title):
            pass
    with pytest.raises(ZeroDivisionError), write_document(tmp_path, "third"):
        raise ZeroDivisionError
    [path] = tmp_path.iterdir()
    assert "second" in path.read_text()
    path.write_text("<html>someone's home page")
    with pytest.raises(InputError, match="not a report"), write_document(tmp_path, "fourth"):
        pass


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_report_renders_all_images_offline_in_phone_viewport(report_path):
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        browser_page = browser.new_page(viewport={"width": 390, "height": 720})
        requests = []
        browser_page.on("request", lambda request: requests.append(request.url))
        browser_page.goto(report_path.as_uri())
        widths = browser_page.evaluate("[...document.images].map(image => image.naturalWidth)")
        # The error CDF, 2 methods × 2 floors × 2 maps, 3 error predictors, and 1 + 2 × 4 anchor
        # charts.
        assert len(widths) == 21
        assert 300 < min(widths) <= max(widths) < 800  # text in a wider image would be too small
        assert browser_page.evaluate("document.documentElement.scrollWidth") == 390
        assert [url for url in requests if not url.startswith("data:")] == [report_path.as_uri()]
        assert browser_page.inner_text("h1") == browser_page.title() == SPECIAL_CHARACTERS_NAME
        assert browser_page.locator("script").count() == 0
