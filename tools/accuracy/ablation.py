"""Ablation study: the default method's errors on real recordings, with each feature disabled.

    python -m tools.accuracy.ablation DATA

DATA contains `brno`, `tetam` and `flat`, laid out as docs/measurements.md describes.
"""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
from msgspec import Struct, structs

from blepos.core.pipeline import Pipeline
from blepos.core.records import Location, Position
from blepos.methods.radio_map import positioner
from blepos.methods.zone_geometry import ZoneOutlines
from blepos.training.radio_map.train import train_unsurveyed_map
from tools.common.recordings import Case, load_cases, parse_data_directory

# By description: the dotted path of each parameter in `RadioMapParameters`, and its neutral value.
ABLATIONS: dict[str, dict[str, object]] = {
    "no forest likelihood": {"locator.forest_weight": 0.0},
    "no antenna features": {"locator.likelihood.feature_anchor_count": 0},
    "no outlier anchor rejection": {"locator.likelihood.outlier_cost": 1e6},
    "no barriers": {"locator.filter.barrier_odds": 1.0},
    "mean in place of median": {"locator.summary.median_smoothing_m2": 1e5},
    "no scaling of the radius by the fit": {"locator.summary.cost_exponent": 0.0},
    "no track smoothing": {"track.tolerance": (1e-3, 1e-3)},
    "no dwell detection": {"track.dwell_s": 1e9},
}


def replace_parameter[S: Struct](parameters: S, path: str, value: object) -> S:
    """Return `parameters` with `value` at the dotted `path`."""
    name, _, rest = path.partition(".")
    value = replace_parameter(getattr(parameters, name), rest, value) if rest else value
    return structs.replace(parameters, **{name: value})


def main() -> None:
    cases = load_cases(parse_data_directory(__doc__))
    cases["an anchor 15 dB off"] = _offset_one_anchor(cases["walks"], 15)
    print("Metres: mean / 95th percentile (fraction inside the radius, and its median)")
    print("|", "", *(f"| {name}" for name in cases), "|")
    print("| everything", *(f"| {case.format_score()}" for case in cases.values()), "|", flush=True)
    for name, changes in ABLATIONS.items():
        parameters = positioner.PARAMETERS
        for path, value in changes.items():
            parameters = replace_parameter(parameters, path, value)
        with patch.object(positioner, "PARAMETERS", parameters):
            print(
                "|", name, *(f"| {case.format_score()}" for case in cases.values()), "|", flush=True
            )
    for name in ("between", "walks"):
        case = replace(cases[name], model=train_unsurveyed_map(cases[name].model.site))
        cases[f"{name}, no survey"] = case
        print(f"{name}, no survey: {case.format_score()}")
    for name, case in cases.items():
        if case.model.site.zones and not case.along_x:
            print(f"{name}: {_format_zone_calibration(case)}")


def _format_zone_calibration(case: Case) -> str:
    """Format the zone's hit rate, and Σ |stated − correct| over ten bins per position.

    The tag of each run of `case` must be stationary, on a site with one floor.
    """
    outlines, rows = ZoneOutlines(case.model.site), []
    for run in case.runs:
        truth = run[0].ground_truth
        assert isinstance(truth, Location)
        (index,), _ = outlines.find_zones(np.array([(truth.x, truth.y)]), np.zeros(1))
        positions = (e for e in Pipeline(case.model).push(run) if isinstance(e, Position))
        rows += [(p.probability, p.zone == outlines.names[index]) for p in positions]
    probability, is_correct = np.array(rows, float).T
    bins = np.minimum(10 * probability, 9).astype(int)
    error = np.abs(np.bincount(bins, probability - is_correct)).sum() / len(rows)
    return f"zone correct {is_correct.mean():.1%}, calibration error {error:.2f}"


def _offset_one_anchor(case: Case, offset_db: float) -> Case:
    """Return `case` with a different anchor offset in each run, alternately by ±`offset_db`."""
    anchors = case.model.anchors
    return case.transform_rssi(
        lambda n, anchor, dbm: dbm + (-1) ** n * offset_db * (anchor == anchors[n % len(anchors)])
    )


if __name__ == "__main__":
    main()
