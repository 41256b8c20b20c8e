"""One cross-validation fold: the training data and the time points to test."""

from dataclasses import dataclass, replace

import numpy as np

from blepos.core.records import MAX_VALID_RSSI_DBM
from blepos.research.evaluation.splits import NEVER_TESTED
from blepos.research.methods.recording import Moments, Recording

WARM_UP_S = 1.0  # earlier positions in a run reflect only a method's initialisation


@dataclass(frozen=True)
class Perturbation:
    """Changes applied to the test readings. Downsampling also applies to the training data."""

    gain_db: float = 0.0
    dropped_anchors: tuple[int, ...] = ()
    period_s: float = 0.0  # each anchor forwards at most one report per period

    def downsample(self, recording: Recording) -> Recording:
        """Return `recording` with only each anchor's first report in every `period_s`."""
        if not self.period_s:
            return recording
        anchor, anchor_count = recording.readings.anchor, len(recording.anchors)
        # Phase per anchor.
        interval_index = (recording.time / self.period_s + anchor / anchor_count) // 1
        slots = np.column_stack([recording.run, anchor, interval_index])
        _, first_index, slot = np.unique(slots, axis=0, return_index=True, return_inverse=True)
        return recording.select(recording.time == recording.time[first_index][slot])

    def apply_to(self, test: Recording, training: Recording) -> Recording:
        """Return `test` with `gain_db` added and `dropped_anchors` removed."""
        rssi_dbm = test.readings.rssi_dbm + np.float32(self.gain_db)
        keep_mask = ~np.isin(test.readings.anchor, self.dropped_anchors) & (
            rssi_dbm <= MAX_VALID_RSSI_DBM
        )
        if self.gain_db < 0:  # a weak tag is also detected less often
            all_rssi_dbm = np.concatenate([test.readings.rssi_dbm, training.readings.rssi_dbm])
            keep_mask &= rssi_dbm >= all_rssi_dbm.min()
        return replace(test, readings=test.readings._replace(rssi_dbm=rssi_dbm)).select(keep_mask)


@dataclass(frozen=True)
class Trial:
    """A training recording, and the moments at which the trained method is tested."""

    training: Recording
    moments: Moments

    @classmethod
    def from_recordings(
        cls,
        training: Recording,
        test: Recording,
        interval_s: float,
        perturbation: Perturbation | None = None,
    ) -> Trial:
        perturbation = perturbation or Perturbation()
        downsampled = perturbation.downsample(test)
        # Select the moments first, so that one whose readings are all removed counts as missing.
        if test.has_coordinates:
            moments = downsampled.sample_at_interval(interval_s, WARM_UP_S)
        else:
            moments = test.sample_each_second(interval_s)
        if perturbation != Perturbation():
            moments = replace(moments, recording=perturbation.apply_to(downsampled, training))
        return cls(perturbation.downsample(training), moments)


def build_trials(
    recording: Recording,
    fold: np.ndarray,
    interval_s: float,
    perturbation: Perturbation | None = None,
    train_on_single_fold: bool = False,
) -> list[Trial]:
    """Return a trial for each value of `fold`.

    That fold is the test set or, with `train_on_single_fold`, the training set.
    """
    trials = []
    for fold_index in np.unique(fold[fold != NEVER_TESTED]):
        test_mask = (fold == fold_index) != train_on_single_fold
        training = recording.select(~test_mask)
        if recording.has_coordinates:
            trials.append(
                Trial.from_recordings(
                    training, recording.select(test_mask), interval_s, perturbation
                )
            )
            continue
        # Replay the whole recording, so that the filter reaches each segment in its real state, and
        # score only the segment.
        moments = (
            trial := Trial.from_recordings(training, recording, interval_s, perturbation)
        ).moments
        latest_index = np.searchsorted(recording.clock, moments.clock, "right") - 1
        trials.append(replace(trial, moments=moments.select(test_mask[latest_index])))
    return trials
