"""How well each zone is known and from what, which are confused, and what would help most."""

from typing import Literal

import numpy as np
from msgspec import Struct

from blepos.core.site import Site
from blepos.storage.dataset import UNLABELLED, Dataset, LabelSource
from blepos.training.labelling.posterior import ZoneIndex, ZonePosterior
from blepos.training.labelling.questions import MIN_GAIN, select_questions

_MIN_RECORDED_S = 600.0  # before any advice but to wait
_MIN_VISITED_S = 30.0
_MIN_KNOWN_CONFIDENCE = 0.8
_MIN_CONFUSION = 0.05  # of the time in a pair of zones
_MAX_CONFUSION_COUNT = 5
_MIN_LABELLED_S = 60.0  # with less, a walk is advised before a receiver
_MIN_RECEIVER_GAIN = 0.02  # about half of the real gain, since the clusters fit their own frames


class ZoneStatus(Struct):
    """The status of one zone. The field names are JSON keys that the web UI reads."""

    zone: str
    state: Literal["known", "uncertain", "unseen"]
    confidence: float | None  # the estimated fraction of the time in it that is assigned to it
    time_fraction: float
    sources: list[str]
    confused_with: list[str]


class Confusion(Struct):
    """Two zones, and the fraction of the time in either that is assigned to the other."""

    zones: tuple[str, str]
    fraction: float


class SensorStatus(Struct):
    """The probability `trust` that `sensor` responds to the carrier of the tag with id `tag`."""

    sensor: str
    zone: str
    tag: str
    trust: float


class NextStep(Struct):
    """The advice. `gain` is the fraction of all time whose zone it could correct."""

    action: Literal["answer", "walk", "add_receiver", "wait", "none"]
    zone: str | None
    gain: float
    text: str


class HomeStatus(Struct):
    """The result of `assess_zones`."""

    zones: list[ZoneStatus]
    unnamed_fraction: float  # of the time, in zones that have no name yet
    confusions: list[Confusion]  # worst first
    sensors: list[SensorStatus]
    next_step: NextStep


def assess_zones(site: Site, dataset: Dataset, seed: int = 0) -> HomeStatus:
    """Return the status of each zone that `site` or `dataset` names, and the next step."""
    wait = NextStep("wait", None, 0.0, "Carry a tag as usual. Too little has been recorded yet.")
    if not (posterior := ZonePosterior.from_dataset(site, dataset, seed)):
        zones = ZoneIndex(site, dataset)
        statuses = [
            ZoneStatus(name, "unseen", None, 0.0, ["receiver"] if has_anchor else [], [])
            for name, has_anchor in zip(zones.names, zones.has_anchor, strict=True)
        ]
        return HomeStatus(statuses, 0.0, [], [], wait)
    names, confusion_s = posterior.zones.names, _compute_confusion_s(posterior)
    total_s, confusions = float(confusion_s.sum()), _list_confusions(names, confusion_s)
    frame_probability = _compute_frame_probability(posterior)
    visited_s = np.bincount(
        frame_probability.argmax(axis=1), posterior.frames.duration_s, len(confusion_s)
    )
    statuses = []
    for index, name in enumerate(names):
        zone_s = float(confusion_s[index].sum())
        sources = _list_sources(posterior, dataset, index)
        others = [zone for item in confusions if name in item.zones for zone in item.zones]
        others = [zone for zone in others if zone != name]
        status = ZoneStatus(name, "unseen", None, round(zone_s / total_s, 3), sources, others)
        if sources and (visited_s[index] >= _MIN_VISITED_S or sources != ["receiver"]):
            status.confidence = round(float(confusion_s[index, index]) / max(zone_s, 1e-9), 3)
            status.state = "known" if status.confidence >= _MIN_KNOWN_CONFIDENCE else "uncertain"
        statuses.append(status)
    sensors = [
        SensorStatus(s.sensor, names[s.zone_index], dataset.tag_ids[s.tag], round(s.trust, 3))
        for s in posterior.sensors
    ]
    next_step = (
        _choose_next_step(posterior, dataset, statuses, confusion_s / total_s)
        if total_s >= _MIN_RECORDED_S or dataset.is_labelled.any()
        else wait
    )
    unnamed_fraction = round(float(confusion_s[len(names) :].sum()) / total_s, 3)
    return HomeStatus(
        statuses, unnamed_fraction, confusions[:_MAX_CONFUSION_COUNT], sensors, next_step
    )


def _compute_frame_probability(posterior: ZonePosterior) -> np.ndarray:
    """Return frames × zones: a frame's label if it has one, and otherwise its posterior."""
    probability: np.ndarray = posterior.clusters.membership @ posterior.probability
    (rows,) = (posterior.frame_zone != UNLABELLED).nonzero()
    probability[rows] = np.eye(probability.shape[1])[posterior.frame_zone[rows]]
    return probability


def _compute_confusion_s(posterior: ZonePosterior) -> np.ndarray:
    """Return the expected seconds for each true zone (rows) and each estimated zone (columns).

    The estimate uses only earlier frames, as the service does; the true zone uses all evidence.
    """
    probability = _compute_frame_probability(posterior)
    zone_count, named_count = probability.shape[1], max(len(posterior.zones.names), 1)
    causal = posterior.clusters.causal_membership @ posterior.probability[:, :named_count]
    estimated = np.eye(zone_count)[causal.argmax(axis=1)]
    confusion_s: np.ndarray = probability.T @ (estimated * posterior.frames.duration_s[:, None])
    return confusion_s


def _list_confusions(names: list[str], confusion_s: np.ndarray) -> list[Confusion]:
    """Return the pairs of the zones `names` that are confused, worst first."""
    zone_s = confusion_s.sum(axis=1)
    fraction = (confusion_s + confusion_s.T) / (zone_s[:, None] + zone_s).clip(_MIN_VISITED_S)
    pairs = np.argwhere(np.triu(fraction[: len(names), : len(names)], 1) >= _MIN_CONFUSION)
    confusions = [
        Confusion((names[a], names[b]), round(float(fraction[a, b]), 3)) for a, b in pairs
    ]
    return sorted(confusions, key=lambda confusion: -confusion.fraction)


def _list_sources(posterior: ZonePosterior, dataset: Dataset, zone_index: int) -> list[str]:
    """Return the kinds of evidence that the zone at `zone_index` is known from."""
    segments = posterior.frames.segment[posterior.frame_zone == zone_index]
    sources = {LabelSource(source) for source in np.unique(dataset.source[segments]).tolist()}
    if any(answer.zone_index == zone_index for answer in posterior.answers):
        sources.add(LabelSource.ANSWER)
    if any(s.is_trusted and s.zone_index == zone_index for s in posterior.sensors):
        sources.add(LabelSource.MOTION)
    names = [source.name.lower() for source in sorted(sources - {LabelSource.ANCHOR})]
    return ["receiver", *names] if posterior.zones.has_anchor[zone_index] else names


def _choose_next_step(
    posterior: ZonePosterior, dataset: Dataset, statuses: list[ZoneStatus], confusion: np.ndarray
) -> NextStep:
    """Return the cheapest step that would gain enough: an answer, a walk or a receiver.

    `confusion` holds fractions of all time. A walk in a zone or a receiver in it can correct at
    most the errors that involve that zone, so their sum is its gain.
    """
    questions = select_questions(posterior, dataset, 1)
    if questions and questions[0].gain >= MIN_GAIN:
        text = "Answer a question about where a tag was."
        return NextStep("answer", None, round(questions[0].gain, 3), text)
    count = len(statuses)
    errors = (confusion + confusion.T)[:count, :count] * (1 - np.eye(count))
    gains = errors.sum(axis=1).round(3).tolist()
    for status, gain in zip(statuses, gains, strict=True):
        if status.state == "unseen":
            text = f"Walk around {status.zone} with a tag for a minute. None has been seen there."
            return NextStep("walk", status.zone, gain, text)
    labelled_s = np.bincount(posterior.frame_zone + 1, posterior.frames.duration_s, count + 1)[1:]
    # A zone's first receiver gains more than its second.
    scores = np.where(posterior.zones.has_anchor, 0.5, 1) * gains
    for index in np.argsort(-scores, kind="stable")[:1].tolist():
        zone, other = statuses[index].zone, statuses[errors[index].argmax()].zone
        reason = f"It is sometimes confused with {other}."
        if scores[index] >= MIN_GAIN and labelled_s[index] < _MIN_LABELLED_S:
            text = f"Walk around {zone} with a tag for a minute. {reason}"
            return NextStep("walk", zone, gains[index], text)
        if scores[index] >= _MIN_RECEIVER_GAIN:
            article = "another" if posterior.zones.has_anchor[index] else "a"
            text = f"Add {article} receiver in {zone}. {reason}"
            return NextStep("add_receiver", zone, gains[index], text)
    return NextStep("none", None, 0.0, "Nothing more is needed at present.")
