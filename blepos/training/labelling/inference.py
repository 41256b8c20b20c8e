"""Converts answers and motion events into weighted zone labels."""

from dataclasses import replace

import numpy as np

from blepos.core.site import Site
from blepos.storage.dataset import UNLABELLED, Dataset, LabelInterval, LabelSource
from blepos.storage.history.times import format_iso_time
from blepos.training.labelling.posterior import ZonePosterior

_MIN_LABEL_PROBABILITY = 0.75  # the trainers believe every label, so doubtful ones are omitted
# Motion labels favour the positions at which people move. If they only confirm the anchors' zones,
# that bias is all that they would add.
_MIN_CORRECTED_FRACTION = 0.03


def infer_labels(site: Site, dataset: Dataset, seed: int = 0) -> Dataset:
    """Return `dataset` with the labels that its answers and motion events imply.

    Each label's weight is its posterior probability. An answer also labels similar readings, and
    labels nothing if the other evidence makes it more likely wrong than right. The answers and
    sensors that were not used are appended to `ignored`.
    """
    if not (dataset.answers or dataset.motion) or dataset.is_labelled.all():
        return dataset
    if not (posterior := ZonePosterior.from_dataset(site, dataset, seed)):
        return dataset
    answered_zones, accepted, ignored = set[int](), [], _list_unused_input(posterior, dataset)
    for interval, zone_index, membership in posterior.answers:
        probability = float(membership @ posterior.probability[:, zone_index])
        if zone_index != UNLABELLED and probability > 0.5:
            answered_zones.add(zone_index)
            name = posterior.zones.names[zone_index]
            accepted.append(interval._replace(zone=name, weight=min(probability, 1.0)))
        elif zone_index != UNLABELLED:
            ignored.append(f"{_describe_answer(interval)}: the other evidence outweighs it")
    sensed_zones = {sensor.zone_index for sensor in posterior.sensors if sensor.is_trusted}
    if _compute_corrected_fraction(posterior, sensed_zones) < _MIN_CORRECTED_FRACTION:
        sensed_zones = set()
    from_answers = _list_intervals(posterior, dataset, answered_zones - sensed_zones)
    labelled = dataset.label_intervals([*from_answers, *accepted], LabelSource.ANSWER)
    from_motion = _list_intervals(posterior, dataset, sensed_zones)
    labelled = labelled.label_intervals(from_motion, LabelSource.MOTION)
    return replace(labelled, ignored=[*dataset.ignored, *ignored])


def _compute_corrected_fraction(posterior: ZonePosterior, zone_indices: set[int]) -> float:
    """Return the fraction of time in `zone_indices` that is not in the nearest anchor's zone."""
    probability, duration_s = posterior.probability, posterior.clusters.duration_s
    zone = probability.argmax(axis=1)
    is_corrected = np.isin(zone, list(zone_indices))
    is_corrected &= probability.max(axis=1) > _MIN_LABEL_PROBABILITY
    if len(anchored := np.flatnonzero(posterior.zones.anchor_in_zone.any(axis=0))):
        proximity = posterior.trees.prior[0, : len(zone)][:, anchored]
        is_corrected &= zone != anchored[proximity.argmax(axis=1)]
    return float(duration_s @ is_corrected / duration_s.sum())


def _list_unused_input(posterior: ZonePosterior, dataset: Dataset) -> list[str]:
    """Return messages about the answers that have no readings, and the untrusted sensors."""
    matched = {answer.interval for answer in posterior.answers}
    messages = []
    if unmatched := [answer for answer in dataset.answers if answer.zone and answer not in matched]:
        others = f" and {len(unmatched) - 1} more" * (len(unmatched) > 1)
        messages.append(
            f"{_describe_answer(unmatched[0])}{others}: the recording has no readings of that tag "
            "then; check the tag and the time zone"
        )
    trusted = {sensor.sensor for sensor in posterior.sensors if sensor.is_trusted}
    if untrusted := sorted({sensor.sensor for sensor in posterior.sensors} - trusted):
        names = ", ".join(map(repr, untrusted))
        messages.append(f"the motion of {names}: so far it is unrelated to the moves of any tag")
    return messages


def _describe_answer(answer: LabelInterval) -> str:
    return f"the answer {answer.zone!r} for {answer.tag!r} at {format_iso_time(answer.start)}"


def _list_intervals(
    posterior: ZonePosterior, dataset: Dataset, zone_indices: set[int]
) -> list[LabelInterval]:
    """Return the maximal intervals of unlabelled frames that are in one of `zone_indices`."""
    frames = posterior.frames
    zone_probability = posterior.clusters.membership @ posterior.probability
    zone, probability = zone_probability.argmax(axis=1), zone_probability.max(axis=1)
    is_selected = np.isin(zone, list(zone_indices)) & (probability > _MIN_LABEL_PROBABILITY)
    zone[~is_selected | (posterior.frame_zone != UNLABELLED)] = UNLABELLED
    is_first = (np.diff(frames.run, prepend=-1) != 0) | (np.diff(zone, prepend=0) != 0)
    first_frames, last_frames = np.flatnonzero(is_first), np.flatnonzero(np.roll(is_first, -1))
    end = frames.end
    return [
        LabelInterval(
            dataset.tag_ids[frames.tag[first]],
            float(frames.start[first]),
            float(end[last]),
            posterior.zones.names[zone[first]],
            min(float(probability[first : last + 1].mean()), 1.0),
        )
        for first, last in zip(first_frames, last_frames, strict=True)
        if zone[first] != UNLABELLED
    ]
