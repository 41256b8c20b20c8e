"""Runs the served link tracker and proximity model over recorded steps."""

from collections.abc import Iterator

import numpy as np
from msgspec import structs

from blepos.estimation.tag_state import ArrayTable
from blepos.methods.zones.estimator import ZoneEstimator
from blepos.methods.zones.innovation import InnovationState, update_innovation
from blepos.methods.zones.links import LinkObservations
from blepos.methods.zones.model import ZoneModel
from blepos.methods.zones.offsets import OffsetEstimator
from blepos.training.zones.steps import RecordedSteps

_MAX_RUN_STEPS = 1200  # runs are processed side by side, so many short ones are faster


class Samples(ArrayTable):
    """Recorded steps with their link observations."""

    steps: RecordedSteps
    links: LinkObservations
    strength_dbm: np.ndarray  # steps × anchors, less the anchors' offsets
    proximity: np.ndarray  # steps × (zones, then outside)
    innovation: np.ndarray  # steps × 1
    time_constant_s: np.ndarray  # of the tag's fastest link
    duration_s: np.ndarray  # that the step represents


def compute_samples(model: ZoneModel, steps: RecordedSteps) -> tuple[ZoneModel, Samples]:
    """Return `model` with the anchors' offsets that `steps` show, and the samples of `steps`."""
    estimator, step_s = ZoneEstimator(model), steps.step_s
    offsets = OffsetEstimator(model.anchor_offset_db, estimator.parameters.offsets)
    batches = [*iterate_runs(steps.elapsed_s)]
    first_rows = np.zeros(len(batches[0]), np.intp)
    columns = np.empty((len(LinkObservations.__struct_fields__), *steps.liveness.shape), np.float32)
    links, time_constant_s = LinkObservations(*columns), np.empty(len(step_s))
    link_states = estimator.link_tracker.create_state()[first_rows]
    innovation_states = InnovationState.create_initial(len(model.anchors))[first_rows]
    innovation = np.empty_like(step_s)
    for rows in batches:
        state, readings = link_states[: len(rows)], steps.readings[rows]
        offsets.add_readings(readings, state.detection_rate)
        links[rows] = observations = estimator.link_tracker.update(state, step_s[rows], readings)
        innovation[rows] = update_innovation(
            innovation_states[: len(rows)],
            step_s[rows] / state.time_constant_s,
            observations.strength_dbm,
            estimator.parameters.innovation,
        )
        time_constant_s[rows] = state.time_constant_s.min(axis=1)
    offsets.update_offsets()
    model = structs.replace(model, anchor_offset_db=offsets.offset_db)

    strength_dbm = links.strength_dbm - offsets.offset_db.astype("f4")
    proximity = np.empty((len(step_s), len(model.zones) + 1), np.float32)
    proximity_states = estimator.proximity.create_state()[first_rows]
    for rows in batches:
        proximity[rows] = estimator.proximity.update(
            proximity_states[: len(rows)], step_s[rows], strength_dbm[rows], offsets.floor_dbm
        )
    duration_s = np.clip(steps.elapsed_s, 0.01, time_constant_s)
    return model, Samples(
        steps, links, strength_dbm, proximity, innovation, time_constant_s, duration_s
    )


def iterate_runs(elapsed_s: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of every run's first step, then of every second step, and so on.

    Runs are ordered longest first, so those that continue are always a prefix of the state arrays.
    A run begins where `elapsed_s` is infinite, and at most _MAX_RUN_STEPS after that.
    """
    row = np.arange(len(elapsed_s))
    run_start = np.maximum.accumulate(np.where(elapsed_s == np.inf, row, 0))
    starts = np.flatnonzero((row - run_start) % _MAX_RUN_STEPS == 0)
    lengths = np.diff(starts, append=len(row))
    order = np.argsort(-lengths, kind="stable")
    starts, lengths = starts[order], lengths[order]
    for offset, count in enumerate(np.searchsorted(-lengths, -np.arange(lengths[0])).tolist()):
        yield starts[:count] + offset
