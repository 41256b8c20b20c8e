"""Corrects the data recorded before an anchor changed, so that any method can train on it.

A swap or an offset is inverted exactly. A moved anchor's earlier readings are removed, and it is
trained as a new anchor.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
from msgspec import structs

from blepos.core.ids import normalize_anchor_id
from blepos.core.records import MAX_VALID_RSSI_DBM
from blepos.core.site import Site
from blepos.estimation.anchor_change import AnchorChange
from blepos.storage.dataset import Dataset
from blepos.training.anchor_change.detection import detect_change_point, detect_changes_between
from blepos.training.anchor_change.segments import StationarySegments

_MAX_CHANGES = 3  # detected per search in one training run
_SITE_EDIT_LEAD_S = 86_400.0  # users may edit the site before they move an anchor
_MIN_UNIX_TIME = 1.1e9  # a smaller time is relative to the start of its recording
_RECENT_SEGMENT_COUNT = 600  # compared with the survey

# may extend the survey
type MoveCallback = Callable[[Dataset | None, Site, Dataset, AnchorChange], Dataset | None]


@dataclass
class CorrectedData:
    """The site and training data, with `changes` corrected."""

    site: Site
    survey: Dataset | None
    unlabelled: Dataset
    on_move: MoveCallback | None
    changes: list[AnchorChange] = field(default_factory=list)

    def correct_change(self, change: AnchorChange) -> None:
        """Record `change` and, if it is correctable, correct the site and the data."""
        self.changes.append(change)
        if not change.is_correctable:
            return
        if change.kind == "moved" and self.on_move:
            self.survey = self.on_move(self.survey, self.site, self.unlabelled, change)
        if change.since is not None:
            self.unlabelled = _correct_unlabelled(self.unlabelled, change)
        if self.survey:
            self.survey = _correct_recording(self.survey, change)
        site_edit_time = max(
            self.unlabelled.relocation_times.get(key, -np.inf) for key in change.anchors
        )
        if change.since is None or site_edit_time < change.since - _SITE_EDIT_LEAD_S:
            self.site = _correct_site(self.site, change)

    def apply_corrections(self, recording: Dataset) -> Dataset:
        """Return `recording`, which dates from the survey, with the same changes corrected."""
        return reduce(
            _correct_recording,
            (change for change in self.changes if change.is_correctable),
            recording,
        )

    def list_all_changes(
        self, anchors: list[str], previous_anchors: Collection[str]
    ) -> list[AnchorChange]:
        """Return `changes`, plus an "added" change for each of `anchors` not in
        `previous_anchors`.
        """
        changed_keys = {key for change in self.changes for key in change.anchors}
        added_keys = [
            key for key in anchors if key not in previous_anchors and key not in changed_keys
        ]
        return self.changes + [AnchorChange("added", (key,)) for key in added_keys]


def correct_anchor_changes(
    site: Site,
    survey: Dataset | None,
    unlabelled: Dataset,
    on_move: MoveCallback | None = None,
) -> CorrectedData:
    """Return the data with all anchor changes corrected.

    Known changes come first, then those detected within `unlabelled`, then those since `survey`.
    """
    corrected = CorrectedData(site, survey, unlabelled, on_move)
    for change in unlabelled.changes:
        corrected.correct_change(change)
    for detect_changes in (
        (_detect_within_unlabelled, _detect_since_survey)
        if survey
        else (_detect_within_unlabelled,)
    ):
        for _ in range(_MAX_CHANGES):
            changes = detect_changes(corrected)
            for change in changes:
                corrected.correct_change(change)
            if not changes or not changes[0].is_correctable:
                break
    return corrected


def _detect_within_unlabelled(
    corrected: CorrectedData,
) -> list[AnchorChange]:
    return detect_change_point(
        StationarySegments.from_unlabelled(corrected.unlabelled).subsample_rows(),
        corrected.unlabelled.anchors,
    )


def _detect_since_survey(
    corrected: CorrectedData,
) -> list[AnchorChange]:
    """Return the changes between the survey and the unlabelled data, in either order."""
    if not (survey := corrected.survey):
        return []
    anchors, run = corrected.unlabelled.anchors, survey.readings.row
    if survey.has_coordinates:  # the stops of a walk form one run
        is_standing: np.ndarray = survey.get_stationary_mask()[run]
        run = np.where(is_standing, run, len(survey.points) + survey.tag[run])
    readings, tag = survey.readings._replace(row=run), np.zeros(run.max() + 1, int)
    survey_segments = StationarySegments.from_readings(
        readings, survey.time, tag, len(survey.anchors)
    ).reindex_anchors(anchors, survey.anchors)
    unlabelled_segments, survey_time = (
        StationarySegments.from_unlabelled(corrected.unlabelled).subsample_rows(),
        float(survey.time.min()),
    )
    # Unlabelled data that is older than the survey is the side to correct.
    is_before_survey = (unlabelled_segments.start_time < survey_time) & (
        survey_time > _MIN_UNIX_TIME
    )
    return detect_changes_between(
        survey_segments,
        unlabelled_segments.select_rows(~is_before_survey).select_rows(
            slice(-_RECENT_SEGMENT_COUNT, None)
        ),
        anchors,
    ) or [
        structs.replace(change, since=survey_time)
        for change in detect_changes_between(
            unlabelled_segments.select_rows(is_before_survey), survey_segments, anchors
        )
    ]


def _correct_recording(recording: Dataset, change: AnchorChange) -> Dataset:
    """Return `recording` with the readings from before `change` swapped, offset or removed."""
    anchors = [*dict.fromkeys([*recording.anchors, *change.anchors])]
    anchor_indices = [anchors.index(key) for key in change.anchors]
    readings, time = recording.readings, recording.time
    is_stale = np.isin(readings.anchor, anchor_indices) & (
        change.since is None or time < change.since
    )
    if not is_stale.any():
        return recording
    if change.kind == "swapped":
        swapped_anchor = np.where(is_stale, sum(anchor_indices) - readings.anchor, readings.anchor)
        return replace(
            recording, anchors=anchors, readings=readings._replace(anchor=swapped_anchor)
        )
    if change.db:
        rssi_dbm = np.minimum(
            readings.rssi_dbm + is_stale * np.float32(change.db), MAX_VALID_RSSI_DBM
        )
        return replace(recording, readings=readings._replace(rssi_dbm=rssi_dbm))
    return recording if is_stale.all() else recording.select_readings(~is_stale)


def _correct_unlabelled(unlabelled: Dataset, change: AnchorChange) -> Dataset:
    """Return `unlabelled` with its readings and anchor liveness corrected for `change`."""
    anchor_indices = [
        index for index, key in enumerate(unlabelled.anchors) if key in change.anchors
    ]
    alive, earlier = (
        unlabelled.alive.copy(),
        (np.argwhere(unlabelled.start < (change.since or 0)), anchor_indices),
    )
    if change.kind == "swapped" and len(anchor_indices) < 2:  # the other anchor has no readings
        change = structs.replace(change, kind="unclear")
    if not change.db:
        alive[earlier] = alive[earlier][:, ::-1] if len(anchor_indices) == 2 else -1
    return _correct_recording(replace(unlabelled, alive=alive), change)


def _correct_site(site: Site, change: AnchorChange) -> Site:
    """Return `site` with the changed anchors' positions exchanged or cleared."""
    ids = [id for id in site.anchors if normalize_anchor_id(id) in change.anchors]
    anchors = dict(site.anchors)
    if change.kind == "swapped" and change.since is not None and len(ids) == 2:
        for id, other_id in zip(ids, ids[::-1], strict=True):
            anchor, other_anchor = site.anchors[id], site.anchors[other_id]
            anchors[id] = structs.replace(
                other_anchor, name=anchor.name, number=anchor.number, replaces=anchor.replaces
            )
    elif not change.db:  # without a time, the site may have been corrected already
        for id in ids:
            anchors[id] = structs.replace(anchors[id], x=None, y=None, zone=None)
    return structs.replace(site, anchors=anchors)
