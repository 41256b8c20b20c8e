"""The report's section on zones: confusion, detection delay and calibration."""

from collections.abc import Iterator, Mapping

import numpy as np
from matplotlib.figure import Figure

from blepos.research.evaluation import tables
from blepos.research.evaluation.zone_score import (
    EARLY_TOLERANCE_S,
    LATE_TOLERANCE_S,
    MIN_VISIT_S,
    ZoneScore,
)
from blepos.research.report.document import BLUE, WIDTH_IN, Document, abbreviate_name

_MAX_DRAWN_ZONES = 12
# Of the median zone's; a zone with less is never reported as the worst.
_MIN_RELATIVE_DURATION = 0.1
_MAX_PLOTTED_DELAY_S = 30


def summarise_zone_scores(scores: Mapping[str, ZoneScore]) -> Iterator[str]:
    """Yield summary sentences for `scores`, which must be sorted best first."""
    (method, score), *others = scores.items()
    metrics = score.compute_metrics()
    opening = f"The best at zones is “{method}”:" if others else f"At zones, “{method}” is"
    text = f"{opening} right {score.hit_rate:.0%} of the time"
    if (delay_s := metrics["delay_s"]) is not None:
        text += f", usually {delay_s:.0f} s after the tag enters it"
    text += f", with {metrics['false_changes_per_hour']:.0f} false changes an hour."
    if others:
        text += f" The next is “{others[0][0]}”, with {others[0][1].hit_rate:.0%}."
    yield text
    min_duration_s = _MIN_RELATIVE_DURATION * np.median(score.zone_durations_s[score.visited_zones])
    eligible_zones = [
        zone for zone in score.visited_zones if score.zone_durations_s[zone] >= min_duration_s
    ]
    worst_zone = min(eligible_zones, key=lambda zone: score.confusion_fractions[zone, zone])
    if (hit_rate := score.confusion_fractions[worst_zone, worst_zone]) < 1:
        yield (
            f"The zone that it names worst is {score.zones[worst_zone]}: right "
            f"{hit_rate:.0%} of the "
            "time, and most often taken for "
            f"{score.zones[score.find_most_confused_zone(worst_zone)]}."
        )


def add_zone_section(document: Document, scores: Mapping[str, ZoneScore]) -> None:
    document.add_section("Zones")
    document.add_table(tables.build_zone_table(scores))
    document.add_paragraph(
        "Once a second, the newest zone is compared with the true one, and no answer counts as a "
        "wrong one. “By zone” gives every zone the same weight. The delay is the median, over "
        f"stays of {MIN_VISIT_S} s or more. A change is false unless its zone was true in the "
        f"{LATE_TOLERANCE_S} s before it or the {EARLY_TOLERANCE_S} s after."
    )
    if any(len(score.delays_s) for score in scores.values()):
        document.add_figure("How soon a new zone is named: higher is better", _plot_delays(scores))
    for index, (method, score) in enumerate(scores.items()):
        with document.add_collapsible(f"{method}: right {score.hit_rate:.1%}", expanded=not index):
            document.add_table(tables.build_misclassification_table(score))
            if not index or len(scores) <= 2:
                _add_figures(document, score)


def _add_figures(document: Document, score: ZoneScore) -> None:
    if len(score.visited_zones) <= _MAX_DRAWN_ZONES:
        document.add_figure("What was named in each zone, in % of its time", _plot_confusion(score))
    if score.calibration:
        document.add_figure(
            "Stated probability: on the dashed line, 0.8 means 80%", _plot_calibration(score)
        )


def _plot_delays(scores: Mapping[str, ZoneScore]) -> Figure:
    figure = Figure((WIDTH_IN, 2.8))
    axes, seconds = figure.add_subplot(), np.arange(_MAX_PLOTTED_DELAY_S + 1)
    for method, score in [*scores.items()][:4]:
        fraction = np.searchsorted(np.sort(score.delays_s), seconds, "right") / len(score.delays_s)
        axes.step(seconds, 100 * fraction, where="post", label=abbreviate_name(method))
    axes.set(xlabel="seconds after entering", ylabel="% of visits", ylim=(0, 101))
    axes.set_xlim(0, _MAX_PLOTTED_DELAY_S)
    axes.legend(loc="lower right")
    axes.grid()
    return figure


def _plot_confusion(score: ZoneScore) -> Figure:
    column_zones = score.estimated_or_visited_zones
    fractions = score.confusion_fractions[score.visited_zones][:, column_zones]
    figure = Figure((WIDTH_IN, 1.4 + 0.28 * len(fractions)))
    axes = figure.add_subplot(xlabel="named", ylabel="true")
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for row, column in np.argwhere(fractions >= 0.005).tolist():
        colour = "white" if (fraction := fractions[row, column]) > 0.6 else "black"
        axes.text(column, row, f"{100 * fraction:.0f}", ha="center", va="center", color=colour)
    axes.set_yticks(
        range(len(fractions)), [abbreviate_name(score.zones[zone]) for zone in score.visited_zones]
    )
    labels = [abbreviate_name(score.zones[zone]) for zone in column_zones]
    axes.set_xticks(
        range(len(column_zones)), labels, rotation=45, ha="right", rotation_mode="anchor"
    )
    return figure


def _plot_calibration(score: ZoneScore) -> Figure:
    figure = Figure((WIDTH_IN, 3.2))
    axes = figure.add_subplot(xlabel="stated probability", ylabel="share that was right")
    probability, hit_rate, seconds = np.transpose(score.calibration)
    axes.axline((0, 0), slope=1, color="black", linestyle="--", linewidth=1)
    axes.plot(probability, hit_rate, color=BLUE)
    axes.scatter(probability, hit_rate, 15 + 200 * seconds / seconds.sum(), BLUE, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.grid()
    return figure
