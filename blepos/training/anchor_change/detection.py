"""Detects anchors whose RSSI has changed, without a model or position labels."""

import numpy as np

from blepos.estimation.anchor_change import AnchorChange, find_contenders
from blepos.training.anchor_change.hypotheses import MIN_LOG_ODDS, MIN_POSITIONS, ChangeTest
from blepos.training.anchor_change.segments import StationarySegments

_MAX_EARLIER_SEGMENTS, _MAX_LATER_SEGMENTS = 500, 250
_MIN_ANCHORS = 3
_MAX_PLAUSIBLE_GROUP_SIZE = 3  # anchors that change together
_RELATIVE_MARGIN = 0.15  # of the best log-odds; a hypothesis within this is not ruled out
_LATER_FRACTIONS = 0.1, 0.2, 0.4, 0.7  # trailing parts of the data searched for a change
_MAX_CANDIDATE_TIMES = 2
# In less time a tag covers only part of a site, which can resemble another part with an offset.
_MIN_BEFORE_S, _MIN_AFTER_S = 3 * 3600.0, 3600.0


def detect_change_point(segments: StationarySegments, anchors: list[str]) -> list[AnchorChange]:
    """Return the most significant change within `segments`, with its time.

    Anchors that shifted together give one change each.
    """
    cumulative_weight, candidates = segments.compute_weights().cumsum(), []
    for fraction in _LATER_FRACTIONS if len(cumulative_weight) else ():
        split_index = cumulative_weight.searchsorted(cumulative_weight[-1] * (1 - fraction))
        if comparable := _select_comparable(
            segments.select_rows(slice(split_index)),
            segments.select_rows(slice(split_index, None)),
            anchors,
        ):
            candidates += ChangeTest(*comparable[1:], estimate_time=True).rank_hypotheses()[:1]
    candidates = [
        candidate
        for candidate in candidates
        if segments.start_time[0] + _MIN_BEFORE_S
        <= candidate.change_time
        <= segments.start_time[-1] - _MIN_AFTER_S
    ]
    candidates.sort(key=lambda candidate: -candidate.log_odds)
    for candidate in candidates[:_MAX_CANDIDATE_TIMES]:
        is_earlier = segments.start_time < candidate.change_time
        if changes := detect_changes_between(
            segments.select_rows(is_earlier),
            segments.select_rows(~is_earlier),
            anchors,
            candidate.change_time,
        ):
            return changes
    return []


def detect_changes_between(
    earlier: StationarySegments,
    later: StationarySegments,
    anchors: list[str],
    change_time: float | None = None,
) -> list[AnchorChange]:
    """Return the most significant change from the `earlier` to the `later` segments.

    If `change_time` is given, both sets come from the same tags, so their gains are comparable.
    """
    if not (comparable := _select_comparable(earlier, later, anchors)):
        return []
    keys, earlier, later = comparable
    if not (results := (change_test := ChangeTest(earlier, later)).rank_hypotheses()):
        return []
    hypothesis = results[0]
    kind, changed_indices, offset_db, *_, gain_db = hypothesis
    # Tags at new positions resemble a change in one direction only, so test both directions.
    inverse = hypothesis._replace(offset_db=-offset_db)
    if not (
        change_test.validate_hypothesis(hypothesis, MIN_LOG_ODDS)
        and ChangeTest(later, earlier).validate_hypothesis(inverse, MIN_LOG_ODDS / 2)
    ):
        return []
    changed_keys = tuple(keys[anchor] for anchor in changed_indices)
    if rivals := [
        contender.anchors
        for contender in find_contenders(results, relative_margin=_RELATIVE_MARGIN)
        if set(contender.anchors).isdisjoint(changed_indices)
    ]:
        candidates = sorted({*changed_indices, *rivals[0]})
        return [AnchorChange("unclear", tuple(keys[anchor] for anchor in candidates), change_time)]
    if kind != "shifted":
        return [AnchorChange(kind, changed_keys, change_time)]
    # A positive offset of these anchors is equivalent to a negative one of the others plus a tag
    # gain.
    unchanged_keys, tolerance_db = (
        tuple(key for key in keys if key not in changed_keys),
        abs(offset_db) / 3,
    )
    # Anchors are often obstructed, but their RSSI rarely increases.
    is_ambiguous = len(unchanged_keys) <= (
        max(len(changed_keys), _MAX_PLAUSIBLE_GROUP_SIZE) if offset_db > 0 else len(changed_keys)
    )
    if is_ambiguous and change_time is not None and abs(gain_db + offset_db) < tolerance_db:
        changed_keys, offset_db = unchanged_keys, -offset_db
    elif is_ambiguous and (change_time is None or abs(gain_db) >= tolerance_db):
        return [
            AnchorChange(
                "unclear",
                changed_keys if offset_db < 0 else unchanged_keys,
                change_time,
                -abs(round(offset_db, 1)),
            )
        ]
    return [
        AnchorChange("shifted", (key,), change_time, round(offset_db, 1)) for key in changed_keys
    ]


def _select_comparable(
    earlier: StationarySegments, later: StationarySegments, anchors: list[str]
) -> tuple[list[str], StationarySegments, StationarySegments] | None:
    """Return the anchors with enough data in both sets, and both sets restricted to them.

    Return None if too few anchors or positions remain.
    """
    subsampled = (
        earlier.subsample_rows(_MAX_EARLIER_SEGMENTS),
        later.subsample_rows(_MAX_LATER_SEGMENTS),
    )
    has_enough_data = [
        segments.compute_weights() @ segments.detected >= MIN_POSITIONS / 2
        for segments in subsampled
    ]
    keys = np.array(anchors)[has_enough_data[0] & has_enough_data[1]].tolist()
    reindexed = (segments.reindex_anchors(keys, anchors) for segments in subsampled)
    earlier, later = (
        segments.select_rows(segments.reading_counts.sum(axis=1) > 0) for segments in reindexed
    )
    position_count = min(earlier.compute_weights().sum(), later.compute_weights().sum())
    return (
        (keys, earlier, later)
        if len(keys) >= _MIN_ANCHORS and position_count >= MIN_POSITIONS
        else None
    )
