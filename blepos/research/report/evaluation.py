"""The content and section order of the evaluation report."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.cm import ScalarMappable

from blepos.core.site import Site
from blepos.research.evaluation.outcome import EXACT_TOLERANCE_M, Outcome, Ranking, get_zone_scores
from blepos.research.evaluation.tables import build_error_table, describe_ranking, format_location
from blepos.research.report import charts, zones
from blepos.research.report.anchor_maps import add_anchor_plots
from blepos.research.report.document import (
    Document,
    abbreviate_name,
    resolve_report_path,
    write_document,
)
from blepos.research.report.error_maps import (
    compute_location_errors,
    find_worst_area,
    find_worst_estimates,
    plot_error_map,
    plot_error_vectors,
)
from blepos.research.report.floor_plans import FloorPlans, create_error_scale
from blepos.research.report.reference_map import ReferenceMap
from blepos.research.report.residuals import Outlier, Residuals
from blepos.storage.dataset import Dataset

_WORST_ESTIMATE_COUNT = 8
_MAX_ATTRIBUTED_ERRORS = 2000
_MAX_RESIDUAL_PLOT_ANCHORS = 25
_ANCHORS_PER_GROUP = 12


def write_report(
    folder: Path,
    site: Site,
    site_path: Path,
    survey: Dataset,
    outcomes: list[Outcome],
    title: str,
    *,
    baseline: Sequence[Outcome] = (),
    refusals: Sequence[str] = (),
    options: Mapping[str, str] | None = None,
) -> Path:
    """Write the HTML report of `outcomes` to the directory `folder`, and return its path.

    Floor plan images are resolved relative to `site_path`. `baseline` outcomes appear only in the
    zone metrics. `refusals` are the reasons why methods were skipped.
    """
    ranking, scores = Ranking.from_outcomes(outcomes), get_zone_scores([*outcomes, *baseline])
    methods_without_estimates = [
        outcome.method for outcome in outcomes if not outcome.compute_metrics(site)["answered"]
    ]
    with write_document(folder, title) as document:
        for line in _summarise_ranking(site, ranking) if ranking.outcomes else ():
            document.add_conclusion(line)
        for line in zones.summarise_zone_scores(scores) if scores else ():
            document.add_conclusion(line)
        for reason in refusals:
            document.add_paragraph(f"{reason}.")
        if methods_without_estimates:
            document.add_paragraph(
                f"Gave no answer at all: {', '.join(methods_without_estimates)}."
            )
        if ranking.outcomes:
            _add_comparison_section(document, site, ranking)
        if scores:
            zones.add_zone_section(document, scores)
        if survey.has_coordinates:
            _add_map_sections(document, site, site_path, survey, ranking.outcomes)
        _add_options_section(document, outcomes, options or {})
    return resolve_report_path(folder)


def _summarise_ranking(site: Site, ranking: Ranking) -> Iterator[str]:
    best, *others = ranking.outcomes
    mean_m = ranking.mean_m[best.method]
    if others and others[0].method in ranking.mean_m:
        moments = " at the moments that all answered" * ranking.has_unequal_coverage
        yield (
            f"The best method is “{best.method}”, {mean_m:.2f} m off on average{moments}. "
            f"The next is “{others[0].method}”, with {ranking.mean_m[others[0].method]:.2f} m."
        )
    else:
        yield f"“{best.method}” is {mean_m:.2f} m off on average."
    point, error_m = find_worst_area(best)
    yield (
        f"Its weakest area is round {format_location(site, point)}, where it is {error_m:.1f} m "
        "off."
    )


def _add_comparison_section(document: Document, site: Site, ranking: Ranking) -> None:
    document.add_section("Comparison")
    document.add_paragraph("Errors are in metres, measured in plan.")
    document.add_table(build_error_table(site, ranking))
    for line in describe_ranking(ranking):
        document.add_paragraph(line)
    document.add_figure(
        "Distribution of the error: higher is better", charts.plot_error_cdfs(ranking.outcomes)
    )


def _add_options_section(
    document: Document, outcomes: list[Outcome], options: Mapping[str, str]
) -> None:
    terms = dict(options)
    for outcome in outcomes:
        if folds := outcome.parameters:
            values = {key: dict.fromkeys(str(fold[key]) for fold in folds) for key in folds[0]}
            if text := ", ".join(
                f"{key}={' or '.join(distinct_values)}" for key, distinct_values in values.items()
            ):
                terms[outcome.method] = text
    if terms:
        document.add_section("Options")
        document.add_definitions(terms)


def _add_map_sections(
    document: Document, site: Site, site_path: Path, survey: Dataset, ranked: list[Outcome]
) -> None:
    xy = np.concatenate([survey.points[:, :2], *(outcome.truth[:, :2] for outcome in ranked)])
    plans = FloorPlans(site, site_path, np.array([xy.min(axis=0), xy.max(axis=0)]))
    for warning in plans.warnings:
        document.add_paragraph(warning)
    reference_map = ReferenceMap(site, survey)
    if ranked:
        _add_methods_section(document, site, plans, reference_map, ranked)
        _add_reliability_section(document, reference_map, ranked[0])
    _add_radio_maps_section(document, plans, reference_map)


def _add_methods_section(
    document: Document,
    site: Site,
    plans: FloorPlans,
    reference_map: ReferenceMap,
    ranked: list[Outcome],
) -> None:
    document.add_section("Each method")
    document.add_paragraph(
        "Black triangles are anchors. All methods share one colour scale, whose darkest red "
        "also stands for anything beyond it."
    )
    scale = create_error_scale(
        np.median([np.quantile(compute_location_errors(o)[1], 0.98) for o in ranked])
    )
    for outcome in ranked:
        title = f"{outcome.method}: {np.nanmean(outcome.errors_m):.2f} m"
        with document.add_collapsible(title, expanded=outcome is ranked[0] or len(ranked) <= 2):
            worst_indices = find_worst_estimates(outcome, _WORST_ESTIMATE_COUNT)
            _add_error_maps(document, plans, outcome, worst_indices, scale)
            _add_worst_estimates(document, site, reference_map, outcome, worst_indices)
            _add_error_indicators(document, site, outcome)


def _add_error_maps(
    document: Document,
    plans: FloorPlans,
    outcome: Outcome,
    worst_indices: list[int],
    scale: ScalarMappable,
) -> None:
    for floor in np.unique(outcome.truth[np.isfinite(outcome.errors_m), 2]).astype(int):
        caption = plans.format_caption("Mean error at each true place", floor)
        document.add_figure(caption, plot_error_map(plans, outcome, floor, scale))
        caption = plans.format_caption("Truth to estimate: typical (blue) and worst (red)", floor)
        document.add_figure(caption, plot_error_vectors(plans, outcome, floor, worst_indices))


def _add_worst_estimates(
    document: Document,
    site: Site,
    reference_map: ReferenceMap,
    outcome: Outcome,
    worst_indices: list[int],
) -> None:
    def describe_outlier(outlier: Outlier | None) -> list[str]:
        if outlier is None:
            return ["–", "no anchor stands out"]
        name, residual_db = reference_map.anchors[outlier.anchor].name, outlier.residual_db
        fault = f"{abs(residual_db):.0f} dB too {'strong' if residual_db > 0 else 'weak'}"
        return [name, "silent" if np.isnan(residual_db) else fault]

    residuals, errors_m = Residuals(reference_map, outcome), outcome.errors_m
    document.add_paragraph(
        "The worst fixes at different places, numbered as on the map. The anchor named is the one "
        "whose level strayed most in the estimate's favour, from what the places round about say."
    )
    rows = [["fix", "error", "spoiled by", "which was", "truth", "estimate"]]
    for rank, moment in enumerate(worst_indices, start=1):
        locations = (
            format_location(site, outcome.truth[moment]),
            format_location(site, outcome.estimate[moment]),
        )
        rows.append(
            [
                str(rank),
                f"{errors_m[moment]:.1f} m",
                *describe_outlier(residuals.find_outlier(moment)),
                *locations,
            ]
        )
    document.add_table(rows)


def _add_error_indicators(document: Document, site: Site, outcome: Outcome) -> None:
    text = "Where the lines slope, the strongest level warns of a large error. "
    if (coverage := outcome.compute_metrics(site)["inside_radius"]) is None:
        document.add_paragraph(f"{text}This method states no radius, so there is none to check.")
    else:
        document.add_paragraph(
            f"{text}The radius is meant to hold the truth 95% of the time, and held it "
            f"{coverage:.1%}. Where the red line is above the dashed one, the radius is too small."
        )
    document.add_figure("Error against the strongest level", charts.plot_error_by_rssi(outcome))
    if coverage is not None:
        document.add_figure("Radius calibration", charts.plot_radius_calibration(outcome))


def _add_reliability_section(
    document: Document, reference_map: ReferenceMap, best: Outcome
) -> None:
    residuals, errors_m = Residuals(reference_map, best), best.errors_m
    large_error_rows = np.flatnonzero(
        errors_m >= max(np.nanquantile(errors_m, 0.95), EXACT_TOLERANCE_M)
    )
    large_error_rows = large_error_rows[:: len(large_error_rows) // _MAX_ATTRIBUTED_ERRORS + 1]
    outlier_counts = Counter(
        outlier.anchor
        for outlier in map(residuals.find_outlier, large_error_rows.tolist())
        if outlier
    )
    names = [anchor.name for anchor in reference_map.anchors]
    residuals_db = {
        anchor_index: residuals.residual_db[detected, anchor_index]
        for anchor_index, detected in enumerate(residuals.detected.T)
        if detected.any()
    }
    rms_db = {n: max(float(np.sqrt(np.mean(db**2))), 0.1) for n, db in residuals_db.items()}
    order = sorted(range(len(names)), key=lambda anchor_index: -rms_db.get(anchor_index, np.inf))

    def build_row(anchor_index: int) -> list[str]:
        in_range_detected = residuals.detected[residuals.in_range[:, anchor_index], anchor_index]
        residual_cells = ["–"] * 3
        if anchor_index in rms_db:
            weight = (min(rms_db.values()) / rms_db[anchor_index]) ** 2
            residual_cells = [
                f"{residuals_db[anchor_index].mean():+z.1f} dB",
                f"{rms_db[anchor_index]:.1f} dB",
                f"{weight:.2f}",
            ]
        detected = f"{in_range_detected.mean():.0%}" if len(in_range_detected) else "–"
        return [
            names[anchor_index],
            detected,
            *residual_cells,
            f"{outlier_counts[anchor_index] / max(len(large_error_rows), 1):.0%}",
        ]

    document.add_section("Anchors' reliability")
    document.add_paragraph(
        "How far each anchor's level was from its radio map at the true place, once what all "
        "anchors share (the tag's power) is taken off. The least reliable come first. The weight "
        "is the inverse of the squared RMS, the best anchor having 1. "
        f"Bad fixes are the worst 5% of {best.method}."
    )
    if reference_map.inactive_anchors:
        document.add_paragraph(
            f"Heard nothing in the survey: {', '.join(reference_map.inactive_anchors)}."
        )
    if shown := [anchor_index for anchor_index in order if anchor_index in residuals_db][
        :_MAX_RESIDUAL_PLOT_ANCHORS
    ]:
        figure = charts.plot_residuals([names[n] for n in shown], [residuals_db[n] for n in shown])
        document.add_figure("Straying from the radio map: narrow and centred is best", figure)
    heading = ["anchor", "heard when in range", "bias", "RMS", "weight", "bad fixes spoiled"]
    document.add_table([heading, *map(build_row, order)])


def _add_radio_maps_section(
    document: Document, plans: FloorPlans, reference_map: ReferenceMap
) -> None:
    document.add_section("Radio maps")
    document.add_paragraph(
        "The level that the whole survey leads each anchor (in red) to expect, and then a dot for "
        "each surveyed place. Free space has an exponent of 2; dots that do not fall with distance "
        "suggest wrong coordinates."
    )
    anchors = reference_map.anchors
    for start_index in range(0, len(anchors), _ANCHORS_PER_GROUP):
        anchor_indices = range(len(anchors))[start_index : start_index + _ANCHORS_PER_GROUP]
        with document.add_collapsible(
            ", ".join(abbreviate_name(anchors[n].name) for n in anchor_indices),
            expanded=not start_index,
        ):
            for anchor_index in anchor_indices:
                add_anchor_plots(document, plans, reference_map, anchor_index)
