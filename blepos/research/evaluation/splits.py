"""Cross-validation splits. Each returns, for every reading, the fold in which it is tested."""

from collections.abc import Callable

import numpy as np

from blepos.errors import InputError
from blepos.research.methods.recording import Recording

NEVER_TESTED = -1
_TRAINING_FRACTION = 0.8  # as in Polak et al. (2021)
_WALK_BLOCK_M = 1.5  # adjacent readings of a walk are correlated, so they share a fold

Split = Callable[[Recording, int, int], np.ndarray]  # arguments: recording, fold count, seed


def split_by_points(recording: Recording, fold_count: int, seed: int) -> np.ndarray:
    """Hold out whole survey points, each with the readings of every tag at that point."""
    if not recording.has_coordinates:
        raise InputError(
            "--split points needs an x and a y; for zones alone, use --split stretches"
        )
    survey_points, point_of_stop = recording.group_survey_points(_WALK_BLOCK_M)
    if len(survey_points) < 2:
        raise InputError("the survey has one place, so none can be left out; survey more")
    return _assign_folds(point_of_stop[recording.readings.row], fold_count, seed)


def split_by_device(recording: Recording, fold_count: int, seed: int) -> np.ndarray:
    """Hold out whole tags."""
    if recording.tag_count < 2:
        raise InputError(
            "--split device needs two tags or more, and the survey has one; "
            "give it a tag or device column, or leave out --split"
        )
    tag = np.unique(recording.tag[recording.readings.row], return_inverse=True)[1]
    return _assign_folds(tag, fold_count, seed)


def split_by_surveyor(recording: Recording, fold_count: int, seed: int) -> np.ndarray:
    """Assign each surveyor to a fold, which serves in turn as the whole training set.

    A surveyor is a tag or, with only zone labels, a tag in one file.
    """
    surveyor = (
        recording.tag[recording.readings.row] if recording.has_coordinates else recording.path
    )
    if surveyor.min() == surveyor.max():
        raise InputError(
            "--split surveyor needs two tags or more, or for zones a file from each person; "
            "give more, or leave out --split"
        )
    return _assign_folds(np.unique(surveyor, return_inverse=True)[1], fold_count, seed)


def split_by_time(recording: Recording, _fold_count: int, _seed: int) -> np.ndarray:
    """Hold out the end of each stationary segment, walk or zone."""
    test_mask = _compute_elapsed_fraction(recording) >= _TRAINING_FRACTION
    if not test_mask.any():
        raise InputError(
            "--split time needs five advertisements or more at a place; leave out --split"
        )
    return np.asarray(np.where(test_mask, 0, NEVER_TESTED))


def split_by_segments(recording: Recording, fold_count: int, _seed: int) -> np.ndarray:
    """Divide each stationary segment, walk or zone into `fold_count` equal parts."""
    return np.asarray(_compute_elapsed_fraction(recording) * fold_count, int)


SPLITS: dict[str, Split] = {
    "points": split_by_points,
    "time": split_by_time,
    "device": split_by_device,
    "stretches": split_by_segments,
    "surveyor": split_by_surveyor,
}


def select_inner_split(split: str | None, training: Recording) -> Split:
    """Return the split for parameter search that tests the same generalisation as `split`."""
    if split in ("time", "stretches", "surveyor"):
        return split_by_segments
    return split_by_device if split == "device" and training.tag_count > 1 else split_by_points


def _assign_folds(group: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return a random fold for each element, the same for all elements of a `group`."""
    shuffled_indices: np.ndarray = np.random.default_rng(seed).permutation(group.max() + 1)
    return np.asarray(shuffled_indices[group] % fold_count)


def _compute_elapsed_fraction(recording: Recording) -> np.ndarray:
    """Return, for each reading, the fraction of its path's advertisements that precede it.

    With only zone labels it is the fraction of its zone's readings, so that no fold lacks a whole
    zone.
    """
    if not recording.has_coordinates:
        names = np.unique(
            [zone_info.zone for zone_info in recording.zone_labels], return_inverse=True
        )[1]
        zone, fraction = names[recording.readings.row], np.zeros(len(recording.time))
        for index in np.unique(zone):
            (rows,) = (zone == index).nonzero()
            advertisement = recording.advertisement[rows]
            fraction[rows] = np.searchsorted(advertisement, advertisement) / len(rows)
        return fraction
    _, first_index, count = np.unique(recording.path, return_index=True, return_counts=True)
    index = recording.advertisement
    preceding_count = index - index[first_index].repeat(count)
    run_lengths: np.ndarray = index[first_index + count - 1] - index[first_index] + 1
    return np.asarray(preceding_count / run_lengths.repeat(count))
