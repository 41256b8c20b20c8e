"""Groups a dataset's readings into the steps that the pipeline would make of them."""

import math
from bisect import bisect_left, bisect_right
from itertools import pairwise

import numpy as np

from blepos.core.assembly import ADVERTISEMENT_WINDOW_S
from blepos.core.method import STEP_S
from blepos.core.pipeline import LATE_REPORT_WINDOW_S, compute_next_due_time
from blepos.estimation.report_interval import MAX_REPORT_INTERVAL_S
from blepos.estimation.tag_state import ArrayTable
from blepos.methods.zones.links import StepReadings
from blepos.storage.dataset import UNLABELLED, Dataset
from blepos.storage.tables.rows import UNTIMED_ROW_INTERVAL_S

_MAX_GAP_S = 2 * MAX_REPORT_INTERVAL_S  # a longer silence starts a new run


class RecordedSteps(ArrayTable):
    """One row per step, in order of recording and time."""

    time: np.ndarray
    elapsed_s: np.ndarray  # infinite at the first step of a run
    tag: np.ndarray  # an index into the dataset's tags
    readings: StepReadings
    liveness: np.ndarray  # steps × anchors: 1 if known to be alive, −1 if dead or absent, else 0
    zone_index: np.ndarray  # or UNLABELLED
    label_weight: np.ndarray  # 0 to 1; 0 if unlabelled
    label_source: np.ndarray  # a LabelSource

    @property
    def is_survey(self) -> np.ndarray:
        """A mask of the steps in runs that are labelled throughout."""
        run = (self.elapsed_s == np.inf).cumsum()
        return np.isin(run, run[self.label_weight == 0], invert=True)

    @property
    def step_s(self) -> np.ndarray:
        """Steps × 1: `elapsed_s`, with STEP_S for the first step of a run."""
        step_s: np.ndarray = np.where(self.elapsed_s == np.inf, STEP_S, self.elapsed_s)
        return step_s[:, None]


def group_into_steps(dataset: Dataset, zone_indices: list[int]) -> RecordedSteps:
    """Return the steps of `dataset`. `zone_indices` maps its zones to those of the model."""
    order = np.lexsort((dataset.time, dataset.recording_index[dataset.readings.row]))
    readings, time = dataset.readings.select_subset(order), dataset.time[order]
    is_step_end = _find_step_ends(time, dataset.recording_index[readings.row])
    segment, time = readings.row[is_step_end], time[is_step_end]
    readings = readings._replace(row=is_step_end.cumsum() - is_step_end)
    gap_s = np.diff(time, prepend=-np.inf)
    is_restart = np.diff(dataset.recording_index[segment], prepend=-1) != 0
    is_restart |= gap_s > _MAX_GAP_S
    is_restart |= np.isin(gap_s, [UNTIMED_ROW_INTERVAL_S, 2 * UNTIMED_ROW_INTERVAL_S])
    zone_index = np.array([*zone_indices, UNLABELLED])[dataset.zone_index[segment]]
    return RecordedSteps(
        time,
        np.where(is_restart, np.inf, gap_s),
        dataset.tag[segment],
        StepReadings.from_readings(readings, len(time), len(dataset.anchors)),
        dataset.alive[segment].astype(np.int8),
        zone_index,
        dataset.weight[segment] * (zone_index != UNLABELLED),
        dataset.source[segment],
    )


def _find_step_ends(time: np.ndarray, recording: np.ndarray) -> np.ndarray:
    """Return a mask of the readings that end a step; both arguments have one row per reading.

    As in the service, a step ends with the first advertisement that is due. Fixed time bins would
    split advertisements, and the later part would count as missed detections.
    """
    is_step_end, times = np.zeros(len(time), bool), time.data
    boundaries = np.flatnonzero(np.diff(recording, prepend=-1, append=-1))
    for index, end in pairwise(boundaries.tolist()):
        next_step_time = due_time = -math.inf
        while index < end:
            index = bisect_left(times, due_time, index, end - 1)
            index = bisect_right(times, times[index] + ADVERTISEMENT_WINDOW_S, index, end)
            is_step_end[index - 1] = True
            next_step_time = compute_next_due_time(next_step_time, times[index - 1], STEP_S)
            due_time = max(next_step_time, times[index - 1] + LATE_REPORT_WINDOW_S)
    return is_step_end
