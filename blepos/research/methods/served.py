"""Methods that produce a model file. They are evaluated through the pipeline, as in `replay`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from blepos.core.method import Model
from blepos.core.pipeline import Pipeline
from blepos.core.records import ELSEWHERE, Position, Report
from blepos.core.settings import Settings
from blepos.core.site import Site
from blepos.methods.radio_map.grid import FLOOR_SEPARATION_M
from blepos.methods.zones.unsurveyed import build_unsurveyed_model
from blepos.research.methods.base import Estimates, Locate, Method
from blepos.research.methods.recording import Moments, Recording, mark_changes
from blepos.storage.dataset import UNLABELLED, LabelSource
from blepos.storage.recordings import batch_reports
from blepos.training.radio_map.train import train_radio_map
from blepos.training.zones.train import fit_zone_model
from firmware_protocol import NOT_HEARD_DBM

MAX_AGE_S = 2.0  # an older position counts as a missing estimate
_TIME_RESOLUTION_S = 0.001  # of a position's time


class DefaultForest(Method, frozen=True):
    def fit(self, site: Site, recording: Recording, seed: int) -> Locate:
        return ServedModel(train_radio_map(site, recording.to_survey(), seed)[0])


class DefaultZones(Method, frozen=True):
    needs_coordinates = False

    def fit(self, site: Site, recording: Recording, seed: int) -> Locate:
        return ServedModel(fit_zone_model(site, recording.to_zone_survey(site), seed))


class UnlabelledZones(Method, frozen=True):
    """The zones method, trained on the anchors' zones and on the readings without their labels."""

    needs_coordinates = False

    def fit(self, site: Site, recording: Recording, seed: int) -> Locate:
        build_unsurveyed_model(site)  # raises InputError if no anchor has a zone
        survey = recording.to_zone_survey(site)
        unlabelled = replace(
            survey,
            zones=[],
            zone_index=np.full_like(survey.zone_index, UNLABELLED),
            source=np.full_like(survey.source, LabelSource.NONE),
            weight=np.zeros_like(survey.weight),
        )
        return ServedModel(fit_zone_model(site, unlabelled, seed))


class UnsurveyedZones(Method, frozen=True):
    """The zones method with no training data: it uses only the anchors' zones."""

    needs_coordinates = False

    def fit(self, site: Site, recording: Recording, seed: int) -> Locate:
        return ServedModel(build_unsurveyed_model(site))


@dataclass(frozen=True)
class ServedModel:
    """A trained model that estimates positions by replaying readings through the pipeline."""

    model: Model

    def __call__(self, moments: Moments) -> Estimates:
        pipeline = Pipeline(self.model, Settings(moments.interval_s))
        estimates, recording = Estimates.create_empty(len(moments)), moments.recording
        for run in np.unique(moments.run):
            rows = np.arange(*np.searchsorted(moments.run, [run, run + 1]))
            reports = _reconstruct_reports(
                recording, slice(*np.searchsorted(recording.run, [run, run + 1]))
            )
            events = [event for batch in batch_reports(reports) for event in pipeline.push(batch)]
            events += pipeline.advance(math.inf)  # resets the tag's state before the next run
            positions = [event for event in events if isinstance(event, Position)]
            times = np.array([-math.inf, *(position.time for position in positions)])
            latest_index = np.searchsorted(times, moments.time[rows] + _TIME_RESOLUTION_S) - 1
            is_fresh = moments.time[rows] - times[latest_index] <= MAX_AGE_S
            for column, values in zip(estimates, self._convert_positions(positions), strict=True):
                column[rows[is_fresh]] = values[latest_index[is_fresh] - 1]
        return estimates

    def _convert_positions(self, positions: list[Position]) -> Estimates:
        floor_heights_m = {
            name: n * FLOOR_SEPARATION_M for n, name in enumerate(self.model.site.floor_names)
        }
        rows = [
            (p.x, p.y, floor_heights_m.get(p.floor), p.accuracy, p.probability) for p in positions
        ]
        table = np.array(rows, float).reshape(-1, 5)
        zone = np.array([position.zone or ELSEWHERE for position in positions], object)
        return Estimates(table[:, :3], table[:, 3], zone, table[:, 4])


def _reconstruct_reports(recording: Recording, reading_slice: slice) -> Iterator[Report]:
    """Yield the readings in `reading_slice` as reports, regrouping each anchor's antennas."""
    _, anchor, antenna, channel, rssi_dbm, mean_over_s = (
        c[reading_slice] for c in recording.readings
    )
    if not len(time := recording.time[reading_slice]):
        return
    is_start = (
        mark_changes(time) | mark_changes(anchor) | (np.diff(antenna.astype(int), prepend=0) <= 0)
    )
    shape, cell = (is_start.sum(), antenna.max() + 1), (is_start.cumsum() - 1, antenna)
    channels, report_rssi_dbm = np.zeros(shape, int), np.full(shape, float(NOT_HEARD_DBM))
    channels[cell], report_rssi_dbm[cell] = channel, rssi_dbm
    columns = time[is_start], anchor[is_start], channels, report_rssi_dbm, mean_over_s[is_start]
    for time_s, anchor_index, report_channels, dbm, over_s in zip(
        *(c.tolist() for c in columns), strict=True
    ):
        yield Report(
            time_s,
            time_s,
            "tag",
            recording.anchors[anchor_index],
            report_channels,
            dbm,
            None,
            over_s,
        )
