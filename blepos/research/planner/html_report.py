"""The forecast as an HTML report, in the style of the evaluation report."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from blepos.methods.radio_map.grid import get_floor_indices
from blepos.research.planner import formatting
from blepos.research.planner.forecast import Forecast, Prediction
from blepos.research.report.document import (
    BLUE,
    WIDTH_IN,
    Document,
    resolve_report_path,
    write_document,
)
from blepos.research.report.floor_plans import (
    FloorPlans,
    add_colour_bar,
    create_error_scale,
    draw_heatmap,
)

_MIN_SCALE_ERROR_M = 3.0  # minimum top of the colour scale, so that small errors are not dark red


def write_plan_report(output_directory: Path, plan: Forecast, site_path: Path) -> Path:
    """Write the report of `plan` to `output_directory`, and return its path.

    Floor plan images are resolved relative to `site_path`.
    """
    with write_document(output_directory, f"Plan for {plan.site.name}") as document:
        plans = FloorPlans(plan.site, site_path, plan.space.grid_cells[:, :2])
        for line in formatting.describe_predictions(plan):
            document.add_conclusion(line)
        for line in (
            *formatting.describe_assumptions(plan),
            formatting.DISCLAIMER,
            *plans.warnings,
        ):
            document.add_paragraph(line)
        if plan.anchors:
            document.add_section("Predicted error")
            document.add_paragraph(
                "Black triangles are anchors, dashes are zones, and solid lines are walls."
            )
            _add_error_maps(document, plans, plan, plan.current)
        if plan.added:
            document.add_section("Where to add anchors")
            document.add_paragraph(
                "The new anchors are blue, and the colour scales are unchanged. Each row gives the "
                "error once that anchor and those above it are up. The places are chosen as a set."
            )
            document.add_table(formatting.build_addition_table(plan))
            _add_error_maps(document, plans, plan, plan.with_added)
        if plan.current.zones:
            document.add_section("Zones")
            document.add_table(formatting.build_zone_table(plan))
        document.add_section("Survey")
        document.add_paragraph(
            "Readings are counted for each antenna at each point. Once they have met all three "
            "channels, more add little: what is left is fading, which only more points average out."
        )
        document.add_figure(formatting.format_effort_title(plan), _plot_survey_efforts(plan))
        document.add_table(formatting.build_effort_table(plan))
    return resolve_report_path(output_directory)


def _add_error_maps(
    document: Document, plans: FloorPlans, plan: Forecast, prediction: Prediction
) -> None:
    grid_cells, baseline = plan.space.grid_cells, plan.current if plan.anchors else plan.with_added
    added = [
        (anchor.name or "", anchor) for anchor, _ in plan.added if prediction is plan.with_added
    ]
    for floor in np.unique(floors := get_floor_indices(grid_cells)):
        on_floor = floors == floor
        for caption, errors_m, max_error_m in (
            ("Mean error", prediction.mean_m, max(baseline.mean_m.max(), _MIN_SCALE_ERROR_M)),
            (
                "Worst error (95th percentile)",
                prediction.p95_m,
                max(baseline.p95_m.max(), 2 * _MIN_SCALE_ERROR_M),
            ),
        ):
            figure, axes = plans.create_figure(floor)
            scale = create_error_scale(max_error_m)
            draw_heatmap(
                axes, grid_cells[on_floor, :2], plan.space.step_m, errors_m[on_floor], scale
            )
            plans.draw_anchors(axes, floor, added, BLUE, show_labels=True)
            add_colour_bar(axes, scale, "error (m)")
            document.add_figure(plans.format_caption(caption, floor), figure)


def _plot_survey_efforts(plan: Forecast) -> Figure:
    figure = Figure((WIDTH_IN, 3.2))
    axes = figure.add_subplot(xscale="log", xlabel="survey spacing (m)", ylabel="mean error (m)")
    for readings in sorted({effort.readings for effort in plan.efforts}):
        efforts = [effort for effort in plan.efforts if effort.readings == readings]
        spacings_m = [effort.spacing_m for effort in efforts]
        axes.plot(spacings_m, [e.errors.mean_m for e in efforts], "o-", label=str(readings))
    axes.set_xticks(spacings_m, [f"{spacing_m:g}" for spacing_m in spacings_m])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid()
    figure.legend(title="readings a point", loc="outside upper center", ncols=4)
    return figure
