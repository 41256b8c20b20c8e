"""Comparison of the planner's prediction with the error measured at two real sites.

    python -m tools.accuracy.planner DIRECTORY

DIRECTORY contains `brno/` (Polak et al., 2021: `site.toml`, `corridor/`, `lab105/`, `lab106/`) and
`tetam/` (Daniş et al., 2022: `site.toml`, `survey.csv`). The measured error is the held-out error
of `blepos train`. Each site is also tested with every second anchor removed.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec import structs
from scipy.spatial import KDTree
from scipy.stats import spearmanr

from blepos.core.site import Site, Zone
from blepos.research.planner.assumptions import Assumptions
from blepos.research.planner.forecast import compute_forecast
from blepos.sim.survey import write_survey
from blepos.storage.dataset import Dataset
from blepos.storage.site import read_site
from blepos.storage.survey.reader import read_surveys
from blepos.training.radio_map.train import train_radio_map

# The anchors and the spacing are those of the real surveys.
BRNO, TETAM = Assumptions("rig", spacing_m=0.5), Assumptions("plain", spacing_m=2.4)


def compare_prediction(name: str, site: Site, survey: Dataset, assumptions: Assumptions) -> None:
    # Without zones the planner uses the anchors' bounding box, which shrinks as they are removed.
    (left, low), (right, high) = survey.points[:, :2].min(axis=0), survey.points[:, :2].max(axis=0)
    surveyed = {"surveyed": Zone([(left, low), (right, low), (right, high), (left, high)])}
    plan = compute_forecast(structs.replace(site, zones=site.zones or surveyed), assumptions)
    validation = train_radio_map(site, survey)[1].validation
    survey_points, point_index = np.unique(validation.points.round(2), axis=0, return_inverse=True)
    measured_m = np.bincount(point_index, validation.errors_m) / np.bincount(point_index)
    predicted_m = plan.current.mean_m[KDTree(plan.space.grid_cells).query(survey_points)[1]]
    print(
        f"| {name} | {len(plan.anchors)} "
        f"| {plan.current.errors.mean_m:.2f} / {plan.current.errors.p95_m:.2f} "
        f"| {validation.errors_m.mean():.2f} / {np.quantile(validation.errors_m, 0.95):.2f} "
        f"| {spearmanr(predicted_m, measured_m).statistic:.2f} |",
        flush=True,
    )


def drop_alternate_anchors(site: Site, survey: Dataset) -> tuple[Site, Dataset]:
    """Remove every second anchor. `survey` lists the anchors of `site` first, in the same order."""
    anchors = dict(list(site.anchors.items())[::2])
    keep_mask = survey.readings.anchor % 2 == 0
    return structs.replace(site, anchors=anchors), replace(
        survey, readings=survey.readings.select_subset(keep_mask), time=survey.time[keep_mask]
    )


def compare_sites(data_directory: Path) -> None:
    print("| site | anchors | predicted mean / 95% | measured mean / 95% | rank correlation |")
    print("|---|---|---|---|---|")
    for name, survey_names, assumptions in (
        ("Brno", ["corridor", "lab105", "lab106"], BRNO),
        ("TETAM", ["survey.csv"], TETAM),
    ):
        site_directory = data_directory / name.lower()
        site = read_site(site_directory / "site.toml")
        survey = read_surveys([site_directory / survey_name for survey_name in survey_names], site)
        compare_prediction(name, site, survey, assumptions)
        compare_prediction(name, *drop_alternate_anchors(site, survey), assumptions)
    # With the same propagation model on both sides, only the planner's approximations differ.
    site = read_site(data_directory / "brno" / "site.toml")
    with TemporaryDirectory() as temporary_directory:
        write_survey(site, table := Path(temporary_directory, "survey.csv"), BRNO.spacing_m)
        compare_prediction("Brno, simulated", site, read_surveys([table], site), BRNO)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    compare_sites(parser.parse_args().directory)
